// The dense, dilated 3x3 convolution of stride 1, in fp32 on the CPU:
//   out[n,y,x,o] = sum_ijc weight[o,c,i,j] * x[n, rows.source(y,i), cols.source(x,j), c]
// with zeros outside the input. The input's gradient is the same convolution with the filter
// transposed and flipped.
#pragma once

#include "core/conv_axis.h"
#include "core/gemm.h"

namespace mbaops {

// Maps are dense NHWC. Padding may be negative. No extent is zero.
struct Winograd {
  int64_t batch, in_channels, out_channels;
  ConvAxis rows, cols;
};

// The strides of a filter (out, in, 3, 3), in elements and of either sign.
struct FilterStrides {
  int64_t out, in, row, col;
};

struct WinogradForward {
  const float* x;
  const float* weight;
  FilterStrides strides;
  GemmEnding epilogue;
  float* out;

  // The matrix (in, out) of one of the nine taps.
  Matrix tap(int index) const {
    return {weight + index / 3 * strides.row + index % 3 * strides.col, strides.in, strides.out};
  }
};

struct WinogradWeightGradient {
  const float* grad_out;
  const float* x;
  float* grad_weight;
  FilterStrides strides;
};

void winograd_forward(const Winograd& problem, const WinogradForward& data, Device& device);
void direct_conv_forward(const Winograd& problem, const WinogradForward& data, Device& device);
void winograd_weight_gradient(const Winograd& problem, const WinogradWeightGradient& data,
                              Device& device);

}  // namespace mbaops
