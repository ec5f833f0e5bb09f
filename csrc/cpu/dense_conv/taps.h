// One panel for each of the nine taps of a 3x3 filter.
#pragma once

#include "core/dense_conv.h"
#include "cpu/common/transpose.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

struct TapPanels {
  TapPanels(Arena& arena, int64_t most_depth)
      : size(most_depth * kPanel), buffer(arena.take<float>(9 * size)) {}

  // Prepares `depth` input channels from `in` on, and up to kPanel output channels from `out` on.
  void load(const DenseFilter& filter, int64_t in, int64_t out, int64_t depth, int64_t cols) {
    const bool interleaved = filter.row_stride == 3 && filter.col_stride == 1 &&
                             (filter.in_stride == 9 || filter.out_stride == 9);
    if (interleaved && !filter.packed && cols % kFloats == 0) {
      return separate(filter, in, out, depth, cols);
    }
    for (int tap = 0; tap < 9; ++tap) {
      panels[tap] = panels_of(filter.tap(tap), in, out, depth, cols, buffer + tap * size).data;
    }
  }

  // An NCHW filter has its nine taps side by side, so packing one alone would move single values.
  // This transposes all nine of a square of channels together.
  void separate(const DenseFilter& f, int64_t in, int64_t out, int64_t depth, int64_t cols) {
    count_work(9 * depth * cols);
    for (int tap = 0; tap < 9; ++tap) panels[f.flip ? 8 - tap : tap] = buffer + tap * size;
    alignas(64) float square[kFloats][9][kFloats];
    for (int64_t c = 0; c < cols; c += kFloats) {
      for (int64_t k = 0; k < depth; k += kFloats) {
        const int64_t rows = std::min<int64_t>(kFloats, depth - k);
        const float* from = f.data + (in + k) * f.in_stride + (out + c) * f.out_stride;
        float* to = buffer + k * kPanel + c;
        if (f.in_stride == 9) {
          transpose_matrix(from, f.out_stride, kFloats, 9 * rows, square[0][0], kFloats);
          for (int64_t r = 0; r < rows; ++r, to += kPanel) {
            for (int tap = 0; tap < 9; ++tap) store(to + tap * size, cpu::load(square[r][tap]));
          }
          continue;
        }
        transpose_matrix(from, f.in_stride, rows, 9 * kFloats, square[0][0], kFloats);
        for (int tap = 0; tap < 9; ++tap) {
          transpose_matrix(square[0][tap], 9 * kFloats, kFloats, rows, to + tap * size, kPanel);
        }
      }
    }
  }

  int64_t size;
  float* buffer;
  const float* panels[9];
};

}  // namespace mbaops::cpu
