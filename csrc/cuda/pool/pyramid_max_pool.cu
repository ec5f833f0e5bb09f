// The positions of adaptive max pooling's maxima, for several grids at once.
//
// A block owns one grid of one plane. It splits into as many teams as the grid has windows, so the
// whole block reads even for a 1x1 grid. Adjacent blocks have the grids of one plane, so all but
// the first find the plane in the L2 cache. Comparisons limit the speed.
#include "core/pyramid_max_pool.h"

#include <algorithm>

#include "cuda/common/divide.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256, kSmallestTeam = 8, kGridsAtOnce = 8;

struct Grids {
  struct {
    Divisor bins;
    int team;
    int64_t first_cell;
  } grids[kGridsAtOnce];
  Divisor count;
  int height, width;
  int64_t cells;  // of all grids in all launches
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

// Returns floor(dividend / bins), which is a window's edge.
__device__ __forceinline__ int edge(const Divisor& bins, int64_t dividend) {
  bins.peel(dividend);
  return static_cast<int>(dividend);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    pyramid_argmax_kernel(const __grid_constant__ Grids p, const T* x, int64_t* indices) {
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
    store(indices + plane * p.cells + grid.first_cell + cell, int64_t{best.offset},
          member == 0 && cell < cells);
  }
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::pyramid_argmax(const PyramidMaxPool& problem, const void* x, int64_t* indices,
                            Device& device) {
  using namespace cuda;
  Grids p{};
  p.height = checked_int(problem.height), p.width = checked_int(problem.width);
  checked_int((problem.height + kThreads) * p.width);  // a team may step that far past the plane
  for (int64_t bins : problem.bins) p.cells += bins * bins;
  int64_t first_cell = 0;
  for (size_t first = 0; first < problem.bins.size(); first += kGridsAtOnce) {
    p.count = Divisor(std::min<size_t>(kGridsAtOnce, problem.bins.size() - first));
    for (int i = 0; i < p.count; ++i) {
      const int64_t bins = problem.bins[first + i];
      p.grids[i] = {Divisor(bins),
                    kThreads / power_of_two(bins * bins, 1, kThreads / kSmallestTeam), first_cell};
      first_cell += bins * bins;
    }
    const Grid grid{problem.planes * p.count, kThreads, kThreads / kWarpSize * 16};
    visit_dtype(problem.dtype, [&]<class T>(T) {
      launch(pyramid_argmax_kernel<T>, grid, device.stream(), p, x, indices);
    });
  }
}
