#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

constexpr Layout kNhwc = Layout::nhwc;

DenseConv problem_of(const Call& call, const Tensor& x, int64_t out_channels, int64_t kernel,
                     const Shape& geometry, bool unfolds = false) {
  call.check(call.dtype() == DType::f32 && x.numel() > 0 && out_channels > 0,
             "the maps must be float32 and not empty");
  const auto [n, c, h, w] = call.nchw(x);
  const ConvAxis rows = conv_axis(call, geometry, 0, h, kernel, true);
  const ConvAxis cols = conv_axis(call, geometry, 1, w, kernel, true);
  call.check(kernel != 1 || (rows.padding == 0 && cols.padding == 0), "a 1x1 takes no padding");
  call.check(unfolds ? rows.dilation == 1 && cols.dilation == 1
                     : kernel != 3 || (rows.stride == 1 && cols.stride == 1),
             "this kernel does not take this stride or dilation");
  return {n, c, out_channels, rows, cols};
}

DenseFilter filter_of(Call& call, const Tensor& filter) {
  const float* data = strided_floats(call, filter, 4);
  const auto [out, in, height, width] = call.nchw(filter);
  const auto strides = filter.strides();
  return {out, in, height, width, strides[0], strides[1], strides[2], strides[3], data};
}

Tensor pack_weight(const Tensor& weight) {
  Call call("pack_weight", weight);
  const DenseFilter filter = filter_of(call, weight);
  Tensor packed = call.output({packed_weight_size(filter)});
  mbaops::pack_weight(filter, floats_of(packed), call);
  return packed;
}

template <auto Kernel, int Size>
Tensor convolve(const Tensor& x, const Tensor& weight, const OptionalTensor& packed,
                const Shape& geometry, bool flip, const OptionalTensor& residual,
                const EpilogueArguments& epilogue) {
  Call call("dense_conv2d", x);
  DenseFilter filter = filter_of(call, weight);
  const DenseConv p = problem_of(call, x, filter.out, Size, geometry, Kernel == conv_unfolded);
  call.check(filter.in == p.in_channels && filter.height == Size && filter.width == Size,
             "the filter has the wrong shape for this kernel");
  filter.packed = packed_floats(call, packed, filter);
  filter.flip = flip;
  const Shape result{p.batch, p.out_channels, p.rows.out, p.cols.out};
  Tensor out = call.output(result, kNhwc);
  Kernel(p,
         {floats(call, "x", x, shape_of(x), kNhwc), filter, epilogue_of(call, epilogue, filter.out),
          floats(call, "residual", residual, result, kNhwc), floats_of(out)},
         call);
  return out;
}

Tensor conv_winograd_weight_gradient(const Tensor& grad_out, const Tensor& x, const Shape& geometry,
                                     bool nhwc) {
  Call call("dense_conv2d", x);
  const DenseConv p = problem_of(call, x, std::get<1>(call.nchw(grad_out)), 3, geometry);
  const Shape result{p.batch, p.out_channels, p.rows.out, p.cols.out};
  Tensor grad = call.output({p.out_channels, p.in_channels, 3, 3}, layout_of(nhwc));
  mbaops::conv_winograd_weight_gradient(
      p,
      {floats(call, "the gradient", grad_out, result, kNhwc),
       floats(call, "x", x, shape_of(x), kNhwc), floats_of(grad), layout_of(nhwc)},
      call);
  return grad;
}

MBAOPS_KERNEL(pack_weight);
MBAOPS_VARIANT(conv_gemm, convolve<conv_gemm<Microkernel::plain>, 1>);
MBAOPS_VARIANT(conv_gemm_paired, convolve<conv_gemm<Microkernel::paired>, 1>);
MBAOPS_VARIANT(conv_winograd, convolve<conv_winograd, 3>);
MBAOPS_VARIANT(conv_unfolded, convolve<conv_unfolded, 3>);
MBAOPS_VARIANT(conv_per_tap, convolve<conv_per_tap, 3>);
MBAOPS_KERNEL(conv_winograd_weight_gradient);

}  // namespace
}  // namespace mbaops::bindings
