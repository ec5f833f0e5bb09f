// The whole MobileNetV2 residual block (MRB) in one kernel, so that its hidden maps exist only in
// tiles. Each of its three convolutions is followed by an epilogue:
//   out = project(w_project depthwise(w_depthwise * expand(w_expand x)), residual)
// where * is a depthwise 3x3 convolution with a padding of 1. The backward pass is
// mrb_hidden_backward between plain matrix products.
//
// The CPU's kernel also runs the inverted residual blocks of other networks: with other filters,
// without the expansion, or with squeeze-and-excitation before the projection.
#pragma once

#include "core/conv_axis.h"
#include "core/gemm.h"

namespace mbaops {

// Maps and weights have `dtype`. Maps are dense, and aligned only to their element size. No extent
// is zero.
struct Mrb {
  DType dtype;
  int64_t batch, height, width;
  int64_t in_channels, hidden_channels, out_channels;
  Microkernel microkernel;  // matters only on the CPU
};

// Squeeze-and-excitation multiplies each channel of a map by
//   sigmoid(b_excite + w_excite squeeze(w_squeeze mean(map))).
struct Gate {
  Weights w_squeeze, w_excite;
  Epilogue squeeze;
  Parameter b_excite;
  bool hard;  // whether the sigmoid is a Hardsigmoid
};

// The CPU's kernel takes f32 and NHWC. A weight that is absent has a depth of 0.
struct MrbForward {
  const float* x;
  // The filter has 3 or 5 taps along each axis, and at most half of its extent lies in the padding.
  // The stride is 1, or 2 without dilation.
  ConvAxis rows, cols;
  Weights w_expand;          // may be absent
  const float* w_depthwise;  // (hidden, rows.kernel, cols.kernel)
  Weights w_project;
  Epilogue expand, depthwise, project;
  Gate gate;              // may be absent
  const float* residual;  // may be null
  float* out;
  // The first map before its activation, for training with a filter that keeps the size. It may be
  // null.
  float* hidden;
};

// The GPU's kernel runs on tensor cores, and has the MRB's own biases and Hardswishes:
//   hidden = b_expand + w_expand layer_norm(x)
//   out = shortcut(residual) + b_project + w_project mrb_hidden(hidden)
// With x as the residual, that is all of an OMRB after its overlap convolution. x and `out` have at
// most 256 channels of a half type.
//
// Without w_expand, x is that product itself: an NHWC map of any number of channels. The dtype may
// then be f32, which is multiplied as TF32.
struct MrbMma {
  const void *x, *w_expand, *w_depthwise, *w_project;
  const void *b_expand, *b_depthwise;  // either may be null
  Parameter b_project;
  Parameter ln_weight, ln_bias;  // without them there is no LayerNorm
  float ln_eps;
  const void* residual;  // may be null
  Epilogue shortcut;     // a norm and a ReLU, or else empty
  void* out;
  Layout x_layout, residual_layout, out_layout;
};

void mrb_forward(const Mrb& problem, const MrbForward& data, Device& device);
void mrb_mma_forward(const Mrb& problem, const MrbMma& data, Device& device);

}  // namespace mbaops
