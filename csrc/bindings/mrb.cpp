#include "core/mrb.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

using Optional = std::optional<Tensor>;

std::tuple<Tensor, Tensor> mrb_forward(const Tensor& x, const Tensor& w_expand,
                                       const Optional& b_expand, const Tensor& w_depthwise,
                                       const Optional& b_depthwise, const Tensor& w_project,
                                       const Optional& b_project, const Optional& residual,
                                       bool want_hidden) {
  constexpr Layout kNhwc = Layout::nhwc;
  Call call("mrb", x);
  const auto [n, in, h, w] = call.nchw(x);
  const int64_t wide = std::get<0>(call.nchw(w_expand));
  const int64_t narrow = std::get<0>(call.nchw(w_project));
  call.check(x.numel() > 0 && wide > 0 && narrow > 0, "x or a weight is empty");
  const Shape result{n, narrow, h, w};
  Tensor out = call.output(result, kNhwc);
  Tensor hidden = call.output_if(want_hidden, {n, wide, h, w}, kNhwc);
  mbaops::mrb_forward(
      {call.dtype(), n, h, w, in, wide, narrow},
      {call.input("x", x, {n, in, h, w}, kNhwc), call.input("w_expand", w_expand, {wide, in, 1, 1}),
       call.input("b_expand", b_expand, {wide}),
       call.input("w_depthwise", w_depthwise, {wide, 1, 3, 3}),
       call.input("b_depthwise", b_depthwise, {wide}),
       call.input("w_project", w_project, {narrow, wide, 1, 1}),
       call.input("b_project", b_project, {narrow}),
       call.input("residual", residual, result, kNhwc), data_of(out), data_of(hidden)},
      call);
  return {out, hidden};
}

MBAOPS_KERNEL(mrb_forward);

}  // namespace
}  // namespace mbaops::bindings
