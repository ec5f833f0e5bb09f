// The two halves of a matrix product on one thread: pack the right operand, then multiply by it.
// The GEMM, the dense convolutions, the MRB and attention differ only in what they feed these.
#pragma once

#include "core/gemm.h"
#include "core/hardware.h"
#include "cpu/common/epilogue.h"
#include "cpu/common/parallel.h"

namespace mbaops::cpu {

using Floats = Vec<float>;
constexpr int kFloats = kLanes<float>;
constexpr int kLineFloats = kCacheLineBytes / sizeof(float);

// A tile is the part of the output whose sums are in registers, of which they fill three quarters.
// A panel is a block of the right operand that is as wide as a tile.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanel = kTileVectors * kFloats;

// The height of the paired microkernel's tile, and the deepest product that it takes.
constexpr int kPairedRows = kVectorBytes == 64 ? 10 : 4;
constexpr int64_t kPairedDepth = 512;

// A packed block of this many floats stays in the L2 cache beside the operands that stream past.
// The narrow panels of the narrower instruction sets gain nothing from a large block.
inline int64_t packed_budget() {
  const int64_t half = cache_sizes().l2 / 2 / sizeof(float);
  return kVectorBytes == 64 ? half : std::min<int64_t>(half, 48 << 10);
}

constexpr int64_t packed_size(int64_t depth, int64_t cols) {
  return depth * round_up(cols, kPanel);
}

// Copies b (depth, cols) into consecutive panels (depth, kPanel), padding with zeros to a vector.
void pack(Matrix b, int64_t depth, int64_t cols, float* packed);

// What undoes the scaling that the paired microkernel needs, for one panel.
struct PanelScales {
  Floats unit[kTileVectors];    // what each column was divided by
  Floats excess[kTileVectors];  // each column's sum of b0 b1
  // A row of results that all lie below this has lost its digits to cancellation. It is NaN, which
  // no result reaches, where a column is out of range.
  float least[kTileVectors];
};

// A right operand that is ready to be multiplied by.
struct Panels {
  const float* data;
  int64_t depth = 0;                    // the rows from one panel to the next, if there are several
  const PanelScales* scales = nullptr;  // set only for the paired microkernel

  // The first row of the panel that starts at a column.
  const float* at(int64_t col) const { return data + col * depth; }
};

// The block (depth, cols) of b at (row, col), where `col` is a multiple of kPanel. It is read in
// place if b is packed already, and is otherwise packed into `buffer`.
inline Panels panels_of(const Weights& b, int64_t row, int64_t col, int64_t depth, int64_t cols,
                        float* buffer) {
  if (b.packed) return {b.packed + col * b.depth + row * kPanel, b.depth};
  pack(b.matrix.from(row, col), depth, cols, buffer);
  return {buffer, depth};
}

// A thread's room for a block of the right operand. A block that is deeper than kPairedDepth is
// always prepared for the plain microkernel.
class PanelBuffer {
 public:
  PanelBuffer(Arena& arena, int64_t depth, int64_t cols, Microkernel kernel = Microkernel::plain)
      : paired_(kernel == Microkernel::paired && depth <= kPairedDepth),
        data_(arena.take<float>(packed_size(depth, cols))),
        scales_(arena.take<PanelScales>(paired_ ? ceil_div(cols, kPanel) : 0)) {}

  // Does what panels_of does, and then scales the panels if they are for the paired microkernel.
  Panels load(const Weights& b, int64_t row, int64_t col, int64_t depth, int64_t cols) const;
  Panels load(Matrix b, int64_t depth, int64_t cols) const {
    return load({b, nullptr, depth}, 0, 0, depth, cols);
  }

 private:
  bool paired_;
  float* data_;
  PanelScales* scales_;
};

// The epilogue of a block of the output. The residual may be null, and has the output's strides.
struct BlockEpilogue {
  EpilogueView<float> channels;
  const float* residual = nullptr;

  bool is_identity() const { return !residual && channels.is_identity(); }

  // Applies it in place to the sums (rows, cols) at (row, col) of the block that starts at `out`.
  void apply(float* out, int64_t stride, int64_t row, int64_t col, int64_t rows,
             int64_t cols) const;
};

// Runs of kPanel floats that the caller will read next. `multiply` prefetches a few of them with
// each tile, so that the wait for memory hides behind arithmetic.
struct PrefetchRuns {
  const float* const* next;
  const float* const* end;
  int64_t per_tile;
};

// out (rows, cols) = epilogue(a b), where a is (rows, depth).
struct Product {
  int64_t rows, cols, depth;
  Matrix a;  // The paired microkernel needs its rows to be contiguous.
  Panels b;
  float* out;
  int64_t out_stride;
  bool accumulate = false;  // whether the sums start from what `out` holds
  BlockEpilogue epilogue = {};
};

void multiply(const Product& product, PrefetchRuns* ahead = nullptr);

// The paired microkernel's part of PanelBuffer::load and of multiply.
void scale_panel(const float* from, int64_t depth, int64_t cols, float* to, PanelScales& scales);
void multiply_paired(const Product& product);

// Fetches the outputs and residuals of a tile to the L1 cache.
MBAOPS_INLINE void prefetch_tile(const Product& p, int64_t row, int64_t col, int64_t rows) {
  for (int64_t r = 0, at = row * p.out_stride + col; r < rows; ++r, at += p.out_stride) {
    MBAOPS_UNROLL
    for (int c = 0; c < kPanel; c += kLineFloats) {
      if (col + c >= p.cols) break;
      __builtin_prefetch(p.out + at + c);
      if (p.epilogue.residual) __builtin_prefetch(p.epilogue.residual + at + c);
    }
  }
}

}  // namespace mbaops::cpu
