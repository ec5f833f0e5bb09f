// The whole MobileNetV2 residual block (MRB) in one kernel, so that its hidden maps exist only in
// tiles. Each of its three convolutions is followed by an epilogue:
//   out = project(w_project depthwise(w_depthwise * expand(w_expand x)), residual)
// where * is a depthwise 3x3 convolution with a padding of 1. The backward pass is
// mrb_hidden_backward between plain matrix products.
#pragma once

#include "core/gemm.h"

namespace mbaops {

// Maps and weights have `dtype`: f32 on the CPU, f16 or bf16 on CUDA. Maps are dense NHWC, and
// aligned only to their element size. No extent is zero.
struct Mrb {
  DType dtype;
  int64_t batch, height, width;
  int64_t in_channels, hidden_channels, out_channels;
  Microkernel microkernel;  // matters only on the CPU
};

struct MrbForward {
  const void* x;
  const void* w_expand;     // (hidden, in)
  const void* w_depthwise;  // (hidden, 3, 3)
  const void* w_project;    // (out, hidden)
  // What pack_weight made of the two 1x1 weights. Either may be null, and both are on CUDA.
  const float *packed_expand, *packed_project;
  Epilogue expand, depthwise, project;
  const void* residual;  // may be null
  void* out;
  void* hidden;  // the first map before its activation, for training; may be null, as it is on CUDA
};

void mrb_forward(const Mrb& problem, const MrbForward& data, Device& device);

}  // namespace mbaops
