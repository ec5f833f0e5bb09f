// The fp32 matrix product on the CPU:  out = epilogue(a b), whose channels are the columns.
#pragma once

#include "core/epilogue.h"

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

// The right operand of a product, with `depth` rows. `packed` is null, or holds the same values as
// pack_weight lays them out.
struct Weights {
  Matrix matrix;
  const float* packed;
  int64_t depth;
};

// The paired microkernel is described in cpu/gemm/paired.cpp.
enum class Microkernel { plain, paired };

// a is (rows, depth) and b is (depth, cols). The output, and the residual unless it is null, are
// dense (rows, cols). No extent is zero. The paired microkernel needs one stride of `a` to be 1.
struct Gemm {
  Microkernel microkernel;
  int64_t rows, cols, depth;
  Matrix a;
  Weights b;
  Epilogue epilogue;
  const float* residual;
  float* out;
};

void gemm(const Gemm& problem, Device& device);

}  // namespace mbaops
