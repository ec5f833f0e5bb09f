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
bool carafe_backward_tiled(const Carafe&, const CarafeBackward&, const void* softmaxes, Device&);

// The tiled kernels use 32-bit offsets within an image, and need room for a halo.
inline bool suits_tiles(const Carafe& p) {
  const int64_t pixels = (p.height + 256) * (p.width + 256) * p.scale * p.scale;
  return p.dtype != DType::f64 && (p.kernel == 3 || p.kernel == 5) &&
         std::max(p.channels + 64, p.groups * p.kernel * p.kernel) <= INT32_MAX / pixels;
}

// Each of their threads works on four channels at a time.
constexpr int kCarafeChannels = 4;
template <class T>
using ChannelPack = Pack<T, kCarafeChannels>;

inline int64_t group_packs(const Carafe& p) {
  return ceil_div(p.channels / p.groups, kCarafeChannels);
}

// How a kernel's work is cut into blocks. Its unit is a few pixels, for which `lanes`
// adjacent threads work together.
struct CarafeTiling {
  // Cuts a grid of units into the tiles of at most `threads` threads that cover it at the least
  // cost. A tile's width is a multiple of `col_step`, and at most `widest`. A tile reads `halo`
  // more units along each axis, each at `halo_cost` times the work of computing one, and `margin`
  // more along its rows.
  void plan_tiles(const Carafe& p, int64_t height, int64_t width, int threads, int col_step,
                  int halo, double halo_cost, int margin, int widest);

  Split rows, cols, channels;
  Divisor groups, lanes;
  int64_t tiles;
};

// A block's tile, and one thread's unit within it. Positions are in pixels, of which a unit has
// `height` by `width`. Each ThreadUnit is computed anew, so a kernel may build it twice to keep it
// out of registers in between.
struct ThreadUnit {
  __device__ __forceinline__ ThreadUnit(const CarafeShapes<int>& g, const CarafeTiling& t,
                                        int height, int width)
      : image(pinned(int(blockIdx.x))) {
    share = t.channels.count.peel(image);
    const int skipped = share * t.channels.size;
    left = t.cols.peel_start(image) * width;
    top = t.rows.peel_start(image) * height;
    group = t.groups.peel(image);
    first_channel = group * g.group_channels + skipped;
    channels = min(int{t.channels.size}, g.group_channels - skipped);
    int unit = pinned(int(threadIdx.x));
    lane = t.lanes.peel(unit);
    col = left + t.cols.size.peel(unit) * width;
    row = top + unit * height;
    in_tile = unit < t.rows.size;
  }

  int share;  // which of the blocks that share out the group's channels this is
  int image, group, first_channel, channels, top, left, row, col, lane;
  bool in_tile;
};

}  // namespace mbaops::cuda
