// Where adaptive max pooling finds its values, for several grids at once. Window i of b covers
// [floor(i * size / b), ceil((i + 1) * size / b)) on each axis.
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// x is `planes` dense planes of `dtype`. No extent is zero.
struct PyramidMaxPool {
  DType dtype;
  int64_t planes, height, width;
  std::vector<int64_t> bins;
};

// Writes, for each plane, grid and window, the offset in the plane of the window's first largest
// value, or of a NaN.
void pyramid_argmax(const PyramidMaxPool& problem, const void* x, int64_t* indices, Device& device);

}  // namespace mbaops
