// The transforms of winograd.h. Nearly all the time goes to the products of
// narrow_conv/microkernel.h between them.
#include "cpu/esp_pyramid/winograd.h"

namespace mbaops::cpu::narrow {
namespace {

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

}  // namespace

RowPairs::RowPairs(const Rectangle& band, int64_t rate, int64_t lanes)
    : lower(rate * band.columns * lanes) {
  for (int64_t r = 0; r < band.rows; ++r) {
    if (r & rate) continue;
    for (int64_t v = 0; v < band.columns; ++v, ++count) {
      upper[count] = (r * band.columns + v) * lanes;
      for (int i = 0; i < 4; ++i) {
        const int64_t row = r + (i - 1) * rate;
        const bool inside = row >= band.first_row && row < band.end_row;
        inputs[i][count] = inside ? band.origin + row * band.pitch + v * lanes : band.outside;
      }
    }
    if (r + rate < band.rows) whole = count;
  }
  for (auto& positions : inputs) {
    for (int v = count; v % kGroup; ++v) positions[v] = positions[count - 1];
  }
}

template <class A>
RowPairFilter<A>::RowPairFilter(const A* weights, const KernelRows& view) {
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

#define MBAOPS_INSTANTIATE(A)                                                                      \
  template struct RowPairFilter<A>;                                                                \
  template void multiply_pairs(const RowPairFilter<A>&, const A*, const int64_t*, const RowPairs&, \
                               A*, int64_t, bool, A*, PrefetchQueue&);                             \
  template void correlate_pairs(const A*, int64_t, int64_t, const A*, const std::vector<int64_t>&, \
                                const RowPairs&, A*, A*, PrefetchQueue&);                          \
  template void unpack_pairs(const A*, const KernelRows&, A*);
MBAOPS_INSTANTIATE(float)
MBAOPS_INSTANTIATE(double)

}  // namespace mbaops::cpu::narrow
