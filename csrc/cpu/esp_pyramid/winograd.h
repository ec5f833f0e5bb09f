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
};

// A band's vectors in pairs. The first `whole` have both rows, and the rest the upper one alone.
struct RowPairs {
  // `rate` is a power of two.
  RowPairs(const Rectangle& band, int64_t rate, int64_t lanes);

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
  RowPairFilter(const A* weights, const KernelRows& view);

  std::vector<PackedWeights<A>> parts;
};

// Returns the size of the `scratch` array that either product needs, for `rows` dense rows that lie
// `stride` apart.
template <class A>
constexpr int64_t pair_scratch(int64_t rows, int64_t stride) {
  return rows * std::max<int64_t>(stride, kParts * kGroup * kLanes<A>);
}

// Runs `multiply` on a whole band. `offsets` lead from an input row to each channel and tap column.
template <class A>
void multiply_pairs(const RowPairFilter<A>& filter, const A* source, const int64_t* offsets,
                    const RowPairs& pairs, A* out, int64_t stride, bool accumulate, A* scratch,
                    PrefetchQueue& prefetches);

// Runs `correlate` on a whole band, into kParts * correlation_size(rows, depth) sums.
template <class A>
void correlate_pairs(const A* dense, int64_t rows, int64_t stride, const A* source,
                     const std::vector<int64_t>& offsets, const RowPairs& pairs, A* sums,
                     A* scratch, PrefetchQueue& prefetches);

// Turns those sums into the three rows of the kernel, at their places in a weight tensor.
template <class A>
void unpack_pairs(const A* sums, const KernelRows& view, A* weights);

}  // namespace mbaops::cpu::narrow
