// Runs the 36 products (rows, depth) x (depth, cols) of a pass of Winograd's algorithm.
//
// For a Block of the products, a pass has these functions:
//   transform_left(block, to, pitch)  fills (rows, depth), or (depth, rows) if kTransposesLeft
//   transform_right(block, to)        fills one panel
//   write(block, row, sums, sum)      stores the results of one row of one panel
//   expect_left, expect_right and expect_output list the memory that those will touch.
#pragma once

#include "cpu/dense_conv/winograd.h"
#include "cpu/gemm/blocks.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {

// A task advances along the depth by kSlice, and spans at most kMostRows by kMostCols.
constexpr int64_t kSlice = kPanel < 64 ? 128 : 64, kMostRows = 132, kMostCols = 256;
// Transforming a sum and storing it costs this many vector multiply-adds.
constexpr int kWriteCost = 2;

// One matrix for each of the 36 points.
struct PointMatrices {
  // The gap between matrices spreads a transform's 36 stores over the cache's sets.
  PointMatrices(Arena& arena, int64_t size)
      : stride(round_up(size, 32) + 16), data(arena.take<float>(kPoints * stride)) {}

  float* at(int64_t point, int64_t offset = 0) const { return data + point * stride + offset; }

  PointMatrices from(int64_t offset) const {
    PointMatrices shifted = *this;
    shifted.data += offset;
    return shifted;
  }

  // Stores the results of a `transform`, which come in the order of the points.
  struct Writer {
    MBAOPS_INLINE void operator()(int, int, Floats value) {
      store(to, value);
      to = stepped(to + stride);
    }
    float* to;
    int64_t stride;
  };
  Writer writer(int64_t offset) const { return {data + offset, stride}; }

  int64_t stride;
  float* data;
};

// Collects what the next transforms will touch, for the products to prefetch.
class Upcoming {
 public:
  explicit Upcoming(Arena& arena) : runs_(arena.take<const float*>(kMost)), end_(runs_) {}

  void add(const float* data, int64_t count) {
    for (int64_t c = 0; c < count && end_ != runs_ + kMost; c += kPanel) *end_++ = data + c;
  }

  // Spreads the collected runs over 36 products with `rows` rows, and starts a new collection.
  PrefetchRuns take(int64_t rows) {
    const int64_t count = std::exchange(end_, runs_) - runs_;
    return {runs_, runs_ + count, ceil_div(count, kPoints * ceil_div(rows, kTileRows))};
  }

 private:
  static constexpr int64_t kMost = 8192;
  const float **runs_, **end_;
};

// The pitch of rows of `count` floats. A multiple of 128 would put them in few of the cache's sets.
constexpr int64_t pitch_for(int64_t count) {
  const int64_t whole = round_up(count, kFloats);
  return whole % 128 ? whole : whole + kLineFloats;
}

// The transformed left operand, with room for (rows, depth).
template <class Pass>
struct LeftMatrices {
  LeftMatrices(Arena& arena, int64_t rows, int64_t depth)
      : pitch(pitch_for(Pass::kTransposesLeft ? rows : depth)),
        points(arena, pitch * (Pass::kTransposesLeft ? depth : rows)) {}

  int64_t offset(int64_t row, int64_t k) const {
    return Pass::kTransposesLeft ? k * pitch + row : row * pitch + k;
  }
  Matrix at(int64_t point, int64_t row = 0) const {
    return {points.at(point, offset(row, 0)), offset(1, 0), offset(0, 1)};
  }

  int64_t pitch;
  PointMatrices points;
};

template <class Pass>
struct PointTasks {
  const Pass& pass;
  const Blocks& blocks;
  const SplitSum* sum;
};

// A thread that runs whole blocks alone. It transforms each panel just before multiplying by it.
template <class Pass>
class BlockWorker {
 public:
  BlockWorker(const PointTasks<Pass>& tasks, Arena& arena)
      : t_(tasks),
        rows_(t_.blocks.rows.most()),
        slice_(even_split(t_.blocks.depth.most(), kSlice, Pass::kTransposesLeft ? 1 : kFloats)),
        one_slice_(slice_ >= t_.blocks.depth.most()),
        left_(arena, rows_, slice_),
        right_(arena, slice_ * kPanel),
        sums_(arena, packed_size(rows_, one_slice_ ? 1 : t_.blocks.cols.most())),
        upcoming_(arena) {}

  void run(int64_t task) {
    const Block own = t_.blocks.at(task);
    const int64_t end = own.k + own.depth;
    for (Block b = own; b.k < end; b.k += slice_) {
      b.depth = std::min(slice_, end - b.k);
      t_.pass.transform_left(b, left_.points, left_.pitch);
      for (int64_t col = 0; col < own.cols; col += kPanel) {
        b.col = own.col + col, b.cols = std::min<int64_t>(kPanel, own.cols - col);
        t_.pass.transform_right(b, right_);
        expect_after(b, own);
        PrefetchRuns ahead = upcoming_.take(b.rows);
        // With a single slice, all panels can use the same place for their sums.
        const PointMatrices sums = sums_.from(one_slice_ ? 0 : col * b.rows);
        for (int point = 0; point < kPoints; ++point) {
          multiply({b.rows, round_up(b.cols, kFloats), b.depth, left_.at(point),
                    Panels{right_.at(point)}, sums.at(point), kPanel, b.k > own.k},
                   &ahead);
        }
        if (b.k + b.depth < end) continue;
        count_work(kWriteCost * kPoints * b.rows * b.cols);
        for (int64_t r = 0; r < b.rows; ++r) {
          t_.pass.write(b, b.row + r, sums.from(r * kPanel), *t_.sum);
        }
      }
    }
  }

 private:
  // Lists the next panel, and this panel's share of the next slice of the left operand.
  void expect_after(const Block& b, const Block& own) {
    const int64_t rest = own.k + own.depth - (b.k + b.depth), done = b.col - own.col + b.cols;
    Block next = b;
    if (done < own.cols) {
      next.col += kPanel, next.cols = std::min<int64_t>(kPanel, own.cols - done);
      t_.pass.expect_right(next, upcoming_);
    }
    next.k = rest ? b.k + b.depth : own.k, next.depth = std::min(slice_, rest ? rest : own.depth);
    if (done == own.cols && rest) {
      next.col = own.col, next.cols = std::min<int64_t>(kPanel, own.cols);
      t_.pass.expect_right(next, upcoming_);
    }
    // After the last slice, this thread most likely starts on the next block of rows.
    const int64_t top = rest ? b.row : b.row + b.rows;
    next.row = top + b.rows * (done - b.cols) / own.cols;
    next.rows = top + b.rows * done / own.cols - next.row;
    t_.pass.expect_left(next, upcoming_);
    if (!rest) t_.pass.expect_output(b, *t_.sum, upcoming_);
  }

  const PointTasks<Pass>& t_;
  const int64_t rows_, slice_;
  const bool one_slice_;
  LeftMatrices<Pass> left_;
  PointMatrices right_, sums_;
  Upcoming upcoming_;
};

// All threads work on one block at a time, in three kinds of job: transform the operands, multiply
// them, and write the results. No thread repeats another's work, or has memory of its own.
template <class Pass>
class Team {
 public:
  Team(const Pass& pass, const Blocks& blocks, Arena& arena)
      : pass_(pass),
        depth_(blocks.depth.most()),
        pitch_(pitch_for(blocks.cols.most())),
        left_(arena, blocks.rows.most(), depth_),
        right_(arena, packed_size(depth_, blocks.cols.most())),
        sums_(arena, blocks.rows.most() * pitch_) {}

  // Each thread takes an equal share of the pieces of both operands.
  void transform(const Block& b, Device& device) const {
    // A piece of the left operand is a few tiles of 64 channels.
    const int64_t rows = Pass::kTransposesLeft ? 64 : 4, depth = Pass::kTransposesLeft ? 4 : 64;
    const int64_t work = kPoints * b.depth * (b.rows + b.cols), shares = threads_for(work, device);
    parallel(device, shares, work, [&](int64_t begin, int64_t end) {
      // Calls f(i, k, count, depth) on this thread's pieces of (size, b.depth).
      auto for_pieces = [&](int64_t size, int64_t step, int64_t k_step, const auto& f) {
        const int64_t across = ceil_div(size, step), count = across * ceil_div(b.depth, k_step);
        for (int64_t piece = count * begin / shares; piece < count * end / shares; ++piece) {
          const int64_t i = piece % across * step, k = piece / across * k_step;
          f(i, k, std::min(step, size - i), std::min(k_step, b.depth - k));
        }
      };
      for_pieces(b.rows, rows, depth, [&](int64_t row, int64_t k, int64_t count, int64_t deep) {
        pass_.transform_left({b.row + row, count, b.col, b.cols, b.k + k, deep},
                             left_.points.from(left_.offset(row, k)), left_.pitch);
      });
      for_pieces(b.cols, kPanel, 16, [&](int64_t col, int64_t k, int64_t count, int64_t deep) {
        pass_.transform_right({b.row, b.rows, b.col + col, count, b.k + k, deep},
                              right_.from(col * depth_ + k * kPanel));
      });
    });
  }

  // A task is one strip of one point.
  void multiply(const Block& b, Device& device) const {
    const int64_t strips = ceil_div(b.rows, kTileRows), cols = round_up(b.cols, kFloats);
    const int64_t work = kPoints * b.rows * cols * b.depth / kFloats;
    parallel(device, kPoints * strips, work, [&](int64_t begin, int64_t end) {
      for (int64_t point = begin / strips; point * strips < end; ++point) {
        const int64_t top = std::max<int64_t>(begin - point * strips, 0) * kTileRows;
        const int64_t bottom = std::min((end - point * strips) * kTileRows, b.rows);
        cpu::multiply({bottom - top, cols, b.depth, left_.at(point, top),
                       Panels{right_.at(point), depth_}, sums_.at(point, top * pitch_), pitch_,
                       b.k > 0});
      }
    });
  }

  void write(const Block& b, const SplitSum& sum, Device& device) const {
    const int64_t panels = ceil_div(b.cols, kPanel), work = kWriteCost * kPoints * b.rows * b.cols;
    parallel(device, b.rows * panels, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / panels, col = task % panels * kPanel;
        pass_.write({b.row, b.rows, b.col + col, std::min<int64_t>(kPanel, b.cols - col)},
                    b.row + row, sums_.from(row * pitch_ + col), sum);
      }
    });
  }

 private:
  const Pass& pass_;
  const int64_t depth_, pitch_;
  LeftMatrices<Pass> left_;
  PointMatrices right_, sums_;
};

// The bytes that a T takes from its arena.
template <class T>
int64_t arena_bytes(const auto&... arguments) {
  Arena measure;
  T(arguments..., measure);
  return measure.used();
}

template <class Pass>
void run_as_team(const Pass& pass, const Splitting& s, const SplitSum& sum, Device& device) {
  Blocks blocks{{s.rows, kTileRows}, {s.cols, kPanel}, {s.depth, kFloats}};
  const int64_t room = std::clamp<int64_t>(device.tensor_bytes / 4, 4 << 20, 16 << 20);
  while (arena_bytes<Team<Pass>>(pass, blocks) > room) {
    auto shorter = [](const Ranges* a, const Ranges* b) { return a->most() < b->most(); };
    Ranges& longest = *std::max({&blocks.rows, &blocks.cols, &blocks.depth}, shorter);
    longest.count = std::min(longest.count * 9 / 8 + 1, longest.steps());
  }
  Arena arena(device.scratch(arena_bytes<Team<Pass>>(pass, blocks)));
  const Team<Pass> team(pass, blocks, arena);
  const int64_t outputs = blocks.rows.count * blocks.cols.count;
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t part = 0; part < blocks.depth.count; ++part) {
      team.transform(blocks.at(part * outputs + output), device);
      team.multiply(blocks.at(part * outputs + output), device);
    }
    team.write(blocks.at(output), sum, device);
  }
}

// A dense (rows, cols), and what is applied to it.
struct PassOutput {
  int64_t rows, cols;
  Epilogue epilogue;
  const float* residual;
  float* data;
};

// The threads take blocks of their own, unless that repeats too much or needs too much memory.
template <class Pass>
void run_products(const Pass& pass, int64_t rows, int64_t cols, int64_t depth,
                  const PassOutput& out, Device& device) {
  const Splitting s{.rows = rows,
                    .cols = cols,
                    .depth = depth,
                    .row_step = 1,
                    // Few columns leave room in the cache for more rows.
                    .most_rows = cols <= 32 ? kMostRows * 3 / 2 : kMostRows,
                    .most_cols = kMostCols,
                    .left = 1,
                    .right = Pass::kRightCost,
                    .out = kWriteCost,
                    .out_floats = out.rows * out.cols,
                    .products = kPoints};
  const int64_t threads = threads_for(s.work(), device);
  const Blocks blocks = s.blocks(threads, device);
  PointTasks<Pass> tasks{pass, blocks, nullptr};
  const int64_t bytes = threads * arena_bytes<BlockWorker<Pass>>(tasks) +
                        (blocks.depth.count - 1) * s.out_floats * sizeof(float);
  // A team's transforms cost more, because their results pass through the shared cache.
  Splitting team = s;
  team.left *= 1.5, team.right *= 1.5, team.out *= 1.5;
  // Many threads together get no more memory than about the size of the output.
  const int64_t room = threads > 8 ? device.tensor_bytes / 2 : scratch_budget(device);
  const bool as_team =
      threads > 2 && (bytes > room || team.blocks(1, device).span < threads * blocks.span);
  const SplitSum sum(device, as_team ? 1 : blocks.depth.count, out.rows, out.cols, out.epilogue,
                     out.residual, out.data);
  if (as_team) return run_as_team(pass, s, sum, device);
  tasks.sum = &sum;
  run_workers<BlockWorker<Pass>>(device, tasks, blocks.tasks(), s.work());
  sum.finish(device);
}

}  // namespace mbaops::cpu
