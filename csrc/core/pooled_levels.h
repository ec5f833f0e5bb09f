// The keys of a pyramid pooling transformer. For each ratio, an NHWC map x shrinks to a level p,
// and the pixels of all the maps p + depthwise3x3(p) become one sequence of tokens.
#pragma once

#include <algorithm>
#include <vector>

#include "core/epilogue.h"

namespace mbaops {

// Adaptive average or maximum, or a depthwise convolution whose size and stride are the ratio, of
// x padded or cropped at the bottom and right.
enum class Pooling { avg, max, conv };

// No extent is zero.
struct PooledLevels {
  // At a larger ratio a window could have over 256 pixels, which bfloat16 could not number.
  static constexpr int64_t kMostLevels = 8, kLargestRatio = 8;

  DType dtype;
  int64_t batch, channels, height, width;
  Pooling pooling;
  std::vector<int64_t> ratios;

  // Returns round(size / ratio) with halves to even, but at least 1.
  static int64_t shrunk(int64_t size, int64_t ratio) {
    if (ratio == 1) return size;
    return std::max<int64_t>(1, (size + ratio / 2 - 1 + size / ratio % 2) / ratio);
  }

  // Tests whether a level differs from x.
  bool is_pooled(int64_t ratio) const { return ratio > 1 || pooling == Pooling::conv; }

  // Counts the pixels in one image of all levels, or of the pooled ones.
  int64_t tokens(bool only_pooled = false) const {
    int64_t count = 0;
    for (int64_t ratio : ratios) {
      if (!only_pooled || is_pooled(ratio)) count += shrunk(height, ratio) * shrunk(width, ratio);
    }
    return count;
  }

  // Returns the sizes of the filters: for each level any that pools it, and then the 3x3.
  std::vector<int64_t> filter_sizes() const {
    std::vector<int64_t> sizes;
    for (int64_t ratio : ratios) {
      if (pooling == Pooling::conv) sizes.push_back(ratio);
      sizes.push_back(3);
    }
    return sizes;
  }

  int64_t table_rows() const {
    int64_t rows = 0;
    for (int64_t size : filter_sizes()) rows += size * size + 1;
    return rows;
  }
};

// What the forward pass leaves for the backward pass.
struct PooledLevelsSaved {
  void* pooled;  // (batch, tokens(true), channels)
  void* argmax;  // the same shape and dtype, or null: which pixel of its window each maximum is
  void* table;   // (table_rows(), channels) in the accumulator's type: each filter's taps and bias
};

// `parameters` holds the weight and the bias of each filter. `out` is (batch, tokens(), channels).
void pooled_levels_forward(const PooledLevels& problem, const void* x,
                           const std::vector<Parameter>& parameters, const PooledLevelsSaved& saved,
                           void* out, Device& device);

// This only reads `saved`, and writes the parameters' gradients through `grad_parameters`.
void pooled_levels_backward(const PooledLevels& problem, const void* grad_out, const void* x,
                            const PooledLevelsSaved& saved, void* grad_x,
                            const std::vector<Parameter>& grad_parameters, Device& device);

}  // namespace mbaops
