// What the two MRB kernels share: filling shared memory, and a 3x3 filter that runs down a column.
#pragma once

#include "cuda/common/hardswish.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

// Copies 16 bytes to shared memory, with zeros after the first `count` elements. `packed` is as
// load_run takes it. The copy is complete after commit_copies() and wait_copies().
template <class T>
__device__ __forceinline__ void stage_pack(T* shared, const T* global, int count, bool packed) {
  if (packed) {
    copy_async(shared, global, count > 0);
  } else {
    store_shared(as_pack<kPackSize<T>>(shared), gather<kPackSize<T>>(global, 1, count));
  }
}

// Three adjacent pixels of V channels.
template <class A, int V>
struct Triple {
  Pack<A, V> pixel[3];
};

template <int V, class T>
__device__ __forceinline__ Triple<Wide<T>, V> load_triple(const T* shared, int pixel_stride) {
  Triple<Wide<T>, V> triple;
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    triple.pixel[j] = widen(load_shared(as_pack<V>(shared + j * pixel_stride)));
  }
  return triple;
}

template <class A, int V>
__device__ __forceinline__ Triple<A, V> hardswish(const Triple<A, V>& x) {
  return {{hardswish(x.pixel[0]), hardswish(x.pixel[1]), hardswish(x.pixel[2])}};
}

template <class A, int V>
struct ColumnFilter {
  Pack<A, V> weights[9], bias;
  Pack<A, V> one_row{}, two_rows{};  // the sums that still lack rows

  // sum + the products of one row of the filter.
  __device__ __forceinline__ Pack<A, V> add_row(Pack<A, V> sum, int row,
                                                const Triple<A, V>& x) const {
#pragma unroll
    for (int j = 0; j < 3; ++j) {
#pragma unroll
      for (int v = 0; v < V; ++v) sum[v] += weights[3 * row + j][v] * x.pixel[j][v];
    }
    return sum;
  }

  // Takes the next row. From the third on, returns the output centred on the row before.
  __device__ __forceinline__ Pack<A, V> push(const Triple<A, V>& x) {
    const Pack<A, V> done = add_row(two_rows, 2, x);
    two_rows = add_row(one_row, 1, x);
    one_row = add_row(bias, 0, x);
    return done;
  }
};

}  // namespace mbaops::cuda
