// The convolution of core/dense_conv.h, tap by tap: for each row of the output and each tap, a
// matrix product (pixels, in) x (in, out) over just the pixels whose source is not padding.
//
// At dilations near the map's size that takes fewer multiplies than Winograd's half-empty tiles. A
// task owns whole rows of the output (see gemm/blocks.h). The FMA units limit the speed.
#include "cpu/dense_conv/taps.h"
#include "cpu/gemm/blocks.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

struct Plan : DenseConv, DenseConvForward {
  Plan(const DenseConv& problem, const DenseConvForward& data, Device& device)
      : DenseConv(problem),
        DenseConvForward(data),
        pixels(batch * rows.out * cols.out),
        work(9 * pixels * in_channels * out_channels / kFloats),
        blocks(Splitting{.rows = pixels,
                         .cols = out_channels,
                         .depth = in_channels,
                         .row_step = cols.out,
                         .most_rows = pixels,
                         .most_cols = out_channels,
                         .left = 0,
                         .right = filter.packed ? kInPlace : 1,
                         .out = 1. / 9,
                         .out_floats = pixels * out_channels,
                         .products = 9}
                   .blocks(threads_for(work, device), device)),
        sum(device, blocks.depth.count, pixels, out_channels, epilogue, residual, out) {}

  int64_t pixels, work;
  Blocks blocks;
  SplitSum sum;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena) : p_(plan), taps_(arena, p_.filter.packed ? 0 : kSlice) {}

  void run(int64_t task) {
    const Block own = p_.blocks.at(task);
    const int64_t width = p_.cols.out, stride = p_.out_channels, last = own.row + own.rows;
    const int64_t slice = even_split(own.depth, kSlice, kFloats), end = own.k + own.depth;
    float* out = p_.sum.out(own.part) + own.col;
    for (int64_t pixel = own.row; pixel < last; ++pixel) {
      std::fill_n(out + pixel * stride, own.cols, 0.f);
    }
    for (int64_t o = 0; o < own.cols; o += kPanel) {
      const int64_t outs = std::min<int64_t>(kPanel, own.cols - o);
      for (int64_t in = own.k; in < end; in += slice) {
        const int64_t depth = std::min(slice, end - in);
        taps_.load(p_.filter, in, own.col + o, depth, outs);
        for (int64_t pixel = own.row; pixel < last; pixel += width) {
          add_taps(pixel / width, p_.x + in, depth, out + pixel * stride + o, outs);
        }
      }
    }
    const BlockEpilogue epilogue = p_.sum.epilogue(0, own.col);
    for (int64_t pixel = own.row; !epilogue.is_identity() && pixel < last; pixel += kTileRows) {
      epilogue.apply(out, stride, pixel, 0, std::min<int64_t>(kTileRows, last - pixel), own.cols);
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
  run_workers<Worker>(device, p, p.blocks.tasks(), p.work);
  p.sum.finish(device);
}
