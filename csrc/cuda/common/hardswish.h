// Hardswish in two instructions, and its derivative. Both pass NaN on.
#pragma once

#include "cuda/common/pack.h"

namespace mbaops::cuda {

__device__ __forceinline__ float hardswish(float x) {
  return x * __saturatef(x * (1.f / 6) + 0.5f);
}

__device__ __forceinline__ double hardswish(double x) {
  return x * (x <= -3 ? 0 : x >= 3 ? 1 : x * (1. / 6) + 0.5);
}

template <class A, int N>
__device__ __forceinline__ Pack<A, N> hardswish(Pack<A, N> x) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = hardswish(x[i]);
  return x;
}

// The gradient at the input x, given the one at the output.
template <class A>
__device__ __forceinline__ A hardswish_backward(A x, A grad) {
  return x <= -3 ? 0 : x >= 3 ? grad : grad * (x * A(1. / 3) + A(0.5));
}

}  // namespace mbaops::cuda
