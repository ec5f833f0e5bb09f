// Turns the arguments that several ops share into the structs of core/.
#pragma once

#include "bindings/binding.h"
#include "core/conv_axis.h"
#include "core/epilogue.h"

namespace mbaops::bindings {

// A learned array of this shape, in the call's dtype or that of its accumulator.
inline Parameter parameter(Call& call, const char* name, const OptionalTensor& tensor,
                           const Shape& shape) {
  const bool is_half = tensor && tensor->element_size() == 2;
  const DType dtype = is_half ? call.dtype() : accumulator(call.dtype());
  return {call.input(name, tensor, shape, Layout::nchw, dtype), dtype};
}

inline Epilogue epilogue_of(Call& call, const EpilogueArguments& given, int64_t channels) {
  const auto activation = static_cast<Activation>(given.activation);
  call.check(given.activation >= 0 && given.activation <= static_cast<int64_t>(Activation::silu),
             "the activation is unknown");
  call.check(given.mean.has_value() == given.variance.has_value(),
             "mean and variance come together");
  call.check(given.slope.has_value() == (activation == Activation::prelu),
             "a slope comes with prelu, and only then");
  const Shape shape{channels};
  return {parameter(call, "mean", given.mean, shape),
          parameter(call, "variance", given.variance, shape),
          parameter(call, "weight", given.weight, shape),
          parameter(call, "bias", given.bias, shape),
          parameter(call, "slope", given.slope, shape),
          given.eps,
          activation};
}

// Axis 0 (the rows) or 1 (the columns) of a convolution. `geometry` holds two strides, two paddings
// and two dilations. A negative padding crops the input, which only some kernels can do.
inline ConvAxis conv_axis(const Call& call, const Shape& geometry, int axis, int64_t in,
                          int64_t kernel, bool may_crop = false) {
  call.check(geometry.size() == 6, "the geometry is two strides, paddings and dilations");
  const int64_t stride = geometry[axis], padding = geometry[2 + axis];
  const int64_t dilation = geometry[4 + axis];
  call.check(std::min({kernel, stride, dilation}) > 0 && padding >= (may_crop ? INT32_MIN : 0) &&
                 std::max({kernel, stride, padding, dilation}) <= INT32_MAX,
             "the kernel size, stride, padding or dilation is out of range");
  const int64_t room = in + 2 * padding - dilation * (kernel - 1) - 1;
  call.check(room >= 0, "the kernel is larger than the padded input");
  return {in, room / stride + 1, kernel, stride, padding, dilation};
}

// The data of a dense NCHW map that an op reads and then overwrites.
inline void* overwritten(Call& call, const char* name, const Tensor& map, const Shape& shape) {
  call.check(call.input(name, map, shape) == data_of(map), "a map to overwrite is not dense");
  return data_of(map);
}

// The first of the maps that an op concatenates.
inline const Tensor& first_part(const std::vector<Tensor>& parts) {
  STD_TORCH_CHECK(!parts.empty(), "mbaops: there is no input map");
  return parts[0];
}

}  // namespace mbaops::bindings
