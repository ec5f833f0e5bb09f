// The update of core/running_statistics.h on the GPU.
#pragma once

#include "core/running_statistics.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

// Exactly one thread of a launch calls this for each channel, with the batch's mean and biased
// variance. No other thread may read the running statistics. T is the type of the op's maps.
template <class T>
__device__ __forceinline__ void track(const RunningStatistics& running, int64_t channel,
                                      Acc<T> mean, Acc<T> variance) {
  using A = Acc<T>;
  if (!running.mean) return;
  const bool counts = running.batches && channel == 0;
  const int64_t batches = load(running.batches, counts);
  const auto update = [&]<class Stored>(Stored) {
    Stored* means = static_cast<Stored*>(running.mean) + channel;
    Stored* variances = static_cast<Stored*>(running.variance) + channel;
    const A step = running.momentum, old_mean = upcast(load(means));
    const A old_variance = upcast(load(variances));
    store(means, downcast<Stored>((1 - step) * old_mean + step * mean));
    store(variances,
          downcast<Stored>((1 - step) * old_variance + step * (variance * A(running.unbias))));
  };
  sizeof(T) == 2 && running.dtype != DType::f32 ? update(T{}) : update(A{});
  store(running.batches, batches + 1, counts);
}

}  // namespace mbaops::cuda
