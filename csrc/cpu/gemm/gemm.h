// The two halves of a matrix product, for one thread: pack the right operand, then multiply by it.
// The GEMM, Winograd, MRB and attention kernels differ only in what they feed these.
#pragma once

#include "core/gemm.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

using Floats = Vec<float>;
constexpr int kFloats = kLanes<float>;
constexpr int kLine = 16;  // floats in a cache line

// A tile's sums fill three quarters of the registers; a row of the panel and one broadcast value
// take most of the rest.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanel = kTileVectors * kFloats;

// A packed block of this many floats stays in the L2 cache beside the operands that stream past.
constexpr int64_t kPackedFloats = kVectorBytes == 64 ? 128 << 10 : 48 << 10;

constexpr int64_t packed_size(int64_t depth, int64_t cols) {
  return depth * round_up(cols, kPanel);
}

// Copies b (depth, cols) into consecutive panels (depth, kPanel), padding with zeros to a vector.
void pack(Matrix b, int64_t depth, int64_t cols, float* packed);

// Addresses of runs of kPanel floats that the caller will read next. `multiply` prefetches a few of
// them with each tile, so that the wait for memory hides behind arithmetic.
struct Lookahead {
  const float* const* next;
  const float* const* end;
  int64_t per_tile;
};

struct Balance;

struct Product {
  int64_t rows, cols, depth;
  Matrix a;
  const float* packed;
  float* out;
  int64_t out_stride;
  bool accumulate = false;  // adds to what `out` holds
  GemmEnding epilogue = {};
  const Balance* balances = nullptr;  // see gemm_paired.h
};

void multiply(const Product& product, Lookahead* ahead = nullptr);

// Fetches the outputs and residuals of a tile to the L1 cache, and a share of `ahead` to the L2.
MBAOPS_INLINE void prefetch_for_tile(const Product& p, int64_t row, int64_t col, int64_t rows,
                                     Lookahead* ahead) {
  for (int64_t r = 0, at = row * p.out_stride + col; r < rows; ++r, at += p.out_stride) {
    MBAOPS_UNROLL
    for (int c = 0; c < kPanel; c += kLine) {
      if (col + c >= p.cols) break;
      __builtin_prefetch(p.out + at + c);
      if (p.epilogue.residual) __builtin_prefetch(p.epilogue.residual + at + c);
    }
  }
  for (int64_t i = 0; ahead && i < ahead->per_tile && ahead->next != ahead->end; ++i) {
    const float* run = *ahead->next++;
    MBAOPS_UNROLL
    for (int c = 0; c < kPanel; c += kLine) __builtin_prefetch(run + c, 0, 2);
  }
}

// The highest lane, in every lane.
template <int Step = kFloats / 2>
MBAOPS_INLINE Floats highest(Floats v) {
  v = max(v, shuffle(v, v, [](int i) { return i ^ Step; }));
  if constexpr (Step > 1) v = highest<Step / 2>(v);
  return v;
}

// Applies an epilogue to the finished sums (rows, cols).
void finish(float* out, int64_t rows, int64_t cols, int64_t stride, GemmEnding epilogue);

}  // namespace mbaops::cpu
