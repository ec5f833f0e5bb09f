// All inline PTX and math intrinsics. Each PTX instruction stands beside the host code that the
// emulator runs in its place.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

// Keeps a value in a register by hiding where it came from. The compiler may otherwise compute it
// again inside the loops that use it.
template <class T>
__device__ __forceinline__ T pinned(T value) {
#if !defined(MBAOPS_EMULATOR)
  if constexpr (std::is_same_v<T, float>) asm volatile("" : "+f"(value));
  if constexpr (std::is_same_v<T, int>) asm volatile("" : "+r"(value));
#endif
  return value;
}

// Computes exp(x) in two instructions, within 1e-6 for |x| < 10. Results below 2^-126 become zero.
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
__device__ __forceinline__ float fast_divide(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double fast_divide(double a, double b) { return a / b; }
__device__ __forceinline__ float inverse_sqrt(float x) { return rsqrtf(x); }
__device__ __forceinline__ double inverse_sqrt(double x) { return rsqrt(x); }

// Clamps a number to [0, 1].
__device__ __forceinline__ float saturate(float x) { return __saturatef(x); }
__device__ __forceinline__ double saturate(double x) { return x <= 0 ? 0 : x >= 1 ? 1 : x; }

// The softmax of a logit is exp(logit - largest) * factor. The two numbers are kept apart, because
// their combination, the log-sum-exp, would lose precision beside a large logit.
template <class A>
struct alignas(2 * sizeof(A)) Softmax {
  A largest, factor;

  __device__ __forceinline__ A operator()(A logit) const {
    return fast_exp(logit - largest) * factor;
  }
};

// cp.async: starts copying 4, 8 or 16 aligned bytes from global to shared memory, or zeros if not
// `active`. The calling thread may read them after wait_copies(); others also need a barrier.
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

// Copies 16 bytes to shared memory, with zeros after the first `count` elements. `packed` means the
// same as for load_run. The copy is complete after commit_copies() and wait_copies().
template <class T>
__device__ __forceinline__ void stage_pack(T* shared, const T* global, int count, bool packed) {
  if (packed) {
    copy_async(shared, global, count > 0);
  } else {
    store_shared(as_pack<kPackSize<T>>(shared), gather<kPackSize<T>>(global, 1, count));
  }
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

// A barrier for a whole block whose warps have different roles, and so reach it at different places
// in the code. __syncthreads() does not allow that. Each warp must call this equally often.
__device__ __forceinline__ void sync_roles() {
#if defined(MBAOPS_EMULATOR)
  __syncthreads();
#else
  asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
#endif
}

// Rounds to the nearest value with ten fraction bits, as TF32 products need their operands.
__device__ __forceinline__ float round_to_tf32(float x) {
#if defined(MBAOPS_EMULATOR) || __CUDA_ARCH__ < 800
  return x != x ? NAN : bit_cast<float>((bit_cast<uint32_t>(x) + 0x1000) & 0xffffe000u);
#else
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bit_cast<float>(bits);
#endif
}

// A kernel may call mma() if the code that this GPU runs for it was compiled for sm_80 or later.
template <class Kernel>
bool has_mma([[maybe_unused]] Kernel* kernel) {
#if defined(MBAOPS_EMULATOR)
  return gpu::architecture() >= 80;
#else
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 80;
#endif
}

// mma.sync: the whole warp adds a (16 x depth) times (depth x 8) product to fp32 sums. The depth is
// eight 32-bit words: 16 values of a half type, or 8 of TF32 where T is float. With g = lane / 4
// and t = lane % 4, a lane holds
//   a[0], a[2]:  words t and t + 4 of row g        a[1], a[3]:  the same of row g + 8
//   b[0], b[1]:  words t and t + 4 of column g
//   d0, d1:      columns 2t and 2t + 1 of row g    d2, d3:      the same of row g + 8
// Callers may order the words along the depth in any way, as long as a and b agree.
template <class T>
__device__ __forceinline__ void mma(float& d0, float& d1, float& d2, float& d3, const Words& a,
                                    const Pack<uint32_t, 2>& b) {
#if defined(MBAOPS_EMULATOR)
  if (gpu::architecture() < 80) emulator::fail("this mma.sync needs sm_80");
  constexpr int kPerWord = 4 / sizeof(T);
  struct Operands {
    float a[4][kPerWord], b[2][kPerWord];
  } own;
  for (int i = 0; i < 6; ++i) {
    const uint32_t word = (i < 4 ? a[i] : b[i - 4]) & (kPerWord == 1 ? 0xffffe000u : ~0u);
    const auto values = upcast(bit_cast<Pack<T, kPerWord>>(word));
    memcpy(i < 4 ? own.a[i] : own.b[i - 4], &values, sizeof(values));
  }
  const Operands* lanes = emulator::exchange(own);
  const Operands *row = lanes + emulator::lane() / 4 * 4,
                 *column = lanes + emulator::lane() % 4 * 8;
  for (int t = 0; t < 4; ++t) {
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kPerWord; ++i) {
        const float upper = row[t].a[2 * half][i], lower = row[t].a[2 * half + 1][i];
        const float left = column[t].b[half][i], right = column[4 + t].b[half][i];
        d0 += upper * left, d1 += upper * right, d2 += lower * left, d3 += lower * right;
      }
    }
  }
#elif __CUDA_ARCH__ >= 800
#define MBAOPS_MMA(shape, type)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    MBAOPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    MBAOPS_MMA("m16n8k16", "bf16");
  } else {
    MBAOPS_MMA("m16n8k8", "tf32");
  }
#undef MBAOPS_MMA
#else
  __trap();
#endif
}

// ldmatrix.x4: the whole warp loads four matrices of eight 16-byte rows from shared memory. Lane
// 8i + r gives the address of row r of matrix i; lane 4g + t gets word t of each one's row g.
MBAOPS_ACCESS Words load_matrices(const void* row) {
  Words words;
#if defined(MBAOPS_EMULATOR)
  const auto* rows = emulator::exchange(load_shared(static_cast<const Words*>(row)));
  for (int i = 0; i < 4; ++i) words[i] = rows[8 * i + emulator::lane() / 4][emulator::lane() % 4];
#else
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
#endif
  return words;
}

}  // namespace mbaops::cuda
