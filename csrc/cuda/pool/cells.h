// What the kernels share that go between an NHWC map and a few coarse grids of cells.
//
// Toward the grids, a block owns up to 128 bytes of one cell's channels, and adds up the pixels
// that belong to the cell. Adjacent blocks have the same channels of one image, so that only the
// first grid reads them from memory and the others find them in the L2 cache. Toward the map, a
// thread owns packs of one pixel. Memory bandwidth limits both directions.
#pragma once

#include <vector>

#include "cuda/common/partial_sums.h"

namespace mbaops::cuda {

// mbaops/ops gives a GPU no more grids than this.
constexpr int kMostGrids = 8, kCellThreads = 256, kCellLanes = 8;

// `Axis` says how the pixels along one axis belong to a grid's cells:
//   cells                the number of cells
//   first(c), end(c)     the pixels that may belong to cell c
//   share<A>(c, pixel)   the weight of one of those pixels in the cell
//   longest()            on the host, about the most pixels of a cell
template <class Axis>
struct Pyramid {
  struct Level {
    Axis down, across;
    void* data;
    int first_cell;     // among the cells of all grids
    int first_channel;  // in the map
  } levels[kMostGrids];
  int count = 0, cells = 0;
  int channels, map_channels;  // of each grid, and of the map
  Divisor height, width, packs;
  bool packed;

  Pyramid(DType dtype, const void* map, int64_t channels, int64_t map_channels, int64_t height,
          int64_t width)
      : channels(checked_int(channels, 16)),
        map_channels(checked_int(map_channels)),
        height(height),
        width(width),
        packs(ceil_div(channels * bytes_of(dtype), 16)),
        packed(channels * bytes_of(dtype) % 16 == 0 && are_aligned(map)) {
    checked_int(height * width, kCellThreads);
  }

  void add(const Axis& down, const Axis& across, const void* data, int64_t first_channel) {
    if (count == kMostGrids) throw std::length_error("mbaops: on CUDA there are at most 8 grids");
    levels[count++] = {down, across, const_cast<void*>(data), cells, int(first_channel)};
    cells = checked_int(cells + int64_t{down.cells} * across.cells);
    packed &= are_aligned(data);
  }

  // Returns the offset of a cell's first channel in its grid.
  __device__ __forceinline__ int64_t offset(const Level& level, int64_t image, int row,
                                            int col) const {
    return ((image * level.down.cells + row) * level.across.cells + col) * channels;
  }
};

template <class T, class Axis>
__global__ void __launch_bounds__(kCellThreads, 2)
    sum_cells_kernel(const __grid_constant__ Pyramid<Axis> p, const Divisor cells,
                     const Divisor slices, int lanes, const T* map) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>, kInFlight = 4;
  int image = blockIdx.x, cell = cells.peel(image), index = 0;
  const int first_pack = slices.peel(image) * lanes;
#pragma unroll
  for (int i = 1; i < kMostGrids; ++i) index += i < p.count && cell >= p.levels[i].first_cell;
  const auto& level = p.levels[index];
  const int row = (cell - level.first_cell) / level.across.cells;
  const int col = (cell - level.first_cell) % level.across.cells;
  const int top = level.down.first(row), bottom = level.down.end(row);
  const int left = level.across.first(col), columns = max(level.across.end(col) - left, 1);

  const int channel = (first_pack + threadIdx.x % lanes) * N, step = blockDim.x / lanes;
  const int step_down = step / columns, step_across = step % columns;
  map += int64_t{image} * p.height * p.width * p.map_channels + level.first_channel + channel;
  int y = top + threadIdx.x / lanes / columns, x = threadIdx.x / lanes % columns;
  Pack<A, N> sums{};
#pragma unroll 1
  while (y < bottom) {
    Pack<A, kInFlight> shares;
    const auto words = generate<kInFlight>([&](int i) {
      shares[i] =
          level.down.template share<A>(row, y) * level.across.template share<A>(col, left + x);
      const bool counts = y < bottom && left + x < p.width && shares[i] > 0;
      const T* pixel = map + (int64_t{y} * p.width + left + x) * p.map_channels;
      y += step_down, x += step_across;
      if (x >= columns) x -= columns, ++y;
      return load_words(pixel, counts ? p.channels - channel : 0, p.packed);
    });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums += unpack<T>(words[i]) * shares[i];
  }
  T* target = static_cast<T*>(level.data) + p.offset(level, image, row, col);
  sum_columns<N>(sums, lanes, shared_memory<A>(), [&](int lane, int k, A total) {
    const int own = (first_pack + lane) * N + k;
    store(target + own, downcast<T>(total), own < p.channels);
  });
}

// Sets each cell of the grids to the weighted sum of its pixels.
template <class Axis>
void sum_cells(const Pyramid<Axis>& p, DType dtype, int64_t batch, const void* map,
               Device& device) {
  constexpr int kLoadsOfAThread = 32;
  int64_t area = 0;
  for (int i = 0; i < p.count; ++i) {
    area = std::max(area, p.levels[i].down.longest() * p.levels[i].across.longest());
  }
  const int lanes = power_of_two(p.packs, 1, kCellLanes);
  const int threads = power_of_two(area * lanes / kLoadsOfAThread, kWarpSize, kCellThreads);
  const int64_t slices = ceil_div(p.packs, lanes);
  visit_dtype(dtype, [&]<class T>(T) {
    const Grid grid{batch * slices * p.cells, threads,
                    column_sum_bytes<Acc<T>>(threads, lanes, kPackSize<T>)};
    launch(sum_cells_kernel<T, Axis>, grid, device.stream(), p, Divisor(p.cells), Divisor(slices),
           lanes, map);
  });
}

}  // namespace mbaops::cuda
