#include "core/omrb.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

constexpr Layout kNhwc = Layout::nhwc;

// Checks the arguments that both passes share. `nhwc` is the layout of z and of its gradient.
std::pair<Omrb, OmrbInputs> paths_of(Call& call, const Tensor& z, const OptionalTensor& seed,
                                     const Tensor& ln_weight, const OptionalTensor& ln_bias,
                                     const OptionalTensor& offset, const EpilogueArguments& norm,
                                     double eps, double dropout, bool nhwc) {
  const auto [n, c, h, w] = call.nchw(z);
  call.check(z.numel() > 0, "the map is empty");
  call.check(dropout >= 0 && dropout <= 1, "dropout must be from 0 to 1");
  return {{call.dtype(), layout_of(nhwc), n, h * w, c, eps, Dropout(dropout, c)},
          {call.input("the map", z, {n, c, h, w}, layout_of(nhwc)),
           seed ? call.labels("the seed", *seed, {1}) : nullptr,
           parameter(call, "ln_weight", ln_weight, {c}), parameter(call, "ln_bias", ln_bias, {c}),
           parameter(call, "offset", offset, {c}), epilogue_of(call, norm, c)}};
}

std::tuple<Tensor, Tensor> omrb_forward(const Tensor& z, const OptionalTensor& seed,
                                        const Tensor& ln_weight, const Tensor& ln_bias,
                                        const OptionalTensor& offset, const EpilogueArguments& norm,
                                        double eps, double dropout, bool nhwc) {
  Call call("omrb", z);
  const auto [problem, inputs] =
      paths_of(call, z, seed, ln_weight, ln_bias, offset, norm, eps, dropout, nhwc);
  Tensor normed = call.output(shape_of(z), kNhwc), vertical = call.output(shape_of(z), kNhwc);
  mbaops::omrb_forward(problem, {inputs, data_of(normed), data_of(vertical)}, call);
  return {normed, vertical};
}

std::tuple<Tensor, Tensor> omrb_backward(const Tensor& grad_normed, const Tensor& grad_vertical,
                                         const Tensor& z, const OptionalTensor& seed,
                                         const Tensor& ln_weight, const EpilogueArguments& norm,
                                         double eps, double dropout, bool nhwc,
                                         bool batch_statistics) {
  Call call("omrb", z);
  const auto [problem, inputs] =
      paths_of(call, z, seed, ln_weight, {}, {}, norm, eps, dropout, nhwc);
  const Shape map = shape_of(z);
  Tensor grad_z = call.output(map, problem.z_layout);
  Tensor grad_parameters =
      call.output({kOmrbParameters, problem.channels}, Layout::nchw, accumulator(call.dtype()));
  mbaops::omrb_backward(
      problem,
      {inputs, batch_statistics, call.input("a gradient", grad_normed, map, kNhwc),
       call.input("a gradient", grad_vertical, map, kNhwc), data_of(grad_z),
       data_of(grad_parameters)},
      call);
  return {grad_z, grad_parameters};
}

MBAOPS_KERNEL(omrb_forward);
MBAOPS_KERNEL(omrb_backward);

}  // namespace
}  // namespace mbaops::bindings
