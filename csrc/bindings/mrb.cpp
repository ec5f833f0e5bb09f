#include "core/mrb.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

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
#ifdef MBAOPS_FOR_CPU
  call.check(call.dtype() == DType::f32, "the fused kernel takes float32");
  data.packed_expand = packed_floats(call, packed_expand, {wide, in, 1, 1});
  data.packed_project = packed_floats(call, packed_project, {narrow, wide, 1, 1});
#endif
  mrb_forward({call.dtype(), n, h, w, in, wide, narrow, M}, data, call);
  return {out, hidden};
}

MBAOPS_VARIANT(mrb_forward, forward<Microkernel::plain>);
#ifdef MBAOPS_FOR_CPU
MBAOPS_VARIANT(mrb_paired_forward, forward<Microkernel::paired>);
#endif

}  // namespace
}  // namespace mbaops::bindings
