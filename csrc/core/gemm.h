// The fp32 matrix product on the CPU:  out = relu?(a b + bias + residual).
#pragma once

#include "core/types.h"

namespace mbaops {

// A view with any strides, counted in elements.
struct Matrix {
  const float* data;
  int64_t row_stride, col_stride;

  const float* at(int64_t row, int64_t col) const {
    return data + row * row_stride + col * col_stride;
  }
  Matrix from(int64_t row, int64_t col) const { return {at(row, col), row_stride, col_stride}; }
  Matrix transposed() const { return {data, col_stride, row_stride}; }
};

// What happens to a finished sum. The residual has the output's strides.
struct GemmEnding {
  const float* bias = nullptr;  // one for each column
  const float* residual = nullptr;
  bool relu = false;
};

// a is (rows, depth), b is (depth, cols), and out is dense (rows, cols). No extent is zero.
struct Gemm {
  int64_t rows, cols, depth;
  Matrix a, b;
  GemmEnding epilogue;
  float* out;
};

void gemm(const Gemm& problem, Device& device);

}  // namespace mbaops
