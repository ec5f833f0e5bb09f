// Depthwise 2-D convolution:
//   out[n,c,y,x] = act(bias[c] + sum_ij weight[c,i,j] * x[n,c, rows.source(y,i), cols.source(x,j)])
// with zeros outside the input.
#pragma once

#include "core/conv_axis.h"
#include "core/epilogue.h"

namespace mbaops {

// Every tensor has `dtype`. Maps are dense in `layout`, and aligned only to their element size;
// weights are dense (C, kh, kw). No extent is zero.
struct Depthwise {
  DType dtype;
  Layout layout;
  int64_t batch, channels;
  ConvAxis rows, cols;
};

struct DepthwiseForward {
  const void* x;
  const void* weight;
  const void* bias;  // may be null
  void* out;
  Activation activation;  // never prelu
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

void depthwise_forward(const Depthwise& problem, const DepthwiseForward& data, Device& device);
void depthwise_backward(const Depthwise& problem, const DepthwiseBackward& data, Device& device);

}  // namespace mbaops
