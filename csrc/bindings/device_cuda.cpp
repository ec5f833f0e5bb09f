#define USE_CUDA  // declares the CUDA part of torch's C interface
#include "bindings/binding.h"

namespace mbaops::bindings {

// torch and this library each have a CUDA runtime of their own. Both take the current device from
// the driver's current context, which torch's guard sets.
DeviceScope enter_device(const Tensor& tensor) {
  const int32_t index = tensor.get_device_index();
  CUDAGuardHandle guard = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(index, &guard));
  DeviceScope scope{{guard, aoti_torch_delete_cuda_guard}};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &scope.stream));
  return scope;
}

}  // namespace mbaops::bindings
