// The matrix products under every narrow convolution. Vectors run along the pixels of NCHW maps and
// weights are broadcast, so a width of 12, 25 or 28 channels wastes no lanes.
//
// Row k of the implicit input matrix is a channel seen through a tap: vector v of it lies at source
// + positions[v] + offsets[k]. Padding, dilation and stride are all in those two tables.
#pragma once

#include "cpu/common/epilogue.h"
#include "cpu/narrow_conv/tasks.h"

namespace mbaops::cpu::narrow {

// A register tile is up to kMostRows channels by kGroup vectors: 24 of 32 registers, or 12 of 16.
constexpr int kGroup = kRegisters == 32 ? 4 : 2;
// The fewest vectors that keep the FMA units busy.
constexpr int kSmallGroup = kVectorBytes == 64 ? 2 : kGroup;
constexpr int kMostRows = 6;

// Returns 0, step, 2 * step, and so on.
inline std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

// A weight tensor in the type A. One that has this type is read in place.
template <class A>
class Weights {
 public:
  Weights(Parameter given, int64_t count) : given_(static_cast<const A*>(given.data)) {
    if (bytes_of(given.dtype) != sizeof(A)) copy_ = upcast<A>(given, count);
  }

  const A* data() const { return copy_.empty() ? given_ : copy_.data(); }

 private:
  const A* given_;
  std::vector<A> copy_;
};

// A matrix within a weight tensor: element (row, k) is at row * row_stride + columns[k].
struct WeightView {
  int64_t rows, row_stride;
  std::vector<int64_t> columns;

  int64_t depth() const { return std::ssize(columns); }
};

// A weight matrix in the order in which `multiply` reads it.
template <class A>
struct PackedWeights {
  PackedWeights(const A* weights, const WeightView& view);

  int64_t rows, depth;
  std::vector<A> packed;
};

// The rows [begin, end) of the implicit input matrix.
template <class A>
struct ImplicitMatrix {
  const A* source;
  const int64_t *positions, *offsets;
  int64_t begin, end;
};

// Receives the results of a product, one block of rows at a time, so that a block can go to memory
// while the next is computed. `prefetch` is called before a block's last steps, and `write` after
// them.
struct RowSink {
  virtual void prefetch(int64_t first, int count) const = 0;
  virtual void write(int64_t first, int count) const = 0;
};

// Computes, for kGroup vectors v, and adding to `out` if `accumulate`:
//   out[row * stride + v * lanes ...] = sum_k filter(row, k) * input(k, v)
template <class A>
void multiply(const PackedWeights<A>& filter, const ImplicitMatrix<A>& input, A* out,
              int64_t stride, bool accumulate, PrefetchQueue& prefetches,
              const RowSink* sink = nullptr);

// The same for a `PackedWeights::packed` array of this size, and an input whose rows hold their
// vectors in order and lie `stride` apart, as those of `out` do. `Vectors` is kGroup or
// kSmallGroup.
template <int Vectors, class A>
void multiply_rows(const A* packed, int64_t rows, int64_t depth, const A* input, A* out,
                   int64_t stride, bool accumulate, PrefetchQueue& prefetches);

// Returns the size of the array of sums that `correlate` adds to.
template <class A>
int64_t correlation_size(int64_t rows, int64_t depth);

// Adds to a weight gradient, over `count` vectors v and over their lanes:
//   sums(row, k - begin) += sum_v dense[row * stride + v * lanes ...] * input(k, v)
template <class A>
void correlate(const A* dense, int64_t rows, int64_t stride, int64_t count,
               const ImplicitMatrix<A>& input, A* sums, PrefetchQueue& prefetches);

// Copies those sums to their places in a weight tensor.
template <class A>
void unpack_correlation(const A* sums, const WeightView& view, A* weights);

}  // namespace mbaops::cpu::narrow
