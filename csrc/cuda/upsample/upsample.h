// What the kernels for upsample_argmax and upsample_cross_entropy share. z is the bilinear resizing
// of the logits (N, C, h, w) to (H, W), and exists only in registers. A cell is the set of resized
// pixels that blend the same four logits.
#pragma once

#include <cfloat>

#include "core/upsample.h"
#include "cuda/common/map.h"
#include "cuda/common/ptx.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {

// The weights of a linear interpolation.
template <class A>
struct Lerp {
  A low, high;

  // The fma is explicit, so that every kernel rounds a given z in the same way.
  __device__ __forceinline__ A mix(A at_low, A at_high) const {
    return fma(high, at_high, low * at_low);
  }
};

template <class A>
struct Labels {
  Labels(const Upsample& p, const LabelledLogits& data)
      : target(data.target),
        weights(static_cast<const A*>(data.weight)),
        ignore_index(data.ignore_index),
        classes(static_cast<int>(p.classes)) {}

  const int64_t* target;
  const A* weights;
  int64_t ignore_index;
  int classes;

  __device__ __forceinline__ bool counts(int64_t label) const {
    return label != ignore_index && static_cast<uint64_t>(label) < static_cast<uint64_t>(classes);
  }

  __device__ __forceinline__ A weight(int64_t label, bool active = true) const {
    return weights ? load(weights + (active ? label : 0), active) : A(active);
  }
};

// The first class with the largest z. NaN beats every number.
template <class A>
struct Argmax {
  A best = -INFINITY;
  int label = 0;

  __device__ __forceinline__ void offer(A z, int candidate) {
    if (!(z <= best) && best == best) best = z, label = candidate;
  }
};

// The largest z of a pixel so far, and the sum of exp(z - largest).
template <class A>
struct LogSumExp {
  A largest = sizeof(A) == 4 ? -FLT_MAX : -DBL_MAX;  // finite, so that -inf - largest is not NaN
  A sum = 0;

  template <int N>
  __device__ __forceinline__ void add(const Pack<A, N>& z) {
    A top = largest;
#pragma unroll
    for (int i = 0; i < N; ++i) top = fmax(top, z[i]);
    sum *= fast_exp(largest - top);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += fast_exp(z[i] - top);
    largest = top;
  }
};

// The loss needs the sums of the weighted losses, of the weights and of the labels out of range.
constexpr int kLossSums = 3;

// Writes the block's sums to a (kLossSums, blocks) array. `shared` is as block_sum takes it.
template <class A>
__device__ __forceinline__ void store_block_totals(const Pack<A, kLossSums>& totals, A* shared,
                                                   A* out) {
#pragma unroll
  for (int k = 0; k < kLossSums; ++k) {
    store(out + k * int64_t{gridDim.x} + blockIdx.x, block_sum(totals[k], shared),
          threadIdx.x == 0);
  }
}

// Adds up such an array, and writes the `totals` and, unless it is each pixel's, the `loss`.
template <class A>
void finish_loss(const A* block_totals, int64_t blocks, const UpsampleCrossEntropy& data,
                 Device& device);

// Whether the loss is more than a sum over the pixels of their labels' terms.
inline bool has_options(const UpsampleCrossEntropy& data) {
  return data.smoothing != 0 || data.pixel_factors || data.reduction == Reduction::none;
}

// The kernels of upsample_patch.cu. Each returns false, and launches nothing, if it does not suit.
bool argmax_in_patches(const Upsample&, const void* logits, int64_t* out, Device&);
bool loss_in_patches(const Upsample&, const UpsampleCrossEntropy&, Device&);

}  // namespace mbaops::cuda
