#include "bindings/esp_pyramid.h"

namespace mbaops::bindings {
namespace {

template <EspPyramidForwardKernel Kernel>
Tensor forward(const Tensor& reduced, const std::vector<Tensor>& weights,
               const OptionalTensor& residual, const EpilogueArguments& epilogue, bool tf32) {
  Call call("esp_pyramid", reduced);
  const Pyramid pyramid(call, call.nchw(reduced), weights, tf32);
  const void* map = call.input("reduced", reduced, shape_of(reduced));
  Tensor out = call.output(pyramid.out);
  Kernel(pyramid.problem,
         {map, call.input("residual", residual, pyramid.out),
          epilogue_of(call, epilogue, pyramid.out[1]), data_of(out)},
         call);
  return out;
}

// Returns the gradient of the reduced map, then those of the weights.
template <EspPyramidBackwardKernel Kernel>
std::vector<Tensor> backward(const Tensor& grad_out, const Tensor& reduced,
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
  Kernel(pyramid.problem, data, call);
  return grads;
}

MBAOPS_VARIANT(esp_pyramid_forward, forward<esp_pyramid_forward>);
MBAOPS_VARIANT(esp_pyramid_backward, backward<esp_pyramid_backward>);
#ifdef MBAOPS_FOR_CPU
MBAOPS_VARIANT(esp_pyramid_winograd_forward, forward<esp_pyramid_winograd_forward>);
MBAOPS_VARIANT(esp_pyramid_winograd_backward, backward<esp_pyramid_winograd_backward>);
#endif

}  // namespace
}  // namespace mbaops::bindings
