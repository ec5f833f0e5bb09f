// Parameters in the accumulator's type.
#pragma once

#include <vector>

#include "core/parameter.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

// The first `count` values, or `absent` each, with room to load a vector at any of them.
template <class A>
std::vector<A> widened(Parameter parameter, int64_t count, A absent = 0) {
  std::vector<A> values(count + kLanes<A>, absent);
  if (parameter.data) {
    with_storage<A>(parameter.dtype, [&]<class T>(T) {
      convert(static_cast<const T*>(parameter.data), values.data(), count);
    });
  }
  return values;
}

// A ChannelTransform as act((x - mean) * scale + bias). Without prelu the slope is 1.
template <class A>
struct Coefficients {
  Coefficients(const ChannelTransform& transform, int64_t channels)
      : mean(widened<A>(transform.mean, channels)),
        inverse_deviation(widened<A>(transform.variance, channels, 1)),
        scale(widened<A>(transform.weight, channels, 1)),
        bias(widened<A>(transform.bias, channels)),
        slope(widened<A>(transform.slope, channels, 1)),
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
