// Ops on z, the bilinear resizing (align_corners = false) of logits (N, C, h, w) to (H, W), which
// is never stored:
//   argmax:         out[n,Y,X] = the first c with the largest z[n,c,Y,X]; NaN counts as largest
//   cross-entropy:  loss = sum_p weight[t_p] * (logsumexp_c z[c,p] - z[t_p,p]) / sum_p weight[t_p]
// The sums run over the pixels p whose label t_p is not ignore_index. Where the sum of weights is
// zero, the loss and its gradient are zero. H and W may be smaller than h and w, or equal to them.
#pragma once

#include "core/types.h"

namespace mbaops {

// The two source positions of a resized position, and the share of the second.
template <class A>
struct Blend {
  int64_t low, high;
  A share;
};

struct ResizeAxis {
  int64_t in, out;

  template <class A>
  MBAOPS_HOST_DEVICE Blend<A> blend(int64_t position) const {
    A source = static_cast<A>(in) / static_cast<A>(out) * (position + A(0.5)) - A(0.5);
    source = source < 0 ? 0 : source;
    const int64_t floor = static_cast<int64_t>(source);
    const int64_t low = floor < in - 1 ? floor : in - 1;
    return {low, low + (low < in - 1), source - low};
  }
};

// Logits and their gradient have `dtype`, are dense in `layout` and aligned only to their element
// size. Labels are dense (N, H, W) int64. No extent is zero.
struct Upsample {
  DType dtype;
  Layout layout;
  int64_t batch, classes;
  ResizeAxis rows, cols;
};

// One pass gives the loss and its gradient. `weight`, `totals` and `grad_sum` have
// accumulator(dtype). A label outside [0, C) that is not ignore_index makes the loss and the
// gradient's factor NaN.
struct UpsampleCrossEntropy {
  const void* logits;
  const int64_t* target;
  const void* weight;  // (C); may be null
  int64_t ignore_index;
  void* totals;    // the loss; 1 / sum of weights, or 0; the number of labels out of range
  void* grad_sum;  // the gradient of the loss's numerator, like logits; null where not wanted
};

void upsample_cross_entropy(const Upsample& problem, const UpsampleCrossEntropy& data,
                            Device& device);
void upsample_argmax(const Upsample& problem, const void* logits, int64_t* out, Device& device);

}  // namespace mbaops
