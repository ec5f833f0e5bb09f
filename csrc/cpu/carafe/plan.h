// How CARAFE cuts its maps into strips of columns, and how a thread's buffers are laid out.
#pragma once

#include <vector>

#include "core/carafe.h"
#include "core/hardware.h"
#include "cpu/carafe/staging.h"

namespace mbaops::cpu::carafe {

// A vector holds adjacent channels of one pixel, or adjacent pixels of one channel if `planar`.
// Masks are always staged in planes.
template <class A>
struct Plan : Carafe {
  static constexpr int L = kLanes<A>;

  Plan(const Carafe& problem, bool backward, int threads)
      : Carafe(problem),
        backward(backward),
        r(kernel / 2),
        taps(kernel * kernel),
        subpixels(scale * scale) {
    const int64_t count = channels / groups;
    // A narrow group would leave lanes empty. At scale 1, too little arithmetic repays transposing.
    planar = count < L || (scale == 1 && layout == Layout::nchw && width >= L);
    in_place = !planar && layout == Layout::nhwc && dtype == accumulator(dtype) && count % L == 0;
    vectors = planar ? count : ceil_div(count, L);
    // An odd number of cache lines spreads the pixels over the cache's sets.
    constexpr int64_t kLine = kCacheLineBytes / sizeof(A);
    pitch = planar ? 1 : round_up(count, kLine) | kLine;

    // The buffers may be twice the L2 cache, because long runs of memory matter more. Strips are
    // narrower where the threads would otherwise have too few rows to share evenly.
    const int64_t depth = planar ? count : pitch;
    const int64_t column = (kernel * depth + taps * subpixels) * (1 + backward) + subpixels * depth;
    const int64_t fitting = std::max<int64_t>(2 * cache_sizes().l2 / sizeof(A) / column, 64);
    const int64_t shared = std::min(ceil_div(8 * threads, batch * groups * height), width / 24);
    strips = std::max(ceil_div(width, fitting), shared);

    const int64_t columns = ceil_div(width, strips) + 4 * r;
    plane = ((ceil_div(columns, L) + 1) | 1) * L;
    ring_row = planar ? count * plane : columns * pitch;
    const int64_t pixel_step = in_place ? channels : pitch;
    row_step = (in_place ? width : columns) * scale * pixel_step;
    source_step = planar ? 1 : scale * pixel_step;
    upsampled_size = planar ? subpixels * ring_row : !in_place * scale * row_step;
    for (int64_t b = 0; b < subpixels; ++b) {
      subpixel_offsets.push_back(planar ? b * plane
                                        : b / scale * row_step + b % scale * pixel_step);
    }
  }

  int64_t tasks() const { return batch * groups * strips * height; }
  // The vector multiply-adds of one tap in a row of this many source pixels.
  int64_t work(int64_t columns) const {
    return (planar ? ceil_div(columns, L) : columns) * subpixels * vectors;
  }

  bool backward, planar;
  bool in_place;  // whether the upsampled map is used without staging
  int64_t r, taps, subpixels, strips;
  int64_t vectors;                          // that hold all the channels of a group
  int64_t plane, ring_row, upsampled_size;  // the sizes of buffers
  int64_t pitch;                            // from one pixel of a ring to the next
  // These lead through the upsampled map, staged or not: to the next row, to the next source pixel,
  // and to each of a source pixel's sub-pixels.
  int64_t row_step, source_step;
  std::vector<int64_t> subpixel_offsets;
};

// The rows [top, bottom) and the columns [left, right) of one group of one image.
struct Tile {
  int64_t image, group, top, bottom, left, right;

  // The tile's strip of a tensor that has `count` channels in each group.
  Strip of(const Carafe& p, const void* data, Layout layout, int64_t count, int64_t scale) const {
    const int64_t channels = p.groups * count, width = p.width * scale;
    const int64_t area = p.height * scale * width;
    const int64_t channel_step = layout == Layout::nchw ? area : 1;
    const int64_t pixel_step = layout == Layout::nchw ? 1 : channels;
    const int64_t first =
        image * channels * area + group * count * channel_step + left * scale * pixel_step;
    char* start = static_cast<char*>(const_cast<void*>(data)) + first * bytes_of(p.dtype);
    const int64_t columns = right - left, row_step = width * pixel_step;
    return {start, p.dtype, layout, count, columns, scale, channel_step, row_step, pixel_step};
  }
  Strip features(const Carafe& p, const void* data, int64_t scale) const {
    return of(p, data, p.layout, p.channels / p.groups, scale);
  }
  // Logits hold their sub-pixels as channels, in the order that staging gives to masks.
  Strip masks(const Carafe& p, const void* data) const {
    const int64_t inner = p.from_logits ? p.scale : 1;
    return of(p, data, p.mask_layout, p.kernel * p.kernel * inner * inner, p.scale / inner);
  }

  Tile widened(const Carafe& p, int64_t by) const {
    const int64_t from = std::max<int64_t>(left - by, 0), to = std::min(right + by, p.width);
    return {image, group, top, bottom, from, to};
  }
};

}  // namespace mbaops::cpu::carafe
