// The two paths of an OMRB, from one reading of the overlap convolution's output z:
//   normed[p,c]   = (z[p,c] - mean_c z[p,:]) / sqrt(var_c z[p,:] + eps) * ln_weight[c] + ln_bias[c]
//   vertical[p,c] = dropout(relu(norm(z[p,c]))) + offset[c]
// `normed` is the MRB's input, and `vertical` the residual that its last product adds. `offset` is
// that product's bias, which costs nothing here in either pass.
#pragma once

#include "core/dropout.h"
#include "core/epilogue.h"

namespace mbaops {

// Maps are dense (batch, pixels, channels) of `dtype`, aligned only to their element size. On CUDA,
// z and its gradient may be NCHW instead, if a pixel has at most 1024 bytes. No extent is zero.
struct Omrb {
  DType dtype;
  Layout z_layout;
  int64_t batch, pixels, channels;
  double eps;
  Dropout dropout;
};

struct OmrbInputs {
  const void* z;
  const int64_t* seed;  // one value, on the device; null for no dropout
  Parameter ln_weight, ln_bias, offset;
  Epilogue norm;  // BatchNorm alone, with no activation
};

struct OmrbForward {
  OmrbInputs in;
  void* normed;
  void* vertical;
};

// The rows of grad_parameters.
enum OmrbParameter { kLnWeight, kLnBias, kNormWeight, kNormBias, kOffset, kOmrbParameters };

// Each pixel's mean and variance are computed again.
struct OmrbBackward {
  OmrbInputs in;
  bool batch_statistics;  // whether the norm's mean and variance are those of z
  const void* grad_normed;
  const void* grad_vertical;
  void* grad_z;
  void* grad_parameters;  // (kOmrbParameters, channels) of accumulator(dtype)
};

void omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device);
void omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device);

}  // namespace mbaops
