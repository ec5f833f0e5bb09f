#include "core/depthwise.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Convolution {
  Convolution(Call& call, const Tensor& x, const Tensor& weight, const Shape& geometry,
              bool channels_last) {
    call.check(geometry.size() == 6, "the geometry is two strides, paddings and dilations");
    const auto [n, c, h, w] = call.nchw(x);
    const auto [filters, one, kh, kw] = call.nchw(weight);
    auto axis = [&](int64_t in, int64_t kernel, int dim) {
      const int64_t stride = geometry[dim], padding = geometry[2 + dim];
      const int64_t dilation = geometry[4 + dim];
      call.check(stride > 0 && padding >= 0 && dilation > 0 && kernel > 0 &&
                     (stride | padding | dilation | kernel) <= INT32_MAX,
                 "the kernel size, stride, padding or dilation is out of range");
      const int64_t room = in + 2 * padding - dilation * (kernel - 1) - 1;
      call.check(room >= 0, "the kernel is larger than the padded input");
      return ConvAxis{in, room / stride + 1, kernel, stride, padding, dilation};
    };
    call.check(x.numel() > 0, "x is empty");
    problem = {call.dtype(), layout_of(channels_last), n, c, axis(h, kh, 0), axis(w, kw, 1)};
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
