// Reading the learned arrays of core/epilogue.h beside maps of type T.
#pragma once

#include "core/epilogue.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

template <class T>
__device__ __forceinline__ Wide<T> read(const Parameter& array, int64_t index, Wide<T> absent = 0) {
  if (!array.data) return absent;
  if (sizeof(T) == 2 && array.dtype != DType::f32) {
    return widen(load(static_cast<const T*>(array.data) + index));
  }
  return load(static_cast<const Wide<T>*>(array.data) + index);
}

// 1 / sqrt(variance + eps), or 1 where the transform has no statistics.
template <class T>
__device__ __forceinline__ Wide<T> inverse_deviation(const Epilogue& transform, int64_t channel) {
  if (!transform.variance.data) return 1;
  const Wide<T> variance = read<T>(transform.variance, channel) + Wide<T>(transform.eps);
  if constexpr (std::is_same_v<T, double>) {
    return rsqrt(variance);
  } else {
    return rsqrtf(variance);
  }
}

// One channel of an Epilogue. The mean comes off first, so that a large one costs no digits.
template <class A>
struct alignas(16) ChannelAffine {
  A mean, scale, bias, slope;

  __device__ __forceinline__ A normalise(A x) const { return (x - mean) * scale + bias; }
  __device__ __forceinline__ A prelu(A x) const { return x > 0 ? x : x * slope; }
};

template <class T>
__device__ __forceinline__ ChannelAffine<Wide<T>> read_affine(const Epilogue& transform,
                                                              int64_t channel) {
  return {read<T>(transform.mean, channel),
          inverse_deviation<T>(transform, channel) * read<T>(transform.weight, channel, 1),
          read<T>(transform.bias, channel), read<T>(transform.slope, channel, 1)};
}

}  // namespace mbaops::cuda
