#include "core/resize_concat.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

Tensor resize_concat_forward(const std::vector<Tensor>& grids, int64_t height, int64_t width) {
  Call call("resize_concat", first_part(grids));
  const auto [n, c, rows, columns] = call.nchw(grids[0]);
  ResizeConcat p{call.dtype(), n, c, height, width, {}};
  for (const Tensor& grid : grids) {
    call.check(grid.numel() > 0 && height > 0 && width > 0, "a grid or the map is empty");
    const auto [images, channels, h, w] = call.nchw(grid);
    const void* data = call.input("a grid", grid, {n, c, h, w}, Layout::nhwc);
    p.grids.push_back({h, w, const_cast<void*>(data)});
  }
  Tensor out = call.output({n, c * std::ssize(grids), height, width}, Layout::nhwc);
  mbaops::resize_concat_forward(p, data_of(out), call);
  return out;
}

// `sizes` holds the height and the width of each grid.
std::vector<Tensor> resize_concat_backward(const Tensor& grad, const Shape& sizes) {
  Call call("resize_concat", grad);
  const auto [n, joined, height, width] = call.nchw(grad);
  const int64_t count = std::ssize(sizes) / 2;
  call.check(count > 0 && grad.numel() > 0 && joined % count == 0, "the grids do not fit the map");
  ResizeConcat p{call.dtype(), n, joined / count, height, width, {}};
  std::vector<Tensor> grads;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t h = sizes[2 * i], w = sizes[2 * i + 1];
    call.check(h > 0 && w > 0, "a grid is empty");
    grads.push_back(call.output({n, p.channels, h, w}, Layout::nhwc));
    p.grids.push_back({h, w, data_of(grads.back())});
  }
  mbaops::resize_concat_backward(p, call.input("the gradient", grad, shape_of(grad), Layout::nhwc),
                                 call);
  return grads;
}

MBAOPS_KERNEL(resize_concat_forward);
MBAOPS_KERNEL(resize_concat_backward);

}  // namespace
}  // namespace mbaops::bindings
