#include "bindings/binding.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace mbaops::bindings {
namespace {

int32_t torch_dtype(DType type) {
  switch (type) {
    case DType::f32:
      return aoti_torch_dtype_float32();
    case DType::f64:
      return aoti_torch_dtype_float64();
    case DType::f16:
      return aoti_torch_dtype_float16();
    case DType::bf16:
      return aoti_torch_dtype_bfloat16();
  }
  __builtin_trap();
}

int32_t read(AOTITorchError (*getter)(AtenTensorHandle, int32_t*), const Tensor& tensor) {
  int32_t value;
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

// Calls visit(dimension, stride) for each dimension of a dense tensor.
template <class Visit>
void for_dense_strides(const Shape& shape, Layout layout, Visit visit) {
  constexpr size_t kNhwcOrder[] = {0, 2, 3, 1};
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t dim = layout == Layout::nhwc && shape.size() == 4 ? kNhwcOrder[i] : i;
    visit(dim, stride);
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[dim], 1), &stride)) {
      throw std::runtime_error("mbaops: a tensor would have more than 2^63 elements");
    }
  }
}

// Faulting a large, fresh output in can take longer than computing it. Huge pages need far fewer
// faults.
void ask_for_huge_pages([[maybe_unused]] const Tensor& tensor, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const int64_t address = reinterpret_cast<intptr_t>(tensor.data_ptr());
  const int64_t begin = round_up(address, kHugePage);
  const int64_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Why the last call of torch's C interface failed. torch tells that from version 2.13 on.
std::string last_torch_error() {
  const auto message = reinterpret_cast<const char* (*)()>(
      dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace"));
  return message ? message() : "the device is out of memory, or an earlier kernel has failed";
}

}  // namespace

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

Call::Call(const char* op, const Tensor& first)
    : op_(op),
      device_type_(read(aoti_torch_get_device_type, first)),
      device_index_(read(aoti_torch_get_device_index, first)),
      scope_(enter_device(first)) {
  const int32_t given = read(aoti_torch_get_dtype, first);
  for (DType type : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
    dtype_ = type;
    if (torch_dtype(type) == given) return;
  }
  check(false, "the dtype must be float32, float64, float16 or bfloat16");
}

void Call::check(bool condition, const char* what) const {
  if (!condition) throw std::runtime_error(std::string(op_) + ": " + what);
}

std::tuple<int64_t, int64_t, int64_t, int64_t> Call::nchw(const Tensor& tensor) const {
  const auto sizes = tensor.sizes();
  check(sizes.size() == 4, "a map must have four dimensions");
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

const void* Call::dense(const char* name, const Tensor& tensor, const Shape& shape, Layout layout,
                        int32_t dtype) {
  const auto sizes = tensor.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()) ||
      read(aoti_torch_get_dtype, tensor) != dtype ||
      read(aoti_torch_get_device_type, tensor) != device_type_ ||
      read(aoti_torch_get_device_index, tensor) != device_index_) {
    check(false, (std::string(name) + " has the wrong shape, dtype or device").c_str());
  }
  const int64_t count = tensor.numel();
  if (count == 0) return nullptr;
  tensor_bytes += count * aoti_torch_dtype_element_size(dtype);
  const auto strides = tensor.strides();
  bool is_dense = true;
  for_dense_strides(shape, layout, [&](size_t dim, int64_t stride) {
    is_dense &= shape[dim] == 1 || strides[dim] == stride;
  });
  if (!is_dense) {
    Tensor& copy = held_.emplace_back(allocate(shape, layout, dtype));
    torch::stable::copy_(copy, tensor);
    return copy.const_data_ptr();
  }
  const void* data = tensor.const_data_ptr();
  check(data, "a tensor has no storage");
  return data;
}

const void* Call::input(const char* name, const OptionalTensor& tensor, const Shape& shape,
                        Layout layout, std::optional<DType> dtype) {
  if (!tensor) return nullptr;
  return dense(name, *tensor, shape, layout, torch_dtype(dtype.value_or(dtype_)));
}

const int64_t* Call::labels(const char* name, const Tensor& tensor, const Shape& shape) {
  return static_cast<const int64_t*>(
      dense(name, tensor, shape, Layout::nchw, aoti_torch_dtype_int64()));
}

Tensor Call::allocate(const Shape& shape, Layout layout, int32_t dtype) {
  Shape strides(shape.size());
  for_dense_strides(shape, layout, [&](size_t dim, int64_t stride) { strides[dim] = stride; });
  const bool on_host = device_type_ == aoti_torch_device_type_cpu();
  int64_t bytes = aoti_torch_dtype_element_size(dtype);
  for (int64_t size : shape) {
    check(!__builtin_mul_overflow(bytes, size, &bytes), "a tensor is too large");
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device_type_,
                               device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    // torch's C interface drops the exception's type. mbaops/ops/dispatch.py reads the number of
    // bytes from this message, and asks for them again to get the allocator's own exception.
    const std::string bytes_in_all = std::to_string(allocated_ + static_cast<uint64_t>(bytes));
    check(false, ("could not allocate " + bytes_in_all + " bytes: " + last_torch_error()).c_str());
  }
  Tensor tensor(handle);
  allocated_ += bytes;
  if (on_host) ask_for_huge_pages(tensor, bytes);
  return tensor;
}

Tensor Call::output(const Shape& shape, Layout layout, std::optional<DType> dtype) {
  Tensor out = allocate(shape, layout, torch_dtype(dtype.value_or(dtype_)));
  tensor_bytes += out.numel() * out.element_size();
  return out;
}

Tensor Call::output_if(bool wanted, const Shape& shape, Layout layout, std::optional<DType> dtype) {
  return output(wanted ? shape : Shape{0}, layout, dtype);
}

Tensor Call::output_labels(const Shape& shape) {
  return allocate(shape, Layout::nchw, aoti_torch_dtype_int64());
}

void* Call::scratch(int64_t bytes) {
  return held_.emplace_back(allocate({bytes}, Layout::nchw, aoti_torch_dtype_uint8()))
      .mutable_data_ptr();
}

int Call::threads() { return static_cast<int>(torch::stable::get_num_threads()); }

void Call::run(int64_t count, Task task, void* state) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, task, state));
}

}  // namespace mbaops::bindings
