// Staging for CARAFE. A tile of any operand is copied into planes that stay in cache: upcast, with
// each sub-pixel of an upsampled map in a plane of its own, and with its rows end to end. The
// arithmetic then runs along one flat index, at full vector width whatever the layout, the map's
// width, the channel count or the scale.
#pragma once

#include <algorithm>

#include "cpu/common/transpose.h"

namespace mbaops::cpu {

// Some channels of one image of a tensor, which has scale x scale pixels for each source pixel.
struct MapSlice {
  void* data;
  DType dtype;
  Layout layout;
  int64_t channels, height, width, scale;  // the height and width of the source grid
  int64_t image = 0, first_channel = 0, count = 0;

  MapSlice select(int64_t n, int64_t first, int64_t how_many) const {
    return {data, dtype, layout, channels, height, width, scale, n, first, how_many};
  }
};

// Source pixels [top, bottom) x [left, right).
struct Box {
  int64_t top, bottom, left, right;
};

// Sub-pixel b of channel c at the source pixel (y, x) is
//   data[(c * scale^2 + b) * size + index(y, x)]
template <class A>
struct StagedPlanes {
  A* data;
  int64_t size, pitch, origin;

  int64_t index(int64_t y, int64_t x) const { return origin + y * pitch + x; }
};

// Copies 2n values of a tensor that alternate between two planes, into the planes if `In` and else
// out of them.
template <bool In, class T, class A>
MBAOPS_INLINE void move_alternating(T* row, A* even, A* odd, int64_t n) {
  constexpr int L = kLanes<A>;
  for (int64_t x = 0; x < n; x += L) {
    const int64_t left = n - x, second = std::max<int64_t>(2 * left - L, 0);
    if constexpr (In) {
      const Vec<A> a = load(row + 2 * x, 2 * left), b = load(row + 2 * x + L, second);
      store(even + x, unzip<0>(a, b), left);
      store(odd + x, unzip<1>(a, b), left);
    } else {
      const Vec<A> a = load(even + x), b = load(odd + x);
      store(row + 2 * x, zip<0>(a, b), 2 * left);
      store(row + 2 * x + L, zip<1>(a, b), second);
    }
  }
}

// Copies the part of a box that lies inside the map, into the planes if `In` and else out of them.
template <bool In, class T, class A>
__attribute__((noinline)) void move_box(const MapSlice map, const Box box,
                                        const StagedPlanes<A> planes) {
  const int64_t s = map.scale, width = map.width * s, area = map.height * s * width;
  const int64_t top = std::max<int64_t>(box.top, 0), bottom = std::min(box.bottom, map.height);
  const int64_t left = std::max<int64_t>(box.left, 0), n = std::min(box.right, map.width) - left;
  const int64_t channel_step = s * s * planes.size;
  T* image = static_cast<T*>(map.data) + map.image * map.channels * area;
  auto each_row = [&](const auto& f) MBAOPS_LAMBDA {
    for (int64_t y = top; y < bottom; ++y) {
      for (int64_t b = 0; b < s; ++b) {
        f((y * s + b) * width + left * s,
          planes.data + b * s * planes.size + planes.index(y, left));
      }
    }
  };
  if (map.layout == Layout::nhwc) {
    return each_row([&](int64_t pixel, A* plane) MBAOPS_LAMBDA {
      for (int64_t b = 0; b < s; ++b, plane += planes.size) {
        T* first = image + (pixel + b) * map.channels + map.first_channel;
        In ? transpose_matrix(first, s * map.channels, n, map.count, plane, channel_step)
           : transpose_matrix(plane, channel_step, map.count, n, first, s * map.channels);
      }
    });
  }
  for (int64_t c = 0; c < map.count; ++c) {
    each_row([&](int64_t pixel, A* first_plane) MBAOPS_LAMBDA {
      T* row = image + (map.first_channel + c) * area + pixel;
      A* plane = first_plane + c * channel_step;
      if (s == 1) return In ? convert(row, plane, n) : convert(plane, row, n);
      if (s == 2) return move_alternating<In>(row, plane, plane + planes.size, n);
      for (int64_t b = 0; b < s; ++b, plane += planes.size) {
        for (int64_t x = 0; x < n; ++x) {
          In ? void(plane[x] = load_scalar(row + x * s + b))
             : store_scalar(row + x * s + b, plane[x]);
        }
      }
    });
  }
}

// Prefetches a box, an equal share at each of `steps` steps of the arithmetic. Its pieces are too
// short and too many for the hardware's prefetcher.
class BoxPrefetcher {
 public:
  BoxPrefetcher(const MapSlice& map, const Box& box, int64_t steps) {
    const int64_t s = map.scale, element = bytes_of(map.dtype), width = map.width * s;
    const int64_t top = std::max<int64_t>(box.top, 0) * s,
                  left = std::max<int64_t>(box.left, 0) * s;
    const int64_t rows = std::min(box.bottom, map.height) * s - top;
    const int64_t columns = std::min(box.right, map.width) * s - left,
                  area = map.height * s * width;
    const bool nchw = map.layout == Layout::nchw;
    const int64_t pixel = top * width + left;
    const int64_t within =
        nchw ? map.first_channel * area + pixel : pixel * map.channels + map.first_channel;
    start_ =
        static_cast<const char*>(map.data) + (map.image * map.channels * area + within) * element;
    length_ = (nchw ? columns : map.count) * element;
    inner_ = nchw ? rows : columns, inner_step_ = (nchw ? width : map.channels) * element;
    outer_step_ = (nchw ? area : width * map.channels) * element;
    left_ = map.count > 0 ? inner_ * (nchw ? map.count : rows) : 0;
    share_ = ceil_div(left_, steps);
  }

  MBAOPS_INLINE void advance() {
    for (int64_t k = std::min(share_, left_); k > 0; --k, --left_) {
      const char* piece = start_ + i_ * inner_step_;
      for (int64_t b = 0; b < length_ + kCacheLineBytes - 1; b += kCacheLineBytes)
        __builtin_prefetch(piece + std::min(b, length_ - 1), 0, 2);
      if (++i_ == inner_) i_ = 0, start_ += outer_step_;
    }
  }

 private:
  const char* start_;
  int64_t length_, inner_, inner_step_, outer_step_, left_, share_, i_ = 0;
};

template <class A>
void stage(const MapSlice& map, const Box& box, const StagedPlanes<A>& planes) {
  with_storage<A>(map.dtype, [&]<class T>(T) { move_box<true, T>(map, box, planes); });
}

template <class A>
void unstage(const MapSlice& map, const Box& box, const StagedPlanes<A>& planes) {
  with_storage<A>(map.dtype, [&]<class T>(T) { move_box<false, T>(map, box, planes); });
}

}  // namespace mbaops::cpu
