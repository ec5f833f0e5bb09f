// The register tiles of the depthwise kernels that are vectorised over channels. A tile computes
// one channel block of its pixels, and skips samples in the padding.
#pragma once
#include "cpu/depthwise/nhwc_plan.h"

namespace mbaops::cpu {

// Returns the lanes that a channel block fills. `Full` promises that it fills a vector; otherwise
// the mask tells the compiler that it does not.
template <class T, bool Full>
MBAOPS_INLINE int64_t filled_lanes(int64_t channels) {
  return Full ? kLanes<T> : channels & (kLanes<T> - 1);
}

// `Whole` promises that no pixel is missing and that no sample is padding.
template <class T, int Stride, bool Full, bool Whole>
struct SquareTile {
  static constexpr int R = kSquareRows, P = kSquareColumns, kPixels = R * P;
  static constexpr int kSampleRows = (R - 1) * Stride + 3, kSampleColumns = (P - 1) * Stride + 3;
  using V = Vec<Acc<T>>;

  MBAOPS_INLINE int64_t lanes() const { return filled_lanes<T, Full>(channels); }

  // Calls f(pixel, its address) for each pixel of the tile in a map of the output's shape.
  template <class U, class F>
  MBAOPS_INLINE void for_each_pixel(U* map, const F& f) const {
    U* row = stepped(map + first);
    MBAOPS_UNROLL
    for (int y = 0; y < R; ++y, row = stepped(row + row_step)) {
      MBAOPS_UNROLL
      for (int x = 0; x < P; ++x) {
        if (has(y * P + x)) f(y * P + x, row + x * column_step);
      }
    }
  }

  MBAOPS_INLINE void add_products(const T* in, const V* weight, V* acc) const {
    V w[9];
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) w[tap] = weight[tap];
    for_each_sample(in, [&](int p, int tap, V v) MBAOPS_LAMBDA { acc[p] += v * w[tap]; });
  }

  MBAOPS_INLINE void add_gradients(const T* in, const V* grads, V* sums) const {
    V acc[9] = {};
    // A missing pixel is skipped, because zero times an infinite sample would be NaN.
    for_each_sample(in, [&](int p, int tap, V v) MBAOPS_LAMBDA {
      if (has(p)) acc[tap] += v * grads[p];
    });
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) sums[tap] += acc[tap];
  }

  MBAOPS_INLINE bool has(int pixel) const {
    return Whole || (pixel / P < height && pixel % P < width);
  }

  // Calls f(pixel, tap, sample).
  template <class F>
  MBAOPS_INLINE void for_each_sample(const T* in, const F& f) const {
    MBAOPS_UNROLL
    for (int q = 0; q < kSampleColumns; ++q) {
      if (!Whole && columns[q] < 0) continue;
      const T* column = stepped(in + image + (Whole ? first_sample + q * column_step : columns[q]));
      MBAOPS_UNROLL
      for (int r = 0; r < kSampleRows; ++r) {
        if (!Whole && rows[r] < 0) continue;
        if (Whole && r) column = stepped(column + sample_step);
        const V v = in_register(load(column + (Whole ? 0 : rows[r]), lanes()));
        MBAOPS_UNROLL
        for (int tap = 0; tap < 9; ++tap) {
          const int y = r - tap / 3, x = q - tap % 3;
          if (y < 0 || x < 0 || y % Stride || x % Stride) continue;
          if (y / Stride < R && x / Stride < P) f(y / Stride * P + x / Stride, tap, v);
        }
      }
    }
  }

  int64_t height, width;
  const int64_t *rows, *columns;
  int64_t image, first_sample, sample_step;  // in the input; a partial tile uses only `image`
  int64_t first, row_step, column_step;      // in the output
  int64_t channels;
};

// A row of outputs, as a line tile needs it.
struct OutputRow {
  OutputRow() = default;
  OutputRow(const TileTables& tables, const Run& run, int64_t image, int64_t first)
      : taps(tables.rows.table.data() + run.table),
        end(taps + 2 * run.entries),
        image(image),
        first(first) {}

  const int64_t *taps, *end;  // pairs of a kernel row and the offset of the input row that it reads
  int64_t image, first;       // offsets in the input and in the output
};

template <class T, bool Full>
struct LineTile {
  static constexpr int kPixels = kLinePixels;
  using V = Vec<Acc<T>>;

  MBAOPS_INLINE int64_t lanes() const { return filled_lanes<T, Full>(channels); }

  MBAOPS_INLINE LineTile(const TileTables& tables, const Run& columns)
      : groups(tables.cols.table.data() + columns.table),
        end(groups + columns.entries * kGroupEntry),
        width(columns.count),
        first(columns.first * tables.channels),
        column_step(tables.cols.step * tables.channels),
        kernel_width(tables.cols.axis.kernel),
        tap_step(tables.tap_step),
        channels(tables.channels) {}

  template <class U, class F>
  MBAOPS_INLINE void for_each_pixel(U* map, const F& f) const {
    U* pixel = map + row.first + first;
    MBAOPS_UNROLL
    for (int p = 0; p < kPixels; ++p, pixel = stepped(pixel + column_step)) {
      if (__builtin_expect(p < width, 1)) f(p, pixel);
    }
  }

  MBAOPS_INLINE void add_products(const T* in, const V* weight, V* acc) const {
    for_each_group(in, [&](auto n, int64_t tap, const T* line, const int64_t* at) MBAOPS_LAMBDA {
      V w[n];
      const V* next = weight + tap;
      MBAOPS_UNROLL
      for (int j = 0; j < n.value; ++j, next = stepped(next + tap_step)) w[j] = *next;
      MBAOPS_UNROLL
      for (int q = 0; q < kPixels + n.value - 1; ++q) {
        if (__builtin_expect(at[q] < 0, 0)) continue;
        const V v = in_register(load(line + at[q], lanes()));
        MBAOPS_UNROLL
        for (int j = 0; j < n.value; ++j) {
          if (q - j >= 0 && q - j < kPixels) acc[q - j] += v * w[j];
        }
      }
    });
  }

  MBAOPS_INLINE void add_gradients(const T* in, const V* grads, V* sums) const {
    for_each_group(in, [&](auto n, int64_t tap, const T* line, const int64_t* at) MBAOPS_LAMBDA {
      V acc[n] = {}, samples[kPixels + n - 1];
      MBAOPS_UNROLL
      for (int q = 0; q < kPixels + n.value - 1; ++q) {
        const int p = q - n.value + 1;
        // A missing pixel is skipped, because zero times an infinite sample would be NaN.
        if (p >= width) break;
        samples[q] = __builtin_expect(at[q] < 0, 0) ? V{} : load(line + at[q], lanes());
        MBAOPS_UNROLL
        for (int j = 0; j < n.value; ++j) {
          if (p >= 0) acc[j] += samples[p + j] * grads[p];
        }
      }
      V* next = sums + tap;
      MBAOPS_UNROLL
      for (int j = 0; j < n.value; ++j, next = stepped(next + tap_step)) *next += acc[j];
    });
  }

  // Calls f(number of taps, first tap, input row, the samples' offsets) for each group of each
  // kernel row.
  template <class F>
  MBAOPS_INLINE void for_each_group(const T* in, const F& f) const {
    for (const int64_t* group = groups; group < end; group += kGroupEntry) {
      with_count<most_group_taps(sizeof(T), Full)>(group[1], [&](auto n) MBAOPS_LAMBDA {
        for (const int64_t* live = row.taps; live < row.end; live += 2) {
          f(n, live[0] * kernel_width + group[0], in + row.image + live[1], stepped(group + 2));
        }
      });
    }
  }

  const int64_t *groups, *end;
  int64_t width, first, column_step, kernel_width, tap_step;
  int64_t channels;
  OutputRow row;
};

// Computes a tile of outputs from a block's packed weights. Both maps start at the block's channel.
template <class Tile, class T, class V>
MBAOPS_INLINE void correlate_tile(const Tile& tile, const T* in, const V* packed,
                                  Activation activation, bool streamed, T* out) {
  V acc[Tile::kPixels];
  MBAOPS_UNROLL
  for (int p = 0; p < Tile::kPixels; ++p) acc[p] = packed[kBias];
  tile.add_products(in, packed + kFirstTap, acc);
  activate_all(activation, acc, packed[kSlope]);
  if (kStreams<T> && tile.lanes() == kLanes<T> && streamed) {
    tile.for_each_pixel(out, [&](int p, T* at) MBAOPS_LAMBDA { stream(at, acc[p]); });
  } else {
    tile.for_each_pixel(out, [&](int p, T* at) MBAOPS_LAMBDA { store(at, acc[p], tile.lanes()); });
  }
}

// Adds a tile's share to the sums of a block's weight and bias gradients.
template <class Tile, class T, class V>
MBAOPS_INLINE void accumulate_tile(const Tile& tile, const T* in, const T* grad, V* sums) {
  V grads[Tile::kPixels] = {}, total{};
  tile.for_each_pixel(
      grad, [&](int p, const T* at) MBAOPS_LAMBDA { total += grads[p] = load(at, tile.lanes()); });
  sums[kBias] += total;
  tile.add_gradients(in, grads, sums + kFirstTap);
}

}  // namespace mbaops::cpu
