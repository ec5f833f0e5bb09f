// Packing panels and multiplying by them (see gemm.h), on one thread.
//
// A tile is six rows of a, read in place, by one panel. Its sums stay in registers along the whole
// depth, so the FMA units limit the speed.
#include "cpu/gemm/gemm.h"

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
  for (int64_t left = tile.depth; left > 0;
       left -= kLineFloats, ahead += kLineFloats * a.col_stride) {
    for (int64_t r = 0; r < tile.ahead_rows; ++r)
      __builtin_prefetch(ahead + r * a.row_stride, 0, 2);
    auto step = [&]() MBAOPS_LAMBDA {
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
    if (Rows == kTileRows && left >= kLineFloats) {
#pragma GCC unroll 4
      for (int k = 0; k < kLineFloats; ++k) step();
    } else {
      for (int64_t k = std::min<int64_t>(left, kLineFloats); k > 0; --k) step();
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

Panels PanelBuffer::load(const Weights& b, int64_t row, int64_t col, int64_t depth,
                         int64_t cols) const {
  const Panels plain = panels_of(b, row, col, depth, cols, data_);
  if (!paired_) return plain;
  for (int64_t c = 0; c < cols; c += kPanel) {
    scale_panel(plain.at(c), depth, cols - c, data_ + c * depth, scales_[c / kPanel]);
  }
  return {data_, depth, scales_};
}

void BlockEpilogue::apply(float* out, int64_t stride, int64_t row, int64_t col, int64_t rows,
                          int64_t cols) const {
  const BlockEpilogue e = *this;  // A copy cannot be changed by the stores below.
  with_activation(channels.activation, [&](Activation known) MBAOPS_LAMBDA {
    auto column = [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
      VectorEpilogue<float> finish = e.channels.lanes(c, n);
      finish.activation = known;
      for (int64_t r = 0, at = row * stride + c; r < rows; ++r, at += stride) {
        const Floats sum = load(out + at, n);
        store(out + at, e.residual ? finish(sum, load(e.residual + at, n)) : finish(sum), n);
      }
    };
    int64_t c = col;
    for (; c + kFloats <= col + cols; c += kFloats) column(c, kFloats);
    if (c < col + cols) column(c, col + cols - c);
  });
}

void multiply(const Product& p, PrefetchRuns* ahead) {
  if (p.b.scales) return multiply_paired(p);
  const bool has_epilogue = !p.epilogue.is_identity();
  // While a strip meets each panel, a share of the next strip's rows is prefetched.
  const int panels = static_cast<int>(std::min<int64_t>(ceil_div(p.cols, kPanel), kTileRows));
  const int share = p.a.col_stride == 1 ? (kTileRows + panels - 1) / panels : 0;
  for (int64_t row = 0; row < p.rows; row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, p.rows - row);
    for (int64_t col = 0; col < p.cols; col += kPanel) {
      const int64_t cols = std::min<int64_t>(kPanel, p.cols - col);
      const int64_t at = row * p.out_stride + col;
      const int64_t fetched = col / kPanel * share;
      const Operands operands{p.a.from(row, 0), p.b.at(col), p.depth,
                              p.a.at(row + kTileRows + fetched, 0),
                              fetched < kTileRows ? share : 0};
      prefetch_tile(p, row, col, rows);
      for (int64_t i = 0; ahead && i < ahead->per_tile && ahead->next != ahead->end; ++i) {
        const float* run = *ahead->next++;
        MBAOPS_UNROLL
        for (int c = 0; c < kPanel; c += kLineFloats) __builtin_prefetch(run + c, 0, 2);
      }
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
      if (has_epilogue) p.epilogue.apply(p.out, p.out_stride, row, col, rows, cols);
    }
  }
}

}  // namespace mbaops::cpu
