// Packs panels, and multiplies by them with the plain microkernel (see gemm.h), on one thread.
//
// A tile is the product of a strip (six rows of a, read in place) and one panel. Its sums stay in
// registers along the whole depth, so the FMA units limit the speed.
#include "cpu/common/transpose.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {
namespace {

// Multiplies the tile at (row, col), and prefetches `ahead_rows` rows of `a` from `ahead` on.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Product& p, int64_t row, int64_t col,
                                             const float* ahead, int64_t ahead_rows) {
  const Matrix a = p.a.from(row, 0);
  const float* panel = p.b.at(col);
  Floats sums[Rows][Vectors];
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
  }
  const float* column = a.data;
  for (int64_t left = p.depth; left > 0; left -= kLineFloats, ahead += kLineFloats * a.col_stride) {
    for (int64_t r = 0; r < ahead_rows; ++r) __builtin_prefetch(ahead + r * a.row_stride, 0, 2);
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
  const int64_t stride = p.out_stride, last = p.cols - col - (Vectors - 1) * kFloats;
  const int64_t corner = row * stride + col;
  const BlockEpilogue epilogue = p.epilogue;
  float* const out = p.out + corner;
  const bool accumulate = p.accumulate, normalises = !epilogue.is_identity();
  MBAOPS_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int64_t n = v + 1 < Vectors ? kFloats : last;
    Floats values[Rows];
    auto for_rows = [&](auto* map, auto f) MBAOPS_LAMBDA {
      map = stepped(map + v * kFloats);
      MBAOPS_UNROLL
      for (int r = 0; r < Rows; ++r, map = stepped(map + stride)) f(values[r], map);
    };
    auto add = [&](Floats& value, const float* at) MBAOPS_LAMBDA { value += load(at, n); };
    MBAOPS_UNROLL
    for (int r = 0; r < Rows; ++r) values[r] = sums[r][v];
    if (accumulate) for_rows(out, add);
    if (normalises) {
      const VectorEpilogue<float> finish = epilogue.channels.lanes(col + v * kFloats, n);
      MBAOPS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        values[r] = epilogue.channels.scale ? finish.normalise(values[r]) : values[r] + finish.bias;
      }
      if (epilogue.residual) for_rows(epilogue.residual + corner, add);
      activate_all(finish.activation, values, finish.slope);
    }
    for_rows(out, [&](Floats value, float* at) MBAOPS_LAMBDA { store(at, value, n); });
  }
}

}  // namespace

void pack(Matrix b, int64_t depth, int64_t cols, float* packed) {
  count_work(depth * cols);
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
    float* const to = target(c);
    for (int64_t k = 0; n < kFloats && k < depth; ++k) store(to + k * kPanel, Floats{});
    if (b.row_stride == 1) {
      transpose_matrix(b.at(0, c), b.col_stride, n, depth, to, kPanel);
      continue;
    }
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < n; ++i) to[k * kPanel + i] = *b.at(k, c + i);
    }
  }
}

Panels PanelBuffer::load(const Weights& b, int64_t row, int64_t col, int64_t depth,
                         int64_t cols) const {
  const Panels plain = panels_of(b, row, col, depth, cols, data_);
  if (!paired_) return plain;
  count_work(depth * cols);
  for (int64_t c = 0; c < cols; c += kPanel) {
    scale_panel(plain.at(c), depth, cols - c, data_ + c * depth, scales_[c / kPanel]);
  }
  return {data_, depth, scales_};
}

void BlockEpilogue::apply(float* out, int64_t stride, int64_t row, int64_t col, int64_t rows,
                          int64_t cols) const {
  const BlockEpilogue e = *this;  // A copy cannot be changed by the stores below.
  with_activation(channels.activation, [&](Activation known) MBAOPS_LAMBDA {
    for_vectors<float>(cols, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
      VectorEpilogue<float> finish = e.channels.lanes(col + c, n);
      finish.activation = known;
      for (int64_t r = 0, at = row * stride + col + c; r < rows; ++r, at += stride) {
        const Floats sum = load(out + at, n);
        store(out + at, e.residual ? finish(sum, load(e.residual + at, n)) : finish(sum), n);
      }
    });
  });
}

void multiply(const Product& p, PrefetchRuns* ahead) {
  count_work(p.rows * ceil_div(p.cols, kFloats) * p.depth);
  if (p.b.scales) return multiply_paired(p);
  // Each tile of a strip prefetches a share of the next strip's rows.
  const int panels = static_cast<int>(std::min<int64_t>(ceil_div(p.cols, kPanel), kTileRows));
  const int share = p.a.col_stride == 1 ? (kTileRows + panels - 1) / panels : 0;
  // The last strips are each a row shorter, because a strip of very few rows leaves units idle.
  const int64_t shortened = (round_up(p.rows, kTileRows) - p.rows) * (kTileRows - 1);
  for (int64_t row = 0, rows; row < p.rows; row += rows) {
    rows = std::min<int64_t>(kTileRows - (p.rows - row <= shortened), p.rows - row);
    for (int64_t col = 0; col < p.cols; col += kPanel) {
      const int64_t cols = std::min<int64_t>(kPanel, p.cols - col);
      const int64_t fetched = col / kPanel * share;
      prefetch_tile(p, row, col, rows);
      for (int64_t i = 0; ahead && i < ahead->per_tile && ahead->next != ahead->end; ++i) {
        const float* run = *ahead->next++;
        MBAOPS_UNROLL
        for (int c = 0; c < kPanel; c += kLineFloats) __builtin_prefetch(run + c, 0, 2);
      }
      with_count<kTileRows>(rows, [&](auto r) MBAOPS_LAMBDA {
        with_count<kTileVectors>(ceil_div(cols, kFloats), [&](auto v) MBAOPS_LAMBDA {
          multiply_tile<r(), v()>(p, row, col, p.a.at(row + kTileRows + fetched, 0),
                                  fetched < kTileRows ? share : 0);
        });
      });
    }
  }
}

}  // namespace mbaops::cpu
