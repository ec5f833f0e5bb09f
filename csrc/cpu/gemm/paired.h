// A matrix product that runs a third of its work on the vector adders, for processors that have
// them beside their multipliers. It rests on Winograd's identity for inner products:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// The last two terms depend on one row or one column alone. Of every three steps along the depth,
// two are paired like this, so two FMAs and two additions do the work of three FMAs.
#pragma once

#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

// The height of a tile, and the deepest product.
constexpr int kPairedRows = 10;
constexpr int64_t kPairedDepth = 512;

// What undoes the scaling of one panel.
struct Balance {
  Floats unit[kTileVectors];    // each column was divided by this
  Floats excess[kTileVectors];  // its sum of b0 b1
  float least[kTileVectors];    // results that all lie below this have cancelled; NaN out of range
};

// Whether pairing beats the plain product on this processor, in blocks of at most kPairedDepth.
bool pairing_pays(int64_t rows, int64_t cols, int64_t depth);

// Scales packed panels in place for a product with so many rows, fills one Balance for each, and
// returns `balances` for the Product. Where pairing does not pay it only returns null.
const Balance* balance(float* packed, int64_t rows, int64_t cols, int64_t depth, Balance* balances);

// What `multiply` does with balanced panels. The rows of `a` must be contiguous.
void multiply_paired(const Product& product);

}  // namespace mbaops::cpu
