// What the kernels share that take the argmax or the cross-entropy of z, the bilinear resizing of
// logits (N, C, h, w) to (H, W), which exists only in registers. A cell is the set of resized
// pixels that blend the same four logits.
#pragma once

#include <optional>

#include "core/upsample.h"
#include "cuda/common/map.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

template <class A>
struct Shares {
  A low, high;

  // Explicit, so that every kernel rounds a given z alike.
  __device__ __forceinline__ A mix(A at_low, A at_high) const {
    return fma(high, at_high, low * at_low);
  }
};

template <class A>
struct Labels {
  Labels(const Upsample& p, const UpsampleCrossEntropy& data)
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

// A block's sums: the weighted losses, the weights, and the labels that are out of range.
constexpr int kTotals = 3;

template <class A>
struct BlockTotals {
  BlockTotals(int64_t blocks, Device& device)
      : blocks(blocks), sums(device.scratch_array<A>(kTotals * blocks)) {}

  int64_t blocks;
  A* sums;  // (kTotals, blocks)
};

// The kernels of upsample_patch.cu. Each launches nothing for a problem that it does not suit.
bool argmax_in_patches(const Upsample&, const void* logits, int64_t* out, Device&);
std::optional<BlockTotals<float>> loss_in_patches(const Upsample&, const UpsampleCrossEntropy&,
                                                  Device&);

}  // namespace mbaops::cuda
