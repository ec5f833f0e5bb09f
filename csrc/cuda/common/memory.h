// Every global and shared access of a kernel goes through these wrappers. Under nvcc each is one
// instruction for up to 16 bytes. The emulator also checks and counts each access.
//
// If `active` is false, a wrapper touches no memory, and a load returns zeros. Where lanes differ,
// prefer that to an `if`: the emulator then knows which accesses belong to one warp instruction.
#pragma once

#include "cuda/common/pack.h"

#ifdef MBAOPS_EMULATOR
#define MBAOPS_ACCESS [[gnu::always_inline]] inline
#define MBAOPS_OBSERVE(kind, address, bytes) \
  emulator::access(emulator::Access::kind, address, bytes)
#else
#define MBAOPS_ACCESS __device__ __forceinline__
#define MBAOPS_OBSERVE(kind, address, bytes)
#endif

namespace mbaops::cuda {

// The built-in type that moves a V in one instruction.
template <class V>
using Bits = std::conditional_t<
    sizeof(V) == 16, uint4,
    std::conditional_t<sizeof(V) == 8, uint2,
                       std::conditional_t<sizeof(V) == 4, uint32_t,
                                          std::conditional_t<sizeof(V) == 2, uint16_t, uint8_t>>>>;

// Returns the block's dynamic shared memory, aligned to 128 bytes. Kernels use no static shared
// arrays, because the emulator could not check their bounds.
template <class T>
__device__ __forceinline__ T* shared_memory() {
#ifdef MBAOPS_EMULATOR
  return static_cast<T*>(emulator::shared_memory());
#else
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
#endif
}

// Views the N elements at an address that is aligned to their size as one pack.
template <int N, class T>
__device__ __forceinline__ auto* as_pack(T* address) {
  using Packed = Pack<std::remove_const_t<T>, N>;
  return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Packed, Packed>*>(address);
}

// Returns how many elements `address` lies past a 16-byte boundary.
template <class T>
__host__ __device__ __forceinline__ int misalignment(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T));
}

// Tests whether all the addresses, which may be null, lie on 16-byte boundaries.
template <class... Types>
bool are_aligned(Types*... addresses) {
  return (reinterpret_cast<uintptr_t>(addresses) | ...) % 16 == 0;
}

// Sixteen bytes of any type. Kernels hold a load that is still in flight as Words: where branches
// join, the compiler splits a pack of a half type into its elements, which waits for the load.
using Words = Pack<uint32_t, 4>;

// Loads global memory that nothing writes during this launch.
template <class V>
MBAOPS_ACCESS V load(const V* address, bool active = true) {
  if constexpr (sizeof(V) > 16) {
    const auto* words = reinterpret_cast<const Words*>(address);
    return bit_cast<V>(generate<sizeof(V) / 16>([&](int i) { return load(words + i, active); }));
  } else {
    MBAOPS_OBSERVE(kGlobalLoad, active ? address : nullptr, sizeof(V));
    Bits<V> bits{};
    if (active) bits = __ldg(reinterpret_cast<const Bits<V>*>(address));
    return bit_cast<V>(bits);
  }
}

template <class V>
MBAOPS_ACCESS void store(V* address, const V& value, bool active = true) {
  MBAOPS_OBSERVE(kGlobalStore, active ? address : nullptr, sizeof(V));
  if (active) *reinterpret_cast<Bits<V>*>(address) = bit_cast<Bits<V>>(value);
}

// A store of 16 bytes that stays one instruction. The compiler splits a plain one into words where
// another branch stores the same elements one by one.
template <class V>
MBAOPS_ACCESS void store_unsplit(V* address, const V& value, bool active = true) {
#ifdef MBAOPS_EMULATOR
  store(address, value, active);
#else
  if (active) __stwb(reinterpret_cast<uint4*>(address), bit_cast<uint4>(value));
#endif
}

template <class V>
MBAOPS_ACCESS V load_shared(const V* address, bool active = true) {
  MBAOPS_OBSERVE(kSharedLoad, active ? address : nullptr, sizeof(V));
  Bits<V> bits{};
  if (active) bits = *reinterpret_cast<const Bits<V>*>(address);
  return bit_cast<V>(bits);
}

template <class V>
MBAOPS_ACCESS void store_shared(V* address, const V& value, bool active = true) {
  MBAOPS_OBSERVE(kSharedStore, active ? address : nullptr, sizeof(V));
  if (active) *reinterpret_cast<Bits<V>*>(address) = bit_cast<Bits<V>>(value);
}

// Loads the first `count` of N elements that lie `stride` apart, one by one; the rest are zero.
template <int N, class T, class Index>
__device__ __forceinline__ Pack<T, N> gather(const T* address, Index stride, int count) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = load(address + i * stride, i < count);
  return pack;
}

template <class T, int N, class Index>
__device__ __forceinline__ void scatter(T* address, Index stride, int count,
                                        const Pack<T, N>& pack) {
#pragma unroll
  for (int i = 0; i < N; ++i) store(address + i * stride, pack[i], i < count);
}

// Loads up to N adjacent elements. `packed` is the same in all threads. It promises an
// address aligned to the pack, and a `count` of at least N or at most 0, for one vector load.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_run(const T* address, int count, bool packed) {
  return packed ? load(as_pack<N>(address), count > 0) : gather<N>(address, 1, count);
}

// This is load_run for 16 bytes, which unpack() converts later.
template <class T>
__device__ __forceinline__ Words load_words(const T* address, int count, bool packed) {
  if (packed) return load(reinterpret_cast<const Words*>(address), count > 0);
  return bit_cast<Words>(gather<kPackSize<T>>(address, 1, count));
}

template <class T>
__device__ __forceinline__ Pack<Acc<T>, kPackSize<T>> unpack(const Words& words) {
  return upcast(bit_cast<Pack<T, kPackSize<T>>>(words));
}

template <class T, int N>
__device__ __forceinline__ void store_run(T* address, int count, bool packed,
                                          const Pack<T, N>& pack) {
  if (packed) {
    store(as_pack<N>(address), pack, count > 0);
  } else {
    scatter(address, 1, count, pack);
  }
}

}  // namespace mbaops::cuda
