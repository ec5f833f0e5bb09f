// What an MRB does between its two 1x1 convolutions:
//   out = hardswish(bias + depthwise3x3(hardswish(hidden))),  zeros outside the map.
#pragma once

#include "core/types.h"

namespace mbaops {

// Every tensor has `dtype`. Maps are dense NHWC, and aligned only to their element size; the weight
// is dense (C, 3, 3). No extent is zero.
struct MrbHidden {
  DType dtype;
  int64_t batch, height, width, channels;
};

struct MrbHiddenForward {
  const void* hidden;
  const void* weight;
  const void* bias;  // may be null
  void* out;
};

// Training saves `hidden` alone, so the backward pass computes `out` again, for the weight gradient
// of the convolution that follows.
struct MrbHiddenBackward {
  const void* grad_out;
  const void* hidden;
  const void* weight;
  const void* bias;  // may be null
  void* out;         // null where it is not wanted
  void* grad_hidden;
  void* grad_hidden_sum;  // (C), over all pixels: the gradient of the preceding convolution's bias
  void* grad_weight;
  void* grad_bias;
};

void mrb_hidden_forward(const MrbHidden& problem, const MrbHiddenForward& data, Device& device);
void mrb_hidden_backward(const MrbHidden& problem, const MrbHiddenBackward& data, Device& device);

}  // namespace mbaops
