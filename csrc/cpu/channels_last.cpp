// to[n, c, r] = from[n, r, c].
//
// A task owns a block of 64 x 64 values, and transposes it a square of vectors at a time. Memory
// bandwidth limits the speed; torch's own strided copy moves one value at a time.
#include "core/channels_last.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace mbaops::cpu {
namespace {

constexpr int kSide = kLanes<float>;
constexpr int64_t kBlock = 64;

MBAOPS_INLINE void transpose_square(const Transposition& p, const float* from, float* to,
                                    int64_t rows, int64_t cols) {
  const int64_t from_stride = p.cols, to_stride = p.rows;
  Vec<float> square[kSide];
  MBAOPS_UNROLL
  for (int r = 0; r < kSide; ++r) {
    square[r] = r < rows ? load(from + r * from_stride, cols) : Vec<float>{};
  }
  transpose(square);
  MBAOPS_UNROLL
  for (int c = 0; c < kSide; ++c) {
    if (c < cols) store(to + c * to_stride, square[c], rows);
  }
}

void transpose_block(const Transposition& p, int64_t image, int64_t top, int64_t left) {
  for (int64_t c = left; c < std::min(left + kBlock, p.cols); c += kSide) {
    for (int64_t r = top; r < std::min(top + kBlock, p.rows); r += kSide) {
      const float* from = p.from + (image * p.rows + r) * p.cols + c;
      float* to = p.to + (image * p.cols + c) * p.rows + r;
      if (r + kSide <= p.rows && c + kSide <= p.cols) {
        transpose_square(p, from, to, kSide, kSide);
      } else {
        transpose_square(p, from, to, p.rows - r, p.cols - c);
      }
    }
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::transpose_images(const Transposition& p, Device& device) {
  const int64_t down = ceil_div(p.rows, cpu::kBlock), across = ceil_div(p.cols, cpu::kBlock);
  cpu::parallel(device, p.batch * down * across, p.batch * p.rows * p.cols,
                [&](int64_t begin, int64_t end) {
                  for (int64_t task = begin; task < end; ++task) {
                    cpu::transpose_block(p, task / down / across, task % down * cpu::kBlock,
                                         task / down % across * cpu::kBlock);
                  }
                });
}
