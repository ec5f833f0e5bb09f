#include "bindings/esp_pyramid.h"

namespace mbaops::bindings {
namespace {

Tensor esp_pyramid_forward(const Tensor& reduced, const std::vector<Tensor>& weights,
                           const OptionalTensor& residual, const EpilogueArguments& epilogue,
                           bool tf32) {
  Call call("esp_pyramid", reduced);
  const Pyramid pyramid(call, call.nchw(reduced), weights, tf32);
  const void* map = call.input("reduced", reduced, shape_of(reduced));
  Tensor out = call.output(pyramid.out);
  mbaops::esp_pyramid_forward(pyramid.problem,
                              {map, call.input("residual", residual, pyramid.out),
                               epilogue_of(call, epilogue, pyramid.out[1]), data_of(out)},
                              call);
  return out;
}

// Returns the gradient of the reduced map, then those of the weights.
std::vector<Tensor> esp_pyramid_backward(const Tensor& grad_out, const Tensor& reduced,
                                         const std::vector<Tensor>& weights, bool tf32) {
  Call call("esp_pyramid", reduced);
  const Pyramid pyramid(call, call.nchw(reduced), weights, tf32);
  const void* map = call.input("reduced", reduced, shape_of(reduced));
  std::vector<Tensor> grads{call.output(shape_of(reduced))};
  EspPyramidBackward data{
      call.input("the gradient", grad_out, pyramid.out), map, data_of(grads[0]), {}, {}};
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
