// Sums across threads, always in the same order, so that results repeat from run to run.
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

// Gives every thread of a one-dimensional block of whole warps the block's sum. `warp_sums` is
// shared memory for one T per warp, and is free again on return.
template <class T>
__device__ __forceinline__ T block_sum(T value, T* warp_sums) {
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  store_shared(warp_sums + threadIdx.x / kWarpSize, warp_sum(value), lane == 0);
  __syncthreads();
  value = warp_sum(load_shared(warp_sums + lane, lane < warps));
  __syncthreads();
  return value;
}

}  // namespace mbaops::cuda
