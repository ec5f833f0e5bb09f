// What a binding needs to turn tensors into a problem struct and pointers.
//
// mbaops/ops validates arguments for users. The checks here only keep a wrong call of a private raw
// op from reaching memory that it does not own.
#pragma once

#include <memory>
#include <vector>

#include "bindings/boxing.h"
#include "core/types.h"

namespace mbaops::bindings {

using Shape = std::vector<int64_t>;

constexpr Layout layout_of(bool channels_last) {
  return channels_last ? Layout::nhwc : Layout::nchw;
}

Shape shape_of(const Tensor& tensor);

// Makes a tensor's device current for as long as it lives. Each kind of back end defines
// enter_device: device_cpu.cpp or device_cuda.cpp.
struct DeviceScope {
  std::shared_ptr<void> guard;
  void* stream = nullptr;
};
DeviceScope enter_device(const Tensor& tensor);

// One call of an op, with the device and dtype of its first tensor.
class Call final : public Device {
 public:
  Call(const char* op, const Tensor& first);

  DType dtype() const { return dtype_; }

  // Throws "<op>: <what>" unless the condition holds.
  void check(bool condition, const char* what) const;

  // The sizes of a tensor that must have four dimensions.
  std::tuple<int64_t, int64_t, int64_t, int64_t> nchw(const Tensor& tensor) const;

  // The data of a tensor that must have this shape and dtype (by default the call's). A tensor that
  // is not dense in `layout` is copied first. An absent tensor gives null.
  const void* input(const char* name, const OptionalTensor& tensor, const Shape& shape,
                    Layout layout = Layout::nchw, std::optional<DType> dtype = {});
  const int64_t* labels(const char* name, const Tensor& tensor, const Shape& shape);

  // These return a new, uninitialised, dense tensor. One that is not `wanted` has no elements.
  Tensor output(const Shape& shape, Layout layout = Layout::nchw, std::optional<DType> dtype = {});
  Tensor output_if(bool wanted, const Shape& shape, Layout layout = Layout::nchw,
                   std::optional<DType> dtype = {});
  Tensor output_labels(const Shape& shape);

  void* scratch(int64_t bytes) override;
  void* stream() override { return scope_.stream; }
  int threads() override;
  void run(int64_t count, Task task, void* state) override;

 private:
  const void* dense(const char* name, const Tensor& tensor, const Shape& shape, Layout layout,
                    int32_t torch_dtype);
  Tensor allocate(const Shape& shape, Layout layout, int32_t torch_dtype);

  const char* op_;
  DType dtype_;
  int32_t device_type_, device_index_;
  DeviceScope scope_;
  std::vector<Tensor> held_;
  uint64_t allocated_ = 0;  // bytes
};

// An output's data, or null where it has no elements.
inline void* data_of(const Tensor& tensor) {
  return tensor.numel() ? tensor.mutable_data_ptr() : nullptr;
}

}  // namespace mbaops::bindings
