// The register tiles of microkernel.h. Both run at the FMA units' rate: a step of 6 x 4 makes 24
// FMAs from 10 loads.
#include "cpu/narrow_conv/microkernel.h"

#include "core/hardware.h"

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

// A panel holds the inputs of some steps, and stays in the L1 cache beside the weights and results.
constexpr int64_t kMostPanelSteps = 112;

int64_t panel_steps() {
  return std::min(cache_sizes().l1 * 7 / 12 / (kGroup * kVectorBytes), kMostPanelSteps);
}

// A register tile reads kGroup input vectors in each step. The first block of rows gathers them,
// and leaves them in a panel, aligned and in order, for the other blocks.
template <class A>
struct Gathered {
  MBAOPS_INLINE Vec<A> operator()(int64_t step, int i) const {
    return load(vectors[i] + steps[step]);
  }

  const A* vectors[kGroup];
  const int64_t* steps;
};

template <class A>
struct FromPanel {
  MBAOPS_INLINE Vec<A> operator()(int64_t step, int i) const {
    return load(panel + step * stride + i * kLanes<A>);
  }

  const A* panel;
  int64_t stride = kGroup * kLanes<A>;
};

template <class A, class Input, int Vectors>
MBAOPS_INLINE void read_step(const Input& input, int64_t step, Vec<A> (&x)[Vectors],
                             Vec<A>* panel) {
  MBAOPS_UNROLL
  for (int i = 0; i < Vectors; ++i) x[i] = input(step, i);
  if constexpr (!std::is_same_v<Input, FromPanel<A>>) {
    MBAOPS_UNROLL
    for (int i = 0; i < kGroup; ++i) panel[step * kGroup + i] = x[i];
  }
}

// Calls f(std::integral_constant<int, rows>, the input that a block of rows reads).
template <class A, class F>
MBAOPS_INLINE void with_block(int rows, bool gathers, const Gathered<A>& at, const Vec<A>* panel,
                              const F& f) {
  with_count<kMostRows>(rows, [&](auto count) MBAOPS_LAMBDA {
    gathers ? f(count, at) : f(count, FromPanel<A>{reinterpret_cast<const A*>(panel)});
  });
}

template <class A, int Rows, int Vectors = kGroup, class Input>
__attribute__((noinline)) void multiply_block(const A* weights, const Input& given, int64_t steps,
                                              Vec<A>* panel, A* out, int64_t stride,
                                              bool accumulate, PrefetchQueue& prefetches) {
  constexpr int L = kLanes<A>;
  const Input input = given;  // The stores below cannot alias this copy.
  PrefetchQueue::Cursor ahead = prefetches.pending;
  Vec<A> sums[Rows][Vectors];
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[r][v] = accumulate ? load(out + r * stride + v * L) : Vec<A>{};
  }
  for (int64_t step = 0; step < steps; ++step, weights += Rows) {
    ahead.step();
    Vec<A> x[Vectors];
    read_step<A>(input, step, x, panel);
    MBAOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<A> weight = splat(weights[r]);
      MBAOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += weight * x[v];
    }
  }
  prefetches.pending.next = ahead.next;
  MBAOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MBAOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * stride + v * L, sums[r][v]);
  }
}

// A register tile's sums lie at row * kGroup + column in a block of this size.
template <class A>
constexpr int64_t kBlockSums = round_up(kMostRows * kGroup, kLanes<A>);

template <class A, int Rows, class Input>
__attribute__((noinline)) void correlate_block(const A* dense, int64_t stride, const Input& given,
                                               int64_t steps, Vec<A>* panel, A* out,
                                               PrefetchQueue& prefetches) {
  constexpr int L = kLanes<A>, kCount = Rows * kGroup;
  const Input input = given;
  PrefetchQueue::Cursor ahead = prefetches.pending;
  Vec<A> sums[kCount];
  MBAOPS_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = Vec<A>{};
  for (int64_t step = 0; step < steps; ++step, dense += L) {
    ahead.step();
    Vec<A> x[kGroup];
    read_step<A>(input, step, x, panel);
    MBAOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<A> y = in_register(load(dense + r * stride));
      MBAOPS_UNROLL
      for (int j = 0; j < kGroup; ++j) sums[r * kGroup + j] += y * x[j];
    }
  }
  prefetches.pending.next = ahead.next;
  [&]<int... I>(std::integer_sequence<int, I...>) MBAOPS_LAMBDA {
    (store(out + I * L, load(out + I * L) + lane_sums<I * L, L, kCount>(sums)), ...);
  }(std::make_integer_sequence<int, ceil_div(kCount, L)>{});
}

}  // namespace

template <class A>
PackedWeights<A>::PackedWeights(const A* weights, const WeightView& view)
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
void multiply(const PackedWeights<A>& filter, const ImplicitMatrix<A>& input, A* out,
              int64_t stride, bool accumulate, PrefetchQueue& prefetches, const RowSink* sink) {
  Vec<A> panel[kMostPanelSteps * kGroup];
  Gathered<A> at;
  for (int v = 0; v < kGroup; ++v) at.vectors[v] = input.source + input.positions[v];
  const int64_t depth = input.end - input.begin, most = panel_steps();
  const int64_t piece = depth <= most ? depth : even_split(depth, most);
  int64_t k = input.begin;
  do {
    const int64_t steps = std::min(piece, input.end - k);
    const bool finishes = sink && k + steps == input.end;
    at.steps = input.offsets + k;
    for_row_blocks(filter.rows, [&](int64_t first, int count) MBAOPS_LAMBDA {
      const A* weights = filter.packed.data() + first * filter.depth + k * count;
      if (finishes) sink->prefetch(first, count);
      with_block<A>(count, first == 0, at, panel, [&](auto rows, const auto& from) MBAOPS_LAMBDA {
        multiply_block<A, rows()>(weights, from, steps, panel, out + first * stride, stride,
                                  accumulate, prefetches);
      });
      if (finishes) sink->write(first, count);
    });
    accumulate = true;
  } while ((k += piece) < input.end);
}

template <int Vectors, class A>
void multiply_rows(const A* packed, int64_t rows, int64_t depth, const A* input, A* out,
                   int64_t stride, bool accumulate, PrefetchQueue& prefetches) {
  const FromPanel<A> from{input, stride};
  for_row_blocks(rows, [&](int64_t first, int count) MBAOPS_LAMBDA {
    with_count<kMostRows>(count, [&](auto block) MBAOPS_LAMBDA {
      multiply_block<A, block(), Vectors>(packed + first * depth, from, depth, nullptr,
                                          out + first * stride, stride, accumulate, prefetches);
    });
  });
}

template <class A>
int64_t correlation_size(int64_t rows, int64_t depth) {
  return ceil_div(rows, kMostRows) * ceil_div(depth, kGroup) * kBlockSums<A>;
}

template <class A>
void correlate(const A* dense, int64_t rows, int64_t stride, int64_t count,
               const ImplicitMatrix<A>& input, A* sums, PrefetchQueue& prefetches) {
  Vec<A> panel[kMostPanelSteps * kGroup];
  Gathered<A> at;
  // A piece of `dense` stays in the L1 cache beside the panel, unless that makes pieces so short
  // that the lane sums at the end of each outweigh the gain.
  constexpr int64_t kLeastSteps = 20;
  const int64_t cached = cache_sizes().l1 * 35 / 48 / (kVectorBytes * (rows + kGroup));
  const bool fits = cached >= kLeastSteps;
  const int64_t most = fits ? std::min(cached, panel_steps()) : panel_steps();
  const int64_t piece = count <= most ? count : even_split(count, most);
  const int64_t block_size = correlation_size<A>(1, input.end - input.begin);
  for (int64_t v = 0; v < count; v += piece) {
    at.steps = input.positions + v;
    for (int64_t k = input.begin; k < input.end; k += kGroup) {
      for (int j = 0; j < kGroup; ++j) {
        at.vectors[j] = input.source + input.offsets[std::min(k + j, input.end - 1)];
      }
      A* out = sums + (k - input.begin) / kGroup * kBlockSums<A>;
      for_row_blocks(rows, [&](int64_t first, int block_rows) MBAOPS_LAMBDA {
        with_block<A>(
            block_rows, first == 0, at, panel, [&](auto block, const auto& from) MBAOPS_LAMBDA {
              correlate_block<A, block()>(dense + first * stride + v * kLanes<A>, stride, from,
                                          std::min(piece, count - v), panel, out, prefetches);
            });
        out += block_size;
      });
    }
  }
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
  template struct PackedWeights<A>;                                                            \
  template void multiply(const PackedWeights<A>&, const ImplicitMatrix<A>&, A*, int64_t, bool, \
                         PrefetchQueue&, const RowSink*);                                      \
  template void multiply_rows<kGroup>(const A*, int64_t, int64_t, const A*, A*, int64_t, bool, \
                                      PrefetchQueue&);                                         \
  template int64_t correlation_size<A>(int64_t, int64_t);                                      \
  template void correlate(const A*, int64_t, int64_t, int64_t, const ImplicitMatrix<A>&, A*,   \
                          PrefetchQueue&);                                                     \
  template void unpack_correlation(const A*, const WeightView&, A*);
MBAOPS_INSTANTIATE(float)
MBAOPS_INSTANTIATE(double)
#if defined(__AVX512F__)
template void multiply_rows<kSmallGroup>(const float*, int64_t, int64_t, const float*, float*,
                                         int64_t, bool, PrefetchQueue&);
#endif

}  // namespace mbaops::cpu::narrow
