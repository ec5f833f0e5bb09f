// Dense convolutions in fp32 on the CPU:
//   out[n,y,x,o] = epilogue(sum_ijc filter[o,c,i,j] * x[n, rows.source(y,i), cols.source(x,j), c])
// with zeros outside the input. At stride 1, the input's gradient is the same convolution with the
// filter transposed and flipped.
#pragma once

#include "core/conv_axis.h"
#include "core/gemm.h"

namespace mbaops {

// Maps are dense NHWC. No extent is zero.
struct DenseConv {
  int64_t batch, in_channels, out_channels;
  ConvAxis rows, cols;
};

// A filter (out, in, height, width) with any strides, counted in elements.
struct DenseFilter {
  int64_t out, in, height, width;
  int64_t out_stride, in_stride, row_stride, col_stride;
  const float* data;
  const float* packed;  // what pack_weight made of it, or null
  bool flip;            // whether the taps are read in reverse order

  // The matrix (in, out) of a tap. Taps are counted row by row.
  Weights tap(int64_t index) const;
};

// Lays a filter out as the products read it, in packed_weight_size(filter) floats. The layout
// depends on the instruction set, and no two layouts have the same size.
int64_t packed_weight_size(const DenseFilter& filter);
void pack_weight(const DenseFilter& filter, float* packed, Device& device);

struct DenseConvForward {
  const float* x;
  DenseFilter filter;
  Epilogue epilogue;
  const float* residual;  // may be null
  float* out;
};

// The filter is 1x1, and there is no padding.
template <Microkernel M>
void conv_gemm(const DenseConv& problem, const DenseConvForward& data, Device& device);

// The filter is 3x3 and has any stride, but no dilation. This suits few input channels.
void conv_unfolded(const DenseConv& problem, const DenseConvForward& data, Device& device);

// In the other kernels the filter is 3x3 and the stride is 1. The padding may be negative.
void conv_winograd(const DenseConv& problem, const DenseConvForward& data, Device& device);
void conv_per_tap(const DenseConv& problem, const DenseConvForward& data, Device& device);

struct DenseConvWeightGradient {
  const float* grad_out;
  const float* x;
  float* grad_filter;  // dense (out, in, 3, 3) in `layout`
  Layout layout;
};

void conv_winograd_weight_gradient(const DenseConv& problem, const DenseConvWeightGradient& data,
                                   Device& device);

}  // namespace mbaops
