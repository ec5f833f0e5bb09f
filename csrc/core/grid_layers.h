// A 1x1 convolution of its own for each of several small grids, on a GPU:
//   sums[n, o, cell] = sum_c weight[o, c] * x[n, c, cell] + bias[o]
//   out = prelu(sums, slope)
#pragma once

#include "core/epilogue.h"

namespace mbaops {

constexpr int kMostGridLayers = 8;

// All arrays are dense. x, out and their gradients have the problem's dtype, and the sums and the
// other gradients that of its accumulator. The bias and the slope may be absent.
struct GridLayer {
  int64_t cells;
  const void* x;
  Parameter weight, bias, slope;
  void *sums, *out;  // the backward pass reads the sums, and the output's gradient in `out`
  void *grad_x, *grad_weight, *grad_bias, *grad_slope;
};

// No extent is zero.
struct GridLayers {
  DType dtype;
  int64_t batch, in_channels, out_channels;
  int count;
  GridLayer layers[kMostGridLayers];
};

void grid_layers_forward(const GridLayers& problem, Device& device);
void grid_layers_backward(const GridLayers& problem, Device& device);

}  // namespace mbaops
