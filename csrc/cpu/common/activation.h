// The fused activations on vectors. NaN passes through each of them.
#pragma once

#include "core/epilogue.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

// `slope` matters to prelu alone.
template <class V>
MBAOPS_INLINE V activate(Activation activation, V x, V slope = V{}) {
  using A = Element<V>;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return max(V{}, x);
    case Activation::relu6:
      return min(splat<A>(6), max(V{}, x));
    case Activation::prelu:
      return x > 0 ? x : x * slope;
    case Activation::hardswish:
      return x * min(splat<A>(6), max(V{}, x + 3)) * (A(1) / 6);
    case Activation::silu:
      return x / (1 + exp(-x));
  }
  return x;
}

// Calls f(activation) with the activation as a constant, so that a loop in f does not branch on it.
// f must be an MBAOPS_LAMBDA, and is compiled six times.
template <class F>
MBAOPS_INLINE void with_activation(Activation activation, F&& f) {
  using enum Activation;
  switch (activation) {
    case none:
      return f(none);
    case relu:
      return f(relu);
    case relu6:
      return f(relu6);
    case prelu:
      return f(prelu);
    case hardswish:
      return f(hardswish);
    case silu:
      return f(silu);
  }
}

// Activates a tile of registers that share one slope, with one branch for them all.
template <class V, int N>
MBAOPS_INLINE void activate_all(Activation activation, V (&tile)[N], V slope = V{}) {
  if (activation == Activation::none) return;
  auto apply = [&](Activation known) MBAOPS_LAMBDA {
    MBAOPS_UNROLL
    for (int i = 0; i < N; ++i) tile[i] = activate(known, tile[i], slope);
  };
  if (activation == Activation::relu) return apply(Activation::relu);
  if (activation == Activation::relu6) return apply(Activation::relu6);
  if (activation == Activation::prelu) return apply(Activation::prelu);
  if (activation == Activation::hardswish) return apply(Activation::hardswish);
  V copy[N];  // A loop over a copy keeps SiLU's long code from being repeated N times.
  MBAOPS_UNROLL
  for (int i = 0; i < N; ++i) copy[i] = tile[i];
#pragma GCC unroll 1
  for (int i = 0; i < N; ++i) copy[i] = activate(Activation::silu, copy[i]);
  MBAOPS_UNROLL
  for (int i = 0; i < N; ++i) tile[i] = copy[i];
}

// The gradient at the activation's input x, given the one at its output.
template <class V>
MBAOPS_INLINE V activate_backward(Activation activation, V x, V grad, V slope = V{}) {
  using A = Element<V>;
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x <= 0 ? V{} : grad;
    case Activation::relu6:
      return x <= 0 ? V{} : x >= 6 ? V{} : grad;
    case Activation::prelu:
      return x > 0 ? grad : grad * slope;
    case Activation::hardswish:
      return x <= -3 ? V{} : x >= 3 ? grad : grad * (x * (A(1) / 3) + A(0.5));
    case Activation::silu: {
      const V gate = 1 / (1 + exp(-x));
      return grad * gate * (1 + x * (1 - gate));
    }
  }
  return grad;
}

}  // namespace mbaops::cpu
