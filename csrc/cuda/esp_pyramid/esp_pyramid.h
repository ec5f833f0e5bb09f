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

// The scratch memory of one pass, and what a launch needs to fill it.
struct Preparation {
  // Without an epilogue this is the backward pass, whose weights are transposed and flipped.
  Preparation(const EspPyramid& problem, const Epilogue* epilogue, Device& device);

  EspPyramid problem;
  PyramidPlan plan;
  bool backward;
  Divisor depth, rows;  // of the weights' matrices
  int weight_count;     // a multiple of 256
  Epilogue epilogue{};
  void *reduced, *weights, *arm_grads = nullptr, *coefficients = nullptr;
};

template <class T, bool kTensor, int N>
__device__ __forceinline__ Pack<Operand<T, kTensor>, N> to_operands(Pack<Acc<T>, N> values) {
  if constexpr (kTensor && std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = round_to_tf32(values[i]);
  }
  return downcast<Operand<T, kTensor>>(values);
}

// Returns where a (tile, tile) matrix of weights keeps entry k of row r. For the tensor cores, the
// matrix is a series of mma fragments, with k in the order in which the lanes load the pixels.
template <class U, bool kTensor>
__device__ __forceinline__ int weight_position(int tile, int r, int k) {
  if constexpr (kTensor) {
    constexpr int kPerWord = 4 / sizeof(U);
    const int pair = k / kPerWord / 2;
    const bool short_loads = tile * sizeof(U) == 32;  // one pair of words for each lane, not two
    const int t = short_loads ? pair : pair / 2 % 4,
              product = short_loads ? 0 : pair / 8 * 2 + pair % 2;
    const int lane = (product * (tile / 16) + r / 16) * kWarpSize + r % 8 * 4 + t;
    return (lane * 4 + k / kPerWord % 2 * 2 + r / 8 % 2) * kPerWord + k % kPerWord;
  } else {
    return r * tile + k;
  }
}

// Lays out one entry of the weights, which become (row tiles, arms, depth tiles, taps) matrices,
// and one channel of the epilogue.
template <class T, bool kTensor>
__device__ __forceinline__ void lay_out_weights(const Preparation& job, int index) {
  const EspPyramid& p = job.problem;
  int rest = index;
  const int k = job.depth.peel(rest), row = job.rows.peel(rest), arm = rest / 9;
  const int64_t out = job.backward ? k : row, in = job.backward ? row : k;
  const int tap = job.backward ? 8 - rest % 9 : rest % 9;
  Pack<Acc<T>, 1> weight{};
  if (out < p.arm_channels(arm) && in < p.channels) {
    const int64_t pair = out * p.channels + in;
    weight[0] = read<T>(p.weights[arm], p.separable ? pair : pair * 9 + tap) *
                read<T>(p.depthwise[arm], in * 9 + tap, 1);
  }
  using U = Operand<T, kTensor>;
  const int tile = job.plan.tile, r = row & (tile - 1), in_tile = k & (tile - 1);
  const int position = ((row - r) * kEspArms + arm * tile) * job.depth * 9 +
                       ((k - in_tile) * 9 + rest % 9 * tile) * tile +
                       weight_position<U, kTensor>(tile, r, in_tile);
  store(static_cast<U*>(job.weights) + position, to_operands<T, kTensor>(weight)[0]);
  if (job.coefficients && index < p.out_channels()) {
    scatter(static_cast<Acc<T>*>(job.coefficients) + 4 * index, 1, 4,
            bit_cast<Pack<Acc<T>, 4>>(read<T>(job.epilogue, index)));
  }
}

// Launches the products of all five arms, once the operands are laid out.
void pyramid_products(const Preparation& job, const void* residual, void* out, Device& device);

// Writes the gradients of all weights. `reduced` and `arm_grads` are laid out as operands, the
// latter for one arm after another.
void pyramid_weight_gradients(const EspPyramid& problem, const PyramidPlan& plan,
                              const void* reduced, const void* arm_grads,
                              const EspPyramidBackward& data, Device& device);

}  // namespace mbaops::cuda
