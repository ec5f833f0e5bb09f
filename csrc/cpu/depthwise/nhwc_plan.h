// The plan of a depthwise correlation that is vectorised over channels: its packed weights, and
// where the samples of each tile of output pixels lie.
#pragma once

#include <numeric>

#include "cpu/common/transpose.h"
#include "cpu/depthwise/depthwise.h"

namespace mbaops::cpu {

// A channel block's packed weights are one vector for the bias, one for PReLU's slope, and one for
// each tap. The sums of their gradients lie in the same order.
constexpr int kBias = 0, kSlope = 1, kFirstTap = 2;

// Channels are cut into blocks of one vector. The last block overlaps the one before it, so only
// maps with fewer channels than a vector need partial loads and stores.
template <class A>
struct ChannelBlocks {
  explicit ChannelBlocks(const Depthwise& p)
      : dtype(p.dtype),
        channels(p.channels),
        count(ceil_div(channels, kLanes<A>)),
        taps(p.rows.kernel * p.cols.kernel),
        size(kFirstTap + taps),
        last(std::max<int64_t>(channels - kLanes<A>, 0)) {}

  int64_t first_channel(int64_t block) const { return std::min(block * kLanes<A>, last); }

  void pack(int64_t block, const void* weight, const EpilogueView<A>& epilogue, bool flip,
            Vec<A>* packed) const {
    const int64_t c = first_channel(block);
    Vec<A>* filter = packed + kFirstTap;
    if (channels < kLanes<A>) std::fill_n(filter, taps, Vec<A>{});
    with_storage<A>(dtype, [&]<class T>(T) {
      transpose_matrix(static_cast<const T*>(weight) + c * taps, taps, channels - last, taps,
                       reinterpret_cast<A*>(filter), kLanes<A>);
    });
    if (flip) std::reverse(filter, filter + taps);
    const VectorEpilogue<A> own = epilogue.lanes(c, channels);
    for (int64_t tap = 0; epilogue.scale && tap < taps; ++tap) filter[tap] *= own.scale;
    packed[kBias] = own.normalise(Vec<A>{}), packed[kSlope] = own.slope;
  }

  // Adds up sums[slice][block] over the slices, and stores them as the parameters' gradients.
  void store_gradients(Vec<A>* sums, int64_t slices, const DepthwiseBackward& data,
                       Device& device) const {
    add_slices(device, reinterpret_cast<A*>(sums), slices, count * size * kLanes<A>);
    with_storage<A>(dtype, [&]<class T>(T) {
      for (int64_t block = 0; block < count; ++block, sums += size) {
        const int64_t c = first_channel(block);
        transpose_matrix(reinterpret_cast<const A*>(sums + kFirstTap), kLanes<A>, taps,
                         channels - last, static_cast<T*>(data.grad_weight) + c * taps, taps);
        store(static_cast<T*>(data.grad_bias) + c, sums[kBias], channels);
      }
    });
  }

  DType dtype;
  int64_t channels, count, taps;
  int64_t size;  // of a block's packed weights, in vectors
  int64_t last;  // the first channel of the last block
};

// A 3x3 filter at stride 1 or 2 stays in registers whole, beside a "square" tile of outputs. That
// tile is taller than it is wide, because each further column is one more stream to prefetch.
constexpr int kSquareRows = kRegisters == 32 ? 4 : 2, kSquareColumns = 2;

inline bool fits_squares(const CorrelationAxis& rows, const CorrelationAxis& cols, DType dtype) {
  auto halves = [](const ConvAxis& a) { return a.kernel == 3 && a.stride == 2 && a.dilation == 1; };
  return sliding_window(cols, rows, dtype) == 3 ||
         (dtype != DType::f64 && halves(rows) && halves(cols));
}

// Any other filter runs on a "line" tile, which is part of one row. The taps of a filter row form
// groups, and the tile's pixels are spaced so that pixel p and tap j of a group read the group's
// sample p + j, whatever the stride and dilation. A group's entry in the table holds its first tap,
// its number of taps, and the offsets of its samples.
constexpr int kLinePixels = 8, kGroupTaps = 7, kGroupEntry = 2 + kLinePixels + kGroupTaps - 1;

// Each size of group is compiled on its own, so rare kinds of map get only the small sizes.
constexpr int most_group_taps(int64_t element_bytes, bool fills_a_vector) {
  return element_bytes == 4 || (element_bytes == 2 && fills_a_vector) ? kGroupTaps : 3;
}

// The tiles of one correlation, on maps with `channels` values in a pixel. The tables of the runs
// hold offsets in an input image, or -1 for padding.
struct TileTables {
  TileTables(const CorrelationAxis& vertical, const CorrelationAxis& horizontal, int64_t channels,
             bool square, int most_taps)
      : square(square),
        channels(channels),
        rows(vertical, square ? 3 : 0, square ? kSquareRows : 1),
        cols(horizontal, square ? 3 : 0, square ? kSquareColumns : kLinePixels) {
    auto offset = [&](int64_t x) { return x < 0 ? -1 : x * channels; };
    square ? cols.add(0, horizontal.out, offset) : add_lines(most_taps, offset);
  }

  // Adds the output rows [begin, end), for an image that starts at the input row `top`. Rows that
  // share samples follow one another.
  void add_rows(int64_t begin, int64_t end, int64_t top) {
    const int64_t before = runs(), row = cols.axis.in * channels;
    const int64_t step = rows.axis.dilation / std::gcd(rows.axis.dilation, rows.axis.stride);
    rows.add(begin, end, [&](int64_t y) { return y < 0 ? -1 : (y - top) * row; });
    if (step == 1 || rows.axis.kernel == 1) return;
    std::ranges::stable_sort(rows.list.begin() + before, rows.list.end(), {},
                             [&](const Run& run) { return run.first % step; });
  }

  int64_t runs() const { return std::ssize(rows.list); }

  bool square;
  int64_t channels;
  Runs rows, cols;
  int64_t tap_step = 1;  // between the taps of a group

 private:
  template <class Offset>
  void add_lines(int most_taps, const Offset& offset) {
    const CorrelationAxis& axis = cols.axis;
    const int64_t unit = axis.stride * axis.in_dilation, common = std::gcd(unit, axis.dilation);
    const int64_t spacing = axis.dilation / common * axis.in_dilation;
    // Where spaced pixels would leave the tiles mostly empty, each tap is a group of its own.
    const int64_t shared = ceil_div(axis.kernel, unit / common);
    const bool grouped = shared > 1 && axis.out * std::min<int64_t>(shared, 4) / 8 > spacing;
    cols.step = grouped ? spacing : axis.in_dilation;
    tap_step = grouped ? unit / common : axis.kernel;
    cols.for_each_run(0, axis.out, [&](Run& run) {
      for (int64_t phase = 0; phase < tap_step; ++phase) {
        for (int64_t tap = phase, taps; tap < axis.kernel; tap += taps * tap_step) {
          taps = even_split(ceil_div(axis.kernel - tap, tap_step), most_taps);
          int64_t entry[kGroupEntry] = {tap, taps};
          bool live = false;
          for (int64_t q = 0; q < kGroupEntry - 2; ++q) {
            const bool read = q < run.count + taps - 1;
            entry[2 + q] = offset(read ? axis.sample(run.first + q * cols.step, tap) : -1);
            live |= entry[2 + q] >= 0;
          }
          if (live) cols.table.insert(cols.table.end(), entry, entry + kGroupEntry);
          run.entries += live;
        }
      }
    });
  }
};

}  // namespace mbaops::cpu
