// The class sums of core/upsample.h and their gradient. Both begin with each pixel's softmax.
//
// For the sums, a thread adds up four classes at a time over its column, and its block then writes
// one row of partial sums. For the gradient, a thread finds the dot product of its pixels' softmax
// with that softmax's gradient, and the loss's gradient kernel does the rest. Arithmetic limits
// both.
#include "cuda/common/partial_sums.h"
#include "cuda/upsample/upsample_columns.h"

namespace mbaops::cuda {
namespace {

constexpr int kSums = 3, kClassesAtOnce = 4;

// The softmaxes and labels of a column's present rows. Those past its end have the factor 0.
template <class A>
struct Saved {
  template <class T>
  __device__ __forceinline__ Saved(const Resizing<A>& g, const Column<T>& column,
                                   const Labels<A>& labels, const Softmax<A>* softmaxes) {
#pragma unroll
    for (int r = 0; r < kColumnRows; ++r) {
      const bool exists = column.row + r < column.end;
      softmax[r] = load(softmaxes + column.pixel(g, r), exists);
      label[r] = static_cast<int>(load(labels.target + column.pixel(g, r), exists));
    }
  }

  Softmax<A> softmax[kColumnRows];
  int label[kColumnRows];
};

// `partial` is (blocks, kSums, C).
template <class T>
__global__ void __launch_bounds__(kColumnThreads, sizeof(T) == 8 ? 2 : 4)
    upsample_class_sums_kernel(const Resizing<Acc<T>> g, const T* logits,
                               const Labels<Acc<T>> labels, const Softmax<Acc<T>>* softmaxes,
                               Acc<T>* partial) {
  using A = Acc<T>;
  constexpr int C = kClassesAtOnce;
  const Column<T> start(g, logits);
  partial += int64_t{blockIdx.x} * kSums * labels.classes;
#pragma unroll 1
  for (int first = 0; first < labels.classes; first += C) {
    const auto edges =
        generate<C>([&](int c) { return start.edges(g, min(first + c, labels.classes - 1)); });
    Pack<A, kSums * C> sums{};
#pragma unroll 1
    for (Column<T> column = start; column.row < column.end;
         column.row += kColumnRows * g.row_groups) {
      const auto down = column.row_lerps(g);
      const Saved<A> pixels(g, column, labels, softmaxes);
#pragma unroll
      for (int r = 0; r < kColumnRows; ++r) {
        if (pixels.softmax[r].factor == 0) continue;
#pragma unroll
        for (int c = 0; c < C; ++c) {
          const A probability = pixels.softmax[r](down[r].mix(edges[c][0], edges[c][1]));
          sums[c] += probability;
          if (pixels.label[r] == first + c) sums[C + c] += probability, sums[2 * C + c] += 1;
        }
      }
    }
    sum_columns<C>(sums, 1, shared_memory<A>(), [&](int, int k, A sum) {
      const int label = first + k % C;
      store(partial + k / C * labels.classes + label, sum, label < labels.classes);
    });
  }
}

template <class A>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    upsample_class_totals_kernel(const A* partial, int64_t blocks, int64_t columns, const A* totals,
                                 A* sums) {
  const A sum = ColumnTotals::sum(partial, blocks, columns);
  store(sums + ColumnTotals::column(), sum * load(totals), ColumnTotals::writes(columns));
}

template <class T>
__global__ void __launch_bounds__(kColumnThreads, sizeof(T) == 8 ? 2 : 4)
    upsample_class_dots_kernel(const Resizing<Acc<T>> g, const T* logits,
                               const Labels<Acc<T>> labels, const Softmax<Acc<T>>* softmaxes,
                               const Acc<T>* grad, Acc<T>* dots) {
  using A = Acc<T>;
#pragma unroll 1
  for (Column<T> column(g, logits); column.row < column.end;
       column.row += kColumnRows * g.row_groups) {
    const auto down = column.row_lerps(g);
    const Saved<A> pixels(g, column, labels, softmaxes);
    Pack<A, kColumnRows> dot{};
#pragma unroll 2
    for (int c = 0; c < labels.classes; ++c) {
      const Pack<A, 2> edges = column.edges(g, c);
      const A other = load(grad + c), own = other + load(grad + labels.classes + c);
#pragma unroll
      for (int r = 0; r < kColumnRows; ++r) {
        const A probability = pixels.softmax[r](down[r].mix(edges[0], edges[1]));
        dot[r] += probability * (pixels.label[r] == c ? own : other);
      }
    }
#pragma unroll
    for (int r = 0; r < kColumnRows; ++r)
      store(dots + column.pixel(g, r), dot[r], column.row + r < column.end);
  }
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::upsample_class_sums(const Upsample& p, const LabelledLogits& data, void* sums,
                                 void* totals, Device& device) {
  using namespace cuda;
  const void* softmaxes = pixel_softmaxes(p, data, totals, device);
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const Resizing<A> g(p);
    const int64_t blocks = ceil_div(g.threads, kColumnThreads), columns = kSums * p.classes;
    A* partial = device.scratch_array<A>(blocks * columns);
    launch(upsample_class_sums_kernel<T>,
           {blocks, kColumnThreads, column_sum_bytes<A>(kColumnThreads, 1, kSums * kClassesAtOnce)},
           device.stream(), g, data.logits, Labels<A>(p, data), softmaxes, partial);
    launch(upsample_class_totals_kernel<A>, ColumnTotals::grid<A>(columns), device.stream(),
           partial, blocks, columns, totals, sums);
  });
}

void mbaops::upsample_class_sums_backward(const Upsample& p, const LabelledLogits& data,
                                          const void* grad, Device& device) {
  using namespace cuda;
  const void* softmaxes = pixel_softmaxes(p, data, nullptr, device);
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const Resizing<A> g(p);
    A* dots = device.scratch_array<A>(g.pixels.size);
    launch(upsample_class_dots_kernel<T>, Grid::covering(g.threads, kColumnThreads),
           device.stream(), g, data.logits, Labels<A>(p, data), softmaxes, grad, dots);
    class_sums_gradient(p, data, softmaxes, grad, dots, device);
  });
}
