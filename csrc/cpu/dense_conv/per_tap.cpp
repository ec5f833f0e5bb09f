// The convolution of core/dense_conv.h, tap by tap: for each row of the output and each tap, a
// matrix product (pixels, in) x (in, out) over just the pixels whose source is not padding.
//
// At dilations near the map's size that takes fewer multiplies than Winograd's half-empty tiles. A
// task owns rows of the output and a part of the input channels. The FMA units limit the speed.
#include "cpu/dense_conv/taps.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

struct Plan : DenseConv, DenseConvForward {
  Plan(const DenseConv& problem, const DenseConvForward& data, Device& device)
      : DenseConv(problem),
        DenseConvForward(data),
        lines(batch * rows.out),
        sum(device, sum_parts(device, ceil_div(in_channels, 256), lines * cols.out * out_channels),
            lines * cols.out, out_channels, epilogue, residual, out),
        blocks(std::min<int64_t>(lines, device.threads() / sum.parts)) {}

  int64_t lines;
  SplitSum sum;
  int64_t blocks;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena) : p_(plan), taps_(arena, kSlice) {}

  void run(int64_t task) {
    const int64_t part = task / p_.blocks, block = task % p_.blocks;
    const int64_t top = p_.lines * block / p_.blocks, bottom = p_.lines * (block + 1) / p_.blocks;
    const int64_t begin = p_.sum.begin(part, p_.in_channels, kFloats);
    const int64_t end = p_.sum.begin(part + 1, p_.in_channels, kFloats);
    const int64_t slice = even_split(end - begin, kSlice, kFloats);
    const int64_t line_size = p_.cols.out * p_.out_channels;
    float* out = p_.sum.out(part);
    std::fill(out + top * line_size, out + bottom * line_size, 0.f);
    for (int64_t o = 0; o < p_.out_channels; o += kPanel) {
      const int64_t outs = std::min<int64_t>(kPanel, p_.out_channels - o);
      for (int64_t in = begin; in < end; in += slice) {
        const int64_t depth = std::min(slice, end - in);
        taps_.load(p_.filter, in, o, depth, outs);
        for (int64_t line = top; line < bottom; ++line) {
          add_taps(line, p_.x + in, depth, out + line * line_size + o, outs);
        }
      }
    }
    const int64_t first = top * p_.cols.out, last = bottom * p_.cols.out;
    for (int64_t pixel = first; p_.sum.parts == 1 && pixel < last; pixel += kTileRows) {
      p_.sum.epilogue().apply(out, p_.out_channels, pixel, 0,
                              std::min<int64_t>(kTileRows, last - pixel), p_.out_channels);
    }
  }

 private:
  static constexpr int64_t kSlice = 128;

  void add_taps(int64_t line, const float* x, int64_t depth, float* out, int64_t outs) const {
    const int64_t image = line / p_.rows.out;
    for (int i = 0; i < 3; ++i) {
      const int64_t y = p_.rows.source(line % p_.rows.out, i);
      if (y < 0 || y >= p_.rows.in) continue;
      // The middle tap goes first: it reads the whole row, which the others then find in the cache.
      for (int j : {1, 0, 2}) {
        const int64_t shift = p_.cols.source(0, j), left = std::max<int64_t>(0, -shift);
        const int64_t right = std::min(p_.cols.out, p_.cols.in - shift);
        if (left >= right) continue;
        const int64_t pixel = (image * p_.rows.in + y) * p_.cols.in + left + shift;
        multiply({right - left, outs, depth, Matrix{x + pixel * p_.in_channels, p_.in_channels, 1},
                  Panels{taps_.panels[i * 3 + j]}, out + left * p_.out_channels, p_.out_channels,
                  true});
      }
    }
  }

  const Plan& p_;
  TapPanels taps_;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::conv_per_tap(const DenseConv& problem, const DenseConvForward& data, Device& device) {
  using namespace cpu;
  const Plan p(problem, data, device);
  const int64_t work = 9 * p.lines * p.cols.out * p.in_channels * p.out_channels / kFloats;
  run_workers<Worker>(device, p, p.sum.parts * p.blocks, work);
  p.sum.finish(device);
}
