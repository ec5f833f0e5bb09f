// All inline PTX, each instruction beside the host twin that the emulator runs in its place.
#pragma once

#include "cuda/memory.h"

namespace mbaops::cuda {

// Hides where a value came from. To save a register, the compiler otherwise computes it again
// inside the loops that use it.
template <class T>
__device__ __forceinline__ T pinned(T value) {
#if !defined(MBAOPS_EMULATOR)
  if constexpr (std::is_same_v<T, float>) asm volatile("" : "+f"(value));
  if constexpr (std::is_same_v<T, int>) asm volatile("" : "+r"(value));
#endif
  return value;
}

// exp(x) in two instructions, within 1e-6 for |x| < 10. Results below 2^-126 become zero.
__device__ __forceinline__ float fast_exp(float x) {
  float power = x * 1.44269504f;
#if defined(MBAOPS_EMULATOR)
  power = power < -126 ? 0 : exp2f(power);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
#endif
  return power;
}

__device__ __forceinline__ double fast_exp(double x) { return exp(x); }

// cp.async: starts copying 4, 8 or 16 aligned bytes from global to shared memory, or zeros if not
// `active`. The calling thread may read them after wait_copies(), others after a barrier besides.
// Before sm_80 the copy passes through registers and is complete at once.
template <int kBytes = 16>
MBAOPS_ACCESS void copy_async(void* shared, const void* global, bool active = true) {
#if defined(MBAOPS_EMULATOR)
  emulator::copy_async(shared, active ? global : nullptr, kBytes);
#elif __CUDA_ARCH__ >= 800
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const int source_bytes = active ? kBytes : 0;
  if constexpr (kBytes == 16) {  // the only size that may bypass the L1 cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
#else
  using Bytes = Pack<uint32_t, kBytes / 4>;
  store_shared(static_cast<Bytes*>(shared), load(static_cast<const Bytes*>(global), active));
#endif
}

// Closes the group of copies that this thread started since its last commit.
__device__ __forceinline__ void commit_copies() {
#if defined(MBAOPS_EMULATOR)
  emulator::commit_copies();
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most kPending of this thread's committed groups, the newest, are in flight.
template <int kPending = 0>
__device__ __forceinline__ void wait_copies() {
#if defined(MBAOPS_EMULATOR)
  emulator::wait_copies(kPending);
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace mbaops::cuda
