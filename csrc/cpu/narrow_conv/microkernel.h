// The matrix products under every narrow convolution. Vectors run along the pixels of NCHW maps and
// weights are broadcast, so a width of 12, 25 or 28 channels wastes no lanes.
//
// Row k of the implicit input matrix is a channel seen through a tap: vector v of it lies at
// source + positions[v] + offsets[k]. Padding, dilation and stride are all in those two tables.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/narrow_conv/tasks.h"

namespace mbaops::cpu::narrow {

// A register tile is up to kMostRows channels by kGroup vectors: 24 of 32 registers, or 12 of 16.
constexpr int kGroup = kRegisters == 32 ? 4 : 2;
constexpr int kMostRows = 6;

// 0, step, 2 * step, ...
inline std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

// A matrix within a weight tensor: element (row, k) is at row * row_stride + columns[k].
struct WeightView {
  int64_t rows, row_stride;
  std::vector<int64_t> columns;

  int64_t depth() const { return std::ssize(columns); }
};

// A weight matrix in the order in which `multiply` reads it.
template <class A>
struct Filter {
  Filter(const A* weights, const WeightView& view);

  int64_t rows, depth;
  std::vector<A> packed;
};

enum class Terms { one, sum, difference };

// The rows [begin, end) of the implicit input matrix. With two terms, vector v is the sum or the
// difference of those at positions[v] and others[v].
template <class A>
struct Operand {
  const A* source;
  const int64_t *positions, *offsets;
  int64_t begin, end;
  Terms terms = Terms::one;
  const int64_t* others = positions;
};

// Hears of each block of rows just before and just after it is finished, so that its results can
// go to memory while the next block is computed.
struct RowSink {
  virtual void expect(int64_t first, int count) const = 0;
  virtual void take(int64_t first, int count) const = 0;
};

// out[row * stride + v * lanes ...] (+)= sum_k filter(row, k) * input(k, v), for kGroup vectors v.
template <class A>
void multiply(const Filter<A>& filter, const Operand<A>& input, A* out, int64_t stride,
              bool accumulate, Prefetches& prefetches, const RowSink* sink = nullptr);

// The sums of a weight gradient, in the order in which `correlate` writes them.
template <class A>
int64_t correlation_size(int64_t rows, int64_t depth);

// sums(row, k - begin) += sum over `count` vectors v of dense[row * stride + v * lanes ...] *
// input(k, v).
template <class A>
void correlate(const A* dense, int64_t rows, int64_t stride, int64_t count, const Operand<A>& input,
               A* sums, Prefetches& prefetches);

// Copies those sums to their places in a weight tensor.
template <class A>
void unpack_correlation(const A* sums, const WeightView& view, A* weights);

// Private sums for fixed slices of the tiles, so that a weight gradient has the same bits on any
// number of threads.
template <class A>
class SlicedSums {
 public:
  SlicedSums(Device& device, int64_t tiles, int64_t pixels, int64_t size)
      : tiles_(tiles), size_(round_up(size, kLanes<A>)) {
    // Clearing and adding a slice's sums costs about as much as 30 of its pixels.
    const int64_t most = std::min({tiles, pixels / 640, kMostValues / size_, kMostSlices});
    slices_ = std::bit_floor(static_cast<uint64_t>(std::max(most, std::min<int64_t>(tiles, 2))));
    data_ = device.scratch_array<A>(slices_ * size_);
  }

  // Calls body(tile, its slice's sums, workspace, prefetches) on every tile, and returns the total.
  template <class Body>
  const A* run(Device& device, int64_t work, int64_t bytes, const Body& body) {
    for_tasks(device, slices_, work, bytes, [&](int64_t slice, void* space, Prefetches& ahead) {
      A* sums = data_ + slice * size_;
      std::fill_n(sums, size_, A{});
      const int64_t first = tiles_ * slice / slices_, end = tiles_ * (slice + 1) / slices_;
      for (int64_t tile = first; tile < end; ++tile) body(tile, sums, space, ahead);
    });
    parallel(device, size_ / kLanes<A>, slices_ * size_, [&](int64_t begin, int64_t end) {
      for (int64_t slice = 1; slice < slices_; ++slice) {
        for (A* total = data_ + begin * kLanes<A>; total < data_ + end * kLanes<A>;
             total += kLanes<A>) {
          store(total, load(total) + load(total + slice * size_));
        }
      }
    });
    return data_;
  }

 private:
  static constexpr int64_t kMostSlices = 64, kMostValues = 1 << 22;
  int64_t tiles_, size_, slices_;
  A* data_;
};

}  // namespace mbaops::cpu::narrow
