#include "core/upsample.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

Upsample problem_of(Call& call, const Tensor& logits, int64_t height, int64_t width, bool nhwc) {
  const auto [n, c, h, w] = call.nchw(logits);
  call.check(logits.numel() > 0 && height > 0 && width > 0, "the logits or the size are empty");
  return {call.dtype(), layout_of(nhwc), n, c, {h, height}, {w, width}};
}

std::tuple<Tensor, Tensor> upsample_cross_entropy(const Tensor& logits, const Tensor& target,
                                                  const std::optional<Tensor>& weight,
                                                  int64_t ignore_index, bool nhwc,
                                                  bool want_gradient) {
  Call call("upsample_cross_entropy", logits);
  call.check(target.dim() == 3, "target must have three dimensions");
  const Upsample p = problem_of(call, logits, target.size(1), target.size(2), nhwc);
  const DType sums_dtype = accumulator(p.dtype);
  Tensor totals = call.output({3}, Layout::nchw, sums_dtype);
  Tensor grad_sum = call.output_if(want_gradient, shape_of(logits), p.layout, sums_dtype);
  mbaops::upsample_cross_entropy(
      p,
      {call.input("logits", logits, shape_of(logits), p.layout),
       call.labels("target", target, {p.batch, p.rows.out, p.cols.out}),
       call.input("weight", weight, {p.classes}, Layout::nchw, sums_dtype), ignore_index,
       data_of(totals), data_of(grad_sum)},
      call);
  return {totals, grad_sum};
}

Tensor upsample_argmax(const Tensor& logits, int64_t height, int64_t width, bool nhwc) {
  Call call("upsample_argmax", logits);
  const Upsample p = problem_of(call, logits, height, width, nhwc);
  Tensor out = call.output_labels({p.batch, height, width});
  mbaops::upsample_argmax(p, call.input("logits", logits, shape_of(logits), p.layout),
                          static_cast<int64_t*>(data_of(out)), call);
  return out;
}

MBAOPS_KERNEL(upsample_cross_entropy);
MBAOPS_KERNEL(upsample_argmax);

}  // namespace
}  // namespace mbaops::bindings
