// What the CARAFE kernels share: the addresses of the masks, and the tiles of the tiled kernels.
#pragma once

#include <algorithm>

#include "core/carafe.h"
#include "cuda/common/map.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

// The shapes of all tensors. `Index` holds an offset within one image.

template <class Index>
struct CarafeShapes {
  explicit CarafeShapes(const Carafe& p)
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

  // Returns the offset of an output pixel's first tap in the masks or logits.
  __device__ __forceinline__ int64_t mask_offset(int64_t image, int group, int row, int col) const {
    Index within_pixel = 0;
    if (from_logits)
      within_pixel = scale.peel(row) * sub_row_stride + scale.peel(col) * sub_col_stride;
    return masks.offset(image, 0, row, col) + (group * (taps * tap_stride) + within_pixel);
  }

  Map<Index> in, out, masks;
  Map<Index> mask_pixels;  // (N, G, sH, sW), with one softmax for each element
  bool from_logits;
  Divisor window, scale, group_channels;
  int taps;
  // The masks' strides between taps, and between the output rows and columns of one input pixel.
  Index tap_stride, sub_row_stride, sub_col_stride;
};

// The tiled kernels. Each returns false, and launches nothing, for a problem that it does not suit.
bool carafe_forward_tiled(const Carafe&, const CarafeForward&, Device&);
bool carafe_mask_gradient_tiled(const Carafe&, const CarafeBackward&, Device&);
bool carafe_input_gradient_tiled(const Carafe&, const CarafeBackward&, const void* softmaxes,
                                 Device&);

// The tiled kernels use 32-bit offsets within an image, and need room for a halo.
inline bool suits_tiles(const Carafe& p) {
  const int64_t pixels = (p.height + 256) * (p.width + 256) * p.scale * p.scale;
  return p.dtype != DType::f64 && (p.kernel == 3 || p.kernel == 5) &&
         std::max(p.channels + 64, p.groups * p.kernel * p.kernel) <= INT32_MAX / pixels;
}

// Each of their threads holds up to 100 masks in registers, and works on four channels at a time.
constexpr int kCarafeThreads = 192;  // two blocks of 168 registers a thread fill a multiprocessor
constexpr int kCarafeChannels = 4;
template <class T>
using ChannelPack = Pack<T, kCarafeChannels>;

inline int64_t group_packs(const Carafe& p) {
  return ceil_div(p.channels / p.groups, kCarafeChannels);
}

// Tests whether each group of each pixel of a map is aligned for ChannelPack<T>.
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

  // `first` points at the tile's first channel in its image. Up to `channels` channels are fetched.
  template <class T>
  __device__ __forceinline__ void fetch(const Map<int>& map, const T* first, int channels, int top,
                                        int left, ChannelPack<T>* shared) const {
    constexpr int kInFlight = 4;
    const int count = min(packs, (channels + kCarafeChannels - 1) / kCarafeChannels);
    const int pack_stride = kCarafeChannels * map.channel_stride;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * cols * fetch_lanes; item += blockDim.x) {
      int row = item;
      const int lane = fetch_lanes.peel(row), col = cols.peel(row);
      const bool inside = within(top + row, map.height) && within(left + col, map.width);
      const T* pixel = first + map.offset(0, top + row, left + col);
      ChannelPack<T>* slot = shared + this->slot(row, col);
      if (packed) {
#pragma unroll 1
        for (int pack = lane; pack < count; pack += fetch_lanes) {
          copy_async<sizeof(ChannelPack<T>)>(slot + pack * pack_pitch,
                                             pixel + pack * kCarafeChannels, inside);
        }
        continue;
      }
      // Whole packs are loaded four at a time. Repeating the last one avoids a test for each load.
      const int whole = min(packs, channels / kCarafeChannels);
#pragma unroll 1
      for (int start = lane; start < whole; start += kInFlight * fetch_lanes) {
        ChannelPack<T> values[kInFlight] = {};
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

// How a thread accesses four channels of its pixels in a map that is not in shared memory.
enum class MapAccess { channel_packs, column_pairs, elements };

// How a kernel's work is cut into blocks. Its unit is a square of pixels, for which `lanes`
// adjacent threads work together.
struct CarafeTiling {
  // Cuts a grid of units into the tiles of at most `threads` threads that cover it at the least
  // cost. A tile's width is a multiple of `col_step`. A tile reads `halo` more units along each
  // axis, each at `halo_cost` times the work of computing one, and `margin` more along its rows.
  void plan_tiles(const Carafe& p, int64_t height, int64_t width, int threads, int col_step,
                  int halo, double halo_cost, int margin);

  // Shares a group's channels among blocks if the tiles alone leave multiprocessors idle and
  // `may_split`. A block gets a multiple of `step` packs, for `readers` threads that take turns.
  void plan_channels(const Carafe& p, bool may_split, int readers, int step);

  // Plans `shared` with as many packs as leave room for two blocks on a multiprocessor, and returns
  // the launch's grid. `readers` adjacent threads read adjacent packs.
  Grid plan_shared(const Carafe& p, const void* tensor, int height, int width, int row_pitch,
                   int readers);

  Split rows, cols, channels;
  Divisor groups, lanes;
  int64_t tiles;
  MapAccess access;
  SharedTile shared;
};

// A block's tile, and one thread's unit within it. Positions are in pixels, `side` to a unit.
struct ThreadUnit {
  __device__ __forceinline__ ThreadUnit(const CarafeShapes<int>& g, const CarafeTiling& t, int side)
      : image(blockIdx.x) {
    const int skipped = t.channels.peel_start(image);
    left = t.cols.peel_start(image) * side;
    top = t.rows.peel_start(image) * side;
    group = t.groups.peel(image);
    first_channel = group * g.group_channels + skipped;
    channels = min(int{t.channels.size}, g.group_channels - skipped);
    int unit = threadIdx.x;
    lane = t.lanes.peel(unit);
    col = left + t.cols.size.peel(unit) * side;
    row = top + unit * side;
    in_tile = unit < t.rows.size;
  }

  int image, group, first_channel, channels, top, left, row, col, lane;
  bool in_tile;
};

}  // namespace mbaops::cuda
