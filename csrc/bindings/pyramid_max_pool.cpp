#include "core/pyramid_max_pool.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

Tensor pyramid_argmax(const Tensor& x, const Shape& bins) {
  Call call("pyramid_max_pool", x);
  const auto [n, c, h, w] = call.nchw(x);
  call.check(x.numel() > 0 && h <= INT32_MAX && !bins.empty(), "x or bins is out of range");
  int64_t windows = 0;
  for (int64_t count : bins) {
    call.check(count > 0 && count <= INT16_MAX, "a grid's size is out of range");
    windows += count * count;
  }
  Tensor indices = call.output_labels({n, c, windows});
  mbaops::pyramid_argmax({call.dtype(), n * c, h, w, bins}, call.input("x", x, {n, c, h, w}),
                         static_cast<int64_t*>(data_of(indices)), call);
  return indices;
}

MBAOPS_KERNEL(pyramid_argmax);

}  // namespace
}  // namespace mbaops::bindings
