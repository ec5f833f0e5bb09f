// Element types, short vectors of them, and conversion to and from the type that sums are kept in.
#pragma once

#include <cuda_runtime.h>
// The half types need the runtime's definitions first.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/types.h"

namespace mbaops::cuda {

// Calls visit(T{}) with the C++ type of a dtype other than f64, and returns what that returns.
template <class Visitor>
auto visit_narrow_dtype(DType dtype, Visitor visit) {
  if (dtype == DType::f16) return visit(__half{});
  if (dtype == DType::bf16) return visit(__nv_bfloat16{});
  return visit(float{});
}

template <class Visitor>
auto visit_dtype(DType dtype, Visitor visit) {
  return dtype == DType::f64 ? visit(double{}) : visit_narrow_dtype(dtype, visit);
}

// A number that a generic lambda can use as a template argument.
template <int kValue>
struct Constant {
  __host__ __device__ constexpr int operator()() const { return kValue; }
};

// The type that arithmetic on T runs in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Elements of T in one 128-bit access.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

// N elements that move in one instruction, if they fit in 16 bytes. Index a pack only with
// constants, or it leaves the registers.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T element[N];
  __device__ __forceinline__ T& operator[](int index) { return element[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return element[index]; }
};

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
__device__ __forceinline__ Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return bit_cast<float>(uint32_t{bit_cast<uint16_t>(value)} << 16);
  } else {
    return static_cast<Wide<T>>(value);
  }
}

// Rounds to nearest.
template <class T>
__device__ __forceinline__ T narrow(Wide<T> value) {
  return static_cast<T>(value);
}

template <class T, int N>
__device__ __forceinline__ Pack<Wide<T>, N> widen(const Pack<T, N>& pack) {
  Pack<Wide<T>, N> wide;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
    const auto words = bit_cast<Pack<uint32_t, N / 2>>(pack);  // one instruction per element
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      wide[2 * i] = bit_cast<float>(words[i] << 16);
      wide[2 * i + 1] = bit_cast<float>(words[i] & 0xffff0000u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = widen(pack[i]);
  }
  return wide;
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> narrow(const Pack<Wide<T>, N>& wide) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> words;  // one instruction per pair
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (std::is_same_v<T, __half>) {
        words[i] = bit_cast<uint32_t>(__floats2half2_rn(wide[2 * i], wide[2 * i + 1]));
      } else {
        words[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(wide[2 * i], wide[2 * i + 1]));
      }
    }
    return bit_cast<Pack<T, N>>(words);
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = narrow<T>(wide[i]);
    return pack;
  }
}

}  // namespace mbaops::cuda
