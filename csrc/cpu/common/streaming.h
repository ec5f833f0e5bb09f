// Streaming (non-temporal) stores go straight to DRAM. They do not read the output's old contents,
// and do not evict the inputs. They pay only where the output is too large to stay in the cache.
#pragma once

#include "core/hardware.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

// An op that touches more bytes than this overflows the last-level cache.
inline int64_t last_level_budget() { return cache_sizes().l3 / 8 * 7; }

// Only a vector that fills a cache line is streamed: scattered parts of lines are slow.
template <class T>
constexpr bool kStreams = sizeof(T) * kLanes<T> == 64;

// Whether an op that touches `traffic` bytes should stream vectors to `out` and to multiples of
// `step` elements after it.
template <class T>
bool should_stream(int64_t traffic, const T* out, int64_t step) {
  return kStreams<T> && traffic > last_level_budget() && step % kLanes<T> == 0 &&
         reinterpret_cast<uintptr_t>(out) % 64 == 0;
}

// `p` is aligned to 64 bytes. A thread calls end_streaming() before another reads the values.
template <class T>
MBAOPS_INLINE void stream(T* p, Vec<Acc<T>> value) {
#if defined(__AVX512F__)
  if constexpr (kStreams<T>) return _mm512_stream_si512((__m512i*)p, (__m512i)value);
#endif
  store(p, value);
}

MBAOPS_INLINE void end_streaming() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

}  // namespace mbaops::cpu
