// Adaptive max pooling to several grids at once, and its gradient.
//
// A block owns one grid of one plane. It splits into as many teams as the grid has windows, so the
// whole block reads even for a 1x1 grid. Adjacent blocks have the grids of one plane, so all but
// the first find the plane in the L2 cache. Comparisons limit the speed.
//
// In the backward pass a block owns a plane, and fills it with zeros. A thread then takes a
// window's maximum, and gathers the gradients of all windows that chose that pixel.
#include "core/pyramid_max_pool.h"

#include <algorithm>

#include "cuda/common/divide.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256, kSmallestTeam = 8, kMostGrids = 8;

struct Grids {
  struct {
    Divisor bins;
    int team;
    int64_t first_cell;
    void* data;
  } grids[kMostGrids];
  Divisor count;
  Divisor height, width;
  int64_t cells;  // of all grids
};

template <class A>
struct Candidate {
  A value;
  int offset;

  // NaN beats every number, and the first of equal numbers wins.
  __device__ __forceinline__ void offer(A other, int other_offset) {
    if (other > value || other != other || (other == value && other_offset < offset)) {
      value = other, offset = other_offset;
    }
  }
};

// Returns floor(dividend / divisor), which is a window's edge or number.
__device__ __forceinline__ int edge(const Divisor& divisor, int64_t dividend) {
  divisor.peel(dividend);
  return static_cast<int>(dividend);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    pyramid_max_pool_kernel(const __grid_constant__ Grids p, const T* x, int64_t* indices) {
  using A = Acc<T>;
  int plane = blockIdx.x;
  const auto& grid = p.grids[p.count.peel(plane)];
  const int cells = grid.bins * grid.bins, team = grid.team, member = threadIdx.x & (team - 1);
  x += int64_t{plane} * p.height * p.width;
#pragma unroll 1
  for (int first = 0; first < cells; first += kThreads / team) {
    const int cell = first + threadIdx.x / team;
    int down = min(cell, cells - 1);
    const int64_t across = grid.bins.peel(down);
    const int top = edge(grid.bins, int64_t{down} * p.height),
              left = edge(grid.bins, across * p.width);
    const int rows = edge(grid.bins, (down + int64_t{1}) * p.height + grid.bins - 1) - top;
    const int cols = edge(grid.bins, (across + 1) * p.width + grid.bins - 1) - left;
    const int start = top * p.width + left, area = cell < cells ? rows * cols : 0;

    Candidate<A> best{-INFINITY, start};
    const int col_step = team % cols, step = team / cols * p.width + col_step;
    int col = member % cols;
    int64_t offset = start + int64_t{member / cols} * p.width + col;
#pragma unroll 8
    for (int64_t index = member; index < area; index += team) {
      best.offer(upcast(load(x + offset)), static_cast<int>(offset));
      const bool wraps = (col += col_step) >= cols;
      offset += step + (wraps ? p.width - cols : 0);
      col -= wraps ? cols : 0;
    }
#pragma unroll 1
    for (int bit = 1; bit < min(team, kWarpSize); bit *= 2) {
      const A value = __shfl_xor_sync(kWholeWarp, best.value, bit);
      best.offer(value, __shfl_xor_sync(kWholeWarp, best.offset, bit));
    }
    if (team > kWarpSize) {  // then the outer loop runs only once
      A* values = shared_memory<A>() + threadIdx.x / kWarpSize;
      int* offsets = reinterpret_cast<int*>(shared_memory<A>() + kThreads / kWarpSize) +
                     threadIdx.x / kWarpSize;
      store_shared(values, best.value, threadIdx.x % kWarpSize == 0);
      store_shared(offsets, best.offset, threadIdx.x % kWarpSize == 0);
      __syncthreads();
#pragma unroll 1
      for (int warp = 1; member == 0 && warp < team / kWarpSize; ++warp) {
        best.offer(load_shared(values + warp), load_shared(offsets + warp));
      }
    }
    const bool writes = member == 0 && cell < cells;
    store(indices + plane * p.cells + grid.first_cell + cell, int64_t{best.offset}, writes);
    store(static_cast<T*>(grid.data) + int64_t{plane} * cells + cell, downcast<T>(best.value),
          writes);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    pyramid_max_pool_backward_kernel(const __grid_constant__ Grids p, const int64_t* indices,
                                     T* grad_x) {
  constexpr int N = kPackSize<T>;
  const int64_t plane = blockIdx.x;
  const int area = p.height * p.width;
  indices += plane * p.cells;
  grad_x += plane * area;
  const bool packed = area % N == 0 && misalignment(grad_x) == 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x; i * (packed ? N : 1) < area; i += kThreads) {
    packed ? store(reinterpret_cast<Words*>(grad_x) + i, Words{})
           : store(grad_x + i, downcast<T>(0));
  }
  __syncthreads();

  // Threads that have the same pixel write the same sum.
#pragma unroll 1
  for (int64_t window = threadIdx.x; window < p.cells; window += kThreads) {
    const int64_t pixel = load(indices + window);
    if (pixel < 0 || pixel >= area) continue;
    int row = static_cast<int>(pixel);
    const int col = p.width.peel(row);
    Acc<T> sum = 0;
#pragma unroll 1
    for (int i = 0; i < p.count; ++i) {
      const auto& grid = p.grids[i];
      const int64_t bins = grid.bins;
      const T* grads = static_cast<const T*>(grid.data) + plane * bins * bins;
      const int bottom = edge(p.height, (row + 1) * bins - 1),
                right = edge(p.width, (col + 1) * bins - 1);
#pragma unroll 1
      for (int down = edge(p.height, row * bins); down <= bottom; ++down) {
#pragma unroll 1
        for (int across = edge(p.width, col * bins); across <= right; ++across) {
          const int64_t cell = down * bins + across;
          const Acc<T> grad = upcast(load(grads + cell));
          if (load(indices + grid.first_cell + cell) == pixel) sum += grad;
        }
      }
    }
    store(grad_x + pixel, downcast<T>(sum));
  }
}

Grids grids_of(const PyramidMaxPool& problem) {
  if (problem.bins.size() > kMostGrids) throw std::invalid_argument("mbaops: too many grids");
  Grids p{{}, Divisor(problem.bins.size()), Divisor(problem.height), Divisor(problem.width), 0};
  checked_int((problem.height + kThreads) * p.width);  // a team may step that far past the plane
  for (int i = 0; i < p.count; ++i) {
    const int64_t bins = problem.bins[i];
    p.grids[i] = {Divisor(bins), kThreads / power_of_two(bins * bins, 1, kThreads / kSmallestTeam),
                  p.cells, problem.grids[i]};
    p.cells += bins * bins;
  }
  return p;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::pyramid_max_pool_forward(const PyramidMaxPool& problem, const void* x,
                                      int64_t* indices, Device& device) {
  using namespace cuda;
  const Grids p = grids_of(problem);
  const Grid grid{problem.planes * p.count, kThreads, kThreads / kWarpSize * 16};
  visit_dtype(problem.dtype, [&]<class T>(T) {
    launch(pyramid_max_pool_kernel<T>, grid, device.stream(), p, x, indices);
  });
}

void mbaops::pyramid_max_pool_backward(const PyramidMaxPool& problem, const int64_t* indices,
                                       void* grad_x, Device& device) {
  using namespace cuda;
  visit_dtype(problem.dtype, [&]<class T>(T) {
    launch(pyramid_max_pool_backward_kernel<T>, {problem.planes, kThreads}, device.stream(),
           grids_of(problem), indices, grad_x);
  });
}
