// The whole MRB in one kernel, so that the hidden tensor exists only in tiles:
//   hidden = b_expand + w_expand x
//   out = residual + b_project + w_project hardswish(b_depthwise + depthwise3x3(hardswish(hidden)))
// The backward pass is mrb_hidden_backward between plain matrix products.
#pragma once

#include "core/types.h"

namespace mbaops {

// Every tensor has `dtype`: f32 on the CPU, f16 or bf16 on CUDA. Maps are dense NHWC, and aligned
// only to their element size. No extent is zero.
struct Mrb {
  DType dtype;
  int64_t batch, height, width;
  int64_t in_channels, hidden_channels, out_channels;
};

// The biases and the residual may be null.
struct MrbForward {
  const void* x;
  const void* w_expand;  // (hidden, in)
  const void* b_expand;
  const void* w_depthwise;  // (hidden, 3, 3)
  const void* b_depthwise;
  const void* w_project;  // (out, hidden)
  const void* b_project;
  const void* residual;
  void* out;
  void* hidden;  // the map that training saves; null in inference, and always on CUDA
};

void mrb_forward(const Mrb& problem, const MrbForward& data, Device& device);

}  // namespace mbaops
