#include "core/esp_pyramid.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked. `weights` holds the arms' dense or pointwise
// weights, and then, where they are separable, their depthwise ones.
struct Pyramid {
  Pyramid(Call& call, const Tensor& reduced, const std::vector<Tensor>& weights, bool tf32) {
    const bool separable = weights.size() == 2 * kEspArms;
    call.check(separable || weights.size() == kEspArms, "there must be five or ten weights");
    const auto [n, c, h, w] = call.nchw(reduced);
    const int64_t first = std::get<0>(call.nchw(weights[0])), side = separable ? 1 : 3;
    call.check(reduced.numel() > 0 && first > 0, "a map is empty");
    problem = {call.dtype(), n, c, first, h, w, separable, {}, {}, tf32};
    for (int arm = 0; arm < kEspArms; ++arm) {
      problem.weights[arm] =
          parameter(call, "a weight", weights[arm], {problem.arm_channels(arm), c, side, side});
      if (separable) {
        problem.depthwise[arm] = parameter(call, "a weight", weights[kEspArms + arm], {c, 1, 3, 3});
      }
    }
    data = call.input("reduced", reduced, {n, c, h, w});
    out = {n, problem.out_channels(), h, w};
  }

  EspPyramid problem;
  const void* data;
  Shape out;
};

Tensor esp_pyramid_forward(const Tensor& reduced, const std::vector<Tensor>& weights,
                           const OptionalTensor& residual, const EpilogueArguments& epilogue,
                           bool tf32) {
  Call call("esp_pyramid", reduced);
  const Pyramid pyramid(call, reduced, weights, tf32);
  Tensor out = call.output(pyramid.out);
  mbaops::esp_pyramid_forward(pyramid.problem,
                              {pyramid.data, call.input("residual", residual, pyramid.out),
                               epilogue_of(call, epilogue, pyramid.out[1]), data_of(out)},
                              call);
  return out;
}

// Returns the gradient of the reduced map, then those of the weights.
std::vector<Tensor> esp_pyramid_backward(const Tensor& grad_out, const Tensor& reduced,
                                         const std::vector<Tensor>& weights, bool tf32) {
  Call call("esp_pyramid", reduced);
  const Pyramid pyramid(call, reduced, weights, tf32);
  std::vector<Tensor> grads{call.output(shape_of(reduced))};
  EspPyramidBackward data{
      call.input("the gradient", grad_out, pyramid.out), pyramid.data, data_of(grads[0]), {}, {}};
  for (size_t i = 0; i < weights.size(); ++i) {
    grads.push_back(call.output(shape_of(weights[i]), Layout::nchw, accumulator(call.dtype())));
    (i < kEspArms ? data.grad_weights : data.grad_depthwise)[i % kEspArms] = data_of(grads.back());
  }
  mbaops::esp_pyramid_backward(pyramid.problem, data, call);
  return grads;
}

MBAOPS_KERNEL(esp_pyramid_forward);
MBAOPS_KERNEL(esp_pyramid_backward);

}  // namespace
}  // namespace mbaops::bindings
