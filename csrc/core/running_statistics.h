// What a BatchNorm remembers of a batch in training:
//   mean     = (1 - momentum) * mean     + momentum * batch_mean
//   variance = (1 - momentum) * variance + momentum * batch_variance * unbias
//   batches += 1
#pragma once

#include "core/types.h"

namespace mbaops {

// The mean and the variance are dense, and null together. Their dtype is that of the op's maps or
// that of their accumulator. `batches` may be null too, so RunningStatistics{} changes nothing.
struct RunningStatistics {
  void *mean, *variance;
  DType dtype;
  int64_t* batches;
  double momentum;
  double unbias;  // n / (n - 1), for n values in each channel

  // The statistics of the channels from c on. Only those that hold channel 0 count the batch.
  RunningStatistics from(int64_t c) const {
    const auto moved = [&](void* array) -> void* {
      return array ? static_cast<char*>(array) + c * bytes_of(dtype) : nullptr;
    };
    return {moved(mean), moved(variance), dtype, c == 0 ? batches : nullptr, momentum, unbias};
  }
};

}  // namespace mbaops
