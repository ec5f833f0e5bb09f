#include "core/pooled_levels.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Levels {
  Levels(Call& call, const Tensor& map, const std::vector<Tensor>& tensors, int64_t pooling,
         const Shape& ratios) {
    const auto [n, c, h, w] = call.nchw(map);
    call.check(map.numel() > 0 && pooling >= 0 && pooling <= static_cast<int64_t>(Pooling::conv),
               "x is empty, or the pooling is unknown");
    call.check(!ratios.empty() && std::ssize(ratios) <= PooledLevels::kMostLevels &&
                   std::ranges::min(ratios) > 0 &&
                   std::ranges::max(ratios) <= PooledLevels::kLargestRatio,
               "the ratios are out of range");
    problem = {call.dtype(), n, c, h, w, static_cast<Pooling>(pooling), ratios};
    x = call.input("x", map, {n, c, h, w}, Layout::nhwc);
    const Shape sizes = problem.filter_sizes();
    call.check(tensors.size() == 2 * sizes.size(), "each filter needs a weight and a bias");
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Shape shape = i % 2 ? Shape{c} : Shape{c, 1, sizes[i / 2], sizes[i / 2]};
      parameters.push_back(parameter(call, "a parameter", tensors[i], shape));
    }
    out = {n, problem.tokens(), c}, pooled = {n, problem.tokens(true), c};
    table = {problem.table_rows(), c};
  }

  PooledLevels problem;
  const void* x;
  std::vector<Parameter> parameters;
  Shape out, pooled, table;
};

// Returns the tokens, and then what the backward pass needs.
std::tuple<Tensor, Tensor, Tensor, Tensor> pooled_levels_forward(
    const Tensor& x, const std::vector<Tensor>& parameters, int64_t pooling, const Shape& ratios,
    bool training) {
  Call call("pooled_levels", x);
  const Levels op(call, x, parameters, pooling, ratios);
  Tensor out = call.output(op.out), pooled = call.output(op.pooled);
  Tensor argmax = call.output_if(training && op.problem.pooling == Pooling::max, op.pooled);
  Tensor table = call.output(op.table, Layout::nchw, accumulator(call.dtype()));
  mbaops::pooled_levels_forward(op.problem, op.x, op.parameters,
                                {data_of(pooled), data_of(argmax), data_of(table)}, data_of(out),
                                call);
  return {out, pooled, argmax, table};
}

// Returns the gradient of x, and then those of the parameters.
std::vector<Tensor> pooled_levels_backward(const Tensor& grad, const Tensor& x,
                                           const std::vector<Tensor>& parameters,
                                           const Tensor& pooled, const Tensor& argmax,
                                           const Tensor& table, int64_t pooling,
                                           const Shape& ratios) {
  Call call("pooled_levels", x);
  const Levels op(call, x, parameters, pooling, ratios);
  const auto saved = [&](const Tensor& tensor, const Shape& shape, DType dtype) {
    return const_cast<void*>(call.input("a saved tensor", tensor, shape, Layout::nchw, dtype));
  };
  const PooledLevelsSaved kept{
      saved(pooled, op.pooled, call.dtype()),
      saved(argmax, op.problem.pooling == Pooling::max ? op.pooled : Shape{0}, call.dtype()),
      saved(table, op.table, accumulator(call.dtype()))};
  std::vector<Tensor> grads{call.output(shape_of(x), Layout::nhwc)};
  std::vector<Parameter> targets = op.parameters;
  for (size_t i = 0; i < targets.size(); ++i) {
    grads.push_back(call.output(shape_of(parameters[i]), Layout::nchw, targets[i].dtype));
    targets[i].data = data_of(grads.back());
  }
  mbaops::pooled_levels_backward(op.problem, call.input("the gradient", grad, op.out), op.x, kept,
                                 data_of(grads[0]), targets, call);
  return grads;
}

MBAOPS_KERNEL(pooled_levels_forward);
MBAOPS_KERNEL(pooled_levels_backward);

}  // namespace
}  // namespace mbaops::bindings
