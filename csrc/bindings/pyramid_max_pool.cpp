#include "core/pyramid_max_pool.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

PyramidMaxPool problem_of(const Call& call, const Tensor& x, const Shape& bins) {
  const auto [n, c, h, w] = call.nchw(x);
  call.check(x.numel() > 0 && h <= INT32_MAX && !bins.empty(), "x or bins is out of range");
  PyramidMaxPool problem{call.dtype(), n * c, h, w, bins, 0, {}};
  for (int64_t count : bins) {
    call.check(count > 0 && count <= INT16_MAX, "a grid's size is out of range");
    problem.cells += count * count;
  }
  return problem;
}

// Returns the indices, then the grids.
std::vector<Tensor> pyramid_max_pool_forward(const Tensor& x, const Shape& bins) {
  Call call("pyramid_max_pool", x);
  PyramidMaxPool p = problem_of(call, x, bins);
  const auto [n, c, h, w] = call.nchw(x);
  std::vector<Tensor> outs{call.output_labels({n, c, p.cells})};
  for (int64_t count : bins) {
    p.grids.push_back(data_of(outs.emplace_back(call.output({n, c, count, count}))));
  }
  mbaops::pyramid_max_pool_forward(p, call.input("x", x, {n, c, h, w}),
                                   static_cast<int64_t*>(data_of(outs[0])), call);
  return outs;
}

// Only the shape of x is read.
Tensor pyramid_max_pool_backward(const std::vector<Tensor>& grads, const Tensor& x,
                                 const Tensor& indices, const Shape& bins) {
  Call call("pyramid_max_pool", x);
  PyramidMaxPool p = problem_of(call, x, bins);
  const auto [n, c, h, w] = call.nchw(x);
  call.check(grads.size() == bins.size(), "each grid needs a gradient");
  for (size_t i = 0; i < bins.size(); ++i) {
    p.grids.push_back(
        const_cast<void*>(call.input("a gradient", grads[i], {n, c, bins[i], bins[i]})));
  }
  Tensor grad_x = call.output({n, c, h, w});
  mbaops::pyramid_max_pool_backward(p, call.labels("indices", indices, {n, c, p.cells}),
                                    data_of(grad_x), call);
  return grad_x;
}

MBAOPS_KERNEL(pyramid_max_pool_forward);
MBAOPS_KERNEL(pyramid_max_pool_backward);

}  // namespace
}  // namespace mbaops::bindings
