// What every kernel shares: element types, memory layouts and the device that it runs on.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define MBAOPS_HOST_DEVICE __host__ __device__
#else
#define MBAOPS_HOST_DEVICE
#endif

namespace mbaops {

enum class DType { f32, f64, f16, bf16 };

// Dense NCHW, or dense NHWC (torch's channels_last).
enum class Layout { nchw, nhwc };

// The build makes it an error for a switch on DType to leave one out.
constexpr int64_t bytes_of(DType type) {
  switch (type) {
    case DType::f64:
      return 8;
    case DType::f32:
      return 4;
    case DType::f16:
    case DType::bf16:
      return 2;
  }
  return 0;
}

// Half types accumulate in fp32.
constexpr DType accumulator(DType type) { return bytes_of(type) == 2 ? DType::f32 : type; }

// These three need b > 0, and only floor_div accepts a negative a.
MBAOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MBAOPS_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
MBAOPS_HOST_DEVICE constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// The size of a block when `total` is split into the fewest equal blocks of at most `most`. It is
// a multiple of `step`, which `most` must be too.
constexpr int64_t even_split(int64_t total, int64_t most, int64_t step = 1) {
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

// The framework's services for the length of one op. Only the calling thread may use them.
class Device {
 public:
  // Uninitialised device memory, 64-byte aligned, that lives until the op's work is done.
  virtual void* scratch(int64_t bytes) = 0;

  // The current cudaStream_t; null on the CPU.
  virtual void* stream() = 0;

  // The CPU's thread pool. Calls task(begin, end, state) on disjoint ranges that cover [0, count).
  using Task = void (*)(int64_t begin, int64_t end, void* state);
  virtual int threads() = 0;
  virtual void run(int64_t count, Task task, void* state) = 0;

  template <class T>
  T* scratch_array(int64_t count) {
    return static_cast<T*>(scratch(count * static_cast<int64_t>(sizeof(T))));
  }

  // The size of the op's inputs and outputs. CPU kernels keep their scratch in proportion to it.
  int64_t tensor_bytes = 0;

 protected:
  ~Device() = default;
};

}  // namespace mbaops
