#include "core/mrb.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

#ifdef MBAOPS_FOR_CPU

template <Microkernel M>
std::tuple<Tensor, Tensor> forward(
    const Tensor& x, const Tensor& w_expand, const Tensor& w_depthwise, const Tensor& w_project,
    const OptionalTensor& packed_expand, const OptionalTensor& packed_project,
    const OptionalTensor& residual, bool want_hidden, const EpilogueArguments& expand,
    const EpilogueArguments& depthwise, const EpilogueArguments& project) {
  constexpr Layout kNhwc = Layout::nhwc;
  Call call("mrb", x);
  const auto [n, in, h, w] = call.nchw(x);
  const int64_t wide = std::get<0>(call.nchw(w_expand));
  const int64_t narrow = std::get<0>(call.nchw(w_project));
  call.check(x.numel() > 0 && wide > 0 && narrow > 0, "x or a weight is empty");
  const Shape result{n, narrow, h, w};
  Tensor out = call.output(result, kNhwc);
  Tensor hidden = call.output_if(want_hidden, {n, wide, h, w}, kNhwc);
  MrbForward data{.x = call.input("x", x, {n, in, h, w}, kNhwc),
                  .w_expand = call.input("w_expand", w_expand, {wide, in, 1, 1}),
                  .w_depthwise = call.input("w_depthwise", w_depthwise, {wide, 1, 3, 3}),
                  .w_project = call.input("w_project", w_project, {narrow, wide, 1, 1}),
                  .expand = epilogue_of(call, expand, wide),
                  .depthwise = epilogue_of(call, depthwise, wide),
                  .project = epilogue_of(call, project, narrow),
                  .residual = call.input("residual", residual, result, kNhwc),
                  .out = data_of(out),
                  .hidden = data_of(hidden)};
  call.check(call.dtype() == DType::f32, "the fused kernel takes float32");
  data.packed_expand = packed_floats(call, packed_expand, {wide, in, 1, 1});
  data.packed_project = packed_floats(call, packed_project, {narrow, wide, 1, 1});
  mrb_forward({call.dtype(), n, h, w, in, wide, narrow, M}, data, call);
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
