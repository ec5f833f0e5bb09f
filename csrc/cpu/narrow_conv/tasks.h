// How the narrow convolutions share out tiles, and hide the wait for memory behind arithmetic.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu::narrow {

// The rows [top, bottom) and columns [left, right) of a plane, clipped to it, as runs of bytes.
struct Patch {
  Patch(int64_t height, int64_t width, int64_t item, int64_t top, int64_t bottom, int64_t left,
        int64_t right)
      : pitch(width * item) {
    top = std::max<int64_t>(top, 0), left = std::max<int64_t>(left, 0);
    start = top * pitch + left * item;
    bytes = (std::min(right, width) - left) * item;
    runs = bytes > 0 ? std::min(bottom, height) - top : 0;
    if (bytes == pitch && runs > 0) bytes *= std::exchange(runs, 1);
  }

  int64_t pitch, start, bytes, runs;
};

// Cache lines that a task will soon read or write. A tile takes a short run from each of hundreds
// of channels, which no hardware prefetcher follows, so the inner loops fetch one line with each
// step.
class Prefetches {
 public:
  static constexpr int64_t kLine = 64, kCapacity = 8192;

  // A loop's copy of what is left, kept in registers.
  struct Cursor {
    MBAOPS_INLINE void step() {
      if (next < end) __builtin_prefetch(reinterpret_cast<const void*>(*next++), 0, 2);
    }
    int64_t *next, *end;
  };

  void clear() { left = {lines_, lines_}; }

  // Drops a run that does not fit: more would not stay in the cache.
  MBAOPS_INLINE void add(const void* first, int64_t bytes) {
    constexpr int64_t kWide = kLanes<double>;  // addresses are listed a vector at a time
    const int64_t start = reinterpret_cast<intptr_t>(first) & -kLine;
    const int64_t count = ceil_div(reinterpret_cast<intptr_t>(first) - start + bytes, kLine);
    int64_t* const end = left.end;
    if (count + kWide > lines_ + kCapacity - end) return;
    Mask<double> lines = lane_numbers<double>() * kLine + start;
    for (int64_t i = 0; i < count; i += kWide, lines += kWide * kLine) {
      std::memcpy(end + i, &lines, sizeof lines);
    }
    left.end = end + count;
  }

  MBAOPS_INLINE void add(const char* plane, const Patch& patch) {
    for (int64_t i = 0; i < patch.runs; ++i)
      add(plane + patch.start + i * patch.pitch, patch.bytes);
  }

  Cursor left{lines_, lines_};

 private:
  int64_t lines_[kCapacity];
};

// Calls body(task, workspace, prefetches) for each task. A thread starts on its own range, and then
// helps with the others', since the time of a tile varies with where its memory is.
template <class Body>
void for_tasks(Device& device, int64_t tasks, int64_t work, int64_t bytes, const Body& body) {
  struct alignas(128) Range {
    std::atomic<int64_t> taken{0};
  };
  const int64_t count = std::min<int64_t>(device.threads(), tasks);
  std::vector<Range> ranges(count);
  parallel(device, count, work, bytes, [&](int64_t own, int64_t, void* workspace) {
    Prefetches prefetches;
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t range = (own + turn) % count;
      const int64_t first = tasks * range / count, end = tasks * (range + 1) / count;
      for (int64_t task; (task = first + ranges[range].taken++) < end;) {
        body(task, workspace, prefetches);
      }
    }
  });
}

// Faults in a large new output, each thread its own part. Threads that own different rows of the
// same channels would otherwise reach each huge page together, and all clear a copy of it.
inline void touch_pages(Device& device, void* data, int64_t bytes) {
  constexpr int64_t kPage = 4096, kAlwaysFresh = 32 << 20;
  if (bytes < kAlwaysFresh) return;
  parallel(device, bytes / kPage, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page)
      static_cast<volatile char*>(data)[page * kPage] = 0;
  });
}

}  // namespace mbaops::cpu::narrow
