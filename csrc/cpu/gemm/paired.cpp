// The paired microkernel runs a third of a product's work on the vector adders, for processors that
// have them beside their multipliers. It rests on Winograd's identity for inner products:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// The last two terms depend on one row or one column alone. Step k along the depth is paired like
// this with step k + depth / 3, and the last third stays plain, so two FMAs and two additions do
// the work of three FMAs. All four vector pipes limit the speed.
//
// Adding a to b keeps the digits of both only if they are of one size, so each row of a and each
// column of b is divided by a power of two near its root mean square. The error is then about
// twice a plain product's. A row whose results are far smaller than those sizes promise, or are not
// finite, is multiplied again plainly. No row's values enter another row's results.
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {
namespace {

// The room for a third of a row of a, with the steps that are left over.
constexpr int64_t kThird = round_up(kPairedDepth / 3 + 2, kLineFloats);
constexpr int kVectors = 2;  // the width of a tile
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

using Bits = Vec<uint32_t>;

MBAOPS_INLINE Floats magnitude(Floats v) { return (Floats)((Bits)v & 0x7fffffff); }

MBAOPS_INLINE bool any_reaches(Floats v, float least) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, splat(least), _CMP_GE_OQ);
#else
  return sum(v >= least ? splat(1.f) : Floats{}) > 0;
#endif
}

// `unit` is a power of two near the root of a mean square. Where the squares come close to
// overflow, in_range is false and the unit is a fixed, large value.
struct PowerOfTwo {
  MBAOPS_INLINE explicit PowerOfTwo(Floats mean_square) : in_range(mean_square < 1e30f) {
    const Bits halved = ((Bits)max(splat(1e-30f), mean_square) >> 1) + 0x20000000;
    unit = in_range ? (Floats)(halved & 0x7f800000) : splat(0x1p40f);
    inverse = (Floats)(0x7f000000 - (Bits)unit);
  }
  Mask<float> in_range;
  Floats unit, inverse;
};

// The rows of a that one tile reads, scaled. Each is stored in three parts: a0, a1, and the steps
// that stay plain. `unit` and `excess` are to a row what PanelScales holds for a column.
struct ScaledStrip {
  alignas(64) float values[kPairedRows][3][kThird];
  float unit[kLineFloats], excess[kLineFloats];
  // This multiplies PanelScales::least. It is 0 for a row of zeros, NaN for one out of range,
  // else 1.
  float least[kLineFloats];

  // Where there are fewer than kPairedRows rows, the last one is repeated.
  void fill(Matrix a, int64_t rows, int64_t depth) {
    const int64_t third = depth / 3;
    const float* from[kPairedRows];
    Floats squares[kPairedRows] = {}, products[kPairedRows] = {};
    MBAOPS_UNROLL
    for (int r = 0; r < kPairedRows; ++r) from[r] = a.at(std::min<int64_t>(r, rows - 1), 0);
    for_vectors<float>(depth, [&](int64_t k, int64_t n) MBAOPS_LAMBDA {
      MBAOPS_UNROLL
      for (int r = 0; r < kPairedRows; ++r) {
        const Floats value = load(from[r] + k, n);
        squares[r] += value * value;
      }
    });
    const Floats total = lane_sums<0, kFloats, kPairedRows>(squares);
    const PowerOfTwo scale(total * (1.f / depth));
    float inverse[kLineFloats], totals[kLineFloats];
    store(totals, total);
    store(inverse, scale.inverse);
    store(unit, scale.unit);
    store(least, scale.in_range ? splat(1.f) : splat(kNaN));

    const Floats signs = (lane_numbers<float>() & 1) != 0 ? splat(-1.f) : splat(1.f);
    int64_t k = 0;
    auto copy = [&](int64_t paired, int64_t plain) MBAOPS_LAMBDA {
      MBAOPS_UNROLL
      for (int r = 0; r < kPairedRows; ++r) {
        const Floats a0 = load(from[r] + k, paired) * (inverse[r] * signs);
        const Floats a1 = load(from[r] + third + k, paired) * inverse[r];
        store(values[r][0] + k, a0);
        store(values[r][1] + k, a1);
        store(values[r][2] + k, load(from[r] + 2 * third + k, plain) * inverse[r]);
        products[r] += a0 * a1;
      }
    };
    for (; k + kFloats <= third; k += kFloats) copy(kFloats, kFloats);
    for (; k < depth - 2 * third; k += kFloats) {
      copy(std::max<int64_t>(third - k, 0), depth - 2 * third - k);
    }
    store(excess, -lane_sums<0, kFloats, kPairedRows>(products));
    for (int r = 0; r < rows; ++r) {
      if (totals[r] == 0 && is_zero(a.at(r, 0), depth)) unit[r] = least[r] = 0;
    }
  }

  static bool is_zero(const float* row, int64_t depth) {
    Floats total{};
    for (int64_t k = 0; k < depth; k += kFloats) total += magnitude(load(row + k, depth - k));
    return sum(total) == 0;
  }
};

// Prefetches half of the next strip's rows, one cache line with each step along the depth.
struct NextStrip {
  const float* line;
  int64_t row_stride;
  int row = 0;

  MBAOPS_INLINE void prefetch() {
    __builtin_prefetch(line + row * row_stride, 0, 2);
    const bool wraps = ++row == kPairedRows / 2;
    line += wraps * kLineFloats;
    row *= !wraps;
  }
};

// Writes the rows of the tile at (row, col) whose bits are set in `wanted`. A paired tile skips the
// rows whose digits have cancelled, and returns their bits.
template <int Vectors, bool Paired>
__attribute__((noinline)) unsigned multiply_tile(const Product& p, const ScaledStrip& strip,
                                                 int64_t row, int64_t col, unsigned wanted,
                                                 NextStrip next) {
  const PanelScales& scales = p.b.scales[col / kPanel];
  const int64_t third = p.depth / 3;
  const float* panel = p.b.at(col - col % kPanel) + col % kPanel;
  const int64_t first = col % kPanel / kFloats;
  Floats sums[kPairedRows][Vectors];
  MBAOPS_UNROLL
  for (int r = 0; r < kPairedRows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = Paired ? strip.excess[r] - scales.excess[first + v] : Floats{};
    }
  }
  auto plain_step = [&](const float* a, const float* from) MBAOPS_LAMBDA {
    Floats b[Vectors];
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) b[v] = in_register(load(from + v * kFloats));
    MBAOPS_UNROLL
    for (int r = 0; r < kPairedRows; ++r) {
      const Floats value = in_register(splat(a[r * 3 * kThird]));
      MBAOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += value * b[v];
    }
  };
  const float* a = strip.values[0][0];
  for (const float* end = a + third; a != end; ++a, panel += kPanel) {
    if (next.line) next.prefetch();
    const float* second = panel + third * kPanel;
    if constexpr (Paired) {
      Floats b0[Vectors], b1[Vectors], b2[Vectors];
      MBAOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        b0[v] = in_register(load(panel + v * kFloats));
        b1[v] = in_register(load(second + v * kFloats));
        b2[v] = in_register(load(second + third * kPanel + v * kFloats));
      }
      MBAOPS_UNROLL
      for (int r = 0; r < kPairedRows; ++r) {
        const Floats a0 = in_register(splat(a[r * 3 * kThird]));
        const Floats a1 = in_register(splat(a[(r * 3 + 1) * kThird]));
        MBAOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += (a0 + b1[v]) * (a1 + b0[v]);
        const Floats a2 = in_register(splat(a[(r * 3 + 2) * kThird]));
        MBAOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += a2 * b2[v];
      }
    } else {
      plain_step(a, panel);
      plain_step(a + kThird, second);
      plain_step(a + 2 * kThird, second + third * kPanel);
    }
  }
  for (int64_t k = 0; k < p.depth - 3 * third; ++k) {
    plain_step(a + 2 * kThird + k, panel + (2 * third + k) * kPanel);
  }

  const int64_t stride = p.out_stride, last = p.cols - col - (Vectors - 1) * kFloats;
  const bool accumulate = p.accumulate;
  float* const out = p.out;
  const float least = (scales.least[first] + scales.least[first + Vectors - 1]) / 2;
  unsigned cancelled = 0;
  MBAOPS_UNROLL
  for (int r = 0; r < kPairedRows; ++r) {
    if (!(wanted >> r & 1)) continue;
    Floats peak{};
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] *= scales.unit[first + v];
      peak = v ? max(peak, magnitude(sums[r][v])) : magnitude(sums[r][v]);
    }
    if (Paired && !any_reaches(peak, least * strip.least[r])) {
      cancelled |= 1u << r;
      continue;
    }
    const float unit = strip.unit[r];
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = (row + r) * stride + col + v * kFloats;
      const int64_t n = v + 1 < Vectors ? kFloats : last;
      const Floats value = sums[r][v] * unit;
      store(out + at, accumulate ? value + load(out + at, n) : value, n);
    }
  }
  return cancelled;
}

}  // namespace

// Every other pair has a0 and b0 negated. Where the values share a sign, as after a ReLU, the terms
// a0 a1 would otherwise pile up far above the result.
void scale_panel(const float* from, int64_t depth, int64_t cols, float* to, PanelScales& scales) {
  const int64_t third = depth / 3;
  with_count<kTileVectors>(ceil_div(cols, kFloats), [&](auto vectors) {
    constexpr int V = vectors();
    Floats squares[V] = {}, peaks[V] = {}, inverse[V], excess[V] = {};
    for (int64_t k = 0; k < depth; ++k) {
      MBAOPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Floats b = load(from + k * kPanel + v * kFloats);
        squares[v] += b * b;
        peaks[v] = max(magnitude(b), peaks[v]);
      }
    }
    MBAOPS_UNROLL
    for (int v = 0; v < V; ++v) {
      const PowerOfTwo scale(squares[v] * (1.f / depth));
      inverse[v] = scale.inverse;
      // A column of zeros gets the unit 0, so that its results are exactly zero.
      scales.unit[v] = peaks[v] + squares[v] == 0 ? Floats{} : scale.unit;
      // Unrelated rows and columns give results near the root of the depth.
      const float least =
          reduce_lanes(scales.unit[v], kMax)[0] * std::sqrt(static_cast<float>(depth)) / 16;
      scales.least[v] = any_reaches(scale.in_range ? Floats{} : splat(1.f), 1) ? kNaN : least;
    }
    float sign = 1;
    for (int64_t k = 0; k < third; ++k, sign = -sign) {
      MBAOPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const int64_t first = k * kPanel + v * kFloats, second = first + third * kPanel;
        const Floats b0 = load(from + first) * inverse[v] * sign;
        const Floats b1 = load(from + second) * inverse[v];
        store(to + first, b0);
        store(to + second, b1);
        excess[v] += b0 * b1;
      }
    }
    for (int64_t at = 2 * third * kPanel; at < depth * kPanel; at += kPanel) {
      MBAOPS_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + at + v * kFloats, load(from + at + v * kFloats) * inverse[v]);
    }
    std::copy_n(excess, V, scales.excess);
  });
}

void multiply_paired(const Product& p) {
  count_work(p.rows * p.depth / 2);  // for scaling the rows
  ScaledStrip strip;
  // Pairing stops once a whole strip's worth of tiles, and a quarter of the others, have cancelled.
  int64_t trust = 1 + 3 * ceil_div(p.cols, kVectors * kFloats);
  for (int64_t row = 0; row < p.rows; row += kPairedRows) {
    const int64_t rows = std::min<int64_t>(kPairedRows, p.rows - row);
    strip.fill(p.a.from(row, 0), rows, p.depth);
    for (int64_t col = 0; col < p.cols; col += kVectors * kFloats) {
      if (col % kPanel == 0) prefetch_tile(p, row, col, rows);
      const float* half = p.a.at(row + kPairedRows + (col ? kPairedRows / 2 : 0), 0);
      const NextStrip next{col < kPanel ? half : nullptr, p.a.row_stride};
      with_count<kVectors>(ceil_div(p.cols - col, kFloats), [&](auto v) {
        unsigned wanted = (1u << rows) - 1;
        if (trust > 0) wanted = multiply_tile<v(), true>(p, strip, row, col, wanted, next);
        if (wanted) multiply_tile<v(), false>(p, strip, row, col, wanted, next);
        trust += wanted ? -3 : 1;
      });
    }
    if (!p.epilogue.is_identity()) p.epilogue.apply(p.out, p.out_stride, row, 0, rows, p.cols);
  }
}

}  // namespace mbaops::cpu
