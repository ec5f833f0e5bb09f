// The whole MobileNetV2 residual block (MRB) in one kernel, so that its hidden maps exist only in
// tiles. Each of its three convolutions is followed by an epilogue:
//   out = project(w_project depthwise(w_depthwise * expand(w_expand x)), residual)
// where * is a depthwise 3x3 convolution with a padding of 1. The backward pass is
// mrb_hidden_backward between plain matrix products.
#pragma once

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

// The CPU's kernel takes f32 and NHWC.
struct MrbForward {
  const void* x;
  const void* w_expand;     // (hidden, in)
  const void* w_depthwise;  // (hidden, 3, 3)
  const void* w_project;    // (out, hidden)
  // What pack_weight made of the two 1x1 weights. Either may be null.
  const float *packed_expand, *packed_project;
  Epilogue expand, depthwise, project;
  const void* residual;  // may be null
  void* out;
  void* hidden;  // the first map before its activation, for training; may be null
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
