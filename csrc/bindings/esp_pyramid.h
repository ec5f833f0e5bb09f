#pragma once

#include "bindings/arguments.h"
#include "core/esp_pyramid.h"

namespace mbaops::bindings {

// The problem for a reduced map of some shape, checked. `weights` holds the arms' dense or
// pointwise weights, and then, where they are separable, their depthwise ones.
struct Pyramid {
  Pyramid(Call& call, const std::tuple<int64_t, int64_t, int64_t, int64_t>& reduced,
          const std::vector<Tensor>& weights, bool tf32) {
    const bool separable = weights.size() == 2 * kEspArms;
    call.check(separable || weights.size() == kEspArms, "there must be five or ten weights");
    const auto [n, c, h, w] = reduced;
    const int64_t first = std::get<0>(call.nchw(weights[0])), side = separable ? 1 : 3;
    call.check(std::min({n, c, h, w, first}) > 0, "a map is empty");
    problem = {call.dtype(), n, c, first, h, w, separable, {}, {}, tf32};
    for (int arm = 0; arm < kEspArms; ++arm) {
      problem.weights[arm] =
          parameter(call, "a weight", weights[arm], {problem.arm_channels(arm), c, side, side});
      if (separable) {
        problem.depthwise[arm] = parameter(call, "a weight", weights[kEspArms + arm], {c, 1, 3, 3});
      }
    }
    out = {n, problem.out_channels(), h, w};
  }

  EspPyramid problem;
  Shape out;
};

}  // namespace mbaops::bindings
