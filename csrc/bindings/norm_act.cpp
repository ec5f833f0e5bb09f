#include "core/norm_act.h"

#include "bindings/running_statistics.h"

namespace mbaops::bindings {
namespace {

// The maps that both passes concatenate, checked.
struct Parts {
  Parts(Call& call, const std::vector<Tensor>& parts, const OptionalTensor& residual_map, bool nhwc,
        bool batch_statistics) {
    const auto [n, c, h, w] = call.nchw(parts[0]);
    const Layout layout = layout_of(nhwc);
    out = {n, 0, h, w};
    for (const Tensor& part : parts) {
      call.check(part.numel() > 0, "a map is empty");
      const int64_t channels = std::get<1>(call.nchw(part));
      data.push_back(call.input("a map", part, {n, channels, h, w}, layout));
      starts.push_back(out[1]);
      out[1] += channels;
    }
    starts.push_back(out[1]);
    call.check(!residual_map || parts.size() == 1, "a residual needs a single map");
    residual = call.input("residual", residual_map, out, layout);
    whole = {call.dtype(), layout, n, out[1], h * w, out[1], batch_statistics};
  }

  NormAct problem(size_t i) const {
    NormAct part = whole;
    part.channels = starts[i + 1] - starts[i];
    return part;
  }
  // Returns where part i starts in the concatenated map, in bytes.
  int64_t map_offset(size_t i) const {
    return starts[i] * (whole.layout == Layout::nchw ? whole.pixels : 1) * bytes_of(whole.dtype);
  }
  // Returns part i's entries of a per-channel output, or null where that is not wanted.
  void* entries(const Tensor& vector, size_t i) const {
    char* first = static_cast<char*>(data_of(vector));
    return first ? first + starts[i] * bytes_of(accumulator(whole.dtype)) : nullptr;
  }

  RunningStatistics running(Call& call, const EpilogueArguments& arguments,
                            const OptionalTensor& batches, double momentum) const {
    return running_statistics_of(call, arguments, batches, momentum, out[1],
                                 whole.batch * whole.pixels);
  }

  NormAct whole;
  Shape out, starts;
  std::vector<const void*> data;
  const void* residual;
};

// The output, and the batch's mean and variance.
using Outputs = std::tuple<Tensor, Tensor, Tensor>;

Outputs forward(Call& call, const Parts& parts, const EpilogueArguments& arguments,
                const RunningStatistics& running, bool want_out = true) {
  const int64_t channels = parts.out[1];
  Epilogue epilogue = epilogue_of(call, arguments, channels);
  if (parts.whole.batch_statistics) epilogue.mean = epilogue.variance = {};
  Tensor out = call.output_if(want_out, parts.out, parts.whole.layout);
  const auto statistic = [&] {
    return call.output_if(parts.whole.batch_statistics, {channels}, Layout::nchw,
                          accumulator(call.dtype()));
  };
  const Tensor batch_mean = statistic(), batch_variance = statistic();
  std::vector<NormActMap<NormActForward>> maps;
  for (size_t i = 0; i < parts.data.size(); ++i) {
    const int64_t first = parts.starts[i];
    maps.push_back(
        {parts.problem(i),
         {parts.data[i], parts.residual, epilogue.from(first),
          static_cast<char*>(data_of(out)) + parts.map_offset(i), parts.entries(batch_mean, i),
          parts.entries(batch_variance, i), running.from(first)}});
  }
  mbaops::norm_act_forward(maps, call);
  return {out, batch_mean, batch_variance};
}

Outputs norm_act_forward(const std::vector<Tensor>& maps, const OptionalTensor& residual,
                         const EpilogueArguments& arguments, bool batch_statistics, bool nhwc) {
  Call call("norm_act", first_part(maps));
  return forward(call, Parts(call, maps, residual, nhwc, batch_statistics), arguments, {});
}

// Normalises by the batch's statistics, and moves the epilogue's toward them.
Outputs norm_act_tracking(const std::vector<Tensor>& maps, const OptionalTensor& residual,
                          const EpilogueArguments& arguments, const OptionalTensor& batches,
                          double momentum, bool nhwc) {
  Call call("norm_act", first_part(maps));
  const Parts parts(call, maps, residual, nhwc, true);
  return forward(call, parts, arguments, parts.running(call, arguments, batches, momentum));
}

// Returns only the batch's statistics. It moves the epilogue's toward them, if it has any.
std::tuple<Tensor, Tensor> norm_act_statistics(const Tensor& x, const EpilogueArguments& arguments,
                                               const OptionalTensor& batches, double momentum,
                                               bool nhwc) {
  Call call("norm_act", x);
  const Parts parts(call, {x}, {}, nhwc, true);
  const auto running =
      arguments.mean ? parts.running(call, arguments, batches, momentum) : RunningStatistics{};
  const auto [_, mean, variance] = forward(call, parts, {}, running, false);
  return {mean, variance};
}

// The backward pass of a concatenation hands on slices of its gradient, which the kernels can read
// in place. If `grad` is such a slice, this returns the channels of the whole, and otherwise 0.
int64_t channels_around(const Tensor& grad, const Tensor& like, const Shape& shape, Layout layout) {
  if (shape_of(grad) != shape || grad.scalar_type() != like.scalar_type() ||
      !(grad.device() == like.device()))
    return 0;
  const auto strides = grad.strides();
  const int64_t width = shape[3], pixels = shape[2] * width;
  const bool nhwc = layout == Layout::nhwc;
  const int64_t wide = nhwc ? strides[3] : strides[0] / pixels;
  const Shape expected =
      nhwc ? Shape{pixels * wide, 1, width * wide, wide} : Shape{pixels * wide, pixels, width, 1};
  return wide > shape[1] && std::equal(expected.begin(), expected.end(), strides.begin()) ? wide
                                                                                          : 0;
}

// Returns the gradients of the weight, bias, slope and residual, then those of the maps.
std::vector<Tensor> norm_act_backward(const Tensor& grad_out, const std::vector<Tensor>& maps,
                                      const OptionalTensor& residual,
                                      const EpilogueArguments& arguments, bool batch_statistics,
                                      bool nhwc, bool want_parameters) {
  Call call("norm_act", first_part(maps));
  Parts parts(call, maps, residual, nhwc, batch_statistics);
  const int64_t channels = parts.out[1];
  const Layout layout = parts.whole.layout;
  call.check(arguments.mean || !batch_statistics, "the batch's statistics are missing");
  const Epilogue epilogue = epilogue_of(call, arguments, channels);
  const int64_t wide = channels_around(grad_out, maps[0], parts.out, layout);
  if (wide) parts.whole.out_channels = wide;
  const auto* grad = static_cast<const char*>(
      wide ? grad_out.const_data_ptr() : call.input("the gradient", grad_out, parts.out, layout));
  call.check(grad, "a tensor has no storage");
  std::vector<Tensor> grads;
  for (int i = 0; i < 3; ++i) {
    grads.push_back(call.output_if(want_parameters, {channels}, layout, accumulator(call.dtype())));
  }
  grads.push_back(call.output_if(residual.has_value(), parts.out, layout));
  std::vector<NormActMap<NormActBackward>> each;
  for (size_t i = 0; i < maps.size(); ++i) {
    grads.push_back(call.output(shape_of(maps[i]), layout));
    each.push_back(
        {parts.problem(i),
         {grad + parts.map_offset(i), parts.data[i], parts.residual, epilogue.from(parts.starts[i]),
          data_of(grads.back()), data_of(grads[3]), parts.entries(grads[0], i),
          parts.entries(grads[1], i), parts.entries(grads[2], i)}});
  }
  mbaops::norm_act_backward(each, call);
  return grads;
}

// Turns `grad` into the gradient of the NCHW map x, and returns those of the weight, bias and
// slope.
std::tuple<Tensor, Tensor, Tensor> norm_act_backward_in_place(const Tensor& grad, const Tensor& x,
                                                              const EpilogueArguments& arguments,
                                                              bool batch_statistics) {
  Call call("norm_act", x);
  call.check(x.is_cpu(), "only the CPU works in place");
  const Parts parts(call, {x}, {}, false, batch_statistics);
  const int64_t channels = parts.out[1];
  call.check(arguments.mean || !batch_statistics, "the batch's statistics are missing");
  void* data = overwritten(call, "the gradient", grad, parts.out);
  auto sums = [&] { return call.output({channels}, Layout::nchw, accumulator(call.dtype())); };
  const Tensor weight = sums(), bias = sums(), slope = sums();
  mbaops::norm_act_backward({{parts.whole,
                              {data, parts.data[0], nullptr, epilogue_of(call, arguments, channels),
                               data, nullptr, data_of(weight), data_of(bias), data_of(slope)}}},
                            call);
  return {weight, bias, slope};
}

MBAOPS_KERNEL(norm_act_forward);
MBAOPS_KERNEL(norm_act_tracking);
MBAOPS_KERNEL(norm_act_statistics);
MBAOPS_KERNEL(norm_act_backward);
MBAOPS_KERNEL(norm_act_backward_in_place);

}  // namespace
}  // namespace mbaops::bindings
