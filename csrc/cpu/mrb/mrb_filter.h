// The depthwise filter of an inverted residual block, from one buffer of a thread to another.
//
// The buffers hold whole vectors of channels and no padding: samples outside the image are skipped.
#pragma once

#include <span>

#include "core/conv_axis.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

// A tile is up to this many pixels of a row, whose sums fit the registers beside a row of taps.
constexpr int kFilterPixels = 8, kMostFilterSize = 5;

// Tiles go down this many rows before they take other channels, so that the L1 cache holds the
// samples that the rows share.
constexpr int kFilterRows = 8;

// A few rows of outputs, for `count` channels. Inputs and taps have `pitch` floats for each pixel.
struct FilterRows {
  struct Row {
    const float* lines[kMostFilterSize];  // the input rows inside the image, from `origin` on
    int64_t line_count;
    const float* taps;  // from the filter row that reads lines[0] on
    float* out;         // from the column `left` on
    float* totals;      // each channel's sum of outputs is added here, unless this is null
  } rows[kFilterRows];
  int64_t row_count, origin, left, count, pitch, out_pitch;
  const float *bias, *slope;
  Activation activation;
};

// Filters the pixels x, x + dilation, and so on. Pixel p and tap j read sample Stride p + j.
template <int Taps, int Stride, int Pixels>
__attribute__((noinline)) void filter_tiles(const FilterRows& f, const ConvAxis& axis, int64_t x) {
  constexpr int kSamples = (Pixels - 1) * Stride + Taps;
  const int64_t pitch = f.pitch, step = axis.dilation * pitch, start = axis.source(x, 0);
  const int64_t out_step = axis.dilation * f.out_pitch, out_at = (x - f.left) * f.out_pitch;
  int64_t first = 0, end = kSamples;
  while (start + first * axis.dilation < 0) ++first;
  while (start + (end - 1) * axis.dilation >= axis.in) --end;
  for (int64_t c = 0, at = (start - f.origin) * pitch; c < f.count; c += kFloats, at += kFloats) {
    for (const FilterRows::Row& row : std::span(f.rows, f.row_count)) {
      Floats sums[Pixels];
      MBAOPS_UNROLL
      for (int p = 0; p < Pixels; ++p) sums[p] = load(f.bias + c);
      const float* tap = row.taps + c;
      for (const float* line : std::span(row.lines, row.line_count)) {
        Floats weights[Taps];
        MBAOPS_UNROLL
        for (int j = 0; j < Taps; ++j, tap = stepped(tap + pitch)) weights[j] = load(tap);
        const float* sample = line + at;
        MBAOPS_UNROLL
        for (int q = 0; q < kSamples; ++q, sample = stepped(sample + step)) {
          if ((q < Taps / 2 && q < first) || (q >= kSamples - Taps / 2 && q >= end)) continue;
          const Floats value = in_register(load(sample));
          MBAOPS_UNROLL
          for (int j = 0; j < Taps; ++j) {
            const int p = (q - j) / Stride;
            if (q >= j && (q - j) % Stride == 0 && p < Pixels) sums[p] += value * weights[j];
          }
        }
      }
      activate_all(f.activation, sums, load(f.slope + c));
      float* to = row.out + out_at + c;
      MBAOPS_UNROLL
      for (int p = 0; p < Pixels; ++p, to = stepped(to + out_step)) store(to, sums[p]);
      if (!row.totals) continue;
      MBAOPS_UNROLL
      for (int p = 1; p < Pixels; ++p) sums[0] += sums[p];
      store(row.totals + c, load(row.totals + c) + sums[0]);
    }
  }
}

// Filters the columns from f.left up to `right`.
inline void filter_columns(const FilterRows& f, const ConvAxis& axis, int64_t right) {
  const int64_t spacing = axis.dilation;
  for (int64_t phase = f.left; phase < std::min(f.left + spacing, right); ++phase) {
    int64_t remaining = ceil_div(right - phase, spacing);
    const int64_t size = even_split(remaining, kFilterPixels);
    for (int64_t x = phase; remaining > 0; x += size * spacing, remaining -= size) {
      with_count<kFilterPixels>(std::min(size, remaining), [&](auto n) MBAOPS_LAMBDA {
        const auto of_3 = axis.stride == 1 ? filter_tiles<3, 1, n()> : filter_tiles<3, 2, n()>;
        const auto of_5 = axis.stride == 1 ? filter_tiles<5, 1, n()> : filter_tiles<5, 2, n()>;
        (axis.kernel == 3 ? of_3 : of_5)(f, axis, x);
      });
    }
  }
}

}  // namespace mbaops::cpu
