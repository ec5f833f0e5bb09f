// Bilinear resizing of dense NHWC maps, in fp32 on the CPU, and its gradient.
#pragma once

#include "core/upsample.h"

namespace mbaops {

// `from` has the axes' `in` extents and `to` their `out` extents; the gradient, which is the
// transposed map, goes the other way. No extent is zero.
struct Resize {
  int64_t batch, channels;
  ResizeAxis rows, cols;
  bool transposed;
  const float* from;
  float* to;
};

void resize(const Resize& problem, Device& device);

}  // namespace mbaops
