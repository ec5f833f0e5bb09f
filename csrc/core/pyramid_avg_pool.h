// Average pooling with several square windows at once, each with its size as its stride. A partial
// window at the bottom or right averages its real pixels.
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// The map is dense NHWC, and grid i is dense NHWC of ceil(height / windows[i]) x
// ceil(width / windows[i]) cells. All have `dtype`. No extent is zero.
struct PyramidAvgPool {
  DType dtype;
  int64_t batch, channels, height, width;
  std::vector<int64_t> windows;
};

void pyramid_avg_pool_forward(const PyramidAvgPool& problem, const void* x,
                              const std::vector<void*>& grids, Device& device);
void pyramid_avg_pool_backward(const PyramidAvgPool& problem,
                               const std::vector<const void*>& grad_grids, void* grad_x,
                               Device& device);

}  // namespace mbaops
