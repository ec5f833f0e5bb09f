// How the narrow convolution's kernels read NCHW maps. A lane takes a run of four adjacent pixels
// of a row, and loads what their windows cover straight into registers. The order of an mma's
// columns and depth is free, so those registers become its operands without passing through shared
// memory.
#pragma once

#include "core/narrow_conv.h"
#include "cuda/common/divide.h"
#include "cuda/common/epilogue.h"

namespace mbaops::cuda {

constexpr int kRun = 4, kNarrowWarps = 4, kNarrowThreads = kNarrowWarps * kWarpSize;

// A transposed convolution at stride 2 is `shuffled`: it runs at stride 1 with four times the
// channels, which then become the 2x2 pixels of the output.
template <int kSize, int kStride, int kPadding, bool kShuffled = false>
struct Window {
  static constexpr int size = kSize, stride = kStride, padding = kPadding, taps = kSize * kSize;
  static constexpr bool shuffled = kShuffled;
};
using Pointwise = Window<1, 1, 0>;

// Calls visit(Window{}) for the convolution, as if it were not transposed.
template <class Visitor>
void visit_window(const NarrowConv& p, Visitor visit) {
  if (p.padding == (p.kernel == 3)) {
    if (p.kernel == 1 && p.stride == 1) return visit(Pointwise{});
    if (p.kernel == 2 && p.stride == 2) return visit(Window<2, 2, 0>{});
    if (p.kernel == 3 && p.stride == 1) return visit(Window<3, 1, 1>{});
    if (p.kernel == 3 && p.stride == 2) return visit(Window<3, 2, 1>{});
  }
  throw std::invalid_argument("mbaops: the tensor cores' narrow convolution lacks this geometry");
}

// Calls visit(Constant<flag>{}). One branch around many loads lets them all be in flight at once.
template <class Visitor>
__device__ __forceinline__ void visit_flag(bool flag, Visitor visit) {
  flag ? visit(Constant<true>{}) : visit(Constant<false>{});
}

// ConcatenatedMaps as a kernel parameter. Kernels count channels as if each map were padded to a
// whole number of tiles, so that no tile spans two maps.
struct Parts {
  static constexpr int kMost = 8;

  struct Part {
    void* data;
    int channels, start, padded_start;
  };

  // The channels of one map from some channel on. Past the map's end, `count` is not positive.
  struct Channels {
    char* data;
    int index, count;
  };

  Parts() = default;
  // With `one_row`, each plane counts as a single row. Kernels move `run` pixels in one access.
  Parts(const ConcatenatedMaps& maps, DType dtype, int tile, bool one_row, int run = kRun)
      : count(static_cast<int>(maps.data.size())),
        height(one_row ? 1 : checked_int(maps.height)),
        width(checked_int(maps.width * (one_row ? maps.height : 1), 4 * kRun)),
        plane_bytes(checked_int(maps.height * maps.width * bytes_of(dtype))),
        packed(width % run == 0) {
    if (count > kMost) throw std::invalid_argument("mbaops: a CUDA kernel joins at most 8 maps");
    for (int i = 0; i < count; ++i) {
      parts[i] = {maps.data[i], checked_int(maps.channels[i]), channels, padded_channels};
      channels += parts[i].channels;
      padded_channels = checked_int(padded_channels + round_up(maps.channels[i], tile));
      packed &= reinterpret_cast<uintptr_t>(maps.data[i]) % (run * bytes_of(dtype)) == 0;
    }
  }

  __device__ __forceinline__ Channels from(int padded_channel, int image = 0) const {
    int i = 0;
#pragma unroll 1
    while (i + 1 < count && padded_channel >= parts[i + 1].padded_start) ++i;
    const int own = padded_channel - parts[i].padded_start;
    return {static_cast<char*>(parts[i].data) +
                (int64_t{image} * parts[i].channels + own) * plane_bytes,
            parts[i].start + own, parts[i].channels - own};
  }

  // Written in bytes, each product and its sum are one instruction.
  template <class T>
  __device__ __forceinline__ T* address(const Channels& from, int channel, int row, int col) const {
    char* pixel = from.data + (int64_t{row} * width + col) * static_cast<int>(sizeof(T));
    return reinterpret_cast<T*>(pixel + int64_t{channel} * plane_bytes);
  }

  Part parts[kMost];
  int count = 0, channels = 0, padded_channels = 0, height, width;
  int plane_bytes;
  bool packed;  // whether every run is aligned, and lies wholly inside or outside its row
};

// The first pixel of a run.
struct Place {
  int image, row, col;
};

// Numbers the runs of a batch of maps.
struct Runs {
  Runs() = default;
  Runs(int64_t batch, int64_t height, int64_t width)
      : rows(height),
        in_row(ceil_div(width, kRun)),
        count(checked_int(batch * height * in_row, 1 << 20)) {}

  // A run past the last one lies so far above the map that its windows miss it.
  __device__ __forceinline__ Place operator[](int run) const {
    const bool exists = run < count;
    const int col = in_row.peel(run) * kRun, row = rows.peel(run);
    return {run, exists ? row : -4, col};
  }

  Divisor rows, in_row;
  int count;
};

// One row of one channel under the windows of a run.
template <class T, class W>
struct Line {
  // `down` is the row within the window. Nothing outside the map is read, and it counts as zero.
  template <bool kPacked>
  __device__ __forceinline__ void fetch(const Parts& maps, const Parts::Channels& channels,
                                        int channel, const Place& place, int down) {
    constexpr int kBody = kRun * W::stride;
    const int row = place.row * W::stride + down - W::padding, col = place.col * W::stride;
    // Only this first test differs between the lines of a row.
    const bool active = channel < channels.count;
    const int left = within(row, maps.height) ? maps.width - col : -1;
    const T* address = maps.address<T>(channels, channel, row, col);
#pragma unroll
    for (int i = 0; i < W::stride; ++i) {
      if constexpr (kPacked) {
        body[i] = load(reinterpret_cast<const Bytes*>(address) + i, active & (left > i * kRun));
      } else {
        body[i] =
            bit_cast<Bytes>(gather<kRun>(address + i * kRun, 1, active ? left - i * kRun : 0));
      }
    }
    if constexpr (W::padding > 0) before = load(address - 1, active & (col > 0 && left >= 0));
    if constexpr (W::size - W::padding > W::stride)
      after = load(address + kBody, active & (left > kBody));
  }

  __device__ __forceinline__ T at(int pixel, int across) const {
    const int i = pixel * W::stride + across - W::padding;
    if (i < 0) return before;
    return i < kRun * W::stride ? bit_cast<Pack<T, kRun>>(body[i / kRun])[i % kRun] : after;
  }

  using Bytes = Pack<uint32_t, kRun * sizeof(T) / 4>;
  Bytes body[W::stride];
  T before, after;
};

// A word of an mma's operand holds this many values.
template <class T>
constexpr int kPerWord = 4 / sizeof(T);

// Returns the operand word of value(first), and in a half type of value(first + 1) too.
template <class T, class Value>
__device__ __forceinline__ uint32_t operand_word(int first, Value value) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<uint32_t>(round_to_tf32(value(first)));
  } else {
    return bit_cast<uint32_t>(Pack<T, 2>{{value(first), value(first + 1)}});
  }
}

// A weight's gradient that is still `tables` arrays of `entries`, which add up to `total`.
struct WeightTables {
  const float* data;
  float* total;
  int tables, entries;
};

// Starts the weight's gradient. The result has no entries if nothing is left to add up.
WeightTables narrow_weight_tables(const NarrowConv& problem, float* grad_weight, Device& device);

}  // namespace mbaops::cuda
