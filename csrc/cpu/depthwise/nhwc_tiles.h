// The register tiles of the depthwise kernels that are vectorised over channels. A tile computes
// one slot of its pixels, and skips samples in the padding.
#pragma once

#include "cpu/common/activation.h"
#include "cpu/common/streaming.h"
#include "cpu/depthwise/nhwc_sweep.h"

namespace mbaops::cpu {

// How many of a vector's lanes a map's channels fill: all, or with one slot, some or at most half.
enum class Fill { all, some, half };

// Loads and stores one slot of a pixel.
template <class T, Fill F>
struct SlotAccess {
  // Masking the count tells the compiler that it is less than a vector.
  MBAOPS_INLINE int64_t lanes() const {
    return F == Fill::all ? kLanes<T> : channels & (kLanes<T> - 1);
  }

  // AVX-512's masked accesses pay for straddling cache lines even in the lanes that are off.
  MBAOPS_INLINE Vec<Acc<T>> read(const T* pixel) const {
#if defined(__AVX512F__)
    if constexpr (F == Fill::half)
      return _mm512_castps256_ps512(_mm256_maskz_loadu_ps((1u << lanes()) - 1, pixel));
#endif
    return load(pixel, lanes());
  }
  MBAOPS_INLINE void write(T* pixel, Vec<Acc<T>> value) const {
#if defined(__AVX512F__)
    if constexpr (F == Fill::half)
      return _mm256_mask_storeu_ps(pixel, (1u << lanes()) - 1, _mm512_castps512_ps256(value));
#endif
    store(pixel, value, lanes());
  }

  int64_t channels;
};

// Calls f(std::integral_constant<Fill, ...>) for a map of `channels`.
template <class T, class F>
MBAOPS_INLINE void with_fill(int64_t channels, const F& f) {
  if constexpr (std::is_same_v<T, float> && kVectorBytes == 64) {
    if (2 * channels <= kLanes<T>) return f(std::integral_constant<Fill, Fill::half>{});
  }
  channels < kLanes<T> ? f(std::integral_constant<Fill, Fill::some>{})
                       : f(std::integral_constant<Fill, Fill::all>{});
}

// `Whole` promises that no pixel is absent and that no sample is padding.
template <class T, Fill Filled, bool Whole>
struct SquareTile {
  static constexpr int R = kSquareRows, P = kSquareColumns, kPixels = R * P;
  using V = Vec<Acc<T>>;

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
    // An absent pixel's zero must not meet a sample, which may be infinite.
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
    for (int q = 0; q < P + 2; ++q) {
      if (!Whole && columns[q] < 0) continue;
      const T* column = stepped(in + image + (Whole ? first_sample + q * column_step : columns[q]));
      MBAOPS_UNROLL
      for (int r = 0; r < R + 2; ++r) {
        if (!Whole && rows[r] < 0) continue;
        if (Whole && r) column = stepped(column + sample_step);
        const V v = in_register(slot.read(column + (Whole ? 0 : rows[r])));
        MBAOPS_UNROLL
        for (int tap = 0; tap < 9; ++tap) {
          const int y = r - tap / 3, x = q - tap % 3;
          if (y >= 0 && y < R && x >= 0 && x < P) f(y * P + x, tap, v);
        }
      }
    }
  }

  int64_t height, width;
  const int64_t *rows, *columns;
  int64_t image, first_sample, sample_step;  // in the input; the last two for a whole tile
  int64_t first, row_step, column_step;      // in the output
  SlotAccess<T, Filled> slot;
};

// A row of outputs, as a line tile needs it.
struct OutputRow {
  OutputRow() = default;
  OutputRow(const Sweep& sweep, const Run& run, int64_t image, int64_t first)
      : taps(sweep.rows.table.data() + run.table),
        end(taps + 2 * run.entries),
        image(image),
        first(first) {}

  const int64_t *taps, *end;  // pairs of a kernel row and the offset of the input row that it reads
  int64_t image, first;       // offsets in the input and in the output
};

template <class T, Fill Filled>
struct LineTile {
  static constexpr int kPixels = kLinePixels;
  using V = Vec<Acc<T>>;

  MBAOPS_INLINE LineTile(const Sweep& sweep, const Run& columns)
      : chains(sweep.cols.table.data() + columns.table),
        end(chains + columns.entries * kChainEntry),
        width(columns.count),
        first(columns.first * sweep.channels),
        column_step(sweep.cols.step * sweep.channels),
        kernel_width(sweep.cols.axis.kernel),
        tap_step(sweep.tap_step),
        slot{sweep.channels} {}

  template <class U, class F>
  MBAOPS_INLINE void for_each_pixel(U* map, const F& f) const {
    U* pixel = map + row.first + first;
    MBAOPS_UNROLL
    for (int p = 0; p < kPixels; ++p, pixel = stepped(pixel + column_step)) {
      if (__builtin_expect(p < width, 1)) f(p, pixel);
    }
  }

  MBAOPS_INLINE void add_products(const T* in, const V* weight, V* acc) const {
    for_each_chain(in, [&](auto n, int64_t tap, const T* line, const int64_t* at) MBAOPS_LAMBDA {
      V w[n];
      const V* next = weight + tap;
      MBAOPS_UNROLL
      for (int j = 0; j < n.value; ++j, next = stepped(next + tap_step)) w[j] = *next;
      MBAOPS_UNROLL
      for (int q = 0; q < kPixels + n.value - 1; ++q) {
        if (__builtin_expect(at[q] < 0, 0)) continue;
        const V v = in_register(slot.read(line + at[q]));
        MBAOPS_UNROLL
        for (int j = 0; j < n.value; ++j) {
          if (q - j >= 0 && q - j < kPixels) acc[q - j] += v * w[j];
        }
      }
    });
  }

  MBAOPS_INLINE void add_gradients(const T* in, const V* grads, V* sums) const {
    for_each_chain(in, [&](auto n, int64_t tap, const T* line, const int64_t* at) MBAOPS_LAMBDA {
      V acc[n] = {}, samples[kPixels + n - 1];
      MBAOPS_UNROLL
      for (int q = 0; q < kPixels + n.value - 1; ++q) {
        const int p = q - n.value + 1;
        // An absent pixel's zero must not meet a sample, which may be infinite.
        if (p >= width) break;
        samples[q] = __builtin_expect(at[q] < 0, 0) ? V{} : slot.read(line + at[q]);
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

  // Calls f(number of taps, first tap, input row, the samples' places) for each chain of each
  // kernel row.
  template <class F>
  MBAOPS_INLINE void for_each_chain(const T* in, const F& f) const {
    for (const int64_t* chain = chains; chain < end; chain += kChainEntry) {
      with_count<longest_chain(sizeof(T), Filled == Fill::all)>(
          chain[1], [&](auto n) MBAOPS_LAMBDA {
            for (const int64_t* live = row.taps; live < row.end; live += 2) {
              f(n, live[0] * kernel_width + chain[0], in + row.image + live[1], stepped(chain + 2));
            }
          });
    }
  }

  const int64_t *chains, *end;
  int64_t width, first, column_step, kernel_width, tap_step;
  SlotAccess<T, Filled> slot;
  OutputRow row;
};

// out = activation(bias + the weights' correlation with `in`). Both start at the slot's channel.
template <class Tile, class T, class V>
MBAOPS_INLINE void correlate_tile(const Tile& tile, const T* in, const V* weight, int64_t taps,
                                  Activation activation, bool streamed, T* out) {
  V acc[Tile::kPixels];
  MBAOPS_UNROLL
  for (int p = 0; p < Tile::kPixels; ++p) acc[p] = weight[taps - 1];
  tile.add_products(in, weight, acc);
  activate_all(activation, acc);
  if (kStreams<T> && tile.slot.lanes() == kLanes<T> && streamed) {
    tile.for_each_pixel(out, [&](int p, T* pixel) MBAOPS_LAMBDA { stream(pixel, acc[p]); });
  } else {
    tile.for_each_pixel(out,
                        [&](int p, T* pixel) MBAOPS_LAMBDA { tile.slot.write(pixel, acc[p]); });
  }
}

// sums[tap] += grad * the tap's samples, and the bias's sum += grad.
template <class Tile, class T, class V>
MBAOPS_INLINE void accumulate_tile(const Tile& tile, const T* in, const T* grad, V* sums,
                                   int64_t taps) {
  V grads[Tile::kPixels] = {}, total{};
  tile.for_each_pixel(grad, [&](int p, const T* pixel)
                                MBAOPS_LAMBDA { total += grads[p] = tile.slot.read(pixel); });
  sums[taps - 1] += total;
  tile.add_gradients(in, grads, sums);
}

}  // namespace mbaops::cpu
