// Staging for CARAFE. A run of source pixels in one row of any operand is upcast into a buffer that
// stays in cache, so the arithmetic is the same for every layout and element type.
#pragma once

#include <algorithm>

#include "cpu/common/parallel.h"
#include "cpu/common/transpose.h"

namespace mbaops::cpu {

// Some channels of one image of a tensor, which has scale x scale pixels for each source pixel, in
// a range of columns.
struct Strip {
  char* data;  // the first channel at the first pixel of the strip
  DType dtype;
  Layout layout;
  int64_t channels, columns, scale;  // `columns` counts source pixels
  int64_t channel_step, row_step, pixel_step;

  // The start of the first of the `scale` rows that belong to the source row y.
  template <class T>
  T* row(int64_t y) const {
    return reinterpret_cast<T*>(data) + y * scale * row_step;
  }
};

// Copies a source row to a buffer if `In`, and else from it. The buffer is NHWC, with
// `pitch` values from one pixel to the next and `row_size` from one row to the next.
template <bool In, class A>
__attribute__((noinline)) void move_pixels(const Strip map, int64_t y, A* buffer, int64_t pitch,
                                           int64_t row_size) {
  constexpr int L = kLanes<A>;
  const int64_t n = map.columns * map.scale, step = map.channel_step;
  count_work(n * map.scale * map.channels);
  with_storage<A>(map.dtype, [&]<class T>(T) {
    for (int64_t x = 0; map.layout == Layout::nhwc && x < n; ++x) {
      for (int64_t b = 0; b < map.scale; ++b) {
        T* pixel = map.row<T>(y) + b * map.row_step + x * map.pixel_step;
        A* staged = buffer + b * row_size + x * pitch;
        In ? convert(pixel, staged, map.channels) : convert(staged, pixel, map.channels);
      }
    }
    for (int64_t c = 0; map.layout == Layout::nchw && c < map.channels; c += L) {
      for (int64_t b = 0; b < map.scale; ++b) {
        for (int64_t next = 0; next < n; next += L) {
          // The last square overlaps the one before, because a part of a square is slow.
          const int64_t x = std::max<int64_t>(std::min(next, n - L), 0);
          T* pixel = map.row<T>(y) + c * step + b * map.row_step + x;
          A* staged = buffer + b * row_size + x * pitch + c;
          In ? transpose_square(pixel, step, map.channels - c, n - x, staged, pitch)
             : transpose_square(staged, pitch, n - x, map.channels - c, pixel, step);
        }
      }
    }
  });
}

// Copies 2n values of a tensor that alternate between two planes, into the planes if `In` and else
// out of them. The planes have room for a whole last vector.
template <bool In, class T, class A>
MBAOPS_INLINE void move_alternating(T* row, A* even, A* odd, int64_t n) {
  constexpr int L = kLanes<A>;
  for_vectors<A>(n, [&](int64_t x, int64_t left) MBAOPS_LAMBDA {
    const int64_t second = std::max<int64_t>(2 * left - L, 0);
    if constexpr (In) {
      const Vec<A> a = load(row + 2 * x, 2 * left), b = load(row + 2 * x + L, second);
      store(even + x, unzip<0>(a, b));
      store(odd + x, unzip<1>(a, b));
    } else {
      const Vec<A> a = load(even + x), b = load(odd + x);
      store(row + 2 * x, zip<0>(a, b), 2 * left);
      store(row + 2 * x + L, zip<1>(a, b), second);
    }
  });
}

// Copies a source row to planes if `In`, and else from them. Sub-pixel b of channel c at
// the strip's source pixel x is planes[(c * scale^2 + b) * size + x].
template <bool In, class A>
__attribute__((noinline)) void move_planes(const Strip map, int64_t y, A* planes, int64_t size) {
  const int64_t s = map.scale, n = map.columns, step = s * s * size;
  count_work(map.channels * s * s * n);
  with_storage<A>(map.dtype, [&]<class T>(T) {
    for (int64_t b = 0; map.layout == Layout::nhwc && b < s * s; ++b) {
      T* first = map.row<T>(y) + b / s * map.row_step + b % s * map.pixel_step;
      In ? transpose_matrix(first, s * map.pixel_step, n, map.channels, planes + b * size, step)
         : transpose_matrix(planes + b * size, step, map.channels, n, first, s * map.pixel_step);
    }
    for (int64_t c = 0; map.layout == Layout::nchw && c < map.channels; ++c) {
      for (int64_t i = 0; i < s; ++i) {
        T* row = map.row<T>(y) + c * map.channel_step + i * map.row_step;
        A* plane = planes + c * step + i * s * size;
        if (s == 1) In ? convert(row, plane, n) : convert(plane, row, n);
        if (s == 2) move_alternating<In>(row, plane, plane + size, n);
        for (int64_t j = 0; s > 2 && j < s; ++j, plane += size) {
          for (int64_t x = 0; x < n; ++x) {
            In ? void(plane[x] = load_scalar(row + x * s + j))
               : store_scalar(row + x * s + j, plane[x]);
          }
        }
      }
    }
  });
}

}  // namespace mbaops::cpu
