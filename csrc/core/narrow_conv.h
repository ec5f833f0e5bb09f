// A dense convolution for few channels, between a fine map and a coarse one:
//   coarse[n,o,y,x] = sum_cij weight[o,c,i,j] * fine[n,c, y*stride + i - padding, x*stride + j -
//   padding]
// with zeros outside the fine map; its transpose; and its weight gradient. The transpose is both
// the input gradient and ConvTranspose2d. Only the CPU has this op: on a GPU cuDNN does the work.
#pragma once

#include <vector>

#include "core/epilogue.h"

namespace mbaops {

// The concatenation over channels of dense NCHW maps, which is never built.
struct Maps {
  int64_t height, width;
  std::vector<int64_t> channels;
  std::vector<void*> data;
};

// Maps have `dtype`, and are aligned only to their element size. The kernel is at most 3, the
// stride 1 or 2, and the padding below the kernel. No extent is zero; the two maps may have any
// sizes.
struct NarrowConv {
  DType dtype;
  int64_t batch, kernel, stride, padding;
  Maps fine, coarse;

  bool is_pointwise() const {
    return kernel == 1 && stride == 1 && fine.height == coarse.height && fine.width == coarse.width;
  }
};

// The weight is dense (coarse channels, fine channels, kernel, kernel). The transform, whose
// activation is none or prelu, applies to the map that is written: `fine` if transposed. Before
// it, `addends` are added: maps shaped like those written, or none at all.
void narrow_conv_forward(const NarrowConv& problem, bool transposed, Parameter weight,
                         const Maps& addends, const Epilogue& transform, Device& device);

// Both of the problem's maps are read: the input, and the output's gradient.
struct NarrowConvBackward {
  Parameter weight;
  // For a 1x1 at stride 1 that is not transposed: what turns the stored map into the input. Its
  // activation is none or prelu. The gradient is that of the input.
  Epilogue input_transform;
  Maps grad_input;    // without maps where it is not wanted
  Maps addends;       // added to grad_input; shaped like it, or without maps. A 1x1's may be it
  void* grad_weight;  // has accumulator(dtype); null where it is not wanted
};

void narrow_conv_backward(const NarrowConv& problem, bool transposed,
                          const NarrowConvBackward& data, Device& device);

}  // namespace mbaops
