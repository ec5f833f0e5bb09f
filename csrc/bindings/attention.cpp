#include "core/attention.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

// The shapes that both passes share, checked.
struct Heads {
  Heads(const Call& call, const Tensor& query, const Tensor& key_value, int64_t heads) {
    call.check(query.dim() == 3 && key_value.dim() == 3 && query.numel() && key_value.numel(),
               "query and key_value must have three dimensions, none of them zero");
    queries = shape_of(query);
    call.check(heads > 0 && queries[2] % heads == 0, "heads must divide the channels");
    problem = {queries[0], heads, queries[2] / heads, queries[1], key_value.size(1)};
    keys = {problem.batch, problem.keys, 2 * queries[2]};
    sums = {problem.batch, heads, problem.queries};
  }

  Attention problem;
  Shape queries, keys, sums;
};

std::tuple<Tensor, Tensor> attention_forward(const Tensor& query, const Tensor& key_value,
                                             int64_t heads) {
  Call call("attention", query);
  const Heads h(call, query, key_value, heads);
  Tensor out = call.output(h.queries), log_sum = call.output(h.sums);
  mbaops::attention_forward(
      h.problem,
      {floats(call, "query", query, h.queries), floats(call, "key_value", key_value, h.keys),
       floats_of(out), floats_of(log_sum)},
      call);
  return {out, log_sum};
}

std::tuple<Tensor, Tensor> attention_backward(const Tensor& grad_out, const Tensor& query,
                                              const Tensor& key_value, const Tensor& out,
                                              const Tensor& log_sum, int64_t heads) {
  Call call("attention", query);
  const Heads h(call, query, key_value, heads);
  Tensor grad_query = call.output(h.queries), grad_key_value = call.output(h.keys);
  mbaops::attention_backward(
      h.problem,
      {floats(call, "the gradient", grad_out, h.queries), floats(call, "query", query, h.queries),
       floats(call, "key_value", key_value, h.keys), floats(call, "out", out, h.queries),
       floats(call, "log_sum", log_sum, h.sums), floats_of(grad_query), floats_of(grad_key_value)},
      call);
  return {grad_query, grad_key_value};
}

MBAOPS_KERNEL(attention_forward);
MBAOPS_KERNEL(attention_backward);

}  // namespace
}  // namespace mbaops::bindings
