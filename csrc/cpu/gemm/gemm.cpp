// out (rows, cols) = epilogue(a (rows, depth) b (depth, cols)), where a and b have any strides.
//
// A task owns a block of the output. It packs a slice of b that stays in the L2 cache, and sweeps
// it with strips of a few rows of a. The vector units limit the speed.
#include "cpu/gemm/gemm.h"

#include "cpu/common/transpose.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// Reading a transposed `a` in place would use only six floats of each cache line, and only a few of
// the cache's sets. So this many of its rows at a time are copied to strips (depth, kTileRows).
constexpr int64_t kCopiedRows = 16 * kTileRows;

// A strip is followed by two spare floats, so that each step can copy eight.
constexpr int64_t strip_size(int64_t depth) { return depth * kTileRows + 2; }

void copy_strips(Matrix a, int64_t rows, int64_t depth, float* strips) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = a.at(0, k);
    for (int64_t r = 0; r < rows; r += kLineFloats) __builtin_prefetch(from + 8 * a.col_stride + r);
    float* to = strips + k * kTileRows;
    int64_t r = 0;
    for (; r + 8 <= rows; r += kTileRows, to += strip_size(depth)) {
      std::memcpy(to, from + r, 8 * sizeof(float));
    }
    if (r + kTileRows <= rows) {
      std::memcpy(to, from + r, kTileRows * sizeof(float));
      r += kTileRows, to += strip_size(depth);
    }
    for (int64_t i = 0; r + i < rows; ++i) to[i] = from[r + i];
  }
}

// The paired microkernel reads a transposed `a` from a copy of this many contiguous rows.
constexpr int64_t kTransposedRows = 8 * kPairedRows;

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
      : Gemm(problem),
        sum(device, parts_of(problem, device), rows, cols, epilogue, residual, out),
        paired(microkernel == Microkernel::paired) {
    const int64_t threads = device.threads() / sum.parts;
    const bool transposed = a.row_stride == 1 && a.col_stride > kPanel;
    // A copy pays where it meets several panels, or where the stride leaves few sets of the cache.
    const bool copy_pays = cols > 2 * kPanel || a.col_stride > 640 || a.col_stride == 512;
    copies_a = paired ? a.col_stride != 1 : transposed && copy_pays;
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
  bool paired, copies_a;
  int64_t row_block, col_block, depth_block, col_blocks, blocks;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        panels_(arena, p_.depth_block, p_.col_block, p_.microkernel),
        strips_(arena.take<float>(p_.copies_a ? kCopiedRows * (p_.depth_block + kLineFloats) : 0)) {
  }

  void prepare() {}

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
      auto multiply_rows = [&](Matrix a, int64_t row, int64_t rows) {
        multiply({rows, cols, depth, a, b, out + row * p_.cols + col, p_.cols, k > begin,
                  k + depth == end ? p_.sum.epilogue(row, col) : BlockEpilogue{}});
      };
      if (!p_.copies_a) {
        multiply_rows(p_.a.from(top, k), top, bottom - top);
        continue;
      }
      const int64_t most = p_.paired ? kTransposedRows : kCopiedRows,
                    stride = p_.depth_block | kLineFloats;
      for (int64_t row = top; row < bottom; row += most) {
        const int64_t rows = std::min(most, bottom - row);
        if (p_.paired) {
          transpose_rows(p_.a.from(row, k), rows, depth, strips_, stride);
          multiply_rows({strips_, stride, 1}, row, rows);
          continue;
        }
        copy_strips(p_.a.from(row, k), rows, depth, strips_);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          multiply_rows({strips_ + r / kTileRows * strip_size(depth), 1, kTileRows}, row + r,
                        std::min<int64_t>(kTileRows, rows - r));
        }
      }
    }
  }

 private:
  const Plan& p_;
  PanelBuffer panels_;
  float* strips_;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::gemm(const Gemm& problem, Device& device) {
  const cpu::Plan plan(problem, device);
  const int64_t work = plan.rows * plan.cols * plan.depth / cpu::kFloats;
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.blocks, work);
  plan.sum.finish(device);
}
