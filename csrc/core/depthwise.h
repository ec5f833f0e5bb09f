// Depthwise 2-D convolution, with zeros outside the input:
//   out[n,c,y,x] = epilogue(sum_ij weight[c,i,j] * x[n, c, rows.source(y,i), cols.source(x,j)])
#pragma once

#include "core/conv_axis.h"
#include "core/epilogue.h"

namespace mbaops {

// Maps have `dtype`, are dense in `layout`, and are aligned only to their element size. Weights are
// dense (C, kh, kw). No extent is zero.
struct Depthwise {
  DType dtype;
  Layout layout;
  int64_t batch, channels;
  ConvAxis rows, cols;
  // The type of the weights, and of the gradients of the weights and the bias. On CUDA it may be
  // float32 beside maps of a half type, which saves autocast's two casts.
  DType weight_dtype = dtype;
};

struct DepthwiseForward {
  const void* x;
  const void* weight;
  Epilogue epilogue;
  void* out;
};

// grad_x is null where it is not wanted; so are grad_weight and grad_bias, both together.
struct DepthwiseBackward {
  const void* grad_out;
  const void* x;
  const void* weight;
  void* grad_x;
  void* grad_weight;
  void* grad_bias;
};

// Each variant throws std::invalid_argument if it cannot run the problem.
using DepthwiseForwardKernel = void(const Depthwise&, const DepthwiseForward&, Device&);
using DepthwiseBackwardKernel = void(const Depthwise&, const DepthwiseBackward&, Device&);

// The CPU's variants.
DepthwiseForwardKernel depthwise_nchw_forward, depthwise_masked_forward,
    depthwise_transposed_forward, depthwise_nhwc_forward;
DepthwiseBackwardKernel depthwise_nchw_backward, depthwise_masked_backward,
    depthwise_transposed_backward, depthwise_nhwc_backward;

// CUDA's variants.
DepthwiseForwardKernel depthwise_tiled_forward, depthwise_plain_forward;
DepthwiseBackwardKernel depthwise_tiled_backward, depthwise_plain_backward;

}  // namespace mbaops
