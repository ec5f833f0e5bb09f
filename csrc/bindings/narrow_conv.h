// The binding that all variants of the narrow convolution share.
#pragma once

#include "bindings/arguments.h"
#include "core/narrow_conv.h"

namespace mbaops::bindings::narrow {

using Tensors = std::vector<Tensor>;

inline ConcatenatedMaps maps_of(Call& call, const Tensors& parts, int64_t batch) {
  const auto [n, c, h, w] = call.nchw(first_part(parts));
  ConcatenatedMaps maps{h, w, {}, {}};
  for (const Tensor& part : parts) {
    call.check(part.numel() > 0, "a map is empty");
    const int64_t channels = maps.channels.emplace_back(std::get<1>(call.nchw(part)));
    maps.data.push_back(const_cast<void*>(call.input("a map", part, {batch, channels, h, w})));
  }
  return maps;
}

inline NarrowConv problem_of(Call& call, const Tensors& parts, const Tensor& filter,
                             const Shape& geometry, bool transposed,
                             const ConcatenatedMaps& output) {
  const int64_t batch = std::get<0>(call.nchw(parts[0])), kernel = std::get<2>(call.nchw(filter));
  const int64_t stride = geometry.size() == 6 ? geometry[0] : 0, padding = stride ? geometry[2] : 0;
  call.check(geometry == Shape{stride, stride, padding, padding, 1, 1} &&
                 (stride == 1 || stride == 2) && padding >= 0 && padding < kernel && kernel <= 3,
             "the kernel size, stride, padding or dilation is out of range");
  const ConcatenatedMaps input = maps_of(call, parts, batch);
  Shape shape{output.all_channels(), input.all_channels(), kernel, kernel};
  if (transposed) std::swap(shape[0], shape[1]);
  const Parameter weight = parameter(call, "the filter", filter, shape);
  return {call.dtype(), batch, kernel, stride, padding, transposed, weight, input, output};
}

// There are no addends, or one for each map of `target`.
inline ConcatenatedMaps addends_for(Call& call, const Tensors& addends,
                                    const ConcatenatedMaps& target, int64_t batch) {
  if (addends.empty()) return {};
  ConcatenatedMaps added = maps_of(call, addends, batch);
  call.check(added.channels == target.channels && added.height == target.height &&
                 added.width == target.width,
             "the addends are not shaped like the outputs");
  return added;
}

// Returns a map of `size` for each of `channels`.
template <NarrowConvForwardKernel Kernel>
Tensors forward(const Tensors& parts, const Tensor& filter, const Shape& geometry, bool transposed,
                const Shape& size, const Shape& channels, const Tensors& addends,
                const EpilogueArguments& epilogue) {
  Call call("narrow_conv2d", first_part(parts));
  call.check(size.size() == 2 && !channels.empty() &&
                 std::min({size[0], size[1], std::ranges::min(channels)}) > 0,
             "an output is empty");
  NarrowConv p =
      problem_of(call, parts, filter, geometry, transposed, {size[0], size[1], channels, {}});
  Tensors outs;
  for (int64_t count : channels) {
    outs.push_back(call.output({p.batch, count, size[0], size[1]}));
    p.output.data.push_back(data_of(outs.back()));
  }
  Kernel(p,
         {addends_for(call, addends, p.output, p.batch),
          epilogue_of(call, epilogue, p.output.all_channels())},
         call);
  return outs;
}

// Returns the gradient of the filter, then those of the maps.
template <NarrowConvBackwardKernel Kernel>
Tensors backward(const Tensors& grad, const Tensors& parts, const Tensor& filter,
                 const Shape& geometry, bool transposed, const Tensors& addends, bool want_filter,
                 bool want_parts) {
  Call call("narrow_conv2d", first_part(parts));
  const NarrowConv p = problem_of(call, parts, filter, geometry, transposed,
                                  maps_of(call, grad, std::get<0>(call.nchw(parts[0]))));
  Tensors grads{call.output_if(want_filter, shape_of(filter), Layout::nchw, accumulator(p.dtype))};
  ConcatenatedMaps grad_input{p.input.height, p.input.width, p.input.channels, {}};
  for (const Tensor& part : parts) {
    grads.push_back(call.output_if(want_parts, shape_of(part)));
    if (want_parts) grad_input.data.push_back(data_of(grads.back()));
  }
  Kernel(p, {grad_input, addends_for(call, addends, p.input, p.batch), data_of(grads[0]), {}},
         call);
  return grads;
}

}  // namespace mbaops::bindings::narrow
