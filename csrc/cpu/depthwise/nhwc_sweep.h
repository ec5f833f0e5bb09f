// The plan of a depthwise correlation that is vectorised over channels: its packed weights, and
// where the samples of each tile of output pixels lie.
#pragma once

#include <numeric>

#include "cpu/common/transpose.h"
#include "cpu/depthwise/depthwise.h"

namespace mbaops::cpu {

// Channels are cut into slots of one vector. The last overlaps the one before it, so only maps
// narrower than a vector need partial accesses. A slot's weights, and the sums of their gradient,
// are a vector for each tap and then one for the bias.
template <class A>
struct Slots {
  explicit Slots(const Depthwise& p)
      : dtype(p.dtype),
        channels(p.channels),
        count(ceil_div(channels, kLanes<A>)),
        taps(p.rows.kernel * p.cols.kernel + 1),
        last(std::max<int64_t>(channels - kLanes<A>, 0)) {}

  int64_t first_channel(int64_t slot) const { return std::min(slot * kLanes<A>, last); }

  // `bias` may be null.
  void pack(int64_t slot, const void* weight, const void* bias, bool flip, Vec<A>* packed) const {
    const int64_t n = taps - 1, c = first_channel(slot);
    with_storage<A>(dtype, [&]<class T>(T) {
      if (channels < kLanes<A>) std::fill_n(packed, n, Vec<A>{});
      transpose_matrix(static_cast<const T*>(weight) + c * n, n, channels - last, n,
                       reinterpret_cast<A*>(packed), kLanes<A>);
      packed[n] = bias ? load(static_cast<const T*>(bias) + c, channels) : Vec<A>{};
    });
    if (flip) std::reverse(packed, packed + n);
  }

  // Adds up sums[slice][slot][tap] over the slices, in order, into the parameters' gradients.
  void store_gradients(Vec<A>* sums, int64_t slices, const DepthwiseBackward& data) const {
    const int64_t size = count * taps, n = taps - 1;
    for (int64_t slice = 1; slice < slices; ++slice) {
      for (int64_t i = 0; i < size; ++i) sums[i] += sums[slice * size + i];
    }
    with_storage<A>(dtype, [&]<class T>(T) {
      for (int64_t slot = 0; slot < count; ++slot, sums += taps) {
        const int64_t c = first_channel(slot);
        transpose_matrix(reinterpret_cast<const A*>(sums), kLanes<A>, n, channels - last,
                         static_cast<T*>(data.grad_weight) + c * n, n);
        store(static_cast<T*>(data.grad_bias) + c, sums[n], channels);
      }
    });
  }

  DType dtype;
  int64_t channels, count, taps, last;
};

// A 3x3 kernel of stride 1 can stay in registers whole, beside a "square" tile. That is tall,
// because every further column is one more stream for the hardware to prefetch.
constexpr int kSquareRows = kRegisters == 32 ? 4 : 2, kSquareColumns = 2;

// Any kernel runs on a "line" tile, which is part of one row. Its pixels are spaced so that pixel
// p and tap j of a chain of taps read the chain's sample p + j, whatever the stride and dilation.
// A chain's entry in the table is its first tap, its number of taps, and its samples' places.
constexpr int kLinePixels = 8, kChainTaps = 7, kChainEntry = 2 + kLinePixels + kChainTaps - 1;

// Rare kinds of map make do with shorter chains, which saves build time.
constexpr int longest_chain(int64_t element_bytes, bool fills_a_slot) {
  return element_bytes == 4 || (element_bytes == 2 && fills_a_slot) ? kChainTaps : 3;
}

// One correlation of maps with `channels` values in a pixel. The tables of its runs hold offsets
// in an input image, or -1.
struct Sweep {
  Sweep(const Stencil& vertical, const Stencil& horizontal, int64_t channels, bool square,
        int longest)
      : square(square),
        channels(channels),
        rows(vertical, square ? 3 : 0, square ? kSquareRows : 1),
        cols(horizontal, square ? 3 : 0, square ? kSquareColumns : kLinePixels) {
    auto place = [&](int64_t x) { return x < 0 ? -1 : x * channels; };
    square ? cols.add(0, horizontal.out, place) : add_lines(longest, place);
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
  int64_t tap_step = 1;  // within a chain

 private:
  template <class Place>
  void add_lines(int longest, const Place& place) {
    const Stencil& axis = cols.axis;
    const int64_t unit = axis.stride * axis.spread, common = std::gcd(unit, axis.dilation);
    const int64_t spacing = axis.dilation / common * axis.spread;
    // Where spaced pixels would leave the tiles mostly empty, each tap is a chain of its own.
    const int64_t shared = ceil_div(axis.kernel, unit / common);
    const bool chained = shared > 1 && axis.out * std::min<int64_t>(shared, 4) / 8 > spacing;
    cols.step = chained ? spacing : axis.spread;
    tap_step = chained ? unit / common : axis.kernel;
    cols.for_each_run(0, axis.out, [&](Run& run) {
      for (int64_t phase = 0; phase < tap_step; ++phase) {
        for (int64_t tap = phase, taps; tap < axis.kernel; tap += taps * tap_step) {
          const int64_t left = ceil_div(axis.kernel - tap, tap_step);
          taps = ceil_div(left, ceil_div(left, longest));
          int64_t entry[kChainEntry] = {tap, taps};
          bool live = false;
          for (int64_t q = 0; q < kChainEntry - 2; ++q) {
            const bool read = q < run.count + taps - 1;
            entry[2 + q] = place(read ? axis.sample(run.first + q * cols.step, tap) : -1);
            live |= entry[2 + q] >= 0;
          }
          if (live) cols.table.insert(cols.table.end(), entry, entry + kChainEntry);
          run.entries += live;
        }
      }
    });
  }
};

}  // namespace mbaops::cpu
