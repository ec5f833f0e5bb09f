// Index arithmetic. GPUs have no integer divide instruction, so the host prepares each divisor.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "core/types.h"

namespace mbaops::cuda {

// Converts an extent for use in a kernel. `margin` is how far the kernel may count past it.
inline int checked_int(int64_t extent, int margin = 0) {
  if (extent > INT32_MAX - margin)
    throw std::length_error("mbaops: on CUDA each extent is below 2^31");
  return static_cast<int>(extent);
}

// Returns the smallest power of two that is at least `value`, kept within [low, high].
inline int power_of_two(int64_t value, int low, int high) {
  while (low < value && low < high) low *= 2;
  return low;
}

// A divisor in [1, 2^31) that divides with one multiply, add and shift (Granlund and Montgomery,
// 1994). Dividends must not be negative.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(checked_int(value)) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<unsigned>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  __host__ __device__ operator int() const { return value_; }

  __device__ __forceinline__ int quotient(int dividend) const {
    return static_cast<int>((__umulhi(dividend, multiplier_) + dividend) >> shift_);
  }

  // Removes the fastest-varying coordinate from a flat index: it returns index % value, and sets
  // the index to index / value.
  __device__ __forceinline__ int peel(int& index) const {
    const int rest = quotient(index), coordinate = index - rest * value_;
    index = rest;
    return coordinate;
  }

  // This overload pays for a real division only if the index is 2^31 or more.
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

// An axis that is cut into `count` pieces of `size`. The last piece may be shorter.
struct Split {
  Split() = default;
  Split(int64_t total, int64_t size) : size(size), count(ceil_div(total, size)) {}

  // Cuts `total` into the fewest equal pieces of at most `limit`, which counts as at least 1.
  static Split even(int64_t total, int64_t limit) {
    return {total, even_split(total, limit < 1 ? 1 : limit)};
  }

  // Peels a piece's number from a flat index, and returns the position where that piece starts.
  template <class Index>
  __device__ __forceinline__ int peel_start(Index& index) const {
    return count.peel(index) * size;
  }

  Divisor size, count;
};

// Tests 0 <= index < size in one comparison.
__device__ __forceinline__ bool within(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

}  // namespace mbaops::cuda
