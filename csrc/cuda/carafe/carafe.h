// What the CARAFE kernels share: where a mask lies, its softmax, and tiles in shared memory.
#pragma once

#include <algorithm>

#include "core/carafe.h"
#include "cuda/common/map.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

// What turns a logit into a mask, for one group at one output pixel. The two are kept apart because
// their combination, the log-sum-exp, would lose the sum's digits beside a large logit.
template <class A>
struct alignas(2 * sizeof(A)) Normaliser {
  A largest, inverse_sum;

  __device__ __forceinline__ A mask(A logit) const {
    return fast_exp(logit - largest) * inverse_sum;
  }
};

template <class Index>
struct Reassembly {
  explicit Reassembly(const Carafe& p)
      : in(p.layout, p.batch, p.channels, p.height, p.width),
        out(p.layout, p.batch, p.channels, p.height * p.scale, p.width * p.scale),
        mask_pixels(Layout::nchw, p.batch, p.groups, out.height, out.width),
        from_logits(p.from_logits),
        window(p.kernel),
        scale(p.scale),
        group_channels(p.channels / p.groups),
        taps(static_cast<int>(p.kernel * p.kernel)) {
    const int64_t sub_pixels = from_logits ? p.scale * p.scale : 1;
    const Map<Index>& size = from_logits ? in : out;
    masks =
        Map<Index>(p.mask_layout, p.batch, p.groups * taps * sub_pixels, size.height, size.width);
    tap_stride = sub_pixels * masks.channel_stride;
    sub_row_stride = from_logits ? p.scale * masks.channel_stride : masks.row_stride;
    sub_col_stride = from_logits ? masks.channel_stride : masks.col_stride;
  }

  // The offset of an output pixel's first tap in the masks or logits.
  __device__ __forceinline__ int64_t mask_offset(int64_t image, int group, int row, int col) const {
    Index within_pixel = 0;
    if (from_logits)
      within_pixel = scale.peel(row) * sub_row_stride + scale.peel(col) * sub_col_stride;
    return masks.offset(image, 0, row, col) + (group * (taps * tap_stride) + within_pixel);
  }

  Map<Index> in, out, masks;
  Map<Index> mask_pixels;  // (N, G, sH, sW): the shape of the normalisers
  bool from_logits;
  Divisor window, scale, group_channels;
  int taps;
  // In the masks: to the next tap, and to the next output row and column of one input pixel.
  Index tap_stride, sub_row_stride, sub_col_stride;
};

// The tiled kernels. Each returns false, and launches nothing, for a problem that it does not suit.
bool carafe_forward_tiled(const Carafe&, const CarafeForward&, Device&);
bool carafe_mask_gradient_tiled(const Carafe&, const CarafeBackward&, Device&);
bool carafe_input_gradient_tiled(const Carafe&, const CarafeBackward&, const void* normalisers,
                                 Device&);

// Their offsets within an image are 32-bit, with room for those of a halo.
inline bool suits_tiles(const Carafe& p) {
  const int64_t pixels = (p.height + 256) * (p.width + 256) * p.scale * p.scale;
  return p.dtype != DType::f64 && (p.kernel == 3 || p.kernel == 5) &&
         std::max(p.channels + 64, p.groups * p.kernel * p.kernel) <= INT32_MAX / pixels;
}

// A thread of theirs holds up to 100 masks in registers, and works on four channels at a time.
constexpr int kCarafeThreads = 192;  // two blocks of 168 registers a thread fill a multiprocessor
constexpr int kCarafeChannels = 4;
template <class T>
using Channels = Pack<T, kCarafeChannels>;

// Whether each group of each pixel of a map starts at an address that Channels<T> may have.
inline bool has_packed_channels(const Carafe& p, const void* tensor) {
  return p.layout == Layout::nhwc && p.channels / p.groups % kCarafeChannels == 0 &&
         reinterpret_cast<uintptr_t>(tensor) % (kCarafeChannels * bytes_of(p.dtype)) == 0;
}

// A rectangle of a map in shared memory, as [pack of channels][row][col], zero outside the map.
struct SharedTile {
  int rows;
  Divisor cols;
  int row_pitch, pack_pitch;
  Divisor phases;  // column c is at c / phases + c % phases * phase_pitch
  int phase_pitch = 0;
  int packs;
  Divisor fetch_lanes;  // adjacent threads that fetch the packs of one pixel
  bool packed;

  __device__ __forceinline__ int slot(int row, int col) const {
    const int phase = phases.peel(col);
    return row * row_pitch + phase * phase_pitch + col;
  }

  // `first` points at the tile's first channel in its image, after which `channels` are wanted.
  template <class T>
  __device__ __forceinline__ void fetch(const Map<int>& map, const T* first, int channels, int top,
                                        int left, Channels<T>* shared) const {
    constexpr int kInFlight = 4;
    const int count = min(packs, (channels + kCarafeChannels - 1) / kCarafeChannels);
    const int pack_stride = kCarafeChannels * map.channel_stride;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * cols * fetch_lanes; item += blockDim.x) {
      int row = item;
      const int lane = fetch_lanes.peel(row), col = cols.peel(row);
      const bool inside = within(top + row, map.height) && within(left + col, map.width);
      const T* pixel = first + map.offset(0, top + row, left + col);
      Channels<T>* slot = shared + this->slot(row, col);
      if (packed) {
#pragma unroll 1
        for (int pack = lane; pack < count; pack += fetch_lanes) {
          copy_async<sizeof(Channels<T>)>(slot + pack * pack_pitch, pixel + pack * kCarafeChannels,
                                          inside);
        }
        continue;
      }
      // Whole packs go four at a time with no tests, the last one repeated to fill up.
      const int whole = min(packs, channels / kCarafeChannels);
#pragma unroll 1
      for (int start = lane; start < whole; start += kInFlight * fetch_lanes) {
        Channels<T> values[kInFlight] = {};
        auto pack = [&](int k) { return min(start + k * fetch_lanes, whole - 1); };
        if (inside) {
#pragma unroll
          for (int k = 0; k < kInFlight; ++k) {
            values[k] = gather<kCarafeChannels>(pixel + pack(k) * pack_stride, map.channel_stride,
                                                kCarafeChannels);
          }
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          store_shared(slot + pack(k) * pack_pitch, values[k], start + k * fetch_lanes < whole);
        }
      }
      if (whole < count && lane == 0) {
        store_shared(slot + whole * pack_pitch,
                     gather<kCarafeChannels>(pixel + whole * pack_stride, map.channel_stride,
                                             inside ? channels % kCarafeChannels : 0));
      }
    }
    commit_copies();
    wait_copies();
  }
};

// Plans a tile of as many of `packs` as leave room for two blocks on a multiprocessor. `lanes`
// adjacent threads read adjacent packs. Returns the bytes of shared memory.
int64_t plan_shared_tile(const Carafe& p, const void* tensor, int rows, int cols, int row_pitch,
                         int64_t packs, int lanes, SharedTile& tile);

// The rows and columns, at most `units` in all, of the tile that covers a grid at the least cost.
// Its columns are a multiple of `col_step`. It reads `halo` more units in each direction, at
// `halo_cost` times the work of computing one.
struct TileShape {
  int rows, cols;
};
TileShape best_tile(int64_t height, int64_t width, int units, int col_step, int halo,
                    double halo_cost, Layout layout);

// How many blocks share a group's `packs`, so that a small problem reaches every multiprocessor.
int channel_splits(int64_t tiles, int64_t packs, int lanes);

}  // namespace mbaops::cuda
