#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {
namespace {

// `inner` is the length of a table's rows.
template <class T>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    sum_tables_kernel(const PartialSums tables, const ParameterGradients grads, int64_t columns,
                      const Divisor inner) {
  const Acc<T> total =
      ColumnTotals::sum(static_cast<const Acc<T>*>(tables.data), tables.parts, columns);
  if (!ColumnTotals::writes(columns)) return;
  int64_t row = ColumnTotals::column();
  const int64_t col = inner.peel(row);
  const int64_t channel = tables.tap_major ? col : row, entry = tables.tap_major ? row : col;
  void* array = entry < grads.taps ? grads.weight : entry == grads.taps ? grads.bias : grads.extra;
  const int64_t index = entry < grads.taps ? channel * grads.taps + entry : channel;
  store(static_cast<T*>(array) + index, downcast<T>(total));
}

}  // namespace

void sum_tables(const PartialSums& tables, const ParameterGradients& grads, Device& device) {
  const int64_t entries = grads.taps + !!grads.bias + !!grads.extra,
                columns = entries * grads.channels;
  visit_dtype(grads.dtype, [&]<class T>(T) {
    launch(sum_tables_kernel<T>, ColumnTotals::grid<Acc<T>>(columns), device.stream(), tables,
           grads, columns, Divisor(tables.tap_major ? grads.channels : entries));
  });
}

}  // namespace mbaops::cuda
