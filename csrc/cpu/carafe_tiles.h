// Staging for CARAFE. A tile of any operand is copied into planes that stay in cache: widened, with
// each sub-pixel of an upsampled map in a plane of its own, and with its rows end to end. The
// arithmetic then runs along one flat index, at full vector width whatever the layout, the map's
// width, the channel count or the scale.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace mbaops::cpu {

// Some channels of one image of a tensor, which has scale x scale pixels for each source pixel.
struct Map {
  void* data;
  DType dtype;
  Layout layout;
  int64_t channels, height, width, scale;  // the height and width of the source grid
  int64_t image = 0, first_channel = 0, count = 0;

  Map select(int64_t n, int64_t first, int64_t how_many) const {
    return {data, dtype, layout, channels, height, width, scale, n, first, how_many};
  }
};

// Source pixels [top, bottom) x [left, right).
struct Box {
  int64_t top, bottom, left, right;
};

// Sub-pixel b of source pixel (y, x) of channel c is at data[(c * scale^2 + b) * size + index(y,
// x)].
template <class A>
struct Planes {
  A* data;
  int64_t size, pitch, origin;

  int64_t index(int64_t y, int64_t x) const { return origin + y * pitch + x; }
};

// Moves n values between a tensor and a plane, towards the plane if `In`.
template <bool In, class T, class A>
MBAOPS_INLINE void move_row(T* row, A* plane, int64_t n) {
  In ? convert(row, plane, n) : convert(plane, row, n);
}

// The same for 2n values that alternate between two planes.
template <bool In, class T, class A>
MBAOPS_INLINE void move_pairs(T* row, A* even, A* odd, int64_t n) {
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

// The same for up to a vector's worth each of pixels and of channels, transposed in registers.
template <bool In, class T, class A>
MBAOPS_INLINE void move_square(T* pixel, int64_t pixel_step, int64_t pixels, A* plane,
                               int64_t plane_step, int64_t channels) {
  constexpr int L = kLanes<A>;
  auto move = [](auto* from, int64_t from_step, int64_t rows, auto* to, int64_t to_step,
                 int64_t columns) MBAOPS_LAMBDA {
    Vec<A> square[L];
    MBAOPS_UNROLL
    for (int i = 0; i < L; ++i)
      square[i] = i < rows ? load(from + i * from_step, columns) : Vec<A>{};
    transpose(square);
    MBAOPS_UNROLL
    for (int i = 0; i < L; ++i) {
      if (i < columns) store(to + i * to_step, square[i], rows);
    }
  };
  In ? move(pixel, pixel_step, pixels, plane, plane_step, channels)
     : move(plane, plane_step, channels, pixel, pixel_step, pixels);
}

// Copies the part of a box that lies inside the map, into the planes if `In` and else out of them.
template <bool In, class T, class A>
__attribute__((noinline)) void move_box(const Map map, const Box box, const Planes<A> planes) {
  constexpr int L = kLanes<A>;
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
  if (map.layout == Layout::interleaved) {
    return each_row([&](int64_t pixel, A* plane) MBAOPS_LAMBDA {
      for (int64_t x = 0; x < n; x += L) {
        for (int64_t b = 0; b < s; ++b) {
          T* first = image + (pixel + x * s + b) * map.channels + map.first_channel;
          for (int64_t c = 0; c < map.count; c += L) {
            move_square<In>(first + c, s * map.channels, n - x,
                            plane + c * channel_step + b * planes.size + x, channel_step,
                            map.count - c);
          }
        }
      }
    });
  }
  for (int64_t c = 0; c < map.count; ++c) {
    each_row([&](int64_t pixel, A* first_plane) MBAOPS_LAMBDA {
      T* row = image + (map.first_channel + c) * area + pixel;
      A* plane = first_plane + c * channel_step;
      if (s == 1) return move_row<In>(row, plane, n);
      if (s == 2) return move_pairs<In>(row, plane, plane + planes.size, n);
      for (int64_t b = 0; b < s; ++b, plane += planes.size) {
        for (int64_t x = 0; x < n; ++x) {
          In ? void(plane[x] = load_scalar(row + x * s + b))
             : store_scalar(row + x * s + b, plane[x]);
        }
      }
    });
  }
}

template <class A>
void stage(const Map& map, const Box& box, const Planes<A>& planes) {
  with_storage<A>(map.dtype, [&]<class T>(T) { move_box<true, T>(map, box, planes); });
}

template <class A>
void unstage(const Map& map, const Box& box, const Planes<A>& planes) {
  with_storage<A>(map.dtype, [&]<class T>(T) { move_box<false, T>(map, box, planes); });
}

}  // namespace mbaops::cpu
