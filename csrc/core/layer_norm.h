// LayerNorm of `groups` sets of channels that lie side by side, as a joined projection leaves them:
//   out[g] = (z - mean_c z) / sqrt(var_c z + eps) * weight[g] + bias[g],  z = x[:, g] + shift[g]
#pragma once

#include <vector>

#include "core/epilogue.h"

namespace mbaops {

// x is (rows, groups, channels), and each output is (rows, channels). No extent is zero. The three
// parameters are (groups, channels) and have one dtype. `shift` may be absent.
struct LayerNorm {
  static constexpr int64_t kMostGroups = 8, kMostRowBytes = 4096;

  DType dtype;
  int64_t rows, groups, channels;
  double eps;
  const void* x;
  Parameter weight, bias, shift;
};

struct LayerNormGradients {
  void *x, *weight, *bias, *shift;
};

void layer_norm_forward(const LayerNorm& problem, const std::vector<void*>& outs, Device& device);
void layer_norm_backward(const LayerNorm& problem, const std::vector<const void*>& grad_outs,
                         const LayerNormGradients& grads, Device& device);

}  // namespace mbaops
