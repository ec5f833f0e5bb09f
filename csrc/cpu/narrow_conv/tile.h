// A tile of pixels of an NCHW map, and the moves between one channel of it and a dense row in
// cache.
#pragma once

#include "cpu/narrow_conv/microkernel.h"
#include "cpu/norm/coefficients.h"

namespace mbaops::cpu::narrow {

// A row of a cached matrix holds an odd number of cache lines, so that its rows share no cache
// sets.
template <class A>
constexpr int64_t spread(int64_t values) {
  constexpr int64_t kLine = 64 / sizeof(A);
  return round_up(values, kLine) | kLine;
}

// A list of vectors, each within one row of the map.
struct Tile {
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
  int lanes[kCapacity];          // how many of them exist
};

// row (+)= a channel's pixels, with zeros in the lanes that do not exist.
template <bool Add, class T>
MBAOPS_INLINE void read_channel(const Tile& tile, const T* plane, Acc<T>* row) {
  for (int v = 0, count = tile.count; v < count; ++v, row += kLanes<T>) {
    const auto value = load(plane + tile.pixels[v], tile.lanes[v]);
    store(row, Add ? load(row) + value : value);
  }
}

// One channel's norm and PReLU. With a slope of 1 the PReLU changes nothing.
template <class A>
struct ChannelTail {
  ChannelTail(const Coefficients<A>& all, int64_t c)
      : mean(splat(all.mean[c])),
        scale(splat(all.scale[c])),
        bias(splat(all.bias[c])),
        slope(splat(all.slope[c])) {}

  MBAOPS_INLINE Vec<A> operator()(Vec<A> x) const {
    const Vec<A> y = (x - mean) * scale + bias;
    return y > 0 ? y : y * slope;
  }

  Vec<A> mean, scale, bias, slope;
};

// A channel's pixels = tail(row + residual). The residual may be null. Stores wait for their cache
// lines one by one, so this also fetches those of the channel that lies `next` values on.
template <class T>
MBAOPS_INLINE void write_channel(const Tile& tile, const Acc<T>* row, const T* residual,
                                 const ChannelTail<Acc<T>> tail, T* plane, int64_t next) {
  for (int v = 0, count = tile.count; v < count; ++v, row += kLanes<T>) {
    const int64_t pixel = tile.pixels[v], lanes = tile.lanes[v];
    auto value = load(row);
    __builtin_prefetch(plane + next + pixel, 1);
    if (residual) __builtin_prefetch(residual + next + pixel);
    if (residual) value += load(residual + pixel, lanes);
    store(plane + pixel, tail(value), lanes);
  }
}

}  // namespace mbaops::cpu::narrow
