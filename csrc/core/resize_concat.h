// Bilinear resizing of several grids to one size, without aligned corners, and their concatenation
// over channels. Only CUDA has this op.
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// Each grid is dense NHWC with `channels`, and the map is dense NHWC with that many for each grid.
// All have `dtype`. No extent is zero.
struct ResizeConcat {
  struct Grid {
    int64_t height, width;
    void* data;  // the forward pass reads it, and the backward pass writes its gradient there
  };

  DType dtype;
  int64_t batch, channels, height, width;
  std::vector<Grid> grids;
};

void resize_concat_forward(const ResizeConcat& problem, void* out, Device& device);
void resize_concat_backward(const ResizeConcat& problem, const void* grad_out, Device& device);

}  // namespace mbaops
