#include "core/upsample.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

Upsample problem_of(Call& call, const Tensor& logits, int64_t height, int64_t width,
                    bool align_corners, bool nhwc) {
  const auto [n, c, h, w] = call.nchw(logits);
  call.check(logits.numel() > 0 && height > 0 && width > 0, "the logits or the size are empty");
  return {
      call.dtype(), layout_of(nhwc), n, c, {h, height, align_corners}, {w, width, align_corners}};
}

// A call of an op on logits and their labels.
struct Labelled {
  Labelled(const char* op, const Tensor& logits, const Tensor& target, int64_t ignore_index,
           bool align_corners, bool nhwc, bool want_gradient)
      : call(op, logits), wide(accumulator(call.dtype())) {
    call.check(target.dim() == 3, "target must have three dimensions");
    problem = problem_of(call, logits, target.size(1), target.size(2), align_corners, nhwc);
    pixels = {problem.batch, problem.rows.out, problem.cols.out};
    grad_sum = call.output_if(want_gradient, shape_of(logits), problem.layout, wide);
    data = {call.input("logits", logits, shape_of(logits), problem.layout),
            call.labels("target", target, pixels), ignore_index, nullptr, data_of(*grad_sum)};
  }

  const void* input(const char* name, const OptionalTensor& tensor, const Shape& shape) {
    return call.input(name, tensor, shape, Layout::nchw, wide);
  }
  Tensor output(const Shape& shape) { return call.output(shape, Layout::nchw, wide); }

  Call call;
  DType wide;
  Upsample problem;
  Shape pixels;
  OptionalTensor grad_sum;
  LabelledLogits data;
};

std::tuple<Tensor, Tensor, Tensor> upsample_cross_entropy(
    const Tensor& logits, const Tensor& target, const OptionalTensor& weight,
    const OptionalTensor& pixel_factors, int64_t ignore_index, int64_t reduction_index,
    double smoothing, bool align_corners, bool nhwc, bool want_gradient) {
  Labelled op("upsample_cross_entropy", logits, target, ignore_index, align_corners, nhwc,
              want_gradient);
  op.call.check(reduction_index >= 0 && reduction_index < 3, "there is no such reduction");
  const auto reduction = static_cast<Reduction>(reduction_index);
  op.data.weight = op.input("weight", weight, {op.problem.classes});
  Tensor loss = op.output(reduction == Reduction::none ? op.pixels : Shape{});
  Tensor totals = op.output({2});
  mbaops::upsample_cross_entropy(
      op.problem,
      {op.data, reduction, smoothing, op.input("pixel_factors", pixel_factors, op.pixels),
       data_of(loss), data_of(totals)},
      op.call);
  return {loss, totals, *op.grad_sum};
}

Tensor upsample_argmax(const Tensor& logits, int64_t height, int64_t width, bool align_corners,
                       bool nhwc) {
  Call call("upsample_argmax", logits);
  const Upsample p = problem_of(call, logits, height, width, align_corners, nhwc);
  Tensor out = call.output_labels({p.batch, height, width});
  mbaops::upsample_argmax(p, call.input("logits", logits, shape_of(logits), p.layout),
                          static_cast<int64_t*>(data_of(out)), call);
  return out;
}

std::tuple<Tensor, Tensor> upsample_class_sums(const Tensor& logits, const Tensor& target,
                                               int64_t ignore_index, bool align_corners,
                                               bool nhwc) {
  Labelled op("upsample_class_sums", logits, target, ignore_index, align_corners, nhwc, false);
  Tensor sums = op.output({3, op.problem.classes}), totals = op.output({2});
  mbaops::upsample_class_sums(op.problem, op.data, data_of(sums), data_of(totals), op.call);
  return {sums, totals};
}

Tensor upsample_class_sums_backward(const Tensor& logits, const Tensor& target, const Tensor& grad,
                                    int64_t ignore_index, bool align_corners, bool nhwc) {
  Labelled op("upsample_class_sums_backward", logits, target, ignore_index, align_corners, nhwc,
              true);
  mbaops::upsample_class_sums_backward(op.problem, op.data,
                                       op.input("grad", grad, {3, op.problem.classes}), op.call);
  return *op.grad_sum;
}

MBAOPS_KERNEL(upsample_cross_entropy);
MBAOPS_KERNEL(upsample_argmax);
MBAOPS_KERNEL(upsample_class_sums);
MBAOPS_KERNEL(upsample_class_sums_backward);

}  // namespace
}  // namespace mbaops::bindings
