#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {
namespace {

// With at most this many tables, one thread adds up a whole column.
constexpr int kFewParts = 16;

// `inner` is the length of a table's rows.
template <class T>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    sum_tables_kernel(const PartialSums tables, const ParameterGradients grads, int64_t columns,
                      const Divisor inner) {
  const auto* matrix = static_cast<const Acc<T>*>(tables.data);
  Acc<T> total = 0;
  int64_t row = global_thread();
  if (tables.parts <= kFewParts) {
    if (row >= columns) return;
#pragma unroll
    for (int part = 0; part < kFewParts; ++part) {
      total += load(matrix + part * columns + row, part < tables.parts);
    }
  } else {
    total = ColumnTotals::sum(matrix, tables.parts, columns);
    if (!ColumnTotals::writes(columns)) return;
    row = ColumnTotals::column();
  }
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
    const Grid grid = tables.parts <= kFewParts ? Grid::covering(columns, ColumnTotals::kThreads)
                                                : ColumnTotals::grid<Acc<T>>(columns);
    launch(sum_tables_kernel<T>, grid, device.stream(), tables, grads, columns,
           Divisor(tables.tap_major ? grads.channels : entries));
  });
}

}  // namespace mbaops::cuda
