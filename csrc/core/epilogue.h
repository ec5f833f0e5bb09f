// The epilogue: the per-channel steps that a kernel applies to a finished sum before storing it.
//   y = act((sum - mean[c]) / sqrt(variance[c] + eps) * weight[c] + bias[c] + residual)
// The residual is a map shaped like the output, so it travels with a kernel's other maps.
#pragma once

#include "core/types.h"

namespace mbaops {

// mbaops/reference/activation.py holds the same numbers.
enum class Activation { none, relu, relu6, prelu, hardswish, silu };

// A dense, learned array, which is null where it is absent. It has the dtype of the op's maps or
// that of their accumulator, because parameters stay in fp32 under autocast.
struct Parameter {
  const void* data;
  DType dtype;

  Parameter from(int64_t index) const {
    return {data ? static_cast<const char*>(data) + index * bytes_of(dtype) : nullptr, dtype};
  }
};

// An absent array drops its step, so Epilogue{} changes nothing. The mean and the variance come
// together, and the slope comes with prelu.
struct Epilogue {
  Parameter mean, variance, weight, bias, slope;
  double eps;
  Activation activation;

  // The epilogue of the channels from c on.
  Epilogue from(int64_t c) const {
    return {mean.from(c), variance.from(c), weight.from(c), bias.from(c), slope.from(c),
            eps,          activation};
  }
};

}  // namespace mbaops
