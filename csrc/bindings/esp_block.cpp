#include "bindings/esp_pyramid.h"
#include "bindings/narrow_conv.h"

namespace mbaops::bindings {
namespace {

// A filter that is a 3x3 has stride 2.
Tensor esp_block(const Tensor& x, const Tensor& filter, const std::vector<Tensor>& weights,
                 bool residual, const EpilogueArguments& epilogue) {
  Call call("esp_block", x);
  const auto [n, c, h, w] = call.nchw(x);
  const auto [channels, ins, kernel, columns] = call.nchw(filter);
  call.check(kernel == 1 || kernel == 3, "the filter must be a 1x1 or a 3x3");
  const int64_t padding = kernel / 2, stride = 1 + padding;
  const int64_t height = ceil_div(h, stride), width = ceil_div(w, stride);
  const Pyramid pyramid(call, {n, channels, height, width}, weights, true);
  const NarrowConv reduce =
      narrow::problem_of(call, {x}, filter, {stride, stride, padding, padding, 1, 1}, false,
                         {height, width, {channels}, {nullptr}});
  call.check(!residual || pyramid.out == shape_of(x), "x is not shaped like the output");
  Tensor out = call.output(pyramid.out);
  mbaops::esp_block(reduce, pyramid.problem,
                    {nullptr, residual ? reduce.input.data[0] : nullptr,
                     epilogue_of(call, epilogue, pyramid.out[1]), data_of(out)},
                    call);
  return out;
}

MBAOPS_KERNEL(esp_block);

}  // namespace
}  // namespace mbaops::bindings
