#include "core/depthwise.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Convolution {
  Convolution(Call& call, const Tensor& x, const Tensor& weight, const Shape& geometry, bool nhwc) {
    const auto [n, c, h, w] = call.nchw(x);
    const auto [filters, one, kh, kw] = call.nchw(weight);
    call.check(x.numel() > 0, "x is empty");
    const ConvAxis rows = conv_axis(call, geometry, 0, h, kh);
    const ConvAxis cols = conv_axis(call, geometry, 1, w, kw);
    problem = {call.dtype(), layout_of(nhwc), n, c, rows, cols};
#ifndef MBAOPS_FOR_CPU
    if (weight.element_size() > 2) problem.weight_dtype = accumulator(problem.dtype);
#endif
    in = {n, c, h, w};
    out = {n, c, rows.out, cols.out};
    filter = {c, 1, kh, kw};
    weight_data = call.input("the filter", weight, filter, Layout::nchw, problem.weight_dtype);
  }

  Depthwise problem{};
  Shape in, out, filter;
  const void* weight_data;
};

template <DepthwiseForwardKernel Kernel>
Tensor forward(const Tensor& x, const Tensor& weight, const Shape& geometry, bool nhwc,
               const EpilogueArguments& epilogue) {
  Call call("depthwise_conv2d", x);
  const Convolution conv(call, x, weight, geometry, nhwc);
  const Depthwise& p = conv.problem;
  Tensor out = call.output(conv.out, p.layout);
  Kernel(p,
         {call.input("x", x, conv.in, p.layout), conv.weight_data,
          epilogue_of(call, epilogue, p.channels), data_of(out)},
         call);
  return out;
}

template <DepthwiseBackwardKernel Kernel>
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_out, const Tensor& x,
                                            const Tensor& weight, const Shape& geometry, bool nhwc,
                                            bool want_x, bool want_parameters) {
  Call call("depthwise_conv2d", x);
  const Convolution conv(call, x, weight, geometry, nhwc);
  const Depthwise& p = conv.problem;
  Tensor grad_x = call.output_if(want_x, conv.in, p.layout);
  Tensor grad_weight = call.output_if(want_parameters, conv.filter, Layout::nchw, p.weight_dtype);
  Tensor grad_bias = call.output_if(want_parameters, {p.channels}, Layout::nchw, p.weight_dtype);
  Kernel(p,
         {call.input("the gradient", grad_out, conv.out, p.layout),
          want_parameters ? call.input("x", x, conv.in, p.layout) : nullptr, conv.weight_data,
          data_of(grad_x), data_of(grad_weight), data_of(grad_bias)},
         call);
  return {grad_x, grad_weight, grad_bias};
}

#define MBAOPS_DEPTHWISE(name)                             \
  MBAOPS_VARIANT(name##_forward, forward<name##_forward>); \
  MBAOPS_VARIANT(name##_backward, backward<name##_backward>)

#ifdef MBAOPS_FOR_CPU
MBAOPS_DEPTHWISE(depthwise_nchw);
MBAOPS_DEPTHWISE(depthwise_masked);
MBAOPS_DEPTHWISE(depthwise_transposed);
MBAOPS_DEPTHWISE(depthwise_nhwc);
#else
MBAOPS_DEPTHWISE(depthwise_tiled);
MBAOPS_DEPTHWISE(depthwise_plain);
#endif

}  // namespace
}  // namespace mbaops::bindings
