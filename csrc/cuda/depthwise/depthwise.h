// What the depthwise kernels share.
//
// At stride 1 with the padding that keeps the size, the backward pass is a convolution too. With g
// the output's gradient and t a tap,
//   grad_x[p] = sum_t weight[t] * g[p - t],    grad_weight[t] = sum_p x[p] * g[p - t],
// so the forward kernel, with its filter rotated by 180 degrees, gets both from one read of g.
#pragma once

#include <optional>

#include "core/depthwise.h"
#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {

// What a forward or backward pass computes.
struct PassOptions {
  bool backward, wants_target, wants_weight_gradient;
  Epilogue epilogue;  // empty in the backward pass
};

// No pointer of a pass is null, so that kernels can always compute addresses. An unused `target` or
// `x` points at the other of the two.
template <class T = void>
struct Pass : PassOptions {
  const T* source;  // x, or g in the backward pass
  const T* weight;
  T* target;   // the output, or grad_x in the backward pass
  const T* x;  // for the weights' gradient

  template <class U>
  operator Pass<U>() const {
    return {*this, static_cast<const U*>(source), static_cast<const U*>(weight),
            static_cast<U*>(target), static_cast<const U*>(x)};
  }

  bool is_aligned() const { return are_aligned(source, target, x); }

  // Allocates the tables for the gradients of the weights and the bias, if they are wanted.
  PartialSums tables(const Depthwise& p, int64_t parts, bool tap_major, Device& device) const {
    const int64_t size = parts * p.channels * (p.rows.kernel * p.cols.kernel + 1);
    return {wants_weight_gradient ? device.scratch(size * bytes_of(accumulator(p.dtype))) : nullptr,
            parts, tap_major};
  }
};

// The tiled kernels. Each returns nothing, and launches nothing, if its tiles do not fit the shape.
std::optional<PartialSums> depthwise_nchw(const Depthwise&, const Pass<>&, Device&);
std::optional<PartialSums> depthwise_nhwc(const Depthwise&, const Pass<>&, Device&);
std::optional<PartialSums> depthwise_stride2(const Depthwise&, const Pass<>&, Device&);

// The K x K filters of V adjacent channels, in registers. The epilogue's scale is folded into the
// weights and its mean into the bias, so a norm costs nothing for each output.
template <int K, int V>
struct FoldedFilter {
  // Entry t of `weight` takes the filter's tap order(t).
  template <bool kEpilogue, class T, class Order>
  __device__ __forceinline__ void load_from(const Pass<T>& pass, int64_t channel, Order order) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const auto c =
          kEpilogue ? read<T>(pass.epilogue, channel + v) : Coefficients<float>{0, 1, 0, 1};
      bias[v] = c.normalise(0.f), slope[v] = c.slope;
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) {
        weight[tap][v] =
            pinned(upcast(load(pass.weight + (channel + v) * (K * K) + order(tap))) * c.scale);
      }
    }
  }

  Pack<float, V> weight[K * K], bias, slope;
};

// Sums each entry over the warp, and writes the sums as one channel's row of a table.
template <int kEntries>
__device__ __forceinline__ void store_warp_sums(const float (&entries)[kEntries], float* row,
                                                bool active) {
  const int lane = threadIdx.x % kWarpSize;
  float own = 0;
#pragma unroll
  for (int entry = 0; entry < kEntries; ++entry) {
    const float sum = warp_sum(entries[entry]);
    if (lane == entry % kWarpSize) own = sum;
    if (entry % kWarpSize == kWarpSize - 1 || entry == kEntries - 1) {
      store(row + entry / kWarpSize * kWarpSize + lane, own, active && lane <= entry % kWarpSize);
    }
  }
}

// Calls visit(T{}, Constant<window>{}, Constant<wants_weight_gradient>{}).
template <class Visitor>
void visit_stride1(const Depthwise& p, const Pass<>& pass, Visitor visit) {
  visit_dtype<float>(p.dtype, [&](auto type) {
    visit_constant<3, 5, 7>(p.rows.kernel, [&](auto window) {
      visit_constant<0, 1>(pass.wants_weight_gradient,
                           [&](auto flag) { visit(type, window, flag); });
    });
  });
}

}  // namespace mbaops::cuda
