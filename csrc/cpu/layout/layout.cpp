// to[n, c, r] = from[n, r, c].
//
// A task owns a block of 64 x 64 values, and transposes it a square of vectors at a time. Memory
// bandwidth limits the speed; torch's own strided copy moves one value at a time.
#include "core/layout.h"

#include "cpu/common/parallel.h"
#include "cpu/common/transpose.h"

namespace mbaops::cpu {
namespace {

constexpr int64_t kBlock = 64;

void transpose_block(const Transposition& p, int64_t image, int64_t top, int64_t left) {
  transpose_matrix(p.from + (image * p.rows + top) * p.cols + left, p.cols,
                   std::min(kBlock, p.rows - top), std::min(kBlock, p.cols - left),
                   p.to + (image * p.cols + left) * p.rows + top, p.rows);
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
