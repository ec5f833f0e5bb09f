// The two paths of an OMRB, from one reading of the overlap convolution's output z:
//   normed[p,c]   = (z[p,c] - mean_c z[p,:]) / sqrt(var_c z[p,:] + eps) * ln_weight[c] + ln_bias[c]
//   vertical[p,c] = relu(z[p,c] * scale[c] + shift[c]) * dropout[p,c]
// `normed` is the MRB's input, and `vertical` the residual that its last product adds. `scale` and
// `shift` are BatchNorm's, from batch or running statistics.
#pragma once

#include "core/types.h"

namespace mbaops {

// Maps are dense (pixels, channels) of `dtype`, aligned only to their element size. Per-channel
// vectors are of accumulator(dtype). No extent is zero.
struct Omrb {
  DType dtype;
  int64_t pixels, channels;
  double eps;
};

struct OmrbInputs {
  const void* z;
  const void* dropout;  // a map of 0 and 1 / (1 - p); null for none
  const void* affine;   // (4, channels): ln_weight, ln_bias, scale, shift
};

struct OmrbForward {
  OmrbInputs in;
  void* normed;
  void* vertical;
};

// Each pixel's mean and variance are computed again. `scale` and `shift` count as constants in
// grad_z; autograd carries their gradients through the batch statistics.
struct OmrbBackward {
  OmrbInputs in;
  const void* grad_normed;
  const void* grad_vertical;
  void* grad_z;
  void* grad_affine;  // (4, channels)
};

void omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device);
void omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device);

}  // namespace mbaops
