#include "core/narrow_conv.h"

#include <numeric>

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

int64_t total(const Shape& channels) {
  return std::accumulate(channels.begin(), channels.end(), int64_t{0});
}

Maps inputs(Call& call, const std::vector<Tensor>& parts, int64_t batch) {
  const auto [n, c, h, w] = call.nchw(first_part(parts));
  Maps maps{h, w, {}, {}};
  for (const Tensor& part : parts) {
    call.check(part.numel() > 0, "a map is empty");
    maps.channels.push_back(std::get<1>(call.nchw(part)));
    maps.data.push_back(
        const_cast<void*>(call.input("a map", part, {batch, maps.channels.back(), h, w})));
  }
  return maps;
}

// `geometry` is the kernel size, stride and padding.
NarrowConv problem_of(Call& call, const Tensor& first, const Shape& geometry) {
  call.check(geometry.size() == 3 && geometry[0] <= 3 && (geometry[1] == 1 || geometry[1] == 2) &&
                 geometry[2] >= 0 && geometry[2] < geometry[0],
             "the kernel size, stride or padding is out of range");
  return {
      call.dtype(), std::get<0>(call.nchw(first)), geometry[0], geometry[1], geometry[2], {}, {}};
}

Shape weight_shape(const NarrowConv& p) {
  return {total(p.coarse.channels), total(p.fine.channels), p.kernel, p.kernel};
}

// No maps, or one for each of `target`.
Maps addends_for(Call& call, const std::vector<Tensor>& addends, const Maps& target,
                 int64_t batch) {
  if (addends.empty()) return {};
  Maps added = inputs(call, addends, batch);
  call.check(added.channels == target.channels && added.height == target.height &&
                 added.width == target.width,
             "the addends are not shaped like the outputs");
  return added;
}

// Returns a map of `size` for each of `channels`.
std::vector<Tensor> narrow_conv_forward(const std::vector<Tensor>& parts, const Tensor& filter,
                                        const Shape& geometry, bool transposed, const Shape& size,
                                        const Shape& channels, const std::vector<Tensor>& addends,
                                        const EpilogueArguments& epilogue) {
  Call call("narrow_conv2d", first_part(parts));
  NarrowConv p = problem_of(call, parts[0], geometry);
  (transposed ? p.coarse : p.fine) = inputs(call, parts, p.batch);
  call.check(size.size() == 2 && size[0] > 0 && size[1] > 0 && !channels.empty(),
             "the output is empty");
  Maps& target = (transposed ? p.fine : p.coarse) = {size[0], size[1], channels, {}};
  std::vector<Tensor> outs;
  for (int64_t count : channels) {
    call.check(count > 0, "an output is empty");
    target.data.push_back(
        data_of(outs.emplace_back(call.output({p.batch, count, size[0], size[1]}))));
  }
  mbaops::narrow_conv_forward(p, transposed, parameter(call, "the filter", filter, weight_shape(p)),
                              addends_for(call, addends, target, p.batch),
                              epilogue_of(call, epilogue, total(channels)), call);
  return outs;
}

// Returns the gradient of the filter, then those of the maps.
std::vector<Tensor> narrow_conv_backward(const std::vector<Tensor>& grad,
                                         const std::vector<Tensor>& parts, const Tensor& filter,
                                         const Shape& geometry, bool transposed,
                                         const std::vector<Tensor>& addends, bool want_filter,
                                         bool want_parts) {
  Call call("narrow_conv2d", first_part(parts));
  NarrowConv p = problem_of(call, parts[0], geometry);
  const Maps& input = (transposed ? p.coarse : p.fine) = inputs(call, parts, p.batch);
  (transposed ? p.fine : p.coarse) = inputs(call, grad, p.batch);
  std::vector<Tensor> grads{
      call.output_if(want_filter, weight_shape(p), Layout::nchw, accumulator(p.dtype))};
  NarrowConvBackward data{parameter(call, "the filter", filter, weight_shape(p)),
                          {},
                          {input.height, input.width, input.channels, {}},
                          addends_for(call, addends, input, p.batch),
                          data_of(grads[0])};
  for (const Tensor& part : parts) {
    grads.push_back(call.output_if(want_parts, shape_of(part)));
    if (want_parts) data.grad_input.data.push_back(data_of(grads.back()));
  }
  mbaops::narrow_conv_backward(p, transposed, data, call);
  return grads;
}

// For a 1x1 of tail(x): adds the gradient of tail(x) to `total`, and returns that of the filter.
Tensor narrow_conv_backward_in_place(const Tensor& total, const Tensor& grad, const Tensor& x,
                                     const Tensor& filter, const EpilogueArguments& epilogue) {
  Call call("narrow_conv2d", x);
  NarrowConv p = problem_of(call, x, {1, 1, 0});
  p.fine = inputs(call, {x}, p.batch);
  p.coarse = inputs(call, {grad}, p.batch);
  call.check(p.is_pointwise(), "the gradient is not of the map's size");
  Maps sums = p.fine;
  sums.data[0] = overwritten(call, "the total", total, shape_of(x));
  Tensor grad_filter = call.output(weight_shape(p), Layout::nchw, accumulator(p.dtype));
  mbaops::narrow_conv_backward(
      p, false,
      {parameter(call, "the filter", filter, weight_shape(p)),
       epilogue_of(call, epilogue, sums.channels[0]), sums, sums, data_of(grad_filter)},
      call);
  return grad_filter;
}

MBAOPS_KERNEL(narrow_conv_forward);
MBAOPS_KERNEL(narrow_conv_backward);
MBAOPS_KERNEL(narrow_conv_backward_in_place);

}  // namespace
}  // namespace mbaops::bindings
