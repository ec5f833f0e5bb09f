#include "core/pyramid_avg_pool.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

PyramidAvgPool problem_of(Call& call, const Shape& shape, const Shape& windows) {
  call.check(shape.size() == 4 && !windows.empty(), "the map or the windows have the wrong shape");
  for (int64_t size : shape) call.check(size > 0, "the map is empty");
  for (int64_t size : windows)
    call.check(size > 0 && size <= INT32_MAX, "a window is out of range");
  return {call.dtype(), shape[0], shape[1], shape[2], shape[3], windows};
}

Shape grid_shape(const PyramidAvgPool& p, int64_t window) {
  return {p.batch, p.channels, ceil_div(p.height, window), ceil_div(p.width, window)};
}

std::vector<Tensor> pyramid_avg_pool_forward(const Tensor& x, const Shape& windows) {
  Call call("pyramid_avg_pool", x);
  const Shape shape = shape_of(x);
  const PyramidAvgPool p = problem_of(call, shape, windows);
  std::vector<Tensor> grids;
  std::vector<void*> data;
  for (int64_t window : windows) {
    grids.push_back(call.output(grid_shape(p, window), Layout::nhwc));
    data.push_back(data_of(grids.back()));
  }
  mbaops::pyramid_avg_pool_forward(p, call.input("x", x, shape, Layout::nhwc), data, call);
  return grids;
}

Tensor pyramid_avg_pool_backward(const std::vector<Tensor>& grads, const Shape& shape,
                                 const Shape& windows) {
  Call call("pyramid_avg_pool", first_part(grads));
  const PyramidAvgPool p = problem_of(call, shape, windows);
  call.check(grads.size() == windows.size(), "each window needs a gradient");
  std::vector<const void*> data;
  for (size_t i = 0; i < grads.size(); ++i) {
    data.push_back(call.input("a gradient", grads[i], grid_shape(p, windows[i]), Layout::nhwc));
  }
  Tensor grad_x = call.output(shape, Layout::nhwc);
  mbaops::pyramid_avg_pool_backward(p, data, data_of(grad_x), call);
  return grad_x;
}

MBAOPS_KERNEL(pyramid_avg_pool_forward);
MBAOPS_KERNEL(pyramid_avg_pool_backward);

}  // namespace
}  // namespace mbaops::bindings
