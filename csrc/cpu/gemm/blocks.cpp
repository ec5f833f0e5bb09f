// Shares a product among threads (see blocks.h), by trying a few counts of blocks along each side.
#include "cpu/gemm/blocks.h"

#include <numeric>

#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// A thread's tasks are consecutive, and so differ in their columns first.
double span_of(const Splitting& s, const Blocks& b, int64_t threads) {
  const int64_t tasks = ceil_div(b.tasks(), threads);
  const double cols = tasks / b.cols.count * s.cols + b.cols.most(tasks % b.cols.count);
  const double rows = b.rows.most(), depth = b.depth.most();
  // Partial sums are written by one core and read by another.
  const double adding = b.depth.count > 1 ? 2. * b.depth.count * s.out_floats / threads : 0;
  const double preparing = (s.left * tasks * rows + s.right * cols) * depth + s.out * rows * cols;
  return s.products * (rows * cols * depth / kFloats + preparing) + adding;
}

}  // namespace

void pack_together(std::span<const Matrix> matrices, int64_t depth, int64_t cols, float* packed,
                   Device& device) {
  constexpr int64_t kRows = 32;
  const int64_t panels = ceil_div(cols, kPanel), runs = ceil_div(depth, kRows);
  const int64_t count = std::ssize(matrices), size = packed_size(depth, cols);
  parallel(device, count * runs * panels, count * depth * cols, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t col = task % panels * kPanel, width = std::min<int64_t>(kPanel, cols - col);
      const int64_t k = task / panels % runs * kRows, rows = std::min(kRows, depth - k);
      const int64_t index = task / panels / runs;
      float* to = packed + index * size + col * depth + k * kPanel;
      if (width < kPanel) std::fill_n(to, rows * kPanel, 0.f);
      pack(matrices[index].from(k, col), rows, width, to);
    }
  });
}

Blocks Splitting::blocks(int64_t threads, const Device& device) const {
  Blocks trial{{rows, row_step}, {cols, kPanel}, {depth, kFloats}}, best = trial;
  const int64_t least_rows = ceil_div(trial.rows.steps(), ceil_div(most_rows, row_step));
  const int64_t least_cols = ceil_div(trial.cols.steps(), ceil_div(most_cols, kPanel));
  const int64_t affordable = affordable_parts(device, out_floats);
  for (int64_t parts = threads; parts > 0; parts /= 2) {
    if (parts > std::min(affordable, trial.depth.steps())) continue;
    trial.depth.count = parts;
    for (int64_t multiple = 1; multiple * parts <= threads; multiple *= 2) {
      trial.cols.count = std::min(round_up(least_cols, multiple), trial.cols.steps());
      // The rows are cut so that the tasks nearly fill the threads, or so that they do exactly.
      const int64_t others = parts * trial.cols.count;
      for (int64_t count : {round_up(least_rows * others, threads) / others,
                            round_up(least_rows, threads / std::gcd(threads, others))}) {
        trial.rows.count = std::min(count, trial.rows.steps());
        trial.span = span_of(*this, trial, threads);
        if (!best.span || trial.span < best.span) best = trial;
      }
    }
  }
  return best;
}

}  // namespace mbaops::cpu
