// out (rows, cols) = epilogue(a (rows, depth) b (depth, cols)), where a and b have any strides.
//
// A task owns a block of the output. It packs a slice of b that stays in the L2 cache, and sweeps
// it with strips of a few rows of a. The vector units limit the speed.
#include "cpu/gemm/gemm.h"

#include "cpu/common/transpose.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// Reading a transposed `a` in place uses only a few floats of each cache line, and only a few of
// the cache's sets. So blocks of it are copied to contiguous rows.
void transpose_rows(Matrix a, int64_t rows, int64_t depth, float* to, int64_t stride) {
  for (int64_t k = 0; k < depth; k += kFloats) {
    for (int64_t r = 0; r < rows; r += kFloats) {
      for (int i = 0; i < kFloats; ++i) __builtin_prefetch(a.at(r, k + kFloats + i), 0, 2);
      transpose_square(a.at(r, k), a.col_stride, depth - k, rows - r, to + r * stride + k, stride);
    }
  }
}

// A small output with a long inner dimension, such as a weight's gradient, is summed in parts.
int64_t parts_of(const Gemm& p, Device& device) {
  const int64_t size = p.rows * p.cols;
  return size > 1 << 20 ? 1 : sum_parts(device, p.depth / (p.rows + 256), size);
}

struct Plan : Gemm {
  Plan(const Gemm& problem, Device& device)
      : Gemm(problem), sum(device, parts_of(problem, device), rows, cols, epilogue, residual, out) {
    const bool paired = microkernel == Microkernel::paired;
    const int64_t threads = device.threads() / sum.parts;
    const bool transposed = a.row_stride == 1 && a.col_stride > kPanel;
    // A copy pays where it meets several panels, or where the stride leaves few sets of the cache.
    const bool copy_pays = cols > 2 * kPanel || a.col_stride > 640 || a.col_stride == 512;
    const bool copies_a = paired ? a.col_stride != 1 : transposed && copy_pays;
    copied_rows = !copies_a ? 0 : paired ? 8 * kPairedRows : 16 * kTileRows;
    // Each block of columns copies `a` again, so those blocks are wider, and less deep.
    const int64_t most_cols =
        paired ? 320 : (kVectorBytes == 64 ? 256 : 192) * (transposed ? 2 : 1);
    const int64_t most_depth =
        paired ? kPairedDepth : round_up(packed_budget() / most_cols, kLineFloats);
    col_block = even_split(cols, most_cols, kPanel);
    // Threads that take different columns pack different weights, which beats splitting the rows as
    // long as each strip of `a` still meets several panels.
    const int64_t shared = round_up(ceil_div(cols, most_cols), threads);
    const bool by_cols = cols % (shared * kPanel) == 0 && cols / shared * 2 >= most_cols &&
                         rows < 4 * depth && !(copies_a && cols / shared + kPanel < most_cols);
    if (by_cols) col_block = cols / shared;
    int64_t row_blocks = ceil_div(rows, 4096);
    if (!by_cols) row_blocks = round_up(row_blocks, threads);
    row_block = round_up(ceil_div(rows, row_blocks), paired ? kPairedRows : kTileRows);
    depth_block = even_split(ceil_div(depth, sum.parts), most_depth, kLineFloats);
    col_blocks = ceil_div(cols, col_block);
    blocks = ceil_div(rows, row_block) * col_blocks;
  }

  SplitSum sum;
  int64_t copied_rows;  // how many rows of `a` are copied at a time, or 0
  int64_t row_block, col_block, depth_block, col_blocks, blocks;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        panels_(arena, p_.depth_block, p_.col_block, p_.microkernel),
        pitch_(p_.depth_block | kLineFloats),
        copy_(arena.take<float>(p_.copied_rows * pitch_)) {}

  void run(int64_t task) {
    const int64_t part = task / p_.blocks, top = task % p_.blocks / p_.col_blocks * p_.row_block;
    const int64_t begin = p_.sum.begin(part, p_.depth), end = p_.sum.begin(part + 1, p_.depth);
    float* out = p_.sum.out(part);
    const int64_t bottom = std::min(top + p_.row_block, p_.rows);
    const int64_t col = task % p_.col_blocks * p_.col_block;
    const int64_t cols = std::min(p_.col_block, p_.cols - col);
    for (int64_t k = begin; k < end; k += p_.depth_block) {
      const int64_t depth = std::min(p_.depth_block, end - k);
      const Panels b = panels_.load(p_.b, k, col, depth, cols);
      const int64_t step = p_.copied_rows ? p_.copied_rows : p_.row_block;
      for (int64_t row = top; row < bottom; row += step) {
        const int64_t rows = std::min(step, bottom - row);
        Matrix a = p_.a.from(row, k);
        if (p_.copied_rows) {
          transpose_rows(a, rows, depth, copy_, pitch_);
          a = {copy_, pitch_, 1};
        }
        multiply({rows, cols, depth, a, b, out + row * p_.cols + col, p_.cols, k > begin,
                  k + depth == end ? p_.sum.epilogue(row, col) : BlockEpilogue{}});
      }
    }
  }

 private:
  const Plan& p_;
  PanelBuffer panels_;
  int64_t pitch_;
  float* copy_;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::gemm(const Gemm& problem, Device& device) {
  const cpu::Plan plan(problem, device);
  const int64_t work = plan.rows * plan.cols * plan.depth / cpu::kFloats;
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.blocks, work);
  plan.sum.finish(device);
}
