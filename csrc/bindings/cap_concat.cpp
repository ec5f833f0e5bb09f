#include "core/cap_concat.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Concatenation {
  Concatenation(Call& call, const std::vector<Tensor>& branches, const Tensor& weights,
                Layout layout) {
    const auto [n, c, h, w] = call.nchw(branches[0]);
    call.check(n > 0 && h > 0 && w > 0, "the branches are empty");
    const int64_t pixels_in_row = layout == Layout::nchw ? h * w : 1;
    problem = {call.dtype(), n * h * w / pixels_in_row, {}};
    out = {n, 0, h, w};
    for (const Tensor& branch : branches) {
      const int64_t channels = std::get<1>(call.nchw(branch));
      branch_data.push_back(call.input("a branch", branch, {n, channels, h, w}, layout));
      problem.widths.push_back(channels * pixels_in_row);
      out[1] += channels;
    }
    weight_data =
        call.input("weights", weights, {std::ssize(branches)}, layout, accumulator(call.dtype()));
  }

  CapConcat problem;
  Shape out;
  std::vector<const void*> branch_data;
  const void* weight_data;
};

Tensor cap_concat_forward(const std::vector<Tensor>& branches, const Tensor& weights, bool nhwc) {
  Call call("cap_concat", first_part(branches));
  const Layout layout = layout_of(nhwc);
  const Concatenation op(call, branches, weights, layout);
  Tensor out = call.output(op.out, layout);
  mbaops::cap_concat_forward(op.problem, {op.branch_data, op.weight_data, data_of(out)}, call);
  return out;
}

// Returns the branches' gradients, then that of the weights.
std::vector<Tensor> cap_concat_backward(const Tensor& grad_out, const std::vector<Tensor>& branches,
                                        const Tensor& weights, bool nhwc) {
  Call call("cap_concat", first_part(branches));
  const Layout layout = layout_of(nhwc);
  const Concatenation op(call, branches, weights, layout);
  std::vector<Tensor> grads;
  std::vector<void*> grad_data;
  for (const Tensor& branch : branches) {
    grad_data.push_back(data_of(grads.emplace_back(call.output(shape_of(branch), layout))));
  }
  grads.push_back(call.output(shape_of(weights), layout, accumulator(call.dtype())));
  mbaops::cap_concat_backward(op.problem,
                              {call.input("the gradient", grad_out, op.out, layout), op.branch_data,
                               op.weight_data, grad_data, data_of(grads.back())},
                              call);
  return grads;
}

MBAOPS_KERNEL(cap_concat_forward);
MBAOPS_KERNEL(cap_concat_backward);

}  // namespace
}  // namespace mbaops::bindings
