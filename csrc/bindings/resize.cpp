#include "core/resize.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

Tensor resize_with(Call& call, int64_t taps, const Tensor& x, int64_t height, int64_t width,
                   bool align_corners, bool transposed) {
  const auto [n, c, h, w] = call.nchw(x);
  call.check(x.numel() > 0 && height > 0 && width > 0, "a map is empty");
  call.check(transposed || c % (taps * taps) == 0, "the taps do not divide the channels");
  const int64_t channels = transposed ? c : c / (taps * taps);
  const float* from = floats(call, "x", x, shape_of(x), Layout::nhwc);
  Tensor out =
      call.output({n, transposed ? c * taps * taps : channels, height, width}, Layout::nhwc);
  auto axis = [&](int64_t given, int64_t wanted) {
    return ResizeAxis{transposed ? wanted : given, transposed ? given : wanted, align_corners};
  };
  mbaops::resize(
      {n, channels, taps, axis(h, height), axis(w, width), transposed, from, floats_of(out)}, call);
  return out;
}

Tensor resize(const Tensor& x, int64_t height, int64_t width, bool align_corners, bool transposed) {
  Call call("resize", x);
  return resize_with(call, 1, x, height, width, align_corners, transposed);
}

Tensor resize_taps(const Tensor& x, int64_t height, int64_t width, bool align_corners,
                   bool transposed) {
  Call call("resize_taps", x);
  return resize_with(call, 3, x, height, width, align_corners, transposed);
}

MBAOPS_KERNEL(resize);
MBAOPS_KERNEL(resize_taps);

}  // namespace
}  // namespace mbaops::bindings
