#include "core/dense_conv.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

constexpr Layout kNhwc = Layout::nhwc;

// `geometry` is two paddings and two dilations.
Winograd problem_of(const Call& call, const Tensor& x, int64_t out_channels,
                    const Shape& geometry) {
  call.check(geometry.size() == 4, "the geometry is two paddings and two dilations");
  call.check(call.dtype() == DType::f32 && x.numel() > 0 && out_channels > 0,
             "the maps must be float32 and not empty");
  auto axis = [&](int64_t in, int64_t padding, int64_t dilation) {
    call.check(
        dilation > 0 && dilation <= INT32_MAX && padding >= INT32_MIN && padding <= INT32_MAX,
        "the padding or dilation is out of range");
    const int64_t out = in + 2 * (padding - dilation);
    call.check(out > 0, "the kernel is larger than the padded input");
    return ConvAxis{in, out, 3, 1, padding, dilation};
  };
  const auto [n, c, h, w] = call.nchw(x);
  return {n, c, out_channels, axis(h, geometry[0], geometry[2]), axis(w, geometry[1], geometry[3])};
}

FilterStrides strides_of(const Tensor& filter) {
  return {filter.stride(0), filter.stride(1), filter.stride(2), filter.stride(3)};
}

template <auto Kernel>
Tensor forward(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
               const std::optional<Tensor>& residual, const Shape& geometry, bool flip, bool relu) {
  Call call("dense_conv2d", x);
  const float* filter = strided_floats(call, weight, 4);
  const Winograd p = problem_of(call, x, weight.size(0), geometry);
  call.check(shape_of(weight) == Shape{p.out_channels, p.in_channels, 3, 3},
             "weight has the wrong shape");
  FilterStrides strides = strides_of(weight);
  if (flip) {
    filter += 2 * (strides.row + strides.col);
    strides = {strides.out, strides.in, -strides.row, -strides.col};
  }
  const Shape result{p.batch, p.out_channels, p.rows.out, p.cols.out};
  const GemmEnding epilogue{floats(call, "bias", bias, {p.out_channels}),
                            floats(call, "residual", residual, result, kNhwc), relu};
  Tensor out = call.output(result, kNhwc);
  Kernel(p, {floats(call, "x", x, shape_of(x), kNhwc), filter, strides, epilogue, floats_of(out)},
         call);
  return out;
}

constexpr auto& winograd_forward = forward<mbaops::winograd_forward>;
constexpr auto& direct_conv_forward = forward<mbaops::direct_conv_forward>;

Tensor winograd_weight_gradient(const Tensor& grad_out, const Tensor& x, const Shape& geometry,
                                bool channels_last) {
  Call call("dense_conv2d", x);
  const Winograd p = problem_of(call, x, std::get<1>(call.nchw(grad_out)), geometry);
  const Shape result{p.batch, p.out_channels, p.rows.out, p.cols.out};
  Tensor grad = call.output({p.out_channels, p.in_channels, 3, 3}, layout_of(channels_last));
  mbaops::winograd_weight_gradient(
      p,
      {floats(call, "the gradient", grad_out, result, kNhwc),
       floats(call, "x", x, shape_of(x), kNhwc), floats_of(grad), strides_of(grad)},
      call);
  return grad;
}

MBAOPS_KERNEL(winograd_forward);
MBAOPS_KERNEL(direct_conv_forward);
MBAOPS_KERNEL(winograd_weight_gradient);

}  // namespace
}  // namespace mbaops::bindings
