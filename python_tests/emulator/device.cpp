// Tells the emulator which memory a kernel may touch: the tensors whose data the running op's
// binding has asked torch for. The linker's --wrap sends those requests through here.
#include "bindings/binding.h"
#include "emulator.h"

namespace mbaops::bindings {

DeviceScope enter_device(const Tensor&) {
  emulator::forget_buffers();
  return {};
}

}  // namespace mbaops::bindings

namespace {

AOTITorchError declare_data(AtenTensorHandle tensor, void** data) {
  int64_t rank, *sizes, *strides;
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, data));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  int64_t span = 1;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0) return AOTI_TORCH_SUCCESS;
    span += (sizes[axis] - 1) * strides[axis];
  }
  emulator::declare_buffer(*data, span * aoti_torch_dtype_element_size(dtype));
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

extern "C" AOTITorchError __wrap_torch_get_mutable_data_ptr(AtenTensorHandle tensor, void** data) {
  return declare_data(tensor, data);
}

extern "C" AOTITorchError __wrap_torch_get_const_data_ptr(AtenTensorHandle tensor, void** data) {
  return declare_data(tensor, data);
}
