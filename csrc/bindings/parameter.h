// Tensors to the structs of core/parameter.h.
#pragma once

#include "bindings/binding.h"
#include "core/parameter.h"

namespace mbaops::bindings {

using OptionalTensor = std::optional<Tensor>;

inline Parameter parameter(Call& call, const char* name, const OptionalTensor& tensor,
                           const Shape& shape) {
  const bool narrow = tensor && static_cast<int64_t>(tensor->element_size()) == 2;
  const DType dtype = narrow ? call.dtype() : accumulator(call.dtype());
  return {call.input(name, tensor, shape, Layout::nchw, dtype), dtype};
}

inline ChannelTransform channel_transform(Call& call, int64_t channels, const OptionalTensor& mean,
                                          const OptionalTensor& variance,
                                          const OptionalTensor& weight, const OptionalTensor& bias,
                                          const OptionalTensor& slope, double eps,
                                          int64_t activation) {
  call.check(mean.has_value() == variance.has_value(), "mean and variance come together");
  call.check(slope.has_value() == (activation == static_cast<int64_t>(Activation::prelu)),
             "a slope comes with prelu, and only then");
  return {parameter(call, "mean", mean, {channels}),
          parameter(call, "variance", variance, {channels}),
          parameter(call, "weight", weight, {channels}),
          parameter(call, "bias", bias, {channels}),
          parameter(call, "slope", slope, {channels}),
          eps,
          static_cast<Activation>(activation)};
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
