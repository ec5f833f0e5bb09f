// 3x3 convolutions at stride 1 with a third fewer FMAs: Winograd's F(2, 3) down the columns.
//
// Two output rows that lie one dilation apart read four input rows d0 to d3. With g0 to g2 the
// kernel's rows, each of these four parts is a convolution along the row alone:
//   m0 = g0 (d0 - d2)                  m1 = (g0 + g1 + g2) / 2 (d1 + d2)
//   m3 = g2 (d3 - d1)                  m2 = (g0 - g1 + g2) / 2 (d2 - d1)
// and the outputs are m0 + m1 + m2 and m1 - m2 + m3. Neither reads a row outside its own window.
// The register tiles add the input rows as they load them, so no transformed map is stored.
#pragma once

#include "cpu/narrow_conv/tile.h"

namespace mbaops::cpu::narrow {

constexpr int kParts = 4;

// A tile of `rows` by `columns` vectors. Vector (r, v) lies at origin + r * pitch + v * lanes in a
// staged channel, for r in [first_row, end_row); any other row is read at `outside`.
struct Rectangle {
  int64_t rows, columns, origin, pitch, first_row, end_row, outside;

  int64_t row_offset(int64_t r, int64_t x) const {
    return r >= first_row && r < end_row ? origin + r * pitch + x : outside;
  }
};

// A band's vectors in pairs. The first `whole` have both rows, and the rest the upper one alone.
struct RowPairs {
  // `rate` is a power of two.
  RowPairs(const Rectangle& band, int64_t rate, int64_t lanes)
      : lower(rate * band.columns * lanes) {
    for (int64_t r = 0; r < band.rows; ++r) {
      if (r & rate) continue;
      for (int64_t v = 0; v < band.columns; ++v, ++count) {
        upper[count] = (r * band.columns + v) * lanes;
        for (int i = 0; i < 4; ++i)
          inputs[i][count] = band.row_offset(r + (i - 1) * rate, v * lanes);
      }
      if (r + rate < band.rows) whole = count;
    }
    for (auto& positions : inputs) {
      for (int v = count; v % kGroup; ++v) positions[v] = positions[count - 1];
    }
  }

  int count = 0, whole = 0;
  int64_t lower;  // from an upper vector to its partner, in a tile's dense row
  int64_t upper[PixelTile::kCapacity];  // in that row
  int64_t inputs[4][PixelTile::kCapacity];
};

// The kernel's top row as a matrix, and the distance from there to its next row.
struct KernelRows {
  WeightView top;
  int64_t step;
};

template <class A>
struct RowPairFilter {
  RowPairFilter(const A* weights, const KernelRows& view) {
    for (int row = 0; row < 3; ++row) parts.emplace_back(weights + row * view.step, view.top);
    parts.insert(parts.begin() + 1, parts[1]);
    const auto at = [&](int part, int64_t i) { return parts[part].packed.data() + i; };
    for (int64_t i = 0, size = std::ssize(parts[0].packed); i < size; i += kLanes<A>) {
      const int64_t n = size - i;
      const Vec<A> ends = load(at(0, i), n) + load(at(3, i), n), middle = load(at(1, i), n);
      store(at(1, i), (ends + middle) * A(0.5), n);
      store(at(2, i), (ends - middle) * A(0.5), n);
    }
  }

  std::vector<PackedWeights<A>> parts;
};

// Returns the size of the `scratch` array that either product needs, for `rows` dense rows that lie
// `stride` apart.
template <class A>
constexpr int64_t pair_scratch(int64_t rows, int64_t stride) {
  return rows * std::max<int64_t>(stride, kParts * kGroup * kLanes<A>);
}

// Returns the input of one part, from pair `first` on.
template <class A>
ImplicitMatrix<A> part_input(int part, const A* source, const int64_t* offsets, int64_t depth,
                             const RowPairs& pairs, int first) {
  constexpr int kRows[kParts][2] = {{0, 2}, {1, 2}, {2, 1}, {3, 1}};
  return {source,
          pairs.inputs[kRows[part][0]] + first,
          offsets,
          0,
          depth,
          part == 1 ? Terms::sum : Terms::difference,
          pairs.inputs[kRows[part][1]] + first};
}

// Runs `multiply` on a whole band. `offsets` lead from an input row to each channel and tap column.
template <class A>
void multiply_pairs(const RowPairFilter<A>& filter, const A* source, const int64_t* offsets,
                    const RowPairs& pairs, A* out, int64_t stride, bool accumulate, A* scratch,
                    PrefetchQueue& prefetches) {
  constexpr int64_t L = kLanes<A>, kPart = kGroup * L, kRow = kParts * kPart;
  const int64_t rows = filter.parts[0].rows, depth = filter.parts[0].depth, lower = pairs.lower;
  const auto put = [&](A* to, Vec<A> value)
                       MBAOPS_LAMBDA { store(to, accumulate ? load(to) + value : value); };
  for (int first = 0; first < pairs.count; first += kGroup) {
    for (int part = 0; part < kParts - (first >= pairs.whole); ++part) {
      multiply(filter.parts[part], part_input(part, source, offsets, depth, pairs, first),
               scratch + part * kPart, kRow, false, prefetches);
    }
    for (int v = first; v < std::min(first + kGroup, pairs.count); ++v) {
      const bool whole = v < pairs.whole;
      const A* m = scratch + (v - first) * L;
      A* to = out + pairs.upper[v];
      for (int64_t r = 0; r < rows; ++r, m += kRow, to += stride) {
        const Vec<A> m1 = load(m + kPart), m2 = load(m + 2 * kPart);
        put(to, load(m) + (m1 + m2));
        if (whole) put(to + lower, load(m + 3 * kPart) + (m1 - m2));
      }
    }
  }
}

// Runs `correlate` on a whole band, into kParts * correlation_size(rows, depth) sums.
template <class A>
void correlate_pairs(const A* dense, int64_t rows, int64_t stride, const A* source,
                     const std::vector<int64_t>& offsets, const RowPairs& pairs, A* sums,
                     A* scratch, PrefetchQueue& prefetches) {
  constexpr int64_t L = kLanes<A>;
  // These are the factors of each part in the upper and in the lower output.
  constexpr A kUpper[kParts] = {1, 1, 1, 0}, kLower[kParts] = {0, 1, -1, 1};
  const int64_t depth = std::ssize(offsets), lower = pairs.lower,
                pitch = odd_lines<A>(pairs.count * L);
  for (int part = 0; part < kParts; ++part, sums += correlation_size<A>(rows, depth)) {
    const int whole = pairs.whole, count = part == 3 ? whole : pairs.count;
    const A of_upper = kUpper[part], of_lower = kLower[part];
    for (int64_t r = 0; r < rows; ++r) {
      for (int v = 0; v < count; ++v) {
        const A* from = dense + r * stride + pairs.upper[v];
        const Vec<A> value = load(from) * of_upper;
        store(scratch + r * pitch + v * L,
              v < whole ? value + load(from + lower) * of_lower : value);
      }
    }
    correlate(scratch, rows, pitch, count,
              part_input(part, source, offsets.data(), depth, pairs, 0), sums, prefetches);
  }
}

// Turns those sums into the three rows of the kernel, at their places in a weight tensor.
template <class A>
void unpack_pairs(const A* sums, const KernelRows& view, A* weights) {
  const int64_t size = correlation_size<A>(view.top.rows, view.top.depth());
  std::vector<A> rows(3 * size);
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    const Vec<A> m1 = load(sums + size + i) * A(0.5), m2 = load(sums + 2 * size + i) * A(0.5);
    store(&rows[i], load(sums + i) + (m1 + m2));
    store(&rows[size + i], m1 - m2);
    store(&rows[2 * size + i], load(sums + 3 * size + i) + (m1 + m2));
  }
  for (int i = 0; i < 3; ++i)
    unpack_correlation(&rows[i * size], view.top, weights + i * view.step);
}

}  // namespace mbaops::cpu::narrow
