// Transposes through registers, converting between a storage type and its accumulator.
#pragma once

#include "cpu/common/simd.h"

namespace mbaops::cpu {

// to[c * to_step + r] = from[r * from_step + c], for up to a vector's worth of rows and of columns.
template <class From, class To>
MBAOPS_INLINE void transpose_square(const From* from, int64_t from_step, int64_t rows,
                                    int64_t columns, To* to, int64_t to_step) {
  constexpr int L = kLanes<From>;
  auto move = [&](int64_t height, int64_t width) MBAOPS_LAMBDA {
    Vec<Acc<From>> square[L] = {};
    MBAOPS_UNROLL
    for (int r = 0; r < L; ++r, from = stepped(from + from_step)) {
      if (r < height) square[r] = load(from, width);
    }
    transpose(square);
    MBAOPS_UNROLL
    for (int c = 0; c < L; ++c, to = stepped(to + to_step)) {
      if (c < width) store(to, square[c], height);
    }
  };
  from = stepped(from), to = stepped(to);
  (rows >= L) && (columns >= L) ? move(L, L) : move(rows, columns);
}

// Does the same for any number of rows and columns.
template <class From, class To>
__attribute__((noinline)) void transpose_matrix(const From* from, int64_t from_step, int64_t rows,
                                                int64_t columns, To* to, int64_t to_step) {
  for (int64_t c = 0; c < columns; c += kLanes<From>) {
    for (int64_t r = 0; r < rows; r += kLanes<From>) {
      transpose_square(from + r * from_step + c, from_step, rows - r, columns - c,
                       to + c * to_step + r, to_step);
    }
  }
}

}  // namespace mbaops::cpu
