// A tile of pixels of an NCHW map, and copies between one channel of it and a dense row in the
// cache.
#pragma once

#include "cpu/narrow_conv/microkernel.h"

namespace mbaops::cpu::narrow {

// Rounds the length of a row up to an odd number of cache lines, so that the rows of a matrix
// spread over all of a cache's sets.
template <class A>
constexpr int64_t odd_lines(int64_t values) {
  constexpr int64_t kLineValues = kCacheLineBytes / sizeof(A);
  return round_up(values, kLineValues) | kLineValues;
}

// A list of vectors, each within one row of the map.
struct PixelTile {
  static constexpr int kCapacity = 128;

  void add(int64_t position, int64_t pixel, int64_t valid) {
    positions[count] = position;
    pixels[count] = pixel;
    lanes[count++] = static_cast<int>(valid);
  }

  // Fills the last group of positions with repeats, whose results nobody reads.
  void close() {
    for (int v = count; v % kGroup; ++v) positions[v] = positions[count - 1];
  }

  int count = 0;
  int64_t positions[kCapacity];  // in a channel of the staged input
  int64_t pixels[kCapacity];     // in a channel of the map
  int lanes[kCapacity];          // the number of pixels in each vector
};

// Copies or adds a channel's pixels to `row`, with zeros in the lanes that do not exist.
template <bool Add, class T>
MBAOPS_INLINE void read_channel(const PixelTile& tile, const T* plane, Acc<T>* row) {
  for (int v = 0, count = tile.count; v < count; ++v, row += kLanes<T>) {
    const auto value = load(plane + tile.pixels[v], tile.lanes[v]);
    store(row, Add ? load(row) + value : value);
  }
}

// Stores epilogue(row + residual) as a channel's pixels. The residual may be null. A store waits
// for its cache line, so this also prefetches the lines of the channel that lies `next` values on.
template <class T>
MBAOPS_INLINE void write_channel(const PixelTile& tile, const Acc<T>* row, const T* residual,
                                 VectorEpilogue<Acc<T>> epilogue, T* plane, int64_t next) {
  with_activation(epilogue.activation, [&](Activation known) MBAOPS_LAMBDA {
    epilogue.activation = known;
    for (int v = 0, count = tile.count; v < count; ++v, row += kLanes<T>) {
      const int64_t pixel = tile.pixels[v], lanes = tile.lanes[v];
      auto value = load(row);
      prefetch_for_store(plane + next + pixel);
      if (residual) __builtin_prefetch(residual + next + pixel);
      if (residual) value += load(residual + pixel, lanes);
      store(plane + pixel, epilogue(value), lanes);
    }
  });
}

}  // namespace mbaops::cpu::narrow
