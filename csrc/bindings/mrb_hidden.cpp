#include "core/mrb_hidden.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

constexpr Layout kNhwc = Layout::nhwc;

MrbHidden problem_of(const Call& call, const Tensor& hidden) {
  const auto [n, c, h, w] = call.nchw(hidden);
  call.check(hidden.numel() > 0, "the hidden map is empty");
  return {call.dtype(), n, h, w, c};
}

Tensor mrb_hidden_forward(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias) {
  Call call("mrb", hidden);
  const MrbHidden p = problem_of(call, hidden);
  const Shape map = shape_of(hidden);
  Tensor out = call.output(map, kNhwc);
  mbaops::mrb_hidden_forward(p,
                             {call.input("the hidden map", hidden, map, kNhwc),
                              call.input("w_depthwise", weight, {p.channels, 1, 3, 3}),
                              call.input("b_depthwise", bias, {p.channels}), data_of(out)},
                             call);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> mrb_hidden_backward(const Tensor& grad_out,
                                                                       const Tensor& hidden,
                                                                       const Tensor& weight,
                                                                       const OptionalTensor& bias,
                                                                       bool want_out) {
  Call call("mrb", hidden);
  const MrbHidden p = problem_of(call, hidden);
  const Shape map = shape_of(hidden), filter{p.channels, 1, 3, 3}, vector{p.channels};
  Tensor out = call.output_if(want_out, map, kNhwc);
  Tensor grad_hidden = call.output(map, kNhwc), grad_hidden_sum = call.output(vector);
  Tensor grad_weight = call.output(filter), grad_bias = call.output(vector);
  mbaops::mrb_hidden_backward(
      p,
      {call.input("the gradient", grad_out, map, kNhwc),
       call.input("the hidden map", hidden, map, kNhwc), call.input("w_depthwise", weight, filter),
       call.input("b_depthwise", bias, vector), data_of(out), data_of(grad_hidden),
       data_of(grad_hidden_sum), data_of(grad_weight), data_of(grad_bias)},
      call);
  return {out, grad_hidden, grad_hidden_sum, grad_weight, grad_bias};
}

MBAOPS_KERNEL(mrb_hidden_forward);
MBAOPS_KERNEL(mrb_hidden_backward);

}  // namespace
}  // namespace mbaops::bindings
