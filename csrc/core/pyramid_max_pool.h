// Adaptive max pooling to several grids at once. Window i of b covers
// [floor(i * size / b), ceil((i + 1) * size / b)) on each axis.
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// x is `planes` dense planes of `dtype`. No extent is zero, and a GPU takes at most eight grids.
struct PyramidMaxPool {
  DType dtype;
  int64_t planes, height, width;
  std::vector<int64_t> bins;
  int64_t cells;  // of all grids together
  // Each is a dense (planes, bins, bins) array of `dtype`: the maxima, or their gradient.
  std::vector<void*> grids;
};

// `indices` has, for each plane, grid and window, the offset in the plane of the window's first
// largest value, or of a NaN.
void pyramid_max_pool_forward(const PyramidMaxPool& problem, const void* x, int64_t* indices,
                              Device& device);
void pyramid_max_pool_backward(const PyramidMaxPool& problem, const int64_t* indices, void* grad_x,
                               Device& device);

}  // namespace mbaops
