#include "core/global_pools.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

// The weight is (1, C, kH, kW).
GlobalPools problem_of(Call& call, const Tensor& x, const OptionalTensor& weight, bool mean,
                       bool max) {
  const auto [n, c, h, w] = call.nchw(x);
  const auto [one, channels, rows, cols] = call.nchw(weight.value_or(x));
  call.check(x.numel() > 0 && rows > 0 && cols > 0, "x or the weight is empty");
  call.check(mean || max || weight, "no pooling is asked for");
  return {call.dtype(),
          n,
          c,
          h,
          w,
          rows,
          cols,
          mean,
          max,
          call.input("x", x, {n, c, h, w}, Layout::nhwc),
          call.input("weight", weight, {1, c, rows, cols}, Layout::nhwc)};
}

std::tuple<Tensor, Tensor> global_pools_forward(const Tensor& x, const OptionalTensor& weight,
                                                bool mean, bool max) {
  Call call("global_pools", x);
  const GlobalPools p = problem_of(call, x, weight, mean, max);
  Tensor pooled = call.output({p.count(), p.batch, p.channels});
  Tensor ties = call.output({p.batch, p.channels}, Layout::nchw, accumulator(p.dtype));
  mbaops::global_pools_forward(p, data_of(pooled), data_of(ties), call);
  return {pooled, ties};
}

std::tuple<Tensor, Tensor> global_pools_backward(const Tensor& grad,
                                                 const std::vector<Tensor>& others, const Tensor& x,
                                                 const OptionalTensor& weight, const Tensor& pooled,
                                                 const Tensor& ties, bool mean, bool max,
                                                 bool want_x, bool want_weight) {
  Call call("global_pools", x);
  const GlobalPools p = problem_of(call, x, weight, mean, max);
  call.check(std::ssize(others) <= GlobalPools::kMostOthers, "there are too many gradients");
  const Shape shape{p.count(), p.batch, p.channels};
  Tensor grad_x = call.output_if(want_x, shape_of(x), Layout::nhwc);
  Tensor grad_weight = call.output_if(
      want_weight && weight, {1, p.channels, p.weight_height, p.weight_width}, Layout::nhwc);
  GlobalPoolsBackward data{
      call.input("the gradient", grad, shape),
      call.input("pooled", pooled, shape),
      call.input("ties", ties, {p.batch, p.channels}, Layout::nchw, accumulator(p.dtype)),
      {},
      data_of(grad_x),
      data_of(grad_weight)};
  for (const Tensor& other : others) {
    data.others.push_back(call.input("a gradient of x", other, shape_of(x), Layout::nhwc));
  }
  mbaops::global_pools_backward(p, data, call);
  return {grad_x, grad_weight};
}

MBAOPS_KERNEL(global_pools_forward);
MBAOPS_KERNEL(global_pools_backward);

}  // namespace
}  // namespace mbaops::bindings
