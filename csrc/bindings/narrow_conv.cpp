#include "bindings/narrow_conv.h"

namespace mbaops::bindings {
namespace {

using namespace narrow;

// For a 1x1 convolution of epilogue(x), adds the gradient of epilogue(x) to `total`, and returns
// that of the filter.
Tensor narrow_conv_backward_in_place(const Tensor& total, const Tensor& grad, const Tensor& x,
                                     const Tensor& filter, const EpilogueArguments& epilogue) {
  Call call("narrow_conv2d", x);
  const NarrowConv p = problem_of(call, {x}, filter, {1, 1, 0, 0, 1, 1}, false,
                                  maps_of(call, {grad}, std::get<0>(call.nchw(x))));
  call.check(p.is_pointwise(), "the filter is not a 1x1, or the gradient is not of the map's size");
  ConcatenatedMaps sums = p.input;
  sums.data[0] = overwritten(call, "the total", total, shape_of(x));
  Tensor grad_filter = call.output(shape_of(filter), Layout::nchw, accumulator(p.dtype));
  narrow_conv_backward(
      p, {sums, sums, data_of(grad_filter), epilogue_of(call, epilogue, sums.channels[0])}, call);
  return grad_filter;
}

MBAOPS_VARIANT(narrow_conv_forward, forward<narrow_conv_forward>);
MBAOPS_VARIANT(narrow_conv_backward, backward<narrow_conv_backward>);
MBAOPS_VARIANT(narrow_conv_winograd_forward, forward<narrow_conv_winograd_forward>);
MBAOPS_VARIANT(narrow_conv_winograd_backward, backward<narrow_conv_winograd_backward>);
MBAOPS_KERNEL(narrow_conv_backward_in_place);

}  // namespace
}  // namespace mbaops::bindings
