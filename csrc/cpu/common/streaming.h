// Streaming (non-temporal) stores go straight to DRAM. They do not read the output's old contents,
// and do not evict the inputs. They pay only where the output is too large to stay in the cache.
#pragma once

#include "core/hardware.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

// An op that touches more bytes than this overflows the last-level cache.
inline int64_t last_level_budget() { return cache_sizes().l3 / 8 * 7; }

// Only whole cache lines are streamed, since scattered parts of lines are slow. `Run` is the number
// of consecutive vectors that a kernel stores together.
template <class T, int Run = 1>
constexpr bool kStreams = sizeof(T) >= 4 && kVectorBytes >= 32 && Run * kVectorBytes >= 64;

// Whether an op that touches `traffic` bytes should stream vectors to `out` and to multiples of
// `step` elements after it.
template <int Run = 1, class T>
bool should_stream(int64_t traffic, const T* out, int64_t step) {
  return kStreams<T, Run> && traffic > last_level_budget() && step * sizeof(T) % 64 == 0 &&
         reinterpret_cast<uintptr_t>(out) % 64 == 0;
}

// `p` is aligned to a vector. A thread calls end_streaming() before another reads the values.
template <class T>
MBAOPS_INLINE void stream(T* p, Vec<Acc<T>> value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) >= 4) return _mm512_stream_si512((__m512i*)p, (__m512i)value);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) return _mm256_stream_si256((__m256i*)p, (__m256i)value);
#endif
  store(p, value);
}

MBAOPS_INLINE void end_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

}  // namespace mbaops::cpu
