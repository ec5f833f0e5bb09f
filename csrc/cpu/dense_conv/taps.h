// One panel for each of the nine taps of a 3x3 filter.
#pragma once

#include "core/dense_conv.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

struct TapPanels {
  TapPanels(Arena& arena, int64_t most_depth)
      : size(most_depth * kPanel), buffer(arena.take<float>(9 * size)) {}

  // Prepares `depth` input channels from `in` on, and up to kPanel output channels from `out` on.
  void load(const DenseFilter& filter, int64_t in, int64_t out, int64_t depth, int64_t cols) {
    for (int tap = 0; tap < 9; ++tap) {
      panels[tap] = panels_of(filter.tap(tap), in, out, depth, cols, buffer + tap * size).data;
    }
  }

  int64_t size;
  float* buffer;
  const float* panels[9];
};

}  // namespace mbaops::cpu
