// out (rows, cols) = relu?(a (rows, depth) b (depth, cols) + bias + residual), with any strides.
//
// A task owns a block of the output. It packs a slice of b to stay in the L2 cache, and sweeps it
// with strips of six rows of a, which are read in place. The FMA units limit the speed, so packing
// weights on every call costs only a few percent from some hundred rows on.
#include "cpu/gemm.h"

#include "cpu/gemm_paired.h"
#include "cpu/split_sum.h"
#include "cpu/transpose.h"

namespace mbaops::cpu {
namespace {

// `ahead` is the first of `ahead_rows` rows of a later strip, which are prefetched on the way.
struct Operands {
  Matrix a;
  const float* panel;
  int64_t depth;
  const float* ahead;
  int64_t ahead_rows;
};

template <int Rows, int Vectors>
void multiply_tile(const Operands& tile, float* out, int64_t out_stride, bool accumulate) {
  const Matrix a = tile.a;
  const float *panel = tile.panel, *ahead = tile.ahead;
  Floats sums[Rows][Vectors];
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
  }
  const float* column = a.data;
  for (int64_t left = tile.depth; left > 0; left -= kLine, ahead += kLine * a.col_stride) {
    for (int64_t r = 0; r < tile.ahead_rows; ++r)
      __builtin_prefetch(ahead + r * a.row_stride, 0, 2);
    auto step = [&]() __attribute__((always_inline)) {
      Floats b[Vectors];
      MBAOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) b[v] = load(panel + v * kFloats);
      MBAOPS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(column[r * a.row_stride]);
        MBAOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += value * b[v];
      }
      column += a.col_stride;
      panel += kPanel;
    };
    if (Rows == kTileRows && left >= kLine) {
#pragma GCC unroll 4
      for (int k = 0; k < kLine; ++k) step();
    } else {
      for (int64_t k = std::min<int64_t>(left, kLine); k > 0; --k) step();
    }
  }
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(out + v * kFloats, accumulate ? sums[r][v] + load(out + v * kFloats) : sums[r][v]);
    }
    out += out_stride;
  }
}

MBAOPS_INLINE void multiply_tile(int64_t rows, int64_t cols, const Operands& tile, float* out,
                                 int64_t out_stride, bool accumulate) {
  with_count<kTileRows>(rows, [&](auto r) {
    with_count<kTileVectors>(ceil_div(cols, kFloats), [&](auto v) {
      multiply_tile<r(), v()>(tile, out, out_stride, accumulate);
    });
  });
}

// Applies the epilogue to the tile at (row, col) while it is in the L1 cache.
MBAOPS_INLINE void finish_tile(const Product& p, int64_t row, int64_t col, int64_t rows,
                               int64_t cols) {
  const Epilogue e = p.epilogue;
  float* const out = p.out;
  const int64_t stride = p.out_stride;
  for (int64_t c = 0; c < cols; c += kFloats) {
    const int64_t n = cols - c;
    const Floats bias = e.bias ? load(e.bias + col + c, n) : Floats{};
    for (int64_t r = 0, at = row * stride + col + c; r < rows; ++r, at += stride) {
      Floats value = load(out + at, n) + bias;
      if (e.residual) value += load(e.residual + at, n);
      store(out + at, e.relu ? max(Floats{}, value) : value, n);
    }
  }
}

// Packs up to kFloats columns, each of which is contiguous.
void pack_transposing(Matrix b, int64_t depth, int64_t cols, float* packed) {
  for (int64_t k = 0; k < depth; k += kFloats) {
    const int64_t n = depth - k;
    Floats square[kFloats];
    if (n >= kFloats && cols == kFloats) {
      MBAOPS_UNROLL
      for (int c = 0; c < kFloats; ++c) square[c] = load(b.data + c * b.col_stride + k);
      transpose(square);
      MBAOPS_UNROLL
      for (int r = 0; r < kFloats; ++r) store(packed + (k + r) * kPanel, square[r]);
    } else {
      Floats edge[kFloats] = {};
      for (int c = 0; c < cols; ++c) edge[c] = load(b.data + c * b.col_stride + k, n);
      transpose(edge);
      for (int r = 0; r < kFloats && r < n; ++r) store(packed + (k + r) * kPanel, edge[r]);
    }
  }
}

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
    copies_a = transposed && (cols > 2 * kPanel || a.col_stride > 640 || a.col_stride == 512);
    // Turning `a` for a paired product costs several times as much as scaling it.
    pairs = (a.col_stride == 1 || copies_a) &&
            pairing_pays(rows, copies_a ? cols / 4 : cols, std::min(depth, kPairedDepth));
    // Each block of columns copies `a` again, so those blocks are wider, and less deep.
    const int64_t most_cols = pairs ? 320 : (kVectorBytes == 64 ? 256 : 192) * (transposed ? 2 : 1);
    const int64_t most_depth = pairs ? kPairedDepth : kPackedFloats / most_cols;
    col_block = block_size(cols, most_cols, kPanel);
    // Threads that take different columns pack different weights, which beats sharing out rows as
    // long as each strip of `a` still meets several panels.
    const int64_t shared = round_up(ceil_div(cols, most_cols), threads);
    const bool by_cols = cols % (shared * kPanel) == 0 && cols / shared * 2 >= most_cols &&
                         rows < 4 * depth && !(copies_a && cols / shared + kPanel < most_cols);
    if (by_cols) col_block = cols / shared;
    int64_t row_blocks = ceil_div(rows, 4096);
    if (!by_cols) row_blocks = round_up(row_blocks, threads);
    row_block = round_up(ceil_div(rows, row_blocks), pairs ? kPairedRows : kTileRows);
    depth_block = block_size(ceil_div(depth, sum.parts), most_depth, kLine);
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
                  k + depth == end ? p_.sum.epilogue(part, at, col) : Epilogue{}, balances});
      };
      if (!p_.copies_a) {
        multiply_rows(p_.a.from(top, k), top, bottom - top);
        continue;
      }
      for (int64_t row = top; balances && row < bottom; row += kTurnedRows) {
        const int64_t rows = std::min(kTurnedRows, bottom - row), stride = p_.depth_block | kLine;
        turn_rows(p_.a.from(row, k), rows, depth, strips_, stride);
        multiply_rows({strips_, stride, 1}, row, rows);
      }
      for (int64_t row = top; !balances && row < bottom; row += kCopiedRows) {
        const int64_t rows = std::min(kCopiedRows, bottom - row);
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

void pack(Matrix b, int64_t depth, int64_t cols, float* packed) {
  auto target = [&](int64_t col) { return packed + col / kPanel * kPanel * depth + col % kPanel; };
  if (b.col_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t c = 0; c < cols; c += kFloats) {
        __builtin_prefetch(b.at(k + 8, c));
        store(target(c) + k * kPanel, load(b.at(k, c), cols - c));
      }
    }
    return;
  }
  for (int64_t c = 0; c < cols; c += kFloats) {
    const int64_t n = std::min<int64_t>(kFloats, cols - c);
    if (b.row_stride == 1) {
      pack_transposing(b.from(0, c), depth, n, target(c));
      continue;
    }
    for (int64_t k = 0; k < depth; ++k) {
      float* to = target(c) + k * kPanel;
      store(to, Floats{});
      for (int64_t i = 0; i < n; ++i) to[i] = *b.at(k, c + i);
    }
  }
}

void finish(float* out, int64_t rows, int64_t cols, int64_t stride, Epilogue epilogue) {
  const Product sums{rows, cols, 0, {}, nullptr, out, stride, false, epilogue};
  for (int64_t row = 0; row < rows; row += kTileRows) {
    finish_tile(sums, row, 0, std::min<int64_t>(kTileRows, rows - row), cols);
  }
}

void multiply(const Product& p, Lookahead* ahead) {
  if (p.balances) return multiply_paired(p);
  const Epilogue& e = p.epilogue;
  // While a strip meets each panel, a share of the next strip's rows is prefetched.
  const int panels = static_cast<int>(std::min<int64_t>(ceil_div(p.cols, kPanel), kTileRows));
  const int share = p.a.col_stride == 1 ? (kTileRows + panels - 1) / panels : 0;
  for (int64_t row = 0; row < p.rows; row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, p.rows - row);
    for (int64_t col = 0; col < p.cols; col += kPanel) {
      const int64_t cols = std::min<int64_t>(kPanel, p.cols - col);
      const int64_t at = row * p.out_stride + col;
      const int64_t fetched = col / kPanel * share;
      const Operands operands{p.a.from(row, 0), p.packed + col * p.depth, p.depth,
                              p.a.at(row + kTileRows + fetched, 0),
                              fetched < kTileRows ? share : 0};
      prefetch_for_tile(p, row, col, rows, ahead);
      if (cols % kFloats == 0) {
        multiply_tile(rows, cols, operands, p.out + at, p.out_stride, p.accumulate);
      } else {
        alignas(64) float tile[kTileRows * kPanel];
        multiply_tile(rows, cols, operands, tile, kPanel, false);
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t c = 0; c < cols; c += kFloats) {
            float* target = p.out + at + r * p.out_stride + c;
            const Floats before = p.accumulate ? load(target, cols - c) : Floats{};
            store(target, before + load(tile + r * kPanel + c), cols - c);
          }
        }
      }
      if (e.bias || e.residual || e.relu) finish_tile(p, row, col, rows, cols);
    }
  }
}

}  // namespace mbaops::cpu

void mbaops::gemm(const Gemm& problem, Device& device) {
  const cpu::Plan plan(problem, device);
  const int64_t work = plan.rows * plan.cols * plan.depth / cpu::kFloats;
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.blocks, work);
  plan.sum.finish(device);
}
