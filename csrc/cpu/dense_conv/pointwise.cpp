// The 1x1 convolution of core/dense_conv.h as one matrix product, (pixels, in) x (in, out), and the
// packing of filters. At a stride above 1, the pixels that are read are first copied together.
#include <vector>

#include "core/dense_conv.h"
#include "cpu/gemm/blocks.h"

namespace mbaops {

Weights DenseFilter::tap(int64_t index) const {
  if (flip) index = height * width - 1 - index;
  return {{data + index / width * row_stride + index % width * col_stride, in_stride, out_stride},
          packed ? packed + index * cpu::packed_size(in, out) : nullptr,
          in};
}

// The panels of each tap follow those of the tap before. A few unused floats at the end make the
// size differ between instruction sets whose panels differ in width.
int64_t packed_weight_size(const DenseFilter& f) {
  return f.height * f.width * cpu::packed_size(f.in, f.out) + cpu::kPanel / 8;
}

void pack_weight(const DenseFilter& f, float* packed, Device& device) {
  std::vector<Matrix> taps;
  for (int64_t i = 0; i < f.height * f.width; ++i) taps.push_back(f.tap(i).matrix);
  cpu::pack_together(taps, f.in, f.out, packed, device);
  std::fill(packed + taps.size() * cpu::packed_size(f.in, f.out), packed + packed_weight_size(f),
            0.f);
}

template <Microkernel M>
void conv_gemm(const DenseConv& p, const DenseConvForward& data, Device& device) {
  const int64_t lines = p.batch * p.rows.out, pixels = lines * p.cols.out, depth = p.in_channels;
  const float* x = data.x;
  if (p.rows.stride > 1 || p.cols.stride > 1) {
    float* copy = device.scratch_array<float>(pixels * depth);
    cpu::parallel(device, lines, pixels * depth, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const int64_t y = line / p.rows.out * p.rows.in + line % p.rows.out * p.rows.stride;
        for (int64_t i = 0; i < p.cols.out; ++i) {
          cpu::convert(data.x + (y * p.cols.in + i * p.cols.stride) * depth,
                       copy + (line * p.cols.out + i) * depth, depth);
        }
      }
    });
    x = copy;
  }
  gemm({M, pixels, p.out_channels, depth, Matrix{x, depth, 1}, data.filter.tap(0), data.epilogue,
        data.residual, data.out},
       device);
}

template void conv_gemm<Microkernel::plain>(const DenseConv&, const DenseConvForward&, Device&);
template void conv_gemm<Microkernel::paired>(const DenseConv&, const DenseConvForward&, Device&);

}  // namespace mbaops
