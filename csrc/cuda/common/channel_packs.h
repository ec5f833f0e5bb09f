// For kernels in which a thread keeps N adjacent channels of dense NHWC maps.
#pragma once

#include "cuda/common/memory.h"

namespace mbaops::cuda {

// Calls visit(T{}, Constant<N>{}). N fills 16 bytes if the maps allow that, and is otherwise 1.
template <class Visitor>
void visit_channel_packs(DType dtype, int64_t channels, bool aligned, Visitor visit) {
  visit_dtype(dtype, [&]<class T>(T) {
    if (aligned && channels % kPackSize<T> == 0) return visit(T{}, Constant<kPackSize<T>>{});
    visit(T{}, Constant<1>{});
  });
}

// Loads N elements, and converts them to the accumulator's type.
template <int N, class T>
__device__ __forceinline__ Pack<Acc<T>, N> load_channels(const T* address, bool active = true) {
  return upcast(load(as_pack<N>(address), active));
}

template <class T, int N>
__device__ __forceinline__ void store_channels(T* address, const Pack<Acc<T>, N>& values,
                                               bool active = true) {
  store(as_pack<N>(address), downcast<T>(values), active);
}

}  // namespace mbaops::cuda
