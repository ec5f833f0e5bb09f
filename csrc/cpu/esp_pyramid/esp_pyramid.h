// What the ESP pyramid's passes share: zero-padded copies of maps, their tiles, and the arms' taps.
#pragma once

#include "core/esp_pyramid.h"
#include "core/hardware.h"
#include "cpu/narrow_conv/tile.h"

namespace mbaops::cpu::narrow {

constexpr int64_t rate_of(int arm) { return int64_t{1} << arm; }

// The height of a tile of dense arms.
constexpr int64_t kBandRows = 16;

// A tile of `rows` by `columns` vectors. Vector (r, v) lies at origin + r * pitch + v * lanes in a
// staged channel, for r in [first_row, end_row); any other row is read at `outside`.
struct Rectangle {
  int64_t rows, columns, origin, pitch, first_row, end_row, outside;

  int64_t row_offset(int64_t r) const {
    return r >= first_row && r < end_row ? origin + r * pitch : outside;
  }
};

// A tile, and the map's row under each of its vectors.
struct RowTile : PixelTile {
  int64_t image;
  int64_t rows[kCapacity];
  int64_t top, left;  // the first pixel
  Rectangle band;

  // Returns the tap rows [first, end) that lie inside the map for any vector of the group at v.
  std::pair<int, int> tap_rows(int v, int64_t rate, int64_t height) const {
    const bool skips_top = rows[std::min(v + kGroup, count) - 1] < rate;
    return {skips_top ? 1 : 0, rows[v] + rate < height ? 3 : 2};
  }
};

// The layout of padded channels. Zeros as wide as the largest dilation follow each row and so
// precede the next. Tap rows outside the map are skipped, so the only zero rows needed between
// channels are those that the other vectors of a group reach into.
template <class A>
struct Padding {
  static constexpr int64_t L = kLanes<A>, kHalo = rate_of(kEspArms - 1), kBandPixels = 64;

  // A tile is a rectangle, small enough for the map to make `least_tiles`. For dense arms it is one
  // band high. For separable arms its output fills `tile_bytes`.
  Padding(const EspPyramid& p, int64_t tile_bytes, int64_t least_tiles)
      : batch(p.batch),
        height(p.height),
        width(p.width),
        row_vectors(ceil_div(width, L)),
        pitch(row_vectors * L + kHalo),
        lead((kGroup - 1) * pitch + kHalo),
        plane(odd_lines<A>(lead + height * pitch)) {
    if (p.separable) {
      const int64_t most =
          std::clamp<int64_t>(std::min(batch * height * row_vectors / least_tiles,
                                       tile_bytes / (p.out_channels() * kVectorBytes)),
                              2 * kGroup, PixelTile::kCapacity);
      across = ceil_div(row_vectors, most);
      tile_rows = even_split(height, most / ceil_div(row_vectors, across));
    } else {
      const int64_t most = std::min(kBandPixels / L, PixelTile::kCapacity / kBandRows);
      tile_rows = std::min(height, kBandRows);
      across = std::clamp(ceil_div(least_tiles, batch * ceil_div(height, tile_rows)),
                          ceil_div(row_vectors, most), row_vectors);
    }
    image_tiles = ceil_div(height, tile_rows) * across;
    tile_vectors = round_up(tile_rows * ceil_div(row_vectors, across), kGroup);
    stride = odd_lines<A>(tile_vectors * L);
  }

  int64_t tiles() const { return batch * image_tiles; }
  int64_t area() const { return height * width; }

  static MBAOPS_INLINE void clear(A* values, int64_t count) {
    for (int64_t i = 0; i < count; i += L) store(values + i, Vec<A>{});
  }

  // Copies the rows [top, bottom) of a dense plane to a padded channel.
  template <class T>
  void pad(const T* dense, int64_t top, int64_t bottom, A* channel) const {
    const int64_t columns = width, step = pitch;
    dense += top * columns;
    for (int64_t row = top * step, end = bottom * step; row < end; row += step, dense += columns) {
      for (int64_t x = 0; x < columns; x += L) {
        store(channel + row + x, load(dense + x, columns - x));
      }
      clear(channel + row + step - kHalo, kHalo);
    }
    if (bottom == height) clear(channel + height * step, plane - height * step);
  }

  // Returns a padded copy of the reduced map. A thread copies the rows that it is likely to read.
  const A* pad_reduced(const EspPyramid& p, const void* reduced, Device& device) const {
    const int64_t channels = p.channels;
    A* padded = device.scratch_array<A>(batch * channels * plane + lead) + lead;
    std::fill(padded - lead, padded, A{});
    with_storage<A>(p.dtype, [&]<class T>(T) {
      for_rows(device, channels, [&](int64_t image, int64_t top, int64_t bottom) {
        for (int64_t i = image * channels; i < (image + 1) * channels; ++i) {
          pad(static_cast<const T*>(reduced) + i * area(), top, bottom, padded + i * plane);
        }
      });
    });
    return padded;
  }

  // Calls f(image, top, bottom) on ranges of rows that cover a map of `channels`, in parallel.
  template <class F>
  void for_rows(Device& device, int64_t channels, const F& f) const {
    // Rows that another thread has written are slow to read, so even a small map is shared out.
    parallel(device, batch * height, kEspArms * batch * channels * area(),
             [&](int64_t begin, int64_t end) {
               for (int64_t image = begin / height; image * height < end; ++image) {
                 const int64_t first = image * height;
                 f(image, std::max(begin, first) - first, std::min(end - first, height));
               }
             });
  }

  void list(int64_t task, RowTile& tile) const {
    const int64_t band = task % image_tiles / across, down = image_tiles / across,
                  column = task % across;
    tile.image = task / image_tiles;
    list_rectangle(height * band / down, height * (band + 1) / down, row_vectors * column / across,
                   row_vectors * (column + 1) / across, tile);
  }

  // Lists the rows [top, bottom) of the columns of vectors [left, right).
  void list_rectangle(int64_t top, int64_t bottom, int64_t left, int64_t right,
                      RowTile& tile) const {
    tile.count = 0, tile.top = top, tile.left = left * L;
    for (int64_t y = top; y < bottom; ++y) {
      for (int64_t x = left * L; x < right * L; x += L) {
        tile.rows[tile.count] = y;
        tile.add(y * pitch + x, y * width + x, std::min(L, width - x));
      }
    }
    tile.close();
    tile.band = {bottom - top, right - left, top * pitch + left * L, pitch, -top,
                 height - top, -pitch};
  }

  // Returns the offsets at which a dense arm reads `channels` padded channels, ordered by tap row,
  // then channel, then tap column.
  std::vector<int64_t> tap_offsets(int64_t channels, int64_t rate) const {
    std::vector<int64_t> offsets;
    offsets.reserve(9 * channels);
    for (int64_t i = -1; i <= 1; ++i) {
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t j = -1; j <= 1; ++j) offsets.push_back(c * plane + (i * pitch + j) * rate);
      }
    }
    return offsets;
  }

  int64_t batch, height, width, row_vectors, pitch, lead, plane;
  int64_t tile_rows, tile_vectors, image_tiles;
  int64_t across;  // the number of tiles side by side
  int64_t stride;  // between the channels of a tile in cache
};

// Queues a tile of one arm's slice of a map that is shaped like the output, and a halo around it.
template <class A>
void prefetch_arm(const EspPyramid& p, const RowTile& tile, int arm, int64_t halo, const void* map,
                  PrefetchQueue& prefetches) {
  const int64_t element_bytes = bytes_of(p.dtype), plane = p.height * p.width * element_bytes;
  const ByteRuns runs(p.height, p.width, element_bytes, tile.top - halo,
                      tile.top + tile.band.rows + halo, tile.left - halo,
                      tile.left + tile.band.columns * kLanes<A> + halo);
  const char* channel =
      static_cast<const char*>(map) + (tile.image * p.out_channels() + p.arm_start(arm)) * plane;
  for (int64_t c = 0; c < p.arm_channels(arm); ++c) prefetches.add(channel + c * plane, runs);
}

// Writes a tile of the depthwise 3x3 of each padded channel to a row of `out`. A load that spans
// two cache lines costs double, so where Shift is the rate, neighbours are shuffled out of whole
// vectors.
template <int Shift, class A>
void depthwise_rows(const Padding<A>& padding, const RowTile& tile, int64_t rate, const A* padded,
                    const A* weights, int64_t channels, A* out, PrefetchQueue& prefetches) {
  constexpr int L = kLanes<A>;
  const int64_t height = tile.band.rows, count = tile.band.columns * kLanes<A>;
  // Each row of the tile reads three rows of a channel. One outside the map is a row of zeros.
  int64_t inputs[PixelTile::kCapacity][3];
  for (int64_t r = 0; r < height; ++r) {
    for (int i = 0; i < 3; ++i) inputs[r][i] = tile.band.row_offset(r + (i - 1) * rate);
  }
  PrefetchQueue::Cursor ahead = prefetches.pending;
  for (int64_t c = 0; c < channels; ++c, padded += padding.plane, out += padding.stride) {
    Vec<A> w[9];
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) w[tap] = splat(weights[9 * c + tap]);
    for (int64_t r = 0; r < height; ++r) {
      const A* rows[3] = {padded + inputs[r][0], padded + inputs[r][1], padded + inputs[r][2]};
      const auto column = [&](int j, int64_t x) MBAOPS_LAMBDA {
        return w[j] * load(rows[0] + x) + w[3 + j] * load(rows[1] + x) +
               w[6 + j] * load(rows[2] + x);
      };
      if constexpr (Shift == 0) {
        for (int64_t x = 0; x < count; x += L) {
          ahead.step();
          store(out + r * count + x, column(0, x - rate) + column(1, x) + column(2, x + rate));
        }
      } else {
        Vec<A> before = column(0, -L), left = column(0, 0), middle = column(1, 0),
               right = column(2, 0);
        for (int64_t x = L; x <= count; x += L) {
          ahead.step();
          const Vec<A> after = column(2, x);
          const Vec<A> sum = shuffle(before, left, [](int i) { return L - Shift + i; }) + middle +
                             shuffle(right, after, [](int i) { return Shift + i; });
          before = left, left = column(0, x), middle = column(1, x), right = after;
          store(out + r * count + x - L, sum);
        }
      }
    }
    for (int v = tile.count; v % kGroup; ++v) store(out + v * kLanes<A>, Vec<A>{});
  }
  prefetches.pending.next = ahead.next;
}

template <class A, class... Rest>
void depthwise_tile(const Padding<A>& padding, const RowTile& tile, int64_t rate, const A* padded,
                    Rest&&... rest) {
  if constexpr (kLanes<A> == 16) {
    if (rate < 16) {
      return with_count<4>(std::bit_width(uint64_t(rate)), [&](auto arm) {
        depthwise_rows<rate_of(arm() - 1)>(padding, tile, rate, padded, rest...);
      });
    }
  }
  depthwise_rows<0>(padding, tile, rate, padded, rest...);
}

// Views the tap rows [first, end) of a dense arm's (rows, channels, 3, 3) weights as the matrix
// that goes with tap_offsets. In the transpose, the rows are the input channels and the taps are
// flipped.
inline WeightView dense_view(int64_t rows, int64_t channels, bool transposed, int first = 0,
                             int end = 3) {
  WeightView view{transposed ? channels : rows, transposed ? 9 : 9 * channels, {}};
  view.columns.reserve(9 * std::max(rows, channels));
  for (int64_t i = first; i < end; ++i) {
    for (int64_t k = 0; k < (transposed ? rows : channels); ++k) {
      for (int64_t tap = 3 * i; tap < 3 * i + 3; ++tap) {
        view.columns.push_back(transposed ? 9 * channels * k + 8 - tap : 9 * k + tap);
      }
    }
  }
  return view;
}

// The five dense arms or their transposes, as maps from padded channels to a tile.
template <class A>
class DenseArms {
 public:
  DenseArms(const EspPyramid& p, const Padding<A>& padding, bool transposed) : padding_(padding) {
    for (int a = 0; a < kEspArms; ++a) {
      const int64_t rows = p.arm_channels(a), n = p.channels;
      const Weights<A> weights(p.weights[a], rows * n * 9);
      offsets[a] = padding.tap_offsets(transposed ? rows : n, rate_of(a));
      filters_.emplace_back(weights.data(), dense_view(rows, n, transposed));
    }
  }

  // Writes or adds a tile of one arm of `source` to `out`. Dense arms need no scratch memory.
  void apply(int arm, const RowTile& tile, const A* source, A* out, bool accumulate, A*,
             PrefetchQueue& prefetches) const {
    const int64_t *taps = offsets[arm].data(), stride = padding_.stride;
    const PackedWeights<A>& filter = filters_[arm];
    const int64_t depth = filter.depth / 3;
    for (int v = 0; v < tile.count; v += kGroup) {
      const auto [first, end] = tile.tap_rows(v, rate_of(arm), padding_.height);
      multiply(filter, {source, tile.positions + v, taps, first * depth, end * depth},
               out + v * kLanes<A>, stride, accumulate, prefetches);
    }
  }

  std::vector<int64_t> offsets[kEspArms];

 private:
  const Padding<A>& padding_;
  std::vector<PackedWeights<A>> filters_;
};

// The backward pass for separable arms, which separable.cpp defines.
void separable_backward(const EspPyramid& problem, const EspPyramidBackward& data, Device& device);

}  // namespace mbaops::cpu::narrow
