// Turns a BatchNorm's buffers into the RunningStatistics that a kernel updates.
#pragma once

#include "bindings/arguments.h"
#include "core/running_statistics.h"

namespace mbaops::bindings {

// `values` is the number of values that the batch has in each channel.
inline RunningStatistics running_statistics_of(Call& call, const EpilogueArguments& given,
                                               const OptionalTensor& batches, double momentum,
                                               int64_t channels, int64_t values) {
  call.check(given.mean && given.variance, "the running statistics are missing");
  const Parameter mean = parameter(call, "mean", given.mean, {channels});
  const void* variance =
      call.input("variance", given.variance, {channels}, Layout::nchw, mean.dtype);
  call.check(mean.data == data_of(*given.mean) && variance == data_of(*given.variance),
             "the running statistics are not dense");
  if (batches) {
    call.check(batches->numel() == 1, "num_batches_tracked is not one number");
    call.labels("num_batches_tracked", *batches, shape_of(*batches));
  }
  return {data_of(*given.mean),
          data_of(*given.variance),
          mean.dtype,
          batches ? static_cast<int64_t*>(data_of(*batches)) : nullptr,
          momentum,
          static_cast<double>(values) / static_cast<double>(values - 1)};
}

}  // namespace mbaops::bindings
