// How the narrow convolutions share out their tiles among threads.
#pragma once

#include <atomic>
#include <bit>
#include <vector>

#include "cpu/common/partial_sums.h"
#include "cpu/common/prefetch.h"

namespace mbaops::cpu::narrow {

// Calls body(task, workspace, prefetches) for each task, where the workspace holds `values` of A. A
// thread starts on its own range of tasks and then helps with the others', since the time of a tile
// varies with the cache that holds its memory.
template <class A, class Body>
void for_tasks(Device& device, int64_t tasks, int64_t work, int64_t values, const Body& body) {
  struct alignas(128) Range {
    std::atomic<int64_t> taken{0};
  };
  const int64_t count = std::min<int64_t>(device.threads(), tasks);
  std::vector<Range> ranges(count);
  parallel(device, count, work, values * sizeof(A), [&](int64_t own, int64_t, void* workspace) {
    PrefetchQueue prefetches;
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t range = (own + turn) % count;
      const int64_t first = tasks * range / count, end = tasks * (range + 1) / count;
      for (int64_t task; (task = first + ranges[range].taken++) < end;) {
        body(task, static_cast<A*>(workspace), prefetches);
      }
    }
  });
}

// Returns the fewest slices of a weight gradient that occupy the threads. Up to eight threads share
// the slices that one would make, so they all give the same result bit for bit.
inline int64_t least_slices(Device& device) { return device.threads() > 8 ? device.threads() : 1; }

// Runs `for_tasks` for a weight gradient of `size` values over a map of `pixels`. Calls body(tile,
// sums, workspace, prefetches) with the sums of the tile's slice, and returns the total of all
// slices.
template <class A, class Body>
const A* sum_over_tiles(Device& device, int64_t tiles, int64_t pixels, int64_t size, int64_t work,
                        int64_t values, const Body& body) {
  // A slice is long enough that clearing and adding its sums is a small part of its work,
  // unless that would leave threads idle.
  constexpr int64_t kLeastSlicePixels = 640, kMostSlices = 64, kMostSums = 1 << 22;
  size = round_up(size, kLanes<A>);
  const int64_t most = std::min({tiles, pixels / kLeastSlicePixels, kMostSums / size, kMostSlices});
  const int64_t usual = std::bit_floor<uint64_t>(std::max(most, std::min<int64_t>(tiles, 2)));
  const int64_t affordable = scratch_budget(device) / (size * sizeof(A));
  const int64_t slices = std::max(usual, std::min({tiles, least_slices(device), affordable}));
  A* all_sums = device.scratch_array<A>(slices * size);
  for_tasks<A>(device, slices, work, values, [&](int64_t slice, A* space, PrefetchQueue& queue) {
    A* sums = all_sums + slice * size;
    std::fill_n(sums, size, A{});
    const int64_t first = tiles * slice / slices, end = tiles * (slice + 1) / slices;
    for (int64_t tile = first; tile < end; ++tile) body(tile, sums, space, queue);
  });
  add_slices(device, all_sums, slices, size);
  return all_sums;
}

}  // namespace mbaops::cpu::narrow
