// out (rows, cols) = epilogue(a (rows, depth) b (depth, cols)), where a and b have any strides.
//
// A task owns a block of the output. It packs a slice of b that stays in the L2 cache, and sweeps
// it with strips of a few rows of a. The vector units limit the speed.
#include "cpu/gemm/gemm.h"

#include "cpu/common/transpose.h"
#include "cpu/gemm/blocks.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// Reading a transposed `a` in place uses only a few floats of each cache line, and only a few of
// the cache's sets. So blocks of it are copied to contiguous rows.
void transpose_rows(Matrix a, int64_t rows, int64_t depth, float* to, int64_t stride) {
  count_work(rows * depth);
  for (int64_t k = 0; k < depth; k += kFloats) {
    for (int64_t r = 0; r < rows; r += kFloats) {
      for (int i = 0; i < kFloats; ++i) __builtin_prefetch(a.at(r, k + kFloats + i), 0, 2);
      transpose_square(a.at(r, k), a.col_stride, depth - k, rows - r, to + r * stride + k, stride);
    }
  }
}

// How a task goes through its block, with one of the microkernels.
struct Plan : Gemm {
  explicit Plan(const Gemm& problem) : Gemm(problem), paired(microkernel == Microkernel::paired) {
    const bool transposed = a.row_stride == 1 && a.col_stride > kPanel;
    // A copy pays where it meets several panels, or where the stride leaves few sets of the cache.
    const bool copy_pays = cols > 2 * kPanel || a.col_stride > 640 || a.col_stride == 512;
    const bool copies_a = paired ? a.col_stride != 1 : transposed && copy_pays;
    copied_rows = !copies_a ? 0 : paired ? 8 * kPairedRows : 16 * kTileRows;
    // Each block of columns copies `a` again, so those blocks are wider, and less deep.
    most_cols = paired ? 320 : (kVectorBytes == 64 ? 256 : 192) * (transposed ? 2 : 1);
    most_depth = paired ? kPairedDepth : round_up(packed_budget() / most_cols, kLineFloats);
  }

  Splitting splitting() const {
    return {.rows = rows,
            .cols = cols,
            .depth = depth,
            .row_step = paired ? kPairedRows : kTileRows,
            .most_rows = 4096,
            .most_cols = most_cols,
            .left = (copied_rows ? 1 : kInPlace) + (paired ? 0.5 : 0),
            .right = (b.packed ? kInPlace : 1) + (paired ? 1 : 0),
            .out = 1,
            .out_floats = rows * cols};
  }

  bool paired;
  int64_t copied_rows;  // how many rows of `a` are copied at a time, or 0
  int64_t most_cols, most_depth;
};

struct Tasks {
  const Plan& plan;
  const Blocks& blocks;
  const SplitSum& sum;
};

class Worker {
 public:
  Worker(const Tasks& tasks, Arena& arena)
      : p_(tasks.plan),
        blocks_(tasks.blocks),
        sum_(tasks.sum),
        slice_(even_split(blocks_.depth.most(), p_.most_depth, kLineFloats)),
        pitch_(slice_ | kLineFloats),
        panels_(arena, p_.b.packed && !p_.paired ? 0 : slice_, blocks_.cols.most(), p_.microkernel),
        copy_(arena.take<float>(std::min(p_.copied_rows, blocks_.rows.most()) * pitch_)) {}

  void run(int64_t task) {
    const Block own = blocks_.at(task);
    const int64_t bottom = own.row + own.rows, end = own.k + own.depth;
    float* out = sum_.out(own.part) + own.col;
    for (int64_t k = own.k; k < end; k += slice_) {
      const int64_t depth = std::min(slice_, end - k);
      const Panels b = panels_.load(p_.b, k, own.col, depth, own.cols);
      const int64_t step = p_.copied_rows ? p_.copied_rows : own.rows;
      for (int64_t row = own.row; row < bottom; row += step) {
        const int64_t rows = std::min(step, bottom - row);
        Matrix a = p_.a.from(row, k);
        if (p_.copied_rows) {
          transpose_rows(a, rows, depth, copy_, pitch_);
          a = {copy_, pitch_, 1};
        }
        multiply({rows, own.cols, depth, a, b, out + row * p_.cols, p_.cols, k > own.k,
                  k + depth == end ? sum_.epilogue(row, own.col) : BlockEpilogue{}});
      }
    }
  }

 private:
  const Plan& p_;
  const Blocks& blocks_;
  const SplitSum& sum_;
  int64_t slice_, pitch_;
  PanelBuffer panels_;
  float* copy_;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::gemm(const Gemm& problem, Device& device) {
  using namespace cpu;
  Plan plan(problem);
  const Splitting splitting = plan.splitting();
  const int64_t work = splitting.work(), threads = threads_for(work, device);
  const Blocks blocks = splitting.blocks(threads, device);
  // Tasks with few rows do not repay preparing b. The first remedy is the plain microkernel, which
  // does not scale it. The second is to pack it once for all tasks.
  if (threads > 2 && threads * blocks.span > 1.08 * splitting.blocks(1, device).span) {
    Gemm plain = problem;
    plain.microkernel = Microkernel::plain;
    if (plan.paired) return gemm(plain, device);
    Splitting with_packed = splitting;
    with_packed.right = kInPlace;
    const double packing = plan.depth * plan.cols / threads;
    if (!plan.b.packed && packing + with_packed.blocks(threads, device).span < blocks.span) {
      float* packed = device.scratch_array<float>(packed_size(plan.depth, plan.cols));
      pack_together({&plan.b.matrix, 1}, plan.depth, plan.cols, packed, device);
      plain.b.packed = packed;
      return gemm(plain, device);
    }
  }
  // Many threads take shallower slices, so that all their panels fit a quarter of the op's tensors.
  const int64_t fitting = device.tensor_bytes / 4 / (threads * blocks.cols.most() * sizeof(float));
  if (threads > 8)
    plan.most_depth =
        std::min(plan.most_depth, round_up(std::max<int64_t>(fitting, 256), kLineFloats));
  const SplitSum sum(device, blocks.depth.count, plan.rows, plan.cols, plan.epilogue, plan.residual,
                     plan.out);
  run_workers<Worker>(device, Tasks{plan, blocks, sum}, blocks.tasks(), work);
  sum.finish(device);
}
