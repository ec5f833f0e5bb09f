// Element types, short vectors of them (packs), and conversions to and from the accumulator type.
#pragma once

#include <cuda_runtime.h>
// The half types need the runtime's definitions first.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "core/types.h"

namespace mbaops::cuda {

// Calls visit(T{}) with the C++ type of a dtype. Types wider than `Widest` are not instantiated.
template <class Widest = double, class Visitor>
void visit_dtype(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::f16:
      return visit(__half{});
    case DType::bf16:
      return visit(__nv_bfloat16{});
    case DType::f32:
      if constexpr (sizeof(Widest) >= sizeof(float)) return visit(float{});
      break;
    case DType::f64:
      if constexpr (sizeof(Widest) >= sizeof(double)) return visit(double{});
      break;
  }
  throw std::invalid_argument("mbaops: this CUDA kernel does not support the tensors' dtype");
}

// A number that a generic lambda can use as a template argument.
template <int kValue>
struct Constant {
  __host__ __device__ constexpr int operator()() const { return kValue; }
};

// Calls visit(Constant<value>{}). The value must be one of kValues.
template <int... kValues, class Visitor>
void visit_constant(int64_t value, Visitor visit) {
  ((value == kValues ? visit(Constant<kValues>{}) : void()), ...);
}

// The accumulator: the type that arithmetic on T runs in.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The number of elements of T in one 128-bit access.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

// N elements, which move in one instruction for each 16 bytes. Index a pack only with constants,
// or the compiler moves it from registers to local memory.
template <class T, int N>
struct alignas(sizeof(T) * (N & -N) < 16 ? sizeof(T) * (N & -N) : 16) Pack {
  T element[N];
  __device__ __forceinline__ T& operator[](int index) { return element[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return element[index]; }
};

// Returns the pack of make(0), ..., make(N - 1).
template <int N, class Make>
__device__ __forceinline__ auto generate(Make make) {
  Pack<decltype(make(0)), N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = make(i);
  return pack;
}

// Returns element i of a pack. A number, or a pack of one, stands for every element.
template <class V>
__device__ __forceinline__ auto element(const V& value, int i) {
  if constexpr (std::is_arithmetic_v<V>) {
    return value;
  } else {
    return value[i % (sizeof(V) / sizeof(value[0]))];
  }
}

// Arithmetic on packs works element by element. The right operand is whatever element() takes.
#define MBAOPS_PACK_OPERATOR(op)                                                 \
  template <class A, int N, class B>                                             \
  __device__ __forceinline__ void operator op## = (Pack<A, N> & a, const B& b) { \
    _Pragma("unroll") for (int i = 0; i < N; ++i) a[i] op## = element(b, i);     \
  }                                                                              \
  template <class A, int N, class B>                                             \
  __device__ __forceinline__ Pack<A, N> operator op(Pack<A, N> a, const B& b) {  \
    return a op## = b, a;                                                        \
  }
MBAOPS_PACK_OPERATOR(+)
MBAOPS_PACK_OPERATOR(-)
MBAOPS_PACK_OPERATOR(*)
#undef MBAOPS_PACK_OPERATOR

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
__device__ __forceinline__ Acc<T> upcast(T value) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return bit_cast<float>(uint32_t{bit_cast<uint16_t>(value)} << 16);
  } else {
    return static_cast<Acc<T>>(value);
  }
}

// Rounds to nearest.
template <class T>
__device__ __forceinline__ T downcast(Acc<T> value) {
  return static_cast<T>(value);
}

template <class T, int N>
__device__ __forceinline__ Pack<Acc<T>, N> upcast(const Pack<T, N>& pack) {
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
    const auto words = bit_cast<Pack<uint32_t, N / 2>>(pack);  // one instruction per element
    return generate<N>([&](int i) {
      return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    });
  } else {
    return generate<N>([&](int i) { return upcast(pack[i]); });
  }
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> downcast(const Pack<Acc<T>, N>& values) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    return bit_cast<Pack<T, N>>(generate<N / 2>([&](int i) {  // one instruction per pair
      if constexpr (std::is_same_v<T, __half>) {
        return bit_cast<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      } else {
        return bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      }
    }));
  } else {
    return generate<N>([&](int i) { return downcast<T>(values[i]); });
  }
}

}  // namespace mbaops::cuda
