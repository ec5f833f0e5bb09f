// The 1x1 convolutions of pooled grids (core/grid_layers.h), all in one launch each way.
//
// A block owns 32 adjacent entries of one result, and eight threads share the sum of each. The
// grids have a few dozen cells, so the latency of the loads limits the speed.
#include "core/grid_layers.h"

#include "cuda/common/divide.h"
#include "cuda/common/epilogue.h"

namespace mbaops::cuda {
namespace {

constexpr int kEntries = 32, kShares = 8, kThreads = kEntries * kShares;

// Each layer gets the blocks that the largest one needs.
struct Job {
  GridLayers problem;
  Divisor count, ins, outs, cells[kMostGridLayers];
  Divisor columns;    // of a weight, and two more for the bias and the slope
  int weight_blocks;  // in the backward pass these come first
};

// Sums term(0), ..., term(terms - 1) for each entry, and the entry's first thread calls use(sum).
template <class A, class Term, class Use>
__device__ __forceinline__ void sum_terms(int entry, int share, int terms, Term term, Use use) {
  A sum = 0;
#pragma unroll 8
  for (int i = share; i < terms; i += kShares) sum += term(i);
  A* shared = shared_memory<A>() + entry * (kShares + 1);
  store_shared(shared + share, sum);
  __syncthreads();
  if (share != 0 || terms == 0) return;
#pragma unroll
  for (int other = 1; other < kShares; ++other) sum += load_shared(shared + other);
  use(sum);
}

// Calls visit(pointer) with the weight's own type, so that no branch stands between its loads.
template <class T, class Visitor>
__device__ __forceinline__ void visit_weight(const Parameter& weight, Visitor visit) {
  if (sizeof(T) == 2 && weight.dtype != DType::f32) {
    visit(static_cast<const T*>(weight.data));
  } else {
    visit(static_cast<const Acc<T>*>(weight.data));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    grid_layers_forward_kernel(const __grid_constant__ Job p) {
  using A = Acc<T>;
  int block = blockIdx.x;
  const int number = p.count.peel(block), entry = threadIdx.x % kEntries;
  const GridLayer& layer = p.problem.layers[number];
  const int cells = p.cells[number], index = block * kEntries + entry;
  int image = index;
  const int cell = p.cells[number].peel(image), out = p.outs.peel(image);
  const T* x = static_cast<const T*>(layer.x) + int64_t{image} * p.ins * cells + cell;
  visit_weight<T>(layer.weight, [&](const auto* weight) {
    sum_terms<A>(
        entry, threadIdx.x / kEntries, image < p.problem.batch ? p.ins : 0,
        [&](int in) {
          return upcast(load(weight + out * p.ins + in)) * upcast(load(x + in * cells));
        },
        [&](A sum) {
          sum += read<T>(layer.bias, out);
          store(static_cast<A*>(layer.sums) + index, sum);
          store(static_cast<T*>(layer.out) + index,
                downcast<T>(sum > 0 ? sum : sum * read<T>(layer.slope, out, 1)));
        });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    grid_layers_backward_kernel(const __grid_constant__ Job p) {
  using A = Acc<T>;
  int block = blockIdx.x;
  const int number = p.count.peel(block);
  const GridLayer& layer = p.problem.layers[number];
  const Divisor& cells = p.cells[number];
  const T *x = static_cast<const T*>(layer.x), *grads = static_cast<const T*>(layer.out);
  const A* sums = static_cast<const A*>(layer.sums);

  if (block < p.weight_blocks) {
    // Adjacent threads take adjacent cells.
    const int entry = threadIdx.x / kShares;
    int out = block * kEntries + entry;
    const int in = p.columns.peel(out);
    const bool exists = out < p.outs && (in < p.ins || layer.grad_bias);
    const A slope = read<T>(layer.slope, exists ? out : 0, 1);
    const auto term = [&](int image) {
      const int cell = cells.peel(image), index = (image * p.outs + out) * cells + cell;
      const A grad = upcast(load(grads + index)), sum = load(sums + index);
      const A input = upcast(load(x + (image * p.ins + in) * cells + cell, in < p.ins));
      if (in > p.ins) return sum > 0 ? 0 : grad * sum;
      return (sum > 0 ? grad : grad * slope) * (in < p.ins ? input : 1);
    };
    const int terms = exists ? static_cast<int>(p.problem.batch) * cells : 0;
    return sum_terms<A>(entry, threadIdx.x % kShares, terms, term, [&](A sum) {
      void* array = in < p.ins    ? layer.grad_weight
                    : in == p.ins ? layer.grad_bias
                                  : layer.grad_slope;
      store(static_cast<A*>(array) + (in < p.ins ? out * p.ins + in : out), sum);
    });
  }

  const int entry = threadIdx.x % kEntries, index = (block - p.weight_blocks) * kEntries + entry;
  int image = index;
  const int cell = cells.peel(image), in = p.ins.peel(image);
  visit_weight<T>(layer.weight, [&](const auto* weight) {
    const auto term = [&](int out) {
      const int at = (image * p.outs + out) * cells + cell;
      const A slope = read<T>(layer.slope, out, 1), grad = upcast(load(grads + at));
      return (load(sums + at) > 0 ? grad : grad * slope) * upcast(load(weight + out * p.ins + in));
    };
    sum_terms<A>(entry, threadIdx.x / kEntries, image < p.problem.batch ? p.outs : 0, term,
                 [&](A sum) { store(static_cast<T*>(layer.grad_x) + index, downcast<T>(sum)); });
  });
}

void run(const GridLayers& problem, bool backward, Device& device) {
  const int64_t ins = problem.in_channels, outs = problem.out_channels;
  Job p{problem, Divisor(problem.count), Divisor(ins), Divisor(outs), {}, Divisor(ins + 2)};
  int64_t most_cells = 0;
  for (int i = 0; i < problem.count; ++i) {
    p.cells[i] = Divisor(problem.layers[i].cells);
    most_cells = std::max(most_cells, problem.layers[i].cells);
  }
  checked_int(std::max(problem.batch * most_cells, ins + 2) * std::max(ins + 2, outs), kThreads);
  p.weight_blocks = backward ? static_cast<int>(ceil_div(outs * p.columns, kEntries)) : 0;
  const int64_t entries = problem.batch * most_cells * (backward ? ins : outs);
  const Grid grid{(p.weight_blocks + ceil_div(entries, kEntries)) * problem.count, kThreads,
                  kEntries * (kShares + 1) * sizeof(double)};
  visit_dtype(problem.dtype, [&]<class T>(T) {
    launch(backward ? grid_layers_backward_kernel<T> : grid_layers_forward_kernel<T>, grid,
           device.stream(), p);
  });
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::grid_layers_forward(const GridLayers& problem, Device& device) {
  cuda::run(problem, false, device);
}

void mbaops::grid_layers_backward(const GridLayers& problem, Device& device) {
  cuda::run(problem, true, device);
}
