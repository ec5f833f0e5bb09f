// CAP-weighted concatenation of n branches over channels:
//   out = cat(scale[i] * branch[i]),  scale = n * softmax(weights)
#pragma once

#include <vector>

#include "core/types.h"

namespace mbaops {

// In either layout, branch i is a dense matrix of `rows` x widths[i], and the output is those
// matrices side by side: NCHW has a row for each image, and NHWC a row for each pixel.
// Maps have `dtype` and are aligned only to their element size; the weights and their gradient have
// accumulator(dtype). There is at least one branch and one row; a width may be zero.
struct CapConcat {
  DType dtype;
  int64_t rows;
  std::vector<int64_t> widths;
};

struct CapConcatForward {
  std::vector<const void*> branches;
  const void* weights;
  void* out;
};

struct CapConcatBackward {
  const void* grad_out;
  std::vector<const void*> branches;
  const void* weights;
  std::vector<void*> grad_branches;
  void* grad_weights;
};

void cap_concat_forward(const CapConcat& problem, const CapConcatForward& data, Device& device);
void cap_concat_backward(const CapConcat& problem, const CapConcatBackward& data, Device& device);

}  // namespace mbaops
