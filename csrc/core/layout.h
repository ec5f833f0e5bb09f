// Changes the layout of fp32 maps on the CPU, by transposing each image's matrix.
#pragma once

#include "core/types.h"

namespace mbaops {

// `from` is dense (batch, rows, cols), and `to` dense (batch, cols, rows). No extent is zero.
struct Transposition {
  int64_t batch, rows, cols;
  const float* from;
  float* to;
};

void transpose_images(const Transposition& problem, Device& device);

}  // namespace mbaops
