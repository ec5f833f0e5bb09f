// What the depthwise kernels share.
//
// At stride 1 with the padding that keeps the size, the backward pass is a convolution too. With g
// the output's gradient and t a tap,
//   grad_x[p] = sum_t weight[t] * g[p - t],    grad_weight[t] = sum_p x[p] * g[p - t],
// so the forward kernel, with its filter rotated by 180 degrees, gets both from one read of g.
//
// With any other padding, the input and the output differ in size. The kernels then work on a grid
// as large as the larger of the two, with the smaller in its middle, where the same formulas hold.
#pragma once

#include <algorithm>

#include "core/depthwise.h"
#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {

// What a forward or backward pass computes.
struct PassOptions {
  bool backward, wants_target, wants_weight_gradient;
  Epilogue epilogue;  // empty in the backward pass
  // A test of this flag is cheaper than the jump table that a test of the activation becomes.
  bool activates = epilogue.activation != Activation::none;
};

// No pointer of a pass is null, so that kernels can always compute addresses. An unused `target` or
// `x` points at the other of the two.
template <class T = void>
struct Pass : PassOptions {
  const T* source;  // x, or g in the backward pass
  Parameter weight;
  T* target;   // the output, or grad_x in the backward pass
  const T* x;  // for the weights' gradient

  template <class U>
  operator Pass<U>() const {
    return {*this, static_cast<const U*>(source), weight, static_cast<U*>(target),
            static_cast<const U*>(x)};
  }

  // Calls visit() with a pointer to the weights, which may be float32 beside maps of a half type.
  template <class Visitor>
  __device__ __forceinline__ void visit_weight(Visitor visit) const {
    if constexpr (sizeof(T) == 2) {
      if (weight.dtype == DType::f32) return visit(static_cast<const float*>(weight.data));
    }
    visit(static_cast<const T*>(weight.data));
  }

  // Float32 weights are rounded to the maps' type, as autocast would round them.
  template <class W>
  static __device__ __forceinline__ Acc<T> load_weight(const W* address, bool active = true) {
    return upcast(static_cast<T>(load(address, active)));
  }

  bool is_aligned() const { return are_aligned(source, target, x); }

  // Allocates the tables for the gradients of the weights and the bias, if they are wanted.
  PartialSums tables(const Depthwise& p, int64_t parts, bool tap_major, Device& device) const {
    const int64_t size = parts * p.channels * (p.rows.kernel * p.cols.kernel + 1);
    return {wants_weight_gradient ? device.scratch(size * bytes_of(accumulator(p.dtype))) : nullptr,
            parts, tap_major};
  }
};

// The tiled kernels.
PartialSums depthwise_nchw(const Depthwise&, const Pass<>&, Device&);
PartialSums depthwise_nhwc(const Depthwise&, const Pass<>&, Device&);
PartialSums depthwise_stride2(const Depthwise&, const Pass<>&, Device&);

// Returns the length of the grid that the kernels for stride 1 work on.
inline int grid_size(const ConvAxis& axis) { return checked_int(std::max(axis.in, axis.out)); }

// Where a pass's source or target lies along one axis of that grid.
struct Extent {
  Extent() = default;
  Extent(const ConvAxis& axis, bool is_output)
      : size(checked_int(is_output ? axis.out : axis.in)), margin((grid_size(axis) - size) / 2) {}

  __device__ __forceinline__ bool contains(int position) const {
    return within(position - margin, size);
  }

  int size, margin;
};

// Returns the address `count` strides of `bytes` further on. That is one multiply-add, where
// pointer arithmetic would scale the product in one or two more instructions.
template <class T>
__device__ __forceinline__ T* advance(T* address, int count, int bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(address) + int64_t{count} * bytes);
}

// The K x K filters of V adjacent channels, in registers. The epilogue's scale is folded into the
// weights and its mean into the bias, so a norm costs nothing for each output.
template <int K, int V>
struct FoldedFilter {
  // Entry t of `weight` takes the filter's tap order(t).
  template <bool kEpilogue, class T, class Order>
  __device__ __forceinline__ void load_from(const Pass<T>& pass, int64_t channel, Order order) {
    pass.visit_weight([&](const auto* all) {
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) {
        weight[tap] = generate<V>(
            [&](int v) { return pass.load_weight(all + (channel + v) * (K * K) + order(tap)); });
      }
    });
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const auto c =
          kEpilogue ? read<T>(pass.epilogue, channel + v) : Coefficients<float>{0, 1, 0, 1};
      bias[v] = c.normalise(0.f), slope[v] = c.slope;
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) weight[tap][v] = pinned(weight[tap][v] * c.scale);
    }
  }

  Pack<float, V> weight[K * K], bias, slope;
};

constexpr int kFewestLanes = 8;

// Sums each entry over `lanes` adjacent lanes, a power of two from kFewestLanes to 32, and writes
// the sums as one channel's row of a table. The whole warp calls this.
template <int kEntries>
__device__ __forceinline__ void store_warp_sums(const float (&entries)[kEntries], float* row,
                                                bool active, int lanes = kWarpSize) {
  constexpr int kRuns = ceil_div(kEntries, kFewestLanes);
  const int lane = threadIdx.x & (lanes - 1);
  Pack<float, kRuns> own{};  // each of eight lanes keeps every eighth entry
#pragma unroll
  for (int entry = 0; entry < kEntries; ++entry) {
    const float sum = warp_sum(entries[entry], 1, kFewestLanes);
    if (lane % kFewestLanes == entry % kFewestLanes) own[entry / kFewestLanes] = sum;
  }
  own = warp_sum(own, kFewestLanes, lanes);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int entry = run * kFewestLanes + lane;
    store(row + entry, own[run], active && lane < kFewestLanes && entry < kEntries);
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
