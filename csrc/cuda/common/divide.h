// Integer division without a divide instruction, which GPUs lack.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "core/types.h"

namespace mbaops::cuda {

// The size of the pieces when `total` is cut into the fewest equal ones of at most `limit`.
inline int even_piece(int64_t total, int64_t limit) {
  return static_cast<int>(ceil_div(total, ceil_div(total, limit < 1 ? 1 : limit)));
}

// The smallest power of two that is at least `value`, kept within [low, high].
inline int power_of_two(int64_t value, int low, int high) {
  while (low < value && low < high) low *= 2;
  return low;
}

// A divisor in [1, 2^31), prepared on the host, that divides by one multiply, add and shift
// (Granlund and Montgomery, 1994). Dividends are not negative.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<int>(value)) {
    if (value > INT32_MAX) throw std::length_error("mbaops: on CUDA each extent is below 2^31");
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<unsigned>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  __host__ __device__ operator int() const { return value_; }

  __device__ __forceinline__ int quotient(int dividend) const {
    return static_cast<int>((__umulhi(dividend, multiplier_) + dividend) >> shift_);
  }

  // Takes the fastest-varying coordinate off a flat index: returns index % value and leaves
  // index / value.
  __device__ __forceinline__ int peel(int& index) const {
    const int rest = quotient(index), coordinate = index - rest * value_;
    index = rest;
    return coordinate;
  }

  // The same for an index that may pass 2^31, and only then pays for a real division.
  __device__ __forceinline__ int peel(int64_t& index) const {
    const int64_t rest = index <= INT32_MAX ? quotient(static_cast<int>(index)) : index / value_;
    const int coordinate = static_cast<int>(index - rest * value_);
    index = rest;
    return coordinate;
  }

 private:
  int value_ = 1;
  unsigned multiplier_ = 1;
  int shift_ = 0;
};

// Whether 0 <= index < size, in one comparison.
__device__ __forceinline__ bool within(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

}  // namespace mbaops::cuda
