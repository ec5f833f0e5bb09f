// The 3x3 filter of an MRB, on rows of pixels that a kernel holds in its own buffer.
//
// A buffered row has `width + 2` pixels of `pitch` channels; the first and the last stay zero.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/common/activation.h"
#include "cpu/common/parallel.h"

namespace mbaops::cpu {

// Copies channels [first, first + count) of a weight (C, 3, 3) and its bias to `filter`, which has
// one row of `pitch` values for each tap and a tenth for the bias.
template <class T>
void gather_filter(const T* weight, const T* bias, int64_t first, int64_t count, int64_t pitch,
                   Acc<T>* filter) {
  std::fill_n(filter, 10 * pitch, 0);
  for (int64_t c = 0; c < count; ++c) {
    for (int tap = 0; tap < 9; ++tap) {
      filter[tap * pitch + c] = load_scalar(weight + (first + c) * 9 + tap);
    }
  }
  if (bias) convert(bias + first, filter + 9 * pitch, count);
}

// For the vector of channels at c, calls emit(x, window, taps) at each pixel of the middle one of
// three buffered rows. `window` and `taps` are nine vectors each, row by row.
template <class A, class Emit>
MBAOPS_INLINE void slide(const A* const rows[3], const A* filter, int64_t c, int64_t width,
                         int64_t pitch, Emit emit) {
  Vec<A> taps[9], window[9];
  const A* const lines[3] = {rows[0] + c, rows[1] + c, rows[2] + c};
  MBAOPS_UNROLL
  for (int tap = 0; tap < 9; ++tap) taps[tap] = load(filter + tap * pitch + c);
  for (int64_t x = 0; x < width; ++x) {
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) window[tap] = load(lines[tap / 3] + (x + tap % 3) * pitch);
    emit(x, window, taps);
  }
}

// Each row of the window gets its own sum, so that the FMAs do not all wait for each other.
template <bool Flip = false, class V>
MBAOPS_INLINE V dot9(const V* window, const V* taps, V start) {
  V sums[3] = {start, V{}, V{}};
  MBAOPS_UNROLL
  for (int tap = 0; tap < 9; ++tap) sums[tap / 3] += window[tap] * taps[Flip ? 8 - tap : tap];
  return sums[0] + sums[1] + sums[2];
}

// out[x, :count] = act(bias + filter applied at x), for one row.
template <class T>
MBAOPS_INLINE void filter_row(const Acc<T>* const rows[3], const Acc<T>* filter, int64_t width,
                              int64_t pitch, int64_t count, T* out, int64_t out_stride,
                              Activation activation) {
  for (int64_t c = 0; c < count; c += kLanes<T>) {
    const auto bias = load(filter + 9 * pitch + c);
    slide(rows, filter, c, width, pitch,
          [&](int64_t x, const auto* window, const auto* taps) MBAOPS_LAMBDA {
            store(out + x * out_stride + c, activate(activation, dot9(window, taps, bias)),
                  count - c);
          });
  }
}

// A ring of buffered rows, for a batch that is seen as one tall map of images `height` rows high.
template <class A>
class RowRing {
 public:
  RowRing(Arena& arena, int64_t slots, int64_t height, int64_t width, int64_t pitch)
      : slots_(slots),
        height_(height),
        size_((width + 2) * pitch),
        data_(arena.take<A>((slots + 1) * size_)) {}

  void clear() { std::fill_n(data_, (slots_ + 1) * size_, 0); }

  A* row(int64_t y) const { return data_ + y % slots_ * size_; }

  // Returns rows y - 1, y and y + 1. A row past the edge of y's image is all zeros.
  std::array<const A*, 3> around(int64_t y) const {
    const A* zeros = data_ + slots_ * size_;
    return {y % height_ ? row(y - 1) : zeros, row(y), (y + 1) % height_ ? row(y + 1) : zeros};
  }

 private:
  int64_t slots_, height_, size_;
  A* data_;
};

}  // namespace mbaops::cpu
