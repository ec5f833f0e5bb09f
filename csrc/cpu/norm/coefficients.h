// A norm's coefficients, as arrays that a kernel may still change.
#pragma once

#include <vector>

#include "cpu/common/epilogue.h"

namespace mbaops::cpu {

template <class A>
std::vector<A> upcast_or_ones(Parameter parameter, int64_t count) {
  return parameter.data ? upcast<A>(parameter, count) : std::vector<A>(count + kLanes<A>, 1);
}

// An Epilogue as act((x - mean) * scale + bias). Without prelu the slope is 1.
template <class A>
struct Coefficients {
  Coefficients(const Epilogue& transform, int64_t channels)
      : mean(upcast<A>(transform.mean, channels)),
        inverse_deviation(upcast_or_ones<A>(transform.variance, channels)),
        scale(upcast_or_ones<A>(transform.weight, channels)),
        bias(upcast<A>(transform.bias, channels)),
        slope(upcast_or_ones<A>(transform.slope, channels)),
        eps(static_cast<A>(transform.eps)) {
    if (!transform.variance.data) return;
    for (int64_t c = 0; c < channels; ++c) normalise(c, mean[c], inverse_deviation[c]);
  }

  // Sets a channel's statistics, once.
  void normalise(int64_t c, A channel_mean, A variance) {
    mean[c] = channel_mean;
    inverse_deviation[c] = 1 / std::sqrt(variance + eps);
    scale[c] *= inverse_deviation[c];
  }

  std::vector<A> mean, inverse_deviation, scale, bias, slope;
  A eps;
};

}  // namespace mbaops::cpu
