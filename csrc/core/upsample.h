// Ops on z, the bilinear resizing of logits (N, C, h, w) to (H, W), which is never stored. At a
// pixel with the label t, p is the softmax of z over the classes c.
//   argmax:         out[n,Y,X] = the first c with the largest z[n,c,Y,X]; NaN counts as largest
//   cross-entropy:  a pixel's loss is -sum_c q[c] * log p[c], where
//                   q[c] = weight[c] * ((c == t) * (1 - smoothing) + smoothing / C)
//   class sums:     for each c, the sums over the pixels of p[c], of p[c] * (c == t) and of c == t
// A pixel whose label is ignore_index counts in no sum, and its loss is zero. The mean divides by
// the sum of weight[t]; where that is zero, the loss and its gradient are zero. H and W may be
// smaller than h and w, or equal to them.
#pragma once

#include <cmath>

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
  bool align_corners;

  // The distance between the sources of two adjacent resized positions.
  template <class A>
  MBAOPS_HOST_DEVICE A ratio() const {
    if (!align_corners) return static_cast<A>(in) / static_cast<A>(out);
    return out > 1 ? static_cast<A>(in - 1) / static_cast<A>(out - 1) : 0;
  }

  template <class A>
  MBAOPS_HOST_DEVICE Blend<A> blend(int64_t position) const {
    const A centre = align_corners ? 0 : 0.5;
    A source = ratio<A>() * (position + centre) - centre;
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

// Every floating-point array but the logits has accumulator(dtype).
struct LabelledLogits {
  const void* logits;
  const int64_t* target;
  int64_t ignore_index;
  const void* weight;  // (C); may be null
  void* grad_sum;      // the gradient, like logits; null where not wanted
};

enum class Reduction { mean, sum, none };

// What the sum of the pixels' losses, and its gradient, must be multiplied by. A stray label, which
// is outside [0, C) and is not ignore_index, makes it NaN.
MBAOPS_HOST_DEVICE inline double loss_factor(Reduction reduction, double weights, double strays) {
  if (strays > 0) return NAN;
  return reduction != Reduction::mean ? 1 : weights == 0 ? 0 : 1 / weights;
}

// One pass gives the loss, and in `grad_sum` the gradient of the sum of the pixels' losses. With
// the gradient of each pixel's loss as `pixel_factors`, it is the backward pass of `none`: the
// reduction is then `sum`, and the loss is zero.
struct UpsampleCrossEntropy : LabelledLogits {
  Reduction reduction;
  double smoothing;
  const void* pixel_factors;  // (N, H, W), multiplies the pixels' gradients; may be null
  void* loss;                 // one value, or (N, H, W) for `none`
  void* totals;               // the loss_factor, and the number of stray labels
};

void upsample_cross_entropy(const Upsample& problem, const UpsampleCrossEntropy& data,
                            Device& device);
void upsample_argmax(const Upsample& problem, const void* logits, int64_t* out, Device& device);

// `sums` and its `grad` are (3, C). `totals` is as above, and the sums include its factor.
void upsample_class_sums(const Upsample& problem, const LabelledLogits& data, void* sums,
                         void* totals, Device& device);
void upsample_class_sums_backward(const Upsample& problem, const LabelledLogits& data,
                                  const void* grad, Device& device);

}  // namespace mbaops
