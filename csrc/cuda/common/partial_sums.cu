#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {
namespace {

constexpr int kPartsAtOnce = 16;

// One thread adds up a whole column if the tables are few, or if the columns alone fill the GPU.
__host__ __device__ bool has_thread_for_each_column(int64_t parts, int64_t columns) {
  return parts <= (columns < 8192 ? kPartsAtOnce : 4 * kPartsAtOnce);
}

// `inner` is the length of a table's rows.
template <class T>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    sum_tables_kernel(const PartialSums tables, const ParameterGradients grads, int64_t columns,
                      const Divisor inner) {
  const auto* matrix = static_cast<const Acc<T>*>(tables.data);
  Acc<T> total = 0;
  int64_t row = global_thread();
  if (has_thread_for_each_column(tables.parts, columns)) {
    if (row >= columns) return;
#pragma unroll 1
    for (int first = 0; first < tables.parts; first += kPartsAtOnce) {
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        total += load(matrix + (first + i) * columns + row, first + i < tables.parts);
      }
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
    const Grid grid = has_thread_for_each_column(tables.parts, columns)
                          ? Grid::covering(columns, ColumnTotals::kThreads)
                          : ColumnTotals::grid<Acc<T>>(columns);
    launch(sum_tables_kernel<T>, grid, device.stream(), tables, grads, columns,
           Divisor(tables.tap_major ? grads.channels : entries));
  });
}

}  // namespace mbaops::cuda
