// What depthwise.cu asks of the tiled depthwise kernels.
//
// They serve 3x3, 5x5 and 7x7 windows at stride 1, any dilation, and the padding that keeps the
// size. There the backward pass is a stencil too: with g the output's gradient and t a tap,
//   grad_x[p] = sum_t weight[t] * g[p - t],    grad_weight[t] = sum_p x[p] * g[p - t],
// so one window of g, read once, yields both.
#pragma once

#include <optional>

#include "core/depthwise.h"
#include "cuda/common/pack.h"

namespace mbaops::cuda {

struct Stencil {
  const void* source;  // x, or g
  const void* weight;
  const void* bias;  // may be null
  void* target;      // the output, or grad_x; may be null if `x` is not
  const void* x;     // not null where the weights' gradient is wanted
  bool flipped;      // whether the window is turned by 180 degrees, as in the backward pass
  Activation activation;
};

// `splits` dense tables that add up to the parameters' gradients. A table holds, for each channel,
// the taps' sums and then the bias's: (taps + 1, C) if `tap_major`, else (C, taps + 1).
struct PartialSums {
  void* data = nullptr;
  int64_t splits = 0;
  bool tap_major = false;
};

// Each returns nothing, and launches nothing, for a shape that its tiles do not suit.
std::optional<PartialSums> stencil_planar(const Depthwise&, const Stencil&, Device&);
std::optional<PartialSums> stencil_interleaved(const Depthwise&, const Stencil&, Device&);

// For stride 2, with the same arguments. There the backward pass is no stencil, and `flipped` picks
// its own kernel. The first serves the commonest case in NCHW, and the second the rest.
std::optional<PartialSums> stencil_halving(const Depthwise&, const Stencil&, Device&);
std::optional<PartialSums> stencil_strided(const Depthwise&, const Stencil&, Device&);

// Calls visit(T{}, K, kWeightGradient), the last two as integral constants.
template <class Visitor>
auto visit_stencil(const Depthwise& problem, const Stencil& stencil, Visitor visit) {
  return visit_narrow_dtype(problem.dtype, [&](auto element) {
    auto with_window = [&](auto window) {
      return stencil.x ? visit(element, window, std::true_type{})
                       : visit(element, window, std::false_type{});
    };
    if (problem.rows.kernel == 3) return with_window(Constant<3>{});
    if (problem.rows.kernel == 5) return with_window(Constant<5>{});
    return with_window(Constant<7>{});
  });
}

}  // namespace mbaops::cuda
