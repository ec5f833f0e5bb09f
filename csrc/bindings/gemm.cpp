#include "bindings/float32.h"

namespace mbaops::bindings {
namespace {

Matrix matrix_of(Call& call, const Tensor& tensor) {
  return {strided_floats(call, tensor, 2), tensor.stride(0), tensor.stride(1)};
}

template <Microkernel M>
Tensor multiply(const Tensor& a, const Tensor& b, const OptionalTensor& packed,
                const OptionalTensor& residual, const EpilogueArguments& epilogue) {
  Call call("linear", a);
  Matrix left = matrix_of(call, a);
  const Matrix right = matrix_of(call, b);
  const int64_t rows = a.size(0), depth = a.size(1), cols = b.size(1);
  call.check(b.size(0) == depth, "the inner dimensions differ");
  if (M == Microkernel::paired && left.row_stride != 1 && left.col_stride != 1) {
    left = {floats(call, "a", a, {rows, depth}), depth, 1};
  }
  const Weights weights{right, packed_floats(call, packed, {cols, depth, 1, 1}), depth};
  Tensor out = call.output({rows, cols});
  gemm({M, rows, cols, depth, left, weights, epilogue_of(call, epilogue, cols),
        floats(call, "residual", residual, {rows, cols}), floats_of(out)},
       call);
  return out;
}

MBAOPS_VARIANT(gemm, multiply<Microkernel::plain>);
MBAOPS_VARIANT(gemm_paired, multiply<Microkernel::paired>);

}  // namespace
}  // namespace mbaops::bindings
