// Typed access to the tensors of the kernels that exist in fp32 on the CPU alone.
#pragma once

#include "bindings/binding.h"

namespace mbaops::bindings {

inline const float* floats(Call& call, const char* name, const std::optional<Tensor>& tensor,
                           const Shape& shape, Layout layout = Layout::nchw) {
  return static_cast<const float*>(call.input(name, tensor, shape, layout, DType::f32));
}

// The data of a tensor that a kernel reads through its own strides.
inline const float* strided_floats(const Call& call, const Tensor& tensor, int64_t dimensions) {
  call.check(tensor.is_cpu() && tensor.scalar_type() == torch::headeronly::ScalarType::Float &&
                 tensor.dim() == dimensions && tensor.numel() > 0 && tensor.const_data_ptr(),
             "an operand is empty, or has the wrong shape, dtype or device");
  return static_cast<const float*>(tensor.const_data_ptr());
}

inline float* floats_of(const Tensor& output) { return static_cast<float*>(data_of(output)); }

}  // namespace mbaops::bindings
