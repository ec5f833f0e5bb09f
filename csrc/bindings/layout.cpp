#include "core/layout.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

Tensor change_layout(const Tensor& x, bool nhwc) {
  Call call("change_layout", x);
  const auto [n, c, h, w] = call.nchw(x);
  call.check(x.numel() > 0, "x is empty");
  const float* from = floats(call, "x", x, shape_of(x), layout_of(!nhwc));
  Tensor out = call.output(shape_of(x), layout_of(nhwc));
  const int64_t rows = nhwc ? c : h * w, cols = nhwc ? h * w : c;
  transpose_images({n, rows, cols, from, floats_of(out)}, call);
  return out;
}

MBAOPS_KERNEL(change_layout);

}  // namespace
}  // namespace mbaops::bindings
