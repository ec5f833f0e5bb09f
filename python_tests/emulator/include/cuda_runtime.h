// Stands in for CUDA's runtime header when a host compiler builds the .cu files: the built-in
// variables, barriers, shuffles and launches that the kernels use. What is missing here (static
// shared arrays, atomics, partial warp masks) is something that the kernels do without.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#include <cstring>

#include "emulator.h"

#define MBAOPS_EMULATOR 1
#define __launch_bounds__(...)
#undef __shared__
#undef __forceinline__
#define __forceinline__ inline

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

// ---- Device side ----

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::exchange(mask, line);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  if (mask != ~0u) emulator::fail("a shuffle must name the whole warp");
  return emulator::exchange(value, line)[(emulator::lane() & -width) + (lane & (width - 1))];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, emulator::lane() ^ flip, 32, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int line = __builtin_LINE()) {
  const int lane = emulator::lane();
  return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane, 32, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int line = __builtin_LINE()) {
  const int lane = emulator::lane();
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane, 32, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  if (mask != ~0u) emulator::fail("a ballot must name the whole warp");
  const bool* votes = emulator::exchange(vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned{votes[lane]} << lane;
  return bits;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t{a} * b) >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }  // NaN gives 0
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
#define __fdividef(a, b) ((a) / (b))

// ---- Host side ----

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute name, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), name, value);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "kernel parameters are limited to 4 KiB");
  auto thread = [&] { kernel(arguments...); };
  return emulator::run(
      *config, reinterpret_cast<const void*>(kernel),
      [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
}
