// The geometry of a convolution along one axis.
#pragma once

#include "core/types.h"

namespace mbaops {

struct ConvAxis {
  int64_t in, out, kernel, stride, padding, dilation;

  // The input position that a tap reads for an output position. It may lie outside [0, in).
  MBAOPS_HOST_DEVICE int64_t source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
};

}  // namespace mbaops
