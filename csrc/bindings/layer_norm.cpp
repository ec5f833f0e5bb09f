#include "core/layer_norm.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

LayerNorm problem_of(Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const OptionalTensor& shift, double eps, int64_t groups) {
  const Shape shape = shape_of(x);
  call.check(shape.size() > 1 && x.numel() > 0 && groups > 0 && groups <= LayerNorm::kMostGroups &&
                 shape.back() % groups == 0,
             "x is empty, or does not split into the groups");
  const int64_t width = shape.back();
  const LayerNorm p{call.dtype(),
                    x.numel() / width,
                    groups,
                    width / groups,
                    eps,
                    call.input("x", x, shape),
                    parameter(call, "weight", weight, {width}),
                    parameter(call, "bias", bias, {width}),
                    parameter(call, "shift", shift, {width})};
  call.check(p.channels * bytes_of(p.dtype) <= LayerNorm::kMostRowBytes, "a row is too long");
  call.check(p.bias.dtype == p.weight.dtype && (!shift || p.shift.dtype == p.weight.dtype),
             "the parameters differ in dtype");
  return p;
}

Shape shape_of_group(const Tensor& x, const LayerNorm& p) {
  Shape shape = shape_of(x);
  shape.back() = p.channels;
  return shape;
}

std::vector<Tensor> layer_norm_forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                       const OptionalTensor& shift, double eps, int64_t groups) {
  Call call("layer_norm", x);
  const LayerNorm p = problem_of(call, x, weight, bias, shift, eps, groups);
  std::vector<Tensor> outs;
  std::vector<void*> data;
  for (int64_t group = 0; group < groups; ++group) {
    data.push_back(data_of(outs.emplace_back(call.output(shape_of_group(x, p)))));
  }
  mbaops::layer_norm_forward(p, data, call);
  return outs;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> layer_norm_backward(
    const std::vector<Tensor>& grad_outs, const Tensor& x, const Tensor& weight, const Tensor& bias,
    const OptionalTensor& shift, double eps) {
  Call call("layer_norm", x);
  const LayerNorm p = problem_of(call, x, weight, bias, shift, eps, std::ssize(grad_outs));
  std::vector<const void*> data;
  for (const Tensor& grad : grad_outs) {
    data.push_back(call.input("a gradient", grad, shape_of_group(x, p)));
  }
  const auto vector = [&](bool wanted) {
    return call.output_if(wanted, shape_of(weight), Layout::nchw, p.weight.dtype);
  };
  Tensor of_x = call.output(shape_of(x)), of_weight = vector(true), of_bias = vector(true),
         of_shift = vector(shift.has_value());
  mbaops::layer_norm_backward(
      p, data, {data_of(of_x), data_of(of_weight), data_of(of_bias), data_of(of_shift)}, call);
  return {of_x, of_weight, of_bias, of_shift};
}

MBAOPS_KERNEL(layer_norm_forward);
MBAOPS_KERNEL(layer_norm_backward);

}  // namespace
}  // namespace mbaops::bindings
