// Joins maps with small grids that are resized bilinearly to the maps' size, on a GPU:
//   joined = cat(maps, resized grids), or, if `summed`, one map + the resized grids.
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// All arrays are dense NCHW and have `dtype`. No extent is zero. There are at most 16 parts, and a
// grid is at most 32 cells wide.
struct JoinGrids {
  struct Part {
    void* data;
    int64_t channels, height, width;
  };

  DType dtype;
  int64_t batch;
  bool summed;
  int maps;  // the first parts, which are not resized
  std::vector<Part> parts;
  Part joined;
};

// The backward pass reads the gradient of `joined`, and writes those of the parts. It leaves out a
// summed map, whose gradient is that of `joined` itself.
void join_grids_forward(const JoinGrids& problem, Device& device);
void join_grids_backward(const JoinGrids& problem, Device& device);

}  // namespace mbaops
