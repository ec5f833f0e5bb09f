// BatchNorm, an optional residual and an activation:
//   out = act((x - mean[c]) / sqrt(variance[c] + eps) * weight[c] + bias[c] + residual)
#pragma once

#include <vector>

#include "core/epilogue.h"
#include "core/running_statistics.h"

namespace mbaops {

// x, the residual and their gradients are dense (batch, channels, pixels) maps in `layout`. `out`
// and its gradient point at `channels` consecutive channels of such a map with `out_channels`,
// which fuses a concat. Maps have `dtype`, and are aligned only to their element size. No extent is
// zero.
struct NormAct {
  DType dtype;
  Layout layout;
  int64_t batch, channels, pixels, out_channels;
  // Whether mean and variance are those of x, and so depend on it.
  bool batch_statistics;
};

// With batch_statistics the kernel writes the mean and the biased variance, in accumulator(dtype),
// normalises by them, and updates `running`. The epilogue has none then, and `out` may be null.
// Otherwise both pointers are null.
struct NormActForward {
  const void* x;
  const void* residual;  // may be null
  Epilogue epilogue;
  void* out;
  void* batch_mean;
  void* batch_variance;
  RunningStatistics running;
};

// The epilogue holds the statistics that the forward pass used. The gradients of the weight, bias
// and slope have accumulator(dtype), and are null all together or written all three, even where the
// epilogue lacks the array (grad_slope is then zero).
struct NormActBackward {
  const void* grad_out;
  const void* x;
  const void* residual;  // may be null
  Epilogue epilogue;
  void* grad_x;         // on the CPU, may be grad_out
  void* grad_residual;  // may be null
  void* grad_weight;
  void* grad_bias;
  void* grad_slope;
};

// One of the maps that a call concatenates. Their problems differ only in `channels`.
template <class Data>
struct NormActMap {
  NormAct problem;
  Data data;
};

void norm_act_forward(const std::vector<NormActMap<NormActForward>>& maps, Device& device);
void norm_act_backward(const std::vector<NormActMap<NormActBackward>>& maps, Device& device);

}  // namespace mbaops
