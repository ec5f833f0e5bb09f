#include "core/mrb.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

#ifdef MBAOPS_FOR_CPU

// The matrix (in, out) of a 1x1 convolution, which may be absent.
Weights pointwise(Call& call, const char* name, const OptionalTensor& weight,
                  const OptionalTensor& packed, int64_t out, int64_t in) {
  if (!weight) return {};
  call.check(out > 0, "a weight is empty");
  return {{floats(call, name, weight, {out, in, 1, 1}), 1, in},
          packed_floats(call, packed, {out, in, 1, 1}),
          in};
}

// An axis of the depthwise filter, with `extra` more padding after the map than before it.
ConvAxis filter_axis(Call& call, const Shape& geometry, int index, int64_t in, int64_t kernel,
                     int64_t extra) {
  call.check(extra >= 0 && extra <= INT32_MAX, "the extra padding is out of range");
  ConvAxis axis = conv_axis(call, geometry, index, in + extra, kernel);
  axis.in = in;
  call.check((kernel == 3 || kernel == 5) && axis.padding + extra <= kernel / 2 * axis.dilation &&
                 (axis.stride == 1 || (axis.stride == 2 && axis.dilation == 1)),
             "the kernel does not take this filter");
  return axis;
}

template <Microkernel M>
std::tuple<Tensor, Tensor> forward(
    const Tensor& x, const OptionalTensor& w_expand, const Tensor& w_depthwise,
    const Tensor& w_project, const Shape& geometry, int64_t bottom, int64_t right, bool want_hidden,
    const OptionalTensor& residual, const OptionalTensor& packed_expand,
    const OptionalTensor& packed_project, const EpilogueArguments& expand,
    const EpilogueArguments& depthwise, const EpilogueArguments& project,
    const OptionalTensor& w_squeeze, const OptionalTensor& packed_squeeze,
    const OptionalTensor& b_squeeze, int64_t squeeze_activation, const OptionalTensor& w_excite,
    const OptionalTensor& packed_excite, const OptionalTensor& b_excite, bool hard_gate) {
  constexpr Layout kNhwc = Layout::nhwc;
  Call call("mrb", x);
  const auto [n, in, h, w] = call.nchw(x);
  const auto [wide, one, taps_h, taps_w] = call.nchw(w_depthwise);
  const int64_t narrow = std::get<0>(call.nchw(w_project));
  const int64_t squeezed = w_squeeze ? std::get<0>(call.nchw(*w_squeeze)) : 0;
  call.check(x.numel() > 0 && call.dtype() == DType::f32, "x must be float32 and not empty");
  call.check((w_expand || wide == in) && !w_squeeze == !w_excite, "a weight is missing");
  const ConvAxis rows = filter_axis(call, geometry, 0, h, taps_h, bottom);
  const ConvAxis cols = filter_axis(call, geometry, 1, w, taps_w, right);
  call.check(!want_hidden || (w_expand && geometry == Shape{1, 1, taps_h / 2, taps_w / 2, 1, 1}),
             "only a block that expands and keeps the size can save its hidden map");
  const Shape result{n, narrow, rows.out, cols.out};
  Tensor out = call.output(result, kNhwc);
  Tensor hidden = call.output_if(want_hidden, {n, wide, h, w}, kNhwc);
  const Gate gate{
      pointwise(call, "w_squeeze", w_squeeze, packed_squeeze, squeezed, wide),
      pointwise(call, "w_excite", w_excite, packed_excite, wide, squeezed),
      epilogue_of(call, {.bias = b_squeeze, .activation = squeeze_activation}, squeezed),
      parameter(call, "b_excite", b_excite, {wide}), hard_gate};
  mrb_forward(
      {call.dtype(), n, h, w, in, wide, narrow, M},
      {floats(call, "x", x, {n, in, h, w}, kNhwc), rows, cols,
       pointwise(call, "w_expand", w_expand, packed_expand, wide, in),
       floats(call, "w_depthwise", w_depthwise, {wide, 1, taps_h, taps_w}),
       pointwise(call, "w_project", w_project, packed_project, narrow, wide),
       epilogue_of(call, expand, wide), epilogue_of(call, depthwise, wide),
       epilogue_of(call, project, narrow), gate, floats(call, "residual", residual, result, kNhwc),
       floats_of(out), floats_of(hidden)},
      call);
  return {out, hidden};
}

MBAOPS_VARIANT(mrb_forward, forward<Microkernel::plain>);
MBAOPS_VARIANT(mrb_paired_forward, forward<Microkernel::paired>);

#else

// `nhwc` is the output's layout. x and the residual are read in whichever they have.
Tensor mrb_mma_forward(const Tensor& x, const OptionalTensor& w_expand,
                       const OptionalTensor& b_expand, const Tensor& w_depthwise,
                       const OptionalTensor& b_depthwise, const Tensor& w_project,
                       const OptionalTensor& b_project, const OptionalTensor& residual, bool nhwc,
                       const OptionalTensor& ln_weight, const OptionalTensor& ln_bias,
                       double ln_eps, const EpilogueArguments& shortcut) {
  Call call("mrb", x);
  const auto [n, in, h, w] = call.nchw(x);
  const int64_t wide = w_expand ? std::get<0>(call.nchw(*w_expand)) : in;
  const int64_t narrow = std::get<0>(call.nchw(w_project));
  call.check(x.numel() > 0 && wide > 0 && narrow > 0, "x or a weight is empty");
  call.check(w_expand || !ln_weight, "a LayerNorm needs w_expand");
  call.check(shortcut.activation == static_cast<int64_t>(Activation::relu) ||
                 !(shortcut.activation || shortcut.mean || shortcut.weight || shortcut.bias),
             "the shortcut must end in a ReLU, or be empty");
  const Shape result{n, narrow, h, w};
  Tensor out = call.output(result, layout_of(nhwc));
  const Layout of_x = layout_of(!w_expand || !x.is_contiguous());
  const Layout of_residual = layout_of(!residual || !residual->is_contiguous());
  mbaops::mrb_mma_forward(
      {call.dtype(), n, h, w, in, wide, narrow, Microkernel::plain},
      {call.input("x", x, {n, in, h, w}, of_x), call.input("w_expand", w_expand, {wide, in, 1, 1}),
       call.input("w_depthwise", w_depthwise, {wide, 1, 3, 3}),
       call.input("w_project", w_project, {narrow, wide, 1, 1}),
       call.input("b_expand", b_expand, {wide}), call.input("b_depthwise", b_depthwise, {wide}),
       parameter(call, "b_project", b_project, {narrow}),
       parameter(call, "ln_weight", ln_weight, {in}), parameter(call, "ln_bias", ln_bias, {in}),
       static_cast<float>(ln_eps), call.input("residual", residual, result, of_residual),
       epilogue_of(call, shortcut, narrow), data_of(out), of_x, of_residual, layout_of(nhwc)},
      call);
  return out;
}

MBAOPS_KERNEL(mrb_mma_forward);

#endif

}  // namespace
}  // namespace mbaops::bindings
