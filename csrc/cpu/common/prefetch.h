// Prefetching that a kernel spreads over its arithmetic, for memory that it reads in more streams,
// or in shorter runs, than a hardware prefetcher follows.
#pragma once

#include <algorithm>

#include "cpu/common/simd.h"

namespace mbaops::cpu {

// Prefetches a line that is about to be written. Other cores then give up their copies at once, and
// not only when the store arrives. An x86 processor without the instruction ignores it.
MBAOPS_INLINE void prefetch_for_store(const void* p) {
#if defined(__AVX2__) && !defined(__clang__)  // Clang 16 cannot print an address operand
  asm volatile("prefetchw %a0" : : "p"(p));
#else
  __builtin_prefetch(p, 1);
#endif
}

// Prefetches one contiguous range of bytes into the L2 cache.
struct PrefetchRange {
  const char *next = nullptr, *end = nullptr;

  MBAOPS_INLINE void advance(int64_t lines) {
    if (next >= end) return;
#pragma GCC unroll 8
    for (int64_t i = 0; i < lines; ++i, next += kCacheLineBytes) __builtin_prefetch(next, 0, 2);
  }
};

// The rows [top, bottom) and columns [left, right) of a plane, clipped to it, as runs of bytes.
struct ByteRuns {
  ByteRuns(int64_t height, int64_t width, int64_t element_bytes, int64_t top, int64_t bottom,
           int64_t left, int64_t right)
      : pitch(width * element_bytes) {
    top = std::max<int64_t>(top, 0), left = std::max<int64_t>(left, 0);
    start = top * pitch + left * element_bytes;
    bytes = (std::min(right, width) - left) * element_bytes;
    count = bytes > 0 ? std::min(bottom, height) - top : 0;
    if (bytes == pitch && count > 0) bytes *= std::exchange(count, 1);
  }

  int64_t pitch, start, bytes, count;
};

// A list of scattered cache lines, which an inner loop prefetches one with each of its steps.
class PrefetchQueue {
 public:
  // A loop works on a copy of the cursor, which then stays in registers.
  struct Cursor {
    MBAOPS_INLINE void step() {
      if (next < end) __builtin_prefetch(reinterpret_cast<const void*>(*next++), 0, 2);
    }
    int64_t *next, *end;
  };

  void clear() { pending = {lines_, lines_}; }

  // A run that does not fit is dropped, since more lines would not stay in the cache.
  MBAOPS_INLINE void add(const void* first, int64_t bytes) {
    constexpr int64_t L = kLanes<double>;  // Addresses are listed a vector at a time.
    const int64_t address = reinterpret_cast<intptr_t>(first), start = address & -kCacheLineBytes;
    const int64_t count = ceil_div(address - start + bytes, kCacheLineBytes);
    int64_t* const end = pending.end;
    if (count + L > lines_ + kCapacity - end) return;
    Mask<double> lines = lane_numbers<double>() * kCacheLineBytes + start;
    for (int64_t i = 0; i < count; i += L, lines += L * kCacheLineBytes) {
      std::memcpy(end + i, &lines, sizeof lines);
    }
    pending.end = end + count;
  }

  MBAOPS_INLINE void add(const char* plane, const ByteRuns& runs) {
    for (int64_t i = 0; i < runs.count; ++i) add(plane + runs.start + i * runs.pitch, runs.bytes);
  }

  // Adds the lines [first, last) of the queue again, `shift` bytes further on.
  MBAOPS_INLINE void repeat(const int64_t* first, const int64_t* last, int64_t shift) {
    constexpr int64_t L = kLanes<double>;
    const int64_t count = last - first;
    int64_t* const end = pending.end;
    if (count + L > lines_ + kCapacity - end) return;
    for (int64_t i = 0; i < count; i += L) {
      Mask<double> lines;
      std::memcpy(&lines, first + i, sizeof lines);
      lines += shift;
      std::memcpy(end + i, &lines, sizeof lines);
    }
    pending.end = end + count;
  }

  Cursor pending{lines_, lines_};

 private:
  static constexpr int64_t kCapacity = 8192;
  int64_t lines_[kCapacity];
};

}  // namespace mbaops::cpu
