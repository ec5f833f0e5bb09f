// The fused activations on vectors. NaN passes through each of them.
#pragma once

#include "core/activation.h"
#include "cpu/simd.h"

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
