// A 3x3 convolution of few input channels, such as a network's first, as one matrix product.
//
// A task owns a row of the output. It copies the windows of a few pixels into the rows of a matrix
// that stays in the L1 cache, and multiplies that by the whole filter.
#include "core/dense_conv.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {
namespace {

constexpr int64_t kWindows = 8 * kTileRows;

// Copies the windows of `count` output pixels from (y, x) on. Whole vectors are copied where they
// lie inside the row, so each window needs room for one more vector.
void unfold(const DenseConv& p, const float* image, int64_t y, int64_t x, int64_t count,
            float* windows, int64_t pitch) {
  const int64_t run = 3 * p.in_channels, step = p.cols.stride * p.in_channels;
  for (int64_t i = 0; i < 3; ++i) {
    const int64_t row = p.rows.source(y, i), width = p.cols.in * p.in_channels;
    const int64_t end = row >= 0 && row < p.rows.in ? width : 0;
    const float* const from = image + row * width;
    float* to = windows + i * run;
    for (int64_t n = 0, at = p.cols.source(x, 0) * p.in_channels; n < count;
         ++n, at += step, to += pitch) {
      if (at >= 0 && at + round_up(run, kFloats) <= end) {
        for (int64_t k = 0; k < run; k += kFloats) store(to + k, in_register(load(from + at + k)));
      } else {
        for (int64_t k = 0; k < run; ++k) to[k] = at + k >= 0 && at + k < end ? from[at + k] : 0;
      }
    }
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::conv_unfolded(const DenseConv& p, const DenseConvForward& data, Device& device) {
  using namespace cpu;
  const int64_t in = p.in_channels, outs = p.out_channels, depth = 9 * in;
  const int64_t pitch = round_up(depth + kFloats, kFloats);
  float* const packed = device.scratch_array<float>(packed_size(depth, outs));
  for (int64_t col = 0; col < outs; col += kPanel) {
    for (int64_t tap = 0; tap < 9; ++tap) {
      pack(data.filter.tap(tap).matrix.from(0, col), in, std::min<int64_t>(kPanel, outs - col),
           packed + col * depth + tap * in * kPanel);
    }
  }
  const PreparedEpilogue<float> epilogue(data.epilogue, outs);
  const int64_t lines = p.batch * p.rows.out, width = p.cols.out;
  parallel(
      device, lines, lines * width * depth * ceil_div(outs, kFloats),
      [&](Arena& arena) { return arena.take<float>(kWindows * pitch); },
      [&](int64_t begin, int64_t end, float* windows) {
        for (int64_t line = begin; line < end; ++line) {
          const float* image = data.x + line / p.rows.out * p.rows.in * p.cols.in * in;
          for (int64_t x = 0, y = line % p.rows.out; x < width; x += kWindows) {
            const int64_t count = std::min(kWindows, width - x), at = (line * width + x) * outs;
            unfold(p, image, y, x, count, windows, pitch);
            multiply({count, outs, depth, Matrix{windows, pitch, 1}, Panels{packed, depth},
                      data.out + at, outs, false,
                      BlockEpilogue{epilogue, data.residual ? data.residual + at : nullptr}});
          }
        }
      });
}
