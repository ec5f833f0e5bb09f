// The fused activations that have no parameter. Each passes NaN on.
#pragma once

#include "core/epilogue.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

template <class A>
__device__ __forceinline__ A clamp_to_six(A x) {
  return x < 0 ? 0 : x > 6 ? 6 : x;
}

__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1 + fast_exp(-x)); }
__device__ __forceinline__ double silu(double x) { return x / (1 + exp(-x)); }

// Branches once for the whole pack.
template <class A, int N>
__device__ __forceinline__ Pack<A, N> activate(Pack<A, N> x, Activation activation) {
  if (activation == Activation::none) return x;
  if (activation == Activation::silu) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = silu(x[i]);
  } else if (activation == Activation::hardswish) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] *= clamp_to_six(x[i] + 3) * A(1.0 / 6);
  } else {
    const A top = activation == Activation::relu6 ? 6 : INFINITY;
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] == x[i] ? fmin(fmax(x[i], A(0)), top) : x[i];
  }
  return x;
}

template <class A>
__device__ __forceinline__ A activate(A x, Activation activation) {
  return activate(Pack<A, 1>{{x}}, activation)[0];
}

}  // namespace mbaops::cuda
