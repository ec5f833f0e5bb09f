// The Epilogue of core/epilogue.h on the GPU: its coefficients, the activations and their
// gradients. Every activation passes NaN on.
#pragma once

#include "core/epilogue.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

// Reads one element of a parameter of an op whose maps have type T.
template <class T>
__device__ __forceinline__ Acc<T> read(const Parameter& array, int64_t index, Acc<T> absent = 0) {
  if (!array.data) return absent;
  if (sizeof(T) == 2 && array.dtype != DType::f32) {
    return upcast(load(static_cast<const T*>(array.data) + index));
  }
  return load(static_cast<const Acc<T>*>(array.data) + index);
}

// Returns 1 / sqrt(variance + eps), or 1 if the epilogue has no statistics.
template <class T>
__device__ __forceinline__ Acc<T> inverse_deviation(const Epilogue& epilogue, int64_t channel) {
  if (!epilogue.variance.data) return 1;
  return inverse_sqrt(read<T>(epilogue.variance, channel) + Acc<T>(epilogue.eps));
}

// An epilogue's numbers for one channel, or for several if V is a Pack.
template <class V>
struct alignas(16) Coefficients {
  V mean, scale, bias, slope;

  // The mean is subtracted first, so that a large mean costs no precision.
  template <class X>
  __device__ __forceinline__ X normalise(const X& x) const {
    return (x - mean) * scale + bias;
  }
};

template <class T>
__device__ __forceinline__ Coefficients<Acc<T>> read(const Epilogue& epilogue, int64_t channel) {
  return {read<T>(epilogue.mean, channel),
          inverse_deviation<T>(epilogue, channel) * read<T>(epilogue.weight, channel, 1),
          read<T>(epilogue.bias, channel), read<T>(epilogue.slope, channel, 1)};
}

template <class A, int N>
__device__ __forceinline__ Pack<A, N> hardswish(const Pack<A, N>& x) {
  return generate<N>([&](int i) { return x[i] * saturate(x[i] * A(1. / 6) + A(0.5)); });
}

// The activation is the same in all threads, so a whole pack costs one branch. `slope` is a number
// or a pack, and only PReLU uses it.
template <class A, int N, class Slope>
__device__ __forceinline__ Pack<A, N> activate(const Pack<A, N>& x, Activation activation,
                                               const Slope& slope) {
  if (activation == Activation::prelu) {
    return generate<N>([&](int i) { return x[i] > 0 ? x[i] : x[i] * element(slope, i); });
  }
  if (activation == Activation::none) return x;
  if (activation == Activation::hardswish) return hardswish(x);
  if (activation == Activation::silu) {
    return generate<N>([&](int i) { return fast_divide(x[i], 1 + fast_exp(-x[i])); });
  }
  const A top = activation == Activation::relu6 ? 6 : INFINITY;
  return generate<N>([&](int i) { return x[i] == x[i] ? fmin(fmax(x[i], A(0)), top) : x[i]; });
}

// Returns the gradient at the activation's input x, given `grad` at its output.
template <class A, int N, class Slope = A>
__device__ __forceinline__ Pack<A, N> activate_backward(const Pack<A, N>& x, const Pack<A, N>& grad,
                                                        Activation activation,
                                                        const Slope& slope = 1) {
  if (activation == Activation::prelu) {
    return generate<N>([&](int i) { return x[i] > 0 ? grad[i] : grad[i] * element(slope, i); });
  }
  if (activation == Activation::none) return grad;
  if (activation == Activation::hardswish) {
    return generate<N>([&](int i) {
      const A passed = grad[i], scaled = passed * (x[i] * A(1. / 3) + A(0.5));
      return x[i] <= -3 ? 0 : x[i] >= 3 ? passed : scaled;
    });
  }
  if (activation == Activation::silu) {
    return generate<N>([&](int i) {
      const A sigmoid = fast_divide(A(1), 1 + fast_exp(-x[i]));
      return grad[i] * (sigmoid * (1 + x[i] * (1 - sigmoid)));
    });
  }
  const A top = activation == Activation::relu6 ? 6 : NAN;  // x >= NaN is never true
  return generate<N>([&](int i) { return x[i] <= 0 || x[i] >= top ? 0 : grad[i]; });
}

}  // namespace mbaops::cuda
