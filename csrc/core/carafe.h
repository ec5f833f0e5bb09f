// CARAFE, with k = kernel, s = scale, r = k / 2 and g the group of channel c:
//   out[n,c,Y,X] = sum_ij masks[n, g*k*k + i*k + j, Y, X] * x[n, c, Y/s + i - r, X/s + j - r]
// with zeros outside x. x is (N, C, H, W), out is (N, C, sH, sW), masks are (N, G*k*k, sH, sW).
//
// With `from_logits` the second operand is (N, G*k*k*s*s, H, W), and the mask of tap t at (Y, X) is
// the softmax over t of logits[n, (g*k*k + t)*s*s + (Y%s)*s + X%s, Y/s, X/s].
#pragma once

#include "core/types.h"

namespace mbaops {

// Every tensor has `dtype`, is dense and is aligned only to its element size. The masks and their
// gradient are in `mask_layout`, all else in `layout`. No extent is zero, and the kernel is odd.
struct Carafe {
  DType dtype;
  Layout layout, mask_layout;
  bool from_logits;
  int64_t batch, channels, height, width;
  int64_t kernel, groups, scale;
};

struct CarafeForward {
  const void* x;
  const void* masks;
  void* out;
};

// A gradient that is not wanted is null.
struct CarafeBackward {
  const void* grad_out;
  const void* x;
  const void* masks;
  void* grad_x;
  void* grad_masks;
};

void carafe_forward(const Carafe& problem, const CarafeForward& data, Device& device);
void carafe_backward(const Carafe& problem, const CarafeBackward& data, Device& device);

}  // namespace mbaops
