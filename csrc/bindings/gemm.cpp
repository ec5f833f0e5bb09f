#include "core/gemm.h"

#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

Matrix matrix_of(const Call& call, const Tensor& tensor) {
  return {strided_floats(call, tensor, 2), tensor.stride(0), tensor.stride(1)};
}

Tensor gemm(const Tensor& a, const Tensor& b, const std::optional<Tensor>& bias,
            const std::optional<Tensor>& residual, bool relu) {
  Call call("linear", a);
  const Matrix left = matrix_of(call, a), right = matrix_of(call, b);
  const int64_t rows = a.size(0), depth = a.size(1), cols = b.size(1);
  call.check(b.size(0) == depth, "the inner dimensions differ");
  const GemmEnding epilogue{floats(call, "bias", bias, {cols}),
                            floats(call, "residual", residual, {rows, cols}), relu};
  Tensor out = call.output({rows, cols});
  mbaops::gemm({rows, cols, depth, left, right, epilogue, floats_of(out)}, call);
  return out;
}

MBAOPS_KERNEL(gemm);

}  // namespace
}  // namespace mbaops::bindings
