// What the ESP pyramid's kernels share. A first launch lays out their operands as one (pixels,
// tile) matrix for each tile of 16 or 32 channels, and pads the last tile with zeros. A tap is then
// a shift by whole rows, so lanes load their fragments directly, at any dilation and width.
//
// Separable arms run as dense ones whose weight is pointwise * depthwise. On tensor cores the extra
// products cost less than the memory traffic.
#pragma once

#include "core/esp_pyramid.h"
#include "cuda/common/divide.h"
#include "cuda/common/epilogue.h"

namespace mbaops::cuda {

// Operands keep the maps' type for the tensor cores, and are upcast for ordinary multiplies.
template <class T, bool kTensor>
using Operand = std::conditional_t<kTensor, T, Acc<T>>;

struct PyramidPlan {
  bool tensor;  // whether the products run on tensor cores
  int tile;
  int reduced_depth, arm_depth;  // the padded channels of the reduced map, and of the widest arm
  Divisor height, width, plane;
  int pixels;  // in the whole batch
};

// Calls visit(T{}, Constant<tensor>{}, Constant<tile>{}).
template <class Visitor>
void visit_plan(DType dtype, const PyramidPlan& plan, Visitor visit) {
  visit_dtype(dtype, [&]<class T>(T type) {
    if constexpr (sizeof(T) < 8) {
      if (plan.tensor && plan.tile == 32) return visit(type, Constant<true>{}, Constant<32>{});
      if (plan.tensor) return visit(type, Constant<true>{}, Constant<16>{});
    }
    if constexpr (sizeof(T) == 4) {
      if (plan.tile == 32) return visit(type, Constant<false>{}, Constant<32>{});
    }
    visit(type, Constant<false>{}, Constant<16>{});
  });
}

// Writes the gradients of all weights. `reduced` and `arm_grads` are laid out as operands, the
// latter for one arm after another.
void pyramid_weight_gradients(const EspPyramid& problem, const PyramidPlan& plan,
                              const void* reduced, const void* arm_grads,
                              const EspPyramidBackward& data, Device& device);

}  // namespace mbaops::cuda
