// What the MRB kernels share: a 3x3 filter that runs down a column of a tile.
#pragma once

#include "cuda/common/divide.h"
#include "cuda/common/epilogue.h"

namespace mbaops::cuda {

// Three adjacent pixels of V channels.
template <class A, int V>
using Triple = Pack<Pack<A, V>, 3>;

template <int V, class T>
__device__ __forceinline__ Triple<Acc<T>, V> load_triple(const T* shared, int pixel_stride) {
  return generate<3>(
      [&](int j) { return upcast(load_shared(as_pack<V>(shared + j * pixel_stride))); });
}

template <class A, int V>
struct ColumnFilter {
  Pack<A, V> weights[9], bias;
  Pack<A, V> one_row{}, two_rows{};  // unfinished sums over one and two rows

  // Sets V weights, from position `first` of the channels' filters as they lie in memory.
  __device__ __forceinline__ void set_weights(int first, const Pack<A, V>& run) {
#pragma unroll
    for (int i = 0; i < V; ++i) weights[(first + i) % 9][(first + i) / 9] = run[i];
  }

  // Returns `sum` plus the products of one row of the filter.
  __device__ __forceinline__ Pack<A, V> add_row(Pack<A, V> sum, int row,
                                                const Triple<A, V>& x) const {
#pragma unroll
    for (int j = 0; j < 3; ++j) sum += weights[3 * row + j] * x[j];
    return sum;
  }

  // Takes the next row. From the third on, it returns the output centred on the previous row.
  __device__ __forceinline__ Pack<A, V> push(const Triple<A, V>& x) {
    const Pack<A, V> done = add_row(two_rows, 2, x);
    two_rows = add_row(one_row, 1, x);
    one_row = add_row(bias, 0, x);
    return done;
  }
};

}  // namespace mbaops::cuda
