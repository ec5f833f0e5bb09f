// The register tiles of pixel_gemm.h. Both run at the FMA units' rate: a step of 6 x 4 makes 24
// FMAs from 10 loads.
#include "cpu/pixel_gemm.h"

namespace mbaops::cpu::narrow {
namespace {

// Calls f(first row, rows) on even blocks: 25 rows make five blocks of 5, not four of 6 and a 1.
template <class F>
MBAOPS_INLINE void for_row_blocks(int64_t rows, const F& f) {
  const int blocks = static_cast<int>(ceil_div(rows, kMostRows));
  const int least = static_cast<int>(rows) / blocks, larger = static_cast<int>(rows) % blocks;
  for (int block = 0, first = 0; block < blocks; ++block) {
    const int count = least + (block < larger);
    f(int64_t{first}, count);
    first += count;
  }
}

template <class A, int Rows>
MBAOPS_INLINE void multiply_block(const A* weights, const Operand<A>& input, A* out, int64_t stride,
                                  bool accumulate, Prefetches& prefetches) {
  constexpr int L = kLanes<A>;
  Prefetches::Cursor ahead = prefetches.left;
  Vec<A> sums[Rows][kGroup];
  const A* vectors[kGroup];
  MBAOPS_UNROLL
  for (int v = 0; v < kGroup; ++v) {
    vectors[v] = input.source + input.positions[v];
    MBAOPS_UNROLL
    for (int r = 0; r < Rows; ++r)
      sums[r][v] = accumulate ? load(out + r * stride + v * L) : Vec<A>{};
  }
  weights += input.begin * Rows;
  const int64_t* const end = input.offsets + input.end;
  for (const int64_t* offset = input.offsets + input.begin; offset < end;
       ++offset, weights += Rows) {
    ahead.step();
    Vec<A> x[kGroup];
    MBAOPS_UNROLL
    for (int v = 0; v < kGroup; ++v) x[v] = load(vectors[v] + *offset);
    MBAOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<A> weight = splat(weights[r]);
      MBAOPS_UNROLL
      for (int v = 0; v < kGroup; ++v) sums[r][v] += weight * x[v];
    }
  }
  prefetches.left.next = ahead.next;
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < kGroup; ++v) store(out + r * stride + v * L, sums[r][v]);
  }
}

// Lane i of the result is the sum of the lanes of vectors[First + i], for Span of the Count
// vectors.
template <int First, int Span, int Count, class V>
MBAOPS_INLINE V lane_sums(const V* vectors) {
  if constexpr (First >= Count) {
    return V{};
  } else if constexpr (Span == 1) {
    return vectors[First];
  } else {
    const V a = lane_sums<First, Span / 2, Count>(vectors);
    const V b = lane_sums<First + Span / 2, Span / 2, Count>(vectors);
    return unzip<0>(a, b) + unzip<1>(a, b);
  }
}

// A register tile's sums lie at row * kGroup + column in a block of this size.
template <class A>
constexpr int64_t kBlockSums = round_up(kMostRows * kGroup, kLanes<A>);

template <class A, int Rows>
MBAOPS_INLINE void correlate_block(const A* dense, int64_t stride, int64_t count,
                                   const Operand<A>& input, A* out, Prefetches& prefetches) {
  Prefetches::Cursor ahead = prefetches.left;
  constexpr int L = kLanes<A>, kCount = Rows * kGroup;
  for (int64_t k = input.begin; k < input.end; k += kGroup, out += kBlockSums<A>) {
    Vec<A> sums[kCount];
    const A* columns[kGroup];
    MBAOPS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      columns[j] = input.source + input.offsets[std::min(k + j, input.end - 1)];
    }
    MBAOPS_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = Vec<A>{};
    const A* row = dense;
    for (const int64_t* position = input.positions; position < input.positions + count;
         ++position) {
      ahead.step();
      Vec<A> x[kGroup];
      MBAOPS_UNROLL
      for (int j = 0; j < kGroup; ++j) x[j] = load(columns[j] + *position);
      MBAOPS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<A> y = load(row + r * stride);
        MBAOPS_UNROLL
        for (int j = 0; j < kGroup; ++j) sums[r * kGroup + j] += y * x[j];
      }
      row += L;
    }
    [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
      (store(out + I * L, load(out + I * L) + lane_sums<I * L, L, kCount>(sums)), ...);
    }(std::make_integer_sequence<int, ceil_div(kCount, L)>{});
  }
  prefetches.left.next = ahead.next;
}

}  // namespace

template <class A>
Filter<A>::Filter(const A* weights, const WeightView& view)
    : rows(view.rows), depth(view.depth()), packed(rows * depth) {
  A* next = packed.data();
  for_row_blocks(rows, [&](int64_t first, int count) {
    with_count<kMostRows>(count, [&](auto block) {
      constexpr int kRows = block();
      const A* corner = weights + first * view.row_stride;
      for (int64_t column : view.columns) {
        MBAOPS_UNROLL
        for (int r = 0; r < kRows; ++r) *next++ = corner[r * view.row_stride + column];
      }
    });
  });
}

template <class A>
void multiply(const Filter<A>& filter, const Operand<A>& input, A* out, int64_t stride,
              bool accumulate, Prefetches& prefetches) {
  const Operand<A> operand = input;  // a copy, which the stores cannot alias
  for_row_blocks(filter.rows, [&](int64_t first, int count) {
    with_count<kMostRows>(count, [&](auto rows) {
      multiply_block<A, rows()>(filter.packed.data() + first * filter.depth, operand,
                                out + first * stride, stride, accumulate, prefetches);
    });
  });
}

template <class A>
int64_t correlation_size(int64_t rows, int64_t depth) {
  return ceil_div(rows, kMostRows) * ceil_div(depth, kGroup) * kBlockSums<A>;
}

template <class A>
void correlate(const A* dense, int64_t rows, int64_t stride, int64_t count, const Operand<A>& input,
               A* sums, Prefetches& prefetches) {
  const Operand<A> operand = input;
  for_row_blocks(rows, [&](int64_t first, int block_rows) {
    with_count<kMostRows>(block_rows, [&](auto block) {
      correlate_block<A, block()>(dense + first * stride, stride, count, operand, sums, prefetches);
    });
    sums += correlation_size<A>(1, operand.end - operand.begin);
  });
}

template <class A>
void unpack_correlation(const A* sums, const WeightView& view, A* weights) {
  for_row_blocks(view.rows, [&](int64_t first, int count) {
    for (int64_t k = 0; k < view.depth(); ++k) {
      const A* column = sums + k / kGroup * kBlockSums<A> + k % kGroup;
      A* target = weights + first * view.row_stride + view.columns[k];
      for (int r = 0; r < count; ++r) target[r * view.row_stride] = column[r * kGroup];
    }
    sums += correlation_size<A>(1, view.depth());
  });
}

#define MBAOPS_INSTANTIATE(A)                                                                  \
  template struct Filter<A>;                                                                   \
  template void multiply(const Filter<A>&, const Operand<A>&, A*, int64_t, bool, Prefetches&); \
  template int64_t correlation_size<A>(int64_t, int64_t);                                      \
  template void correlate(const A*, int64_t, int64_t, int64_t, const Operand<A>&, A*,          \
                          Prefetches&);                                                        \
  template void unpack_correlation(const A*, const WeightView&, A*);
MBAOPS_INSTANTIATE(float)
MBAOPS_INSTANTIATE(double)

}  // namespace mbaops::cpu::narrow
