// Typed access to the tensors of the kernels that exist only in fp32 on the CPU.
#pragma once

#include "bindings/arguments.h"
#include "core/dense_conv.h"

namespace mbaops::bindings {

inline const float* floats(Call& call, const char* name, const OptionalTensor& tensor,
                           const Shape& shape, Layout layout = Layout::nchw) {
  return static_cast<const float*>(call.input(name, tensor, shape, layout, DType::f32));
}

inline float* floats_of(const Tensor& output) { return static_cast<float*>(data_of(output)); }

// The data of a tensor that a kernel reads through its own strides.
inline const float* strided_floats(Call& call, const Tensor& tensor, int64_t dimensions) {
  call.check(tensor.is_cpu() && tensor.scalar_type() == torch::headeronly::ScalarType::Float &&
                 tensor.dim() == dimensions && tensor.numel() > 0 && tensor.const_data_ptr(),
             "an operand is empty, or has the wrong shape, dtype or device");
  call.tensor_bytes += tensor.numel() * sizeof(float);
  return static_cast<const float*>(tensor.const_data_ptr());
}

// The data of what pack_weight made of a filter, or null where it is absent.
inline const float* packed_floats(Call& call, const OptionalTensor& packed,
                                  const DenseFilter& filter) {
  if (!packed) return nullptr;
  const int64_t size = packed_weight_size(filter);
  call.check(packed->numel() == size, "the packed weight is for another filter or instruction set");
  return floats(call, "the packed weight", packed, {size});
}

}  // namespace mbaops::bindings
