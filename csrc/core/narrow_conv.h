// A dense convolution for few channels, with zeros outside the input:
//   out[n,o,y,x] = sum_cij weight[o,c,i,j] * in[n, c, y * stride + i - padding,
//                                                     x * stride + j - padding]
// Its transpose is both its input gradient and ConvTranspose2d.
#pragma once

#include <numeric>
#include <vector>

#include "core/epilogue.h"

namespace mbaops {

// Dense NCHW maps that stand for their concatenation over channels, which is never built.
struct ConcatenatedMaps {
  int64_t height, width;
  std::vector<int64_t> channels;
  std::vector<void*> data;

  int64_t all_channels() const { return std::reduce(channels.begin(), channels.end()); }
};

// Maps have `dtype`, and are aligned only to their element size. The kernel size is at most 3, the
// stride 1 or 2, and the padding below the kernel size. No extent is zero; the two maps may have
// any sizes. The weight is dense (out, in, k, k), or (in, out, k, k) if transposed.
struct NarrowConv {
  DType dtype;
  int64_t batch, kernel, stride, padding;
  bool transposed;
  Parameter weight;
  ConcatenatedMaps input, output;

  bool is_pointwise() const {
    return kernel == 1 && stride == 1 && input.height == output.height &&
           input.width == output.width;
  }

  // Returns the transpose, which maps the output's gradient to that of the input.
  NarrowConv reversed() const {
    return {dtype, batch, kernel, stride, padding, !transposed, weight, output, input};
  }
};

// The kernel writes output = epilogue(convolution + addends). The addends are shaped like the
// output, or have no maps.
struct NarrowConvForward {
  ConcatenatedMaps addends;
  Epilogue epilogue;
};

// The kernel reads both of the problem's maps; `output` holds the output's gradient.
struct NarrowConvBackward {
  ConcatenatedMaps grad_input;  // has no maps where it is not wanted
  ConcatenatedMaps addends;     // to grad_input, as above; for a 1x1 they may be grad_input itself
  void* grad_weight;            // has accumulator(dtype); null where it is not wanted
  // A 1x1 at stride 1 that is not transposed may read its input through an epilogue. grad_input is
  // then the gradient of the epilogue's result.
  Epilogue input_epilogue;
};

using NarrowConvForwardKernel = void(const NarrowConv&, const NarrowConvForward&, Device&);
using NarrowConvBackwardKernel = void(const NarrowConv&, const NarrowConvBackward&, Device&);

// The Winograd variant takes a 3x3 at stride 1 and padding 1 that accumulates in float, and throws
// std::invalid_argument otherwise.
NarrowConvForwardKernel narrow_conv_forward, narrow_conv_winograd_forward;
NarrowConvBackwardKernel narrow_conv_backward, narrow_conv_winograd_backward;

// A GPU of sm_80 or later has these instead. They round float32 operands to TF32 and refuse
// float64. They take a 1x1, a 2x2 at stride 2, or a 3x3 with padding 1, at most eight maps on each
// side, addends only for a 1x1, and no input epilogue.
NarrowConvForwardKernel narrow_conv_mma_forward;
NarrowConvBackwardKernel narrow_conv_mma_backward;

}  // namespace mbaops
