// Learned arrays, which stay in fp32 under autocast, and the per-channel tail that kernels fuse.
#pragma once

#include "core/activation.h"
#include "core/types.h"

namespace mbaops {

// A dense array that has the dtype of the op's maps, or its accumulator. Null where absent.
struct Parameter {
  const void* data;
  DType dtype;

  Parameter from(int64_t index) const {
    return {data ? static_cast<const char*>(data) + index * bytes_of(dtype) : nullptr, dtype};
  }
};

// y = act((x - mean[c]) / sqrt(variance[c] + eps) * weight[c] + bias[c]), with slope[c] for prelu.
// An absent array drops its step; mean and variance are absent together.
struct ChannelTransform {
  Parameter mean, variance, weight, bias, slope;
  double eps;
  Activation activation;

  ChannelTransform from(int64_t c) const {
    return {mean.from(c), variance.from(c), weight.from(c), bias.from(c), slope.from(c),
            eps,          activation};
  }
};

}  // namespace mbaops
