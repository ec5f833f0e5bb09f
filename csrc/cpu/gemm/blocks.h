// How threads share a product (rows, depth) x (depth, cols).
//
// A task owns a block of the output and a part of the depth. It prepares its own operands, so each
// cut along one side repeats the preparation of what lies along the other two.
#pragma once

#include <span>

#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

// [0, total) in `count` even ranges that begin at multiples of `step`.
struct Ranges {
  int64_t total, step, count = 1;

  int64_t steps() const { return ceil_div(total, step); }
  int64_t begin(int64_t i) const { return std::min(total, steps() * i / count * step); }
  int64_t size(int64_t i) const { return begin(i + 1) - begin(i); }

  // The most that `n` consecutive ranges hold.
  int64_t most(int64_t n = 1) const { return std::min(total, ceil_div(steps() * n, count) * step); }
};

// The rows, the columns and the stretch of the depth (from k on) that a task multiplies.
struct Block {
  int64_t row, rows, col, cols, k, depth;
  int64_t part = 0;  // of the depth
};

struct Blocks {
  Ranges rows, cols, depth;
  double span = 0;  // the estimated work of the busiest thread, in vector multiply-adds

  int64_t tasks() const { return rows.count * cols.count * depth.count; }
  Block at(int64_t task) const {
    const int64_t col = task % cols.count, row = task / cols.count % rows.count;
    const int64_t part = task / cols.count / rows.count;
    return {rows.begin(row),
            rows.size(row),
            cols.begin(col),
            cols.size(col),
            depth.begin(part),
            depth.size(part),
            part};
  }
};

// The threads that a job of this size occupies.
inline int64_t threads_for(int64_t work, Device& device) {
  return std::clamp<int64_t>(work / kWorkPerThread, 1, device.threads());
}

// Packs each matrix (depth, cols) into whole panels, one matrix after the other, on all threads.
void pack_together(std::span<const Matrix> matrices, int64_t depth, int64_t cols, float* packed,
                   Device& device);

// Copying an element costs about one vector multiply-add. One that is read in place costs this
// much, since it still has to reach the core's cache.
constexpr double kInPlace = 0.25;

// A product as a kernel computes it.
struct Splitting {
  int64_t rows, cols, depth;
  int64_t row_step, most_rows, most_cols;  // of a task
  // What a task spends on each element of the left operand, of the right one and of the output, in
  // vector multiply-adds.
  double left, right, out;
  int64_t out_floats;    // the size of the sums that each part of the depth needs
  int64_t products = 1;  // of this shape, which a task computes side by side

  int64_t work() const { return products * rows * cols * depth / kFloats; }

  // The blocks with which `threads` threads finish soonest.
  Blocks blocks(int64_t threads, const Device& device) const;
};

}  // namespace mbaops::cpu
