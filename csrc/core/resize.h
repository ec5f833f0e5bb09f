// Bilinear resizing of dense NHWC maps, in fp32 on the CPU, and its gradient.
#pragma once

#include "core/upsample.h"

namespace mbaops {

// `from` has the axes' `in` extents and `to` their `out` extents; the gradient, which is the
// transposed map, goes the other way. No extent is zero.
//
// With `taps` of 3, a pixel of the `in` map holds (3 columns, 3 rows, channels): its products with
// the taps of a 3x3 convolution. Each is resized and shifted as its tap is, and the nine are
// summed.
struct Resize {
  int64_t batch, channels, taps;
  ResizeAxis rows, cols;
  bool transposed;
  const float* from;
  float* to;
};

void resize(const Resize& problem, Device& device);

}  // namespace mbaops
