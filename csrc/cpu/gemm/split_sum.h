// An output whose sums are split among threads, each taking a part of the inner dimension.
//
// This suits a small output: threads that split it instead would all prepare the same operands.
#pragma once

#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

// The most parts for an output of `size` floats. The sums of any after the second fit in a quarter
// of the size of the op's tensors.
inline int64_t affordable_parts(const Device& device, int64_t size) {
  return 2 + device.tensor_bytes / 4 / (size * sizeof(float));
}

// The output and the residual are dense (rows, cols).
class SplitSum {
 public:
  SplitSum(Device& device, int64_t count, int64_t rows, int64_t cols, const Epilogue& epilogue,
           const float* residual, float* out)
      : parts(count),
        rows_(rows),
        cols_(cols),
        epilogue_(epilogue, cols),
        residual_(residual),
        out_(out),
        later_(count > 1 ? device.scratch_array<float>((count - 1) * rows * cols) : nullptr) {}

  // Where a part of [0, total) begins, at a multiple of `step`. No part is empty as long as there
  // are as many steps as parts.
  int64_t begin(int64_t part, int64_t total, int64_t step = 1) const {
    return std::min(total, ceil_div(total, step) * part / parts * step);
  }

  float* out(int64_t part) const { return part ? later_ + (part - 1) * rows_ * cols_ : out_; }

  // What a kernel applies to its finished sums from (row, col) on. With several parts that is
  // nothing, because `finish` applies the epilogue to their total.
  BlockEpilogue epilogue(int64_t row = 0, int64_t col = 0) const {
    if (parts > 1) return {};
    return {epilogue_.from(col), residual_ ? residual_ + row * cols_ + col : nullptr};
  }

  // Adds the later parts to the first, in order.
  void finish(Device& device) const {
    if (parts == 1) return;
    const BlockEpilogue whole{epilogue_, residual_};
    parallel(device, rows_, parts * rows_ * cols_, [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; row += kTileRows) {
        const int64_t rows = std::min<int64_t>(kTileRows, last - row), size = rows * cols_;
        float* const total = out_ + row * cols_;
        for (int64_t part = 1; part < parts; ++part) {
          const float* const added = out(part) + row * cols_;
          for (int64_t i = 0; i < size; i += kFloats) {
            store(total + i, load(total + i, size - i) + load(added + i, size - i), size - i);
          }
        }
        if (!whole.is_identity()) whole.apply(out_, cols_, row, 0, rows, cols_);
      }
    });
  }

  const int64_t parts;

 private:
  int64_t rows_, cols_;
  PreparedEpilogue<float> epilogue_;
  const float* residual_;
  float *out_, *later_;
};

}  // namespace mbaops::cpu
