// Up to three poolings of a whole NHWC map to one value for each image and channel, in this order:
// its mean, its maximum, and sum(weight * adaptive_avg_pool(x, the weight's size)).
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// No extent is zero. A weight, if there is one, is (weight_height, weight_width, channels).
struct GlobalPools {
  static constexpr int64_t kMostOthers = 8;

  DType dtype;
  int64_t batch, channels, height, width, weight_height, weight_width;
  bool mean, max;
  const void *x, *weight;

  MBAOPS_HOST_DEVICE int count() const { return mean + max + (weight != nullptr); }
};

// `pooled` is (count, batch, channels). `ties` is (batch, channels) in the accumulator's type, and
// says how many pixels equal the maximum. They share its gradient equally, as with torch.amax.
void global_pools_forward(const GlobalPools& problem, void* pooled, void* ties, Device& device);

struct GlobalPoolsBackward {
  const void *grad_pooled, *pooled, *ties;
  std::vector<const void*> others;  // further gradients of x, which grad_x includes
  void *grad_x, *grad_weight;       // either may be null
};

void global_pools_backward(const GlobalPools& problem, const GlobalPoolsBackward& data,
                           Device& device);

}  // namespace mbaops
