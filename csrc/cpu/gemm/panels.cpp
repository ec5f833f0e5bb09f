// Packing panels and multiplying by them (see gemm.h), on one thread.
//
// A tile is six rows of a, read in place, by one panel. Its sums stay in registers along the whole
// depth, so the FMA units limit the speed.
#include <algorithm>

#include "cpu/gemm/gemm.h"
#include "cpu/gemm/paired.h"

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
  const GemmEnding e = p.epilogue;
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

void finish(float* out, int64_t rows, int64_t cols, int64_t stride, GemmEnding epilogue) {
  const Product sums{rows, cols, 0, {}, nullptr, out, stride, false, epilogue};
  for (int64_t row = 0; row < rows; row += kTileRows) {
    finish_tile(sums, row, 0, std::min<int64_t>(kTileRows, rows - row), cols);
  }
}

void multiply(const Product& p, Lookahead* ahead) {
  if (p.balances) return multiply_paired(p);
  const GemmEnding& e = p.epilogue;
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
