// Sums across threads. The order of the additions is fixed, so results repeat from run to run.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

constexpr unsigned kWholeWarp = 0xffffffffu;

// Gives each lane the sum over the lanes that differ from it only in the bits from `first` up to
// but not including `end`, both powers of two. The whole warp calls this.
template <class T>
__device__ __forceinline__ T warp_sum(T value, int first = 1, int end = kWarpSize) {
  for (int bit = first; bit < end; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

// This overload sums each element of a pack. Its loop stays rolled to keep the code short.
template <class A, int N>
__device__ __forceinline__ Pack<A, N> warp_sum(Pack<A, N> values, int first, int end = kWarpSize) {
#pragma unroll 1
  for (int bit = first; bit < end; bit *= 2) {
    values += generate<N>([&](int i) { return __shfl_xor_sync(kWholeWarp, values[i], bit); });
  }
  return values;
}

// Gives every thread of a one-dimensional block of whole warps the sum over the threads that have
// the same index modulo kLanes. `shared` has kLanes values for each warp, and is free on return.
template <int kLanes = 1, class T>
__device__ __forceinline__ T block_sum(T value, T* shared) {
  const int lane = threadIdx.x % kWarpSize, count = blockDim.x / kWarpSize * kLanes;
  store_shared(shared + threadIdx.x / kWarpSize * kLanes + lane, warp_sum(value, kLanes),
               lane < kLanes);
  __syncthreads();
  value = load_shared(shared + lane, lane < count);
#pragma unroll 1
  for (int i = lane + kWarpSize; kLanes > 1 && i < count; i += kWarpSize)
    value += load_shared(shared + i);
  __syncthreads();
  return warp_sum(value, kLanes);
}

}  // namespace mbaops::cuda
