// out (rows, cols) = relu?(a (rows, depth) b (depth, cols) + bias + residual), with any strides.
//
// A task owns a block of the output. It packs a slice of b to stay in the L2 cache, and sweeps it
// with strips of a few rows of a. The vector units limit the speed, so packing weights on every
// call costs only a few percent from some hundred rows on.
#include "cpu/gemm/gemm.h"

#include "cpu/common/transpose.h"
#include "cpu/gemm/paired.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// Read in place, a transposed `a` would use six floats of each cache line, and a few of the cache's
// sets. Unless it meets few panels, this many of its rows are copied to strips (depth, kTileRows)
// at a time.
constexpr int64_t kCopiedRows = 16 * kTileRows;

// A strip is followed by two spare floats, so that each step can copy eight.
constexpr int64_t strip_size(int64_t depth) { return depth * kTileRows + 2; }

void copy_strips(Matrix a, int64_t rows, int64_t depth, float* strips) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = a.at(0, k);
    for (int64_t r = 0; r < rows; r += kLine) __builtin_prefetch(from + 8 * a.col_stride + r);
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

// A paired product reads a transposed `a` from a copy with contiguous rows.
constexpr int64_t kTurnedRows = 8 * kPairedRows;

void turn_rows(Matrix a, int64_t rows, int64_t depth, float* to, int64_t stride) {
  for (int64_t k = 0; k < depth; k += kFloats) {
    for (int64_t r = 0; r < rows; r += kFloats) {
      for (int i = 0; i < kFloats; ++i) __builtin_prefetch(a.at(r, k + kFloats + i), 0, 2);
      transpose_square(a.at(r, k), a.col_stride, depth - k, rows - r, to + r * stride + k, stride);
    }
  }
}

// A weight's gradient is small, and sums over many pixels.
int64_t parts_of(const Gemm& p, int64_t threads) {
  if (p.rows * p.cols > 1 << 20) return 1;
  return std::clamp(p.depth / (p.rows + 256), int64_t{1}, threads);
}

struct Plan : Gemm {
  Plan(const Gemm& problem, Device& device)
      : Gemm(problem),
        sum(device, parts_of(problem, device.threads()), out, rows * cols, epilogue) {
    const int64_t threads = device.threads() / sum.parts;
    const bool transposed = a.row_stride == 1 && a.col_stride > kPanel;
    // Longer strides, and that of half a page, leave too few sets of the cache to read it in place.
    copies_a = transposed && (cols > 2 * kPanel || a.col_stride > 640 || a.col_stride == 512);
    // Turning `a` for a paired product costs several times as much as scaling it.
    pairs = (a.col_stride == 1 || copies_a) &&
            pairing_pays(rows, copies_a ? cols / 4 : cols, std::min(depth, kPairedDepth));
    // Each block of columns copies `a` again, so those blocks are wider, and less deep.
    const int64_t most_cols = pairs ? 320 : (kVectorBytes == 64 ? 256 : 192) * (transposed ? 2 : 1);
    const int64_t most_depth = pairs ? kPairedDepth : kPackedFloats / most_cols;
    col_block = even_split(cols, most_cols, kPanel);
    // Threads that take different columns pack different weights, which beats sharing out rows as
    // long as each strip of `a` still meets several panels.
    const int64_t shared = round_up(ceil_div(cols, most_cols), threads);
    const bool by_cols = cols % (shared * kPanel) == 0 && cols / shared * 2 >= most_cols &&
                         rows < 4 * depth && !(copies_a && cols / shared + kPanel < most_cols);
    if (by_cols) col_block = cols / shared;
    int64_t row_blocks = ceil_div(rows, 4096);
    if (!by_cols) row_blocks = round_up(row_blocks, threads);
    row_block = round_up(ceil_div(rows, row_blocks), pairs ? kPairedRows : kTileRows);
    depth_block = even_split(ceil_div(depth, sum.parts), most_depth, kLine);
    col_blocks = ceil_div(cols, col_block);
    blocks = ceil_div(rows, row_block) * col_blocks;
  }

  SplitSum sum;
  bool copies_a, pairs;
  int64_t row_block, col_block, depth_block, col_blocks, blocks;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        packed_(arena.take<float>(packed_size(plan.depth_block, plan.col_block))),
        strips_(arena.take<float>(plan.copies_a ? kCopiedRows * (plan.depth_block + kLine) : 0)),
        balances_(arena.take<Balance>(ceil_div(plan.col_block, kPanel))) {}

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
      pack(p_.b.from(k, col), depth, cols, packed_);
      const Balance* balances =
          p_.pairs ? balance(packed_, bottom - top, cols, depth, balances_) : nullptr;
      auto multiply_rows = [&](Matrix a, int64_t row, int64_t rows) {
        const int64_t at = row * p_.cols + col;
        multiply({rows, cols, depth, a, packed_, out + at, p_.cols, k > begin,
                  k + depth == end ? p_.sum.epilogue(part, at, col) : GemmEnding{}, balances});
      };
      if (!p_.copies_a) {
        multiply_rows(p_.a.from(top, k), top, bottom - top);
        continue;
      }
      const int64_t most = balances ? kTurnedRows : kCopiedRows, stride = p_.depth_block | kLine;
      for (int64_t row = top; row < bottom; row += most) {
        const int64_t rows = std::min(most, bottom - row);
        if (balances) {
          turn_rows(p_.a.from(row, k), rows, depth, strips_, stride);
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
  float *packed_, *strips_;
  Balance* balances_;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::gemm(const Gemm& problem, Device& device) {
  const cpu::Plan plan(problem, device);
  const int64_t work = plan.rows * plan.cols * plan.depth / cpu::kFloats;
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.blocks, work);
  plan.sum.finish(device);
}
