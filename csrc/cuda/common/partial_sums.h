// Reductions over pixels take two launches. In the first, each block or warp writes partial sums.
// The second adds those up in a fixed order, so results repeat without atomics.
#pragma once

#include "cuda/common/divide.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {

template <class A>
constexpr int64_t column_sum_bytes(int threads, int lanes, int columns_per_lane) {
  return int64_t{sizeof(A)} * (threads / kWarpSize) * lanes * (3 * columns_per_lane / 2);
}

// Views the block's threads as rows of `lanes`, a power of two up to 32, and sums values[k] down
// each column. For each lane and k, one thread calls use(lane, k, sum). Adjacent threads get kRun
// values of k for one lane, and then for the next lane.
// The whole block calls this. `shared` has column_sum_bytes(), and is free again on return.
template <int kRun, class A, int K, class Use>
__device__ __forceinline__ void sum_columns(Pack<A, K> values, int lanes, A* shared, Use use) {
  values = warp_sum(values, lanes);
  constexpr int kPitch = kRun | 1;  // an odd pitch spreads the lanes over the banks
  const int lane = threadIdx.x % kWarpSize, warp_pitch = lanes * (K / kRun) * kPitch;
  A* own = shared + threadIdx.x / kWarpSize * warp_pitch + lane * kPitch;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    store_shared(own + k / kRun * lanes * kPitch + k % kRun, values[k], lane < lanes);
  }
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < lanes * K; column += blockDim.x) {
    const int run = column / kRun, in_run = column % kRun;
    A sum = 0;
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      sum += load_shared(shared + warp * warp_pitch + run * kPitch + in_run);
    }
    use(run & (lanes - 1), (run >> __popc(lanes - 1)) * kRun + in_run, sum);
  }
  __syncthreads();
}

// Helps a second launch to add up the rows of a (parts, columns) matrix. A block takes 8 columns.
struct ColumnTotals {
  static constexpr int kThreads = 256, kLanes = 8;

  template <class A>
  static Grid grid(int64_t columns) {
    return {ceil_div(columns, kLanes), kThreads, kThreads / kWarpSize * kLanes * sizeof(A)};
  }

  static __device__ __forceinline__ int64_t column() {
    return int64_t{blockIdx.x} * kLanes + threadIdx.x % kLanes;
  }

  // One thread of each column writes its result.
  static __device__ __forceinline__ bool writes(int64_t columns) {
    return threadIdx.x < kLanes && column() < columns;
  }

  // Gives each thread the sum of term(part) over all parts, for its column.
  template <class A, class Term>
  static __device__ __forceinline__ A sum(int64_t parts, Term term) {
    A total = 0;
#pragma unroll 4
    for (int64_t part = threadIdx.x / kLanes; part < parts; part += kThreads / kLanes) {
      total += term(part);
    }
    return block_sum<kLanes>(total, shared_memory<A>());
  }

  template <class A>
  static __device__ __forceinline__ A sum(const A* matrix, int64_t parts, int64_t columns) {
    return sum<A>(parts, [&](int64_t part) {
      return load(matrix + part * columns + column(), column() < columns);
    });
  }
};

// `parts` dense tables of the accumulator type that add up to ParameterGradients. For each channel,
// a table has an entry for each tap, and then one for each further gradient that is not null. Its
// shape is (entries, channels) if `tap_major`, and otherwise (channels, entries).
struct PartialSums {
  void* data = nullptr;
  int64_t parts = 0;
  bool tap_major = false;
};

struct ParameterGradients {
  DType dtype;
  int64_t channels, taps;
  void* weight;                            // (channels, taps)
  void *bias = nullptr, *extra = nullptr;  // (channels); `extra` requires `bias`
};

void sum_tables(const PartialSums& tables, const ParameterGradients& grads, Device& device);

}  // namespace mbaops::cuda
