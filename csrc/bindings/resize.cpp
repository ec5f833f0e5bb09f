#include "core/resize.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

Tensor resize(const Tensor& x, int64_t height, int64_t width, bool align_corners, bool transposed) {
  Call call("resize", x);
  const auto [n, c, h, w] = call.nchw(x);
  call.check(x.numel() > 0 && height > 0 && width > 0, "a map is empty");
  const float* from = floats(call, "x", x, shape_of(x), Layout::nhwc);
  Tensor out = call.output({n, c, height, width}, Layout::nhwc);
  auto axis = [&](int64_t given, int64_t wanted) {
    return ResizeAxis{transposed ? wanted : given, transposed ? given : wanted, align_corners};
  };
  mbaops::resize({n, c, axis(h, height), axis(w, width), transposed, from, floats_of(out)}, call);
  return out;
}

MBAOPS_KERNEL(resize);

}  // namespace
}  // namespace mbaops::bindings
