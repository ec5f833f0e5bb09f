// The dense dilated 3x3 convolution and its weight gradient by Winograd's F(4x4, 3x3): 36 matrix
// products, which take a quarter of the direct multiplies where the tiles are full.
//
// This file says how each pass transforms the operands and the sums of those products, and
// point_products.h runs them. The filter too is transformed at each call, since its stored
// transform would be four times as large to read. The products limit the speed.
#include "cpu/dense_conv/winograd.h"

#include "cpu/dense_conv/point_products.h"
#include "cpu/dense_conv/taps.h"

namespace mbaops::cpu {
namespace {

alignas(64) constexpr float kZeros[kMostCols] = {};

// Transforms `count` channels of `tiles` tiles, starting with tile `first`. Each tile becomes one
// row of each of the matrices, which are `width` wide.
//
// Columns are transformed first, so that a tile can reuse two of its left neighbour's. That also
// reads only six pixels at a time, which matters where many channels put them all in one cache set.
void transform_inputs(const WinogradTiling& p, const float* x, int64_t first, int64_t tiles,
                      int64_t count, PointMatrices matrices, int64_t width) {
  count_work(kPoints * tiles * count);
  Line<6> ring[6][kSlice / kFloats];
  Line<6>* columns[6] = {ring[0], ring[1], ring[2], ring[3], ring[4], ring[5]};
  const int64_t vectors = ceil_div(count, kFloats);
  for (int64_t t = 0; t < tiles; ++t) {
    const WinogradTile tile = p.tile(first + t);
    const TileSpan* cols = &tile.cols;
    const bool overlaps = t > 0 && cols != p.col_spans.data() && cols[-1].in[4] == cols->in[0] &&
                          cols[-1].in[5] == cols->in[1];
    std::swap(columns[0], columns[4]);
    std::swap(columns[1], columns[5]);
    for (int j = overlaps ? 2 : 0; j < 6; ++j) {
      const float* sources[6];
      MBAOPS_UNROLL
      for (int i = 0; i < 6; ++i) {
        const int64_t offset = p.in_offset(tile, i, j);
        sources[i] = offset < 0 ? kZeros : x + offset;
      }
      Line<6>* column = columns[j];
      for_vectors<float>(count, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
        Line<6> pixels;
        MBAOPS_UNROLL
        for (int i = 0; i < 6; ++i) pixels[i] = load(sources[i] + c, n);
        const Line<6> result = from_input(pixels);
        MBAOPS_UNROLL
        for (int i = 0; i < 6; ++i) (*column)[i] = result[i];
        ++column;
      });
    }
    for (int i = 0; i < 6; ++i) {
      float* to = matrices.at(i * 6, t * width);
      for (int64_t v = 0; v < vectors; ++v) {
        Line<6> row;
        MBAOPS_UNROLL
        for (int j = 0; j < 6; ++j) row[j] = columns[j][v][i];
        const Line<6> result = from_input(row);
        MBAOPS_UNROLL
        for (int j = 0; j < 6; ++j) store(to + j * matrices.stride + v * kFloats, result[j]);
      }
    }
  }
}

// Adds only the tiles' inner pixels, because their neighbours add the rest.
void expect_inputs(const WinogradTiling& p, const float* x, int64_t first, int64_t tiles,
                   int64_t count, Upcoming& upcoming) {
  for (int64_t index = first; index < std::min(first + tiles, p.tiles); ++index) {
    const WinogradTile tile = p.tile(index);
    for (int i = 1; i < 5; ++i) {
      for (int j = 1; j < 5; ++j) {
        const int64_t offset = p.in_offset(tile, i, j);
        if (offset >= 0) upcoming.add(x + offset, count);
      }
    }
  }
}

// The products are (tiles, in) x (in, out).
struct Forward {
  static constexpr bool kTransposesLeft = false;
  static constexpr double kRightCost = 0.75;

  void transform_left(const Block& b, PointMatrices to, int64_t pitch) const {
    transform_inputs(p, d.x + b.k, b.row, b.rows, b.depth, to, pitch);
  }

  void transform_right(const Block& b, PointMatrices to) const {
    count_work(kPoints * b.depth * b.cols / 2);
    alignas(64) float buffer[9 * kSlice * kPanel];
    Arena arena(buffer);
    TapPanels loaded(arena, kSlice);
    loaded.load(d.filter, b.k, b.col, b.depth, b.cols);
    const TapPanels taps = loaded;  // A copy cannot be changed by the stores below.
    for (int64_t row = 0, end = b.depth * kPanel, cols = b.cols; row < end; row += kPanel) {
      for (int64_t at = row; at < row + cols; at += kFloats) {
        transform<3, 6, from_filter>(
            [&](int i, int j) { return load(taps.panels[i * 3 + j] + at); }, to.writer(at));
      }
    }
  }

  void write(const Block& b, int64_t row, PointMatrices sums, const SplitSum& sum) const {
    const int64_t count = b.cols;
    const WinogradTile tile = p.tile(row);
    const BlockEpilogue e = sum.epilogue(0, b.col);
    float* out = sum.out(b.part) + b.col;
    Floats values[16][kTileVectors], slopes[kTileVectors];
    for (int64_t v = 0; v * kFloats < count; ++v) {
      const auto channels = e.channels.lanes(v * kFloats, count - v * kFloats);
      slopes[v] = channels.slope;
      transform<6, 4, to_output>(
          [&](int i, int j) { return load(sums.at(i * 6 + j, v * kFloats)); },
          [&](int i, int j, Floats total) { values[i * 4 + j][v] = channels.normalise(total); });
    }
    with_activation(e.channels.activation, [&](Activation known) MBAOPS_LAMBDA {
      for (int pixel = 0; pixel < 16; ++pixel) {
        const int64_t offset = p.out_offset(tile, pixel / 4, pixel % 4);
        if (offset < 0) continue;
        for_vectors<float>(count, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
          Floats value = values[pixel][c / kFloats];
          if (e.residual) value += load(e.residual + offset + c, n);
          store(out + offset + c, activate(known, value, slopes[c / kFloats]), n);
        });
      }
    });
  }

  void expect_left(const Block& b, Upcoming& upcoming) const {
    expect_inputs(p, d.x + b.k, b.row, b.rows, b.depth, upcoming);
  }

  // The filter is packed, or dense in either layout, or the transpose of a dense one.
  void expect_right(const Block& b, Upcoming& upcoming) const {
    const DenseFilter& f = d.filter;
    for (int tap = 0; f.packed && tap < 9; ++tap) {
      upcoming.add(f.tap(tap).packed + b.col * f.in + b.k * kPanel, b.depth * kPanel);
    }
    const float* first = f.data + b.k * f.in_stride + b.col * f.out_stride;
    const bool by_out = f.out_stride > f.in_stride;
    const int64_t lines = by_out ? b.cols : b.depth, length = by_out ? b.depth : b.cols;
    const auto [inner, outer] = std::minmax(f.in_stride, f.out_stride);
    for (int64_t line = 0; !f.packed && line < lines; ++line, first += outer) {
      if (inner == 9) upcoming.add(first, 9 * length);
      for (int tap = 0; inner == 1 && tap < 9; ++tap) {
        upcoming.add(first + tap / 3 * f.row_stride + tap % 3 * f.col_stride, length);
      }
    }
  }

  void expect_output(const Block& b, const SplitSum& sum, Upcoming& upcoming) const {
    for (int64_t index = b.row; index < b.row + b.rows; ++index) {
      const WinogradTile tile = p.tile(index);
      for (int pixel = 0; pixel < 16; ++pixel) {
        const int64_t offset = p.out_offset(tile, pixel / 4, pixel % 4);
        if (offset >= 0) upcoming.add(sum.out(b.part) + offset + b.col, b.cols);
      }
    }
  }

  const WinogradTiling& p;
  const DenseConvForward& d;
};

// The products are (out, tiles) x (tiles, in).
struct WeightGradient {
  static constexpr bool kTransposesLeft = true;
  static constexpr double kRightCost = 1;

  void transform_left(const Block& b, PointMatrices to, int64_t pitch) const {
    count_work(kPoints * b.depth * b.rows);
    for (int64_t t = 0; t < b.depth; ++t) {
      const WinogradTile tile = p.tile(b.k + t);
      const float* sources[16];
      for (int pixel = 0; pixel < 16; ++pixel) {
        const int64_t offset = p.out_offset(tile, pixel / 4, pixel % 4);
        sources[pixel] = offset < 0 ? kZeros : d.grad_out + offset + b.row;
      }
      for_vectors<float>(b.rows, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
        transform<4, 6, from_output>([&](int i, int j) { return load(sources[i * 4 + j] + c, n); },
                                     to.writer(t * pitch + c));
      });
    }
  }

  void transform_right(const Block& b, PointMatrices to) const {
    transform_inputs(p, d.x + b.col, b.k, b.depth, b.cols, to, kPanel);
  }

  void write(const Block& b, int64_t row, PointMatrices sums, const SplitSum& sum) const {
    const int64_t ins = p.in_channels, first = b.col;
    const bool nhwc = d.layout == Layout::nhwc;
    float* filter = sum.out(b.part) + row * 9 * ins;
    for_vectors<float>(b.cols, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
      Floats taps[9];
      transform<6, 3, to_filter>([&](int i, int j) { return load(sums.at(i * 6 + j, c)); },
                                 [&](int i, int j, Floats value) { taps[i * 3 + j] = value; });
      for (int tap = 0; nhwc && tap < 9; ++tap) store(filter + tap * ins + first + c, taps[tap], n);
      if (nhwc) return;
      transpose_matrix(reinterpret_cast<float*>(taps), kFloats, 9, n, filter + (first + c) * 9, 9);
    });
  }

  void expect_left(const Block&, Upcoming&) const {}

  void expect_right(const Block& b, Upcoming& upcoming) const {
    expect_inputs(p, d.x + b.col, b.k, b.depth, b.cols, upcoming);
  }

  void expect_output(const Block& b, const SplitSum& sum, Upcoming& upcoming) const {
    const bool nhwc = d.layout == Layout::nhwc;
    for (int64_t line = 9 * b.row; line < 9 * (b.row + b.rows); line += nhwc ? 1 : 9) {
      const float* filter = sum.out(b.part) + line * p.in_channels;
      nhwc ? upcoming.add(filter + b.col, b.cols) : upcoming.add(filter + 9 * b.col, 9 * b.cols);
    }
  }

  const WinogradTiling& p;
  const DenseConvWeightGradient& d;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::conv_winograd(const DenseConv& problem, const DenseConvForward& data, Device& device) {
  const cpu::WinogradTiling p(problem);
  cpu::run_products(
      cpu::Forward{p, data}, p.tiles, p.out_channels, p.in_channels,
      {p.batch * p.rows.out * p.cols.out, p.out_channels, data.epilogue, data.residual, data.out},
      device);
}

void mbaops::conv_winograd_weight_gradient(const DenseConv& problem,
                                           const DenseConvWeightGradient& data, Device& device) {
  const cpu::WinogradTiling p(problem);
  cpu::run_products(cpu::WeightGradient{p, data}, p.out_channels, p.in_channels, p.tiles,
                    {p.out_channels, 9 * p.in_channels, {}, nullptr, data.grad_filter}, device);
}
