// The tiles and transforms of Winograd's F(4x4, 3x3), with the points 0, 1, -1, 2, -2, infinity:
//   out tile (4x4) = A' [ (G filter G') * (B' in tile (6x6) B) ] A
// where ' transposes and * is elementwise. Each transform works on vectors of channels.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/dense_conv.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

constexpr int kPoints = 36;

// The positions along one axis that a tile reads and writes. -1 marks padding, or no output.
struct TileSpan {
  std::array<int64_t, 6> in;
  std::array<int64_t, 4> out;
};

// A convolution of dilation d is d undilated ones, each on every d-th position. Those sequences can
// be too short to fill tiles, so they are laid end to end, with one zero between neighbours.
inline std::vector<TileSpan> spans_of(const ConvAxis& axis) {
  std::vector<int64_t> in, out;
  for (int64_t phase = 0; phase < std::min(axis.dilation, axis.out); ++phase) {
    const int64_t outputs = ceil_div(axis.out - phase, axis.dilation);
    for (int64_t i = 0; i < outputs + 2; ++i) {
      const int64_t source = axis.source(phase, i);
      const bool inside = source >= 0 && source < axis.in;
      if (i > 0 || inside || in.empty() || in.back() >= 0) {
        in.push_back(inside ? source : -1);
        out.push_back(-1);
      }
      if (i < outputs) out.back() = phase + i * axis.dilation;
    }
  }
  in.resize(in.size() + 6, -1);
  out.resize(in.size(), -1);
  std::vector<TileSpan> spans;
  for (size_t i = 0; i < out.size(); ++i) {
    if (out[i] < 0) continue;
    TileSpan& span = spans.emplace_back();
    std::copy_n(&in[i], 6, span.in.begin());
    std::copy_n(&out[i], 4, span.out.begin());
    i += 3;
  }
  return spans;
}

struct WinogradTile {
  int64_t image;
  const TileSpan &rows, &cols;
};

struct WinogradTiling : DenseConv {
  explicit WinogradTiling(const DenseConv& problem)
      : DenseConv(problem),
        row_spans(spans_of(rows)),
        col_spans(spans_of(cols)),
        tiles(batch * std::ssize(row_spans) * std::ssize(col_spans)) {}

  WinogradTile tile(int64_t index) const {
    const int64_t line = index / std::ssize(col_spans);
    return {line / std::ssize(row_spans), row_spans[line % row_spans.size()],
            col_spans[index % col_spans.size()]};
  }

  // The offset of a tile's pixel in its map, or -1 where it lies outside the map.
  int64_t in_offset(const WinogradTile& t, int i, int j) const {
    const int64_t y = t.rows.in[i], x = t.cols.in[j];
    return (y | x) < 0 ? -1 : ((t.image * rows.in + y) * cols.in + x) * in_channels;
  }
  int64_t out_offset(const WinogradTile& t, int i, int j) const {
    const int64_t y = t.rows.out[i], x = t.cols.out[j];
    return (y | x) < 0 ? -1 : ((t.image * rows.out + y) * cols.out + x) * out_channels;
  }

  std::vector<TileSpan> row_spans, col_spans;
  int64_t tiles;
};

template <size_t N>
using Line = std::array<Floats, N>;

// B' transforms the input.
MBAOPS_INLINE Line<6> from_input(const Line<6>& d) {
  const Floats p = d[4] - 4 * d[2], q = d[3] - 4 * d[1], r = d[4] - d[2], s = d[3] - d[1];
  return {4 * (d[0] - d[2]) + r, p + q, p - q, r + 2 * s, r - 2 * s, (d[5] - d[3]) - 4 * s};
}

// G transforms the filter.
MBAOPS_INLINE Line<6> from_filter(const Line<3>& g) {
  const Floats p = (g[0] + g[2]) * (-1.f / 6), q = g[0] * (1.f / 24) + g[2] * (1.f / 6);
  return {g[0] * 0.25f,          p - g[1] * (1.f / 6),  p + g[1] * (1.f / 6),
          q + g[1] * (1.f / 12), q - g[1] * (1.f / 12), g[2]};
}

// A' gives the output.
MBAOPS_INLINE Line<4> to_output(const Line<6>& m) {
  const Floats p = m[1] + m[2], q = m[1] - m[2], r = m[3] + m[4], s = m[3] - m[4];
  return {m[0] + p + r, q + 2 * s, p + 4 * r, q + 8 * s + m[5]};
}

// A transforms the output's gradient.
MBAOPS_INLINE Line<6> from_output(const Line<4>& y) {
  const Floats p = y[0] + y[2], q = y[1] + y[3], r = y[0] + 4 * y[2], s = y[1] + 4 * y[3];
  return {y[0], p + q, p - q, r + 2 * s, r - 2 * s, y[3]};
}

// G' gives the filter's gradient.
MBAOPS_INLINE Line<3> to_filter(const Line<6>& m) {
  const Floats p = (m[1] + m[2]) * (-1.f / 6), r = m[3] + m[4];
  return {m[0] * 0.25f + p + r * (1.f / 24), (m[2] - m[1]) * (1.f / 6) + (m[3] - m[4]) * (1.f / 12),
          p + r * (1.f / 6) + m[5]};
}

// Applies a transform along both axes of the square read(i, j), and calls write(i, j, result).
template <size_t In, size_t Out, Line<Out> (*Transform)(const Line<In>&), class Read, class Write>
MBAOPS_INLINE void transform(Read read, Write write) {
  Line<Out> half[In];
  MBAOPS_UNROLL
  for (size_t j = 0; j < In; ++j) {
    Line<In> column;
    MBAOPS_UNROLL
    for (size_t i = 0; i < In; ++i) column[i] = read(i, j);
    half[j] = Transform(column);
  }
  MBAOPS_UNROLL
  for (size_t i = 0; i < Out; ++i) {
    Line<In> row;
    MBAOPS_UNROLL
    for (size_t j = 0; j < In; ++j) row[j] = half[j][i];
    const Line<Out> result = Transform(row);
    MBAOPS_UNROLL
    for (size_t j = 0; j < Out; ++j) write(i, j, result[j]);
  }
}

}  // namespace mbaops::cpu
