#include "core/depthwise.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Convolution {
  Convolution(Call& call, const Tensor& x, const Tensor& weight, const Shape& geometry,
              bool channels_last) {
    const auto [n, c, h, w] = call.nchw(x);
    const auto [filters, one, kh, kw] = call.nchw(weight);
    call.check(x.numel() > 0, "x is empty");
    problem = {call.dtype(),
               layout_of(channels_last),
               n,
               c,
               conv_axis(call, geometry, 0, h, kh),
               conv_axis(call, geometry, 1, w, kw)};
    in = {n, c, h, w};
    out = {n, c, problem.rows.out, problem.cols.out};
    filter = {c, 1, kh, kw};
  }

  Depthwise problem;
  Shape in, out, filter;
};

Tensor depthwise_forward(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                         const Shape& geometry, bool channels_last, int64_t activation) {
  Call call("depthwise_conv2d", x);
  const Convolution conv(call, x, weight, geometry, channels_last);
  const Depthwise& p = conv.problem;
  Tensor out = call.output(conv.out, p.layout);
  mbaops::depthwise_forward(
      p,
      {call.input("x", x, conv.in, p.layout), call.input("weight", weight, conv.filter),
       call.input("bias", bias, {p.channels}), data_of(out), static_cast<Activation>(activation)},
      call);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> depthwise_backward(const Tensor& grad_out, const Tensor& x,
                                                      const Tensor& weight, const Shape& geometry,
                                                      bool channels_last, bool want_x,
                                                      bool want_parameters) {
  Call call("depthwise_conv2d", x);
  const Convolution conv(call, x, weight, geometry, channels_last);
  const Depthwise& p = conv.problem;
  Tensor grad_x = call.output_if(want_x, conv.in, p.layout);
  Tensor grad_weight = call.output_if(want_parameters, conv.filter);
  Tensor grad_bias = call.output_if(want_parameters, {p.channels});
  mbaops::depthwise_backward(p,
                             {call.input("the gradient", grad_out, conv.out, p.layout),
                              want_parameters ? call.input("x", x, conv.in, p.layout) : nullptr,
                              call.input("weight", weight, conv.filter), data_of(grad_x),
                              data_of(grad_weight), data_of(grad_bias)},
                             call);
  return {grad_x, grad_weight, grad_bias};
}

MBAOPS_KERNEL(depthwise_forward);
MBAOPS_KERNEL(depthwise_backward);

}  // namespace
}  // namespace mbaops::bindings
