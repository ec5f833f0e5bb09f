// Maps joined with resized grids (core/join_grids.h), in one launch each way.
//
// In the forward pass a block owns 256 pixels of eight channels, which share a thread's blends. In
// the backward pass a warp owns one row of a grid's cells, and gathers the rows of pixels that
// blend it. In both, further blocks copy the concatenated maps. Moving the joined map limits the
// speed.
#include "core/join_grids.h"

#include "core/upsample.h"
#include "cuda/common/divide.h"
#include "cuda/common/ptx.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256, kGroup = 8, kMostParts = 16;

struct Part {
  void* data;
  int channels, start;  // `start` is its first channel in the joined map
  Divisor height, width;
  int first_group, first_row;  // among an image's groups of channels, and its rows of cells
};

struct Job {
  Part parts[kMostParts];
  void* joined;
  int count, maps, channels, height, plane;
  bool summed, packed;
  Divisor width, chunks, groups, rows;
  int all_rows, row_blocks;  // of the backward pass

  // Returns the last part whose member `first` is at most `index`.
  __device__ __forceinline__ int find(int Part::* first, int index) const {
    int i = 0;
#pragma unroll 1
    while (i + 1 < count && index >= parts[i + 1].*first) ++i;
    return i;
  }

  template <class T>
  __device__ __forceinline__ T* joined_plane(int64_t image, int channel) const {
    return static_cast<T*>(joined) + (image * channels + channel) * plane;
  }
};

template <class T>
__device__ __forceinline__ T* plane_of(const Part& part, int64_t image, int channel) {
  return static_cast<T*>(part.data) + (image * part.channels + channel) * part.height * part.width;
}

// A block's share of the joined map.
struct Tile {
  __device__ __forceinline__ Tile(const Job& p, int block) {
    chunk = p.chunks.peel(block);
    const int group = p.groups.peel(block);
    image = block;
    part = p.summed ? 0 : p.find(&Part::first_group, group);
    channel = (group - p.parts[part].first_group) * kGroup;
    channels = min(kGroup, p.parts[part].channels - channel);
  }

  int image, part, channel, channels, chunk;
};

// A group of a map's channels is one run of memory on both sides, of which the block takes a chunk.
template <class T>
__device__ __forceinline__ void copy(const Job& p, const Tile& tile, bool to_joined) {
  constexpr int N = kPackSize<T>;
  T* own = plane_of<T>(p.parts[tile.part], tile.image, tile.channel);
  T* joined = p.joined_plane<T>(tile.image, p.parts[tile.part].start + tile.channel);
  const int first = tile.chunk * kGroup * kThreads + threadIdx.x * N;
  const int count = tile.channels * p.plane - first;
  const auto words = generate<kGroup / N>([&](int i) {
    const int offset = i * N * kThreads;
    return load_words((to_joined ? own : joined) + first + offset, count - offset, p.packed);
  });
#pragma unroll
  for (int i = 0; i < kGroup / N; ++i) {
    const int offset = i * N * kThreads;
    store_run((to_joined ? joined : own) + first + offset, count - offset, p.packed,
              bit_cast<Pack<T, N>>(words[i]));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    join_grids_forward_kernel(const __grid_constant__ Job p) {
  using A = Acc<T>;
  const Tile tile(p, blockIdx.x);
  if (!p.summed && tile.part < p.maps) return copy<T>(p, tile, true);
  const int pixel = tile.chunk * kThreads + threadIdx.x,
            count = pixel < p.plane ? tile.channels : 0;
  int row = pixel;
  const int col = p.width.peel(row);
  Pack<A, kGroup> sum{};
#pragma unroll 1
  for (int i = tile.part; i < (p.summed ? p.count : tile.part + 1); ++i) {
    const Part& part = p.parts[i];
    const T* planes = plane_of<T>(part, tile.image, tile.channel);
    const auto at = [&](int offset) {
      return upcast(gather<kGroup>(planes + offset, part.height * part.width, count));
    };
    if (i < p.maps) {
      sum += at(pixel);
      continue;
    }
    const auto y = ResizeAxis{part.height, p.height}.blend<A>(row);
    const auto x = ResizeAxis{part.width, p.width}.blend<A>(col);
    const auto in_row = [&](int64_t cell_row) {
      const int64_t first = cell_row * part.width;
      return at(static_cast<int>(first + x.low)) * (1 - x.share) +
             at(static_cast<int>(first + x.high)) * x.share;
    };
    sum += in_row(y.low) * (1 - y.share) + in_row(y.high) * y.share;
  }
  scatter(p.joined_plane<T>(tile.image, p.parts[tile.part].start + tile.channel) + pixel, p.plane,
          count, downcast<T>(sum));
}

// The share that the pixels along an axis take from a cell, which falls linearly with distance.
template <class A>
struct Shares {
  __device__ __forceinline__ Shares(int cells, int pixels)
      : scale(fast_divide(A(cells), A(pixels))), last(cells - 1) {}

  // Returns value times the share, which is zero, even for a NaN, where the share is.
  __device__ __forceinline__ A weigh(A value, int pixel, int cell) const {
    const A source = fmin(fmax(scale * (pixel + A(0.5)) - A(0.5), A(0)), last);
    const A share = 1 - fabs(source - cell);
    return share > 0 ? share * value : 0;
  }

  A scale, last;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    join_grids_backward_kernel(const __grid_constant__ Job p) {
  using A = Acc<T>;
  constexpr int kColumns = 4, kRows = 4;  // a lane's loads in flight
  const int block = static_cast<int>(blockIdx.x) - p.row_blocks;
  if (block >= 0) return copy<T>(p, Tile(p, block), false);
  const int lane = threadIdx.x % kWarpSize;
  int image = static_cast<int>(global_thread() / kWarpSize);
  if (image >= p.all_rows) return;
  int channel = p.rows.peel(image);
  const Part& grid = p.parts[p.find(&Part::first_row, channel)];
  channel -= grid.first_row;
  const int cell_row = grid.height.peel(channel);
  const T* grad = p.joined_plane<T>(image, grid.start + channel);
  const Shares<A> down(grid.height, p.height), across(grid.width, p.width);
  // The rows between the centres of the two neighbouring cells, and a margin for rounding.
  const int top = max(static_cast<int>(fast_divide(cell_row - A(0.5), down.scale)) - 1, 0);
  const int bottom =
      min(static_cast<int>(fast_divide(cell_row + A(1.5), down.scale)) + 1, p.height);

  A total = 0;  // of the cell whose column is the lane's number
#pragma unroll 1
  for (int first = 0; first < p.width; first += kColumns * kWarpSize) {
    const int col = first + lane, columns = (p.width - col + kWarpSize - 1) / kWarpSize;
    Pack<A, kColumns> sums{};
#pragma unroll 1
    for (int row = top; row < bottom; row += kRows) {
      const auto values = generate<kRows>([&](int i) {
        return gather<kColumns>(grad + (row + i) * p.width + col, kWarpSize,
                                row + i < bottom ? columns : 0);
      });
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        sums += generate<kColumns>(
            [&](int j) { return down.weigh(upcast(values[i][j]), row + i, cell_row); });
      }
    }
#pragma unroll 1
    for (int cell = 0; cell < grid.width; ++cell) {
      A sum = 0;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sum += across.weigh(sums[j], col + j * kWarpSize, cell);
      sum = warp_sum(sum);
      if (lane == cell) total += sum;
    }
  }
  store(plane_of<T>(grid, image, channel) + cell_row * grid.width + lane, downcast<T>(total),
        lane < grid.width);
}

void run(const JoinGrids& problem, bool backward, Device& device) {
  if (problem.parts.size() > kMostParts) throw std::invalid_argument("mbaops: too many grids");
  const JoinGrids::Part& joined = problem.joined;
  Job p{{},
        joined.data,
        static_cast<int>(problem.parts.size()),
        problem.maps,
        checked_int(joined.channels),
        checked_int(joined.height),
        checked_int(joined.height * joined.width),
        problem.summed};
  checked_int(kGroup * (int64_t{p.plane} + kThreads));
  p.packed = p.plane * bytes_of(problem.dtype) % 16 == 0 && are_aligned(joined.data);
  p.width = Divisor(joined.width);
  p.chunks = Divisor(ceil_div(p.plane, kThreads));
  int start = 0, groups = 0, rows = 0;
  for (int i = 0; i < p.count; ++i) {
    const auto& [data, channels, height, width] = problem.parts[i];
    const bool is_map = i < p.maps;
    if (!is_map && width > kWarpSize) throw std::invalid_argument("mbaops: a grid is too wide");
    p.parts[i] = {data, checked_int(channels), start, Divisor(height), Divisor(width), groups,
                  rows};
    p.packed &= !is_map || are_aligned(data);
    if (!p.summed) start += p.parts[i].channels;
    if (backward ? is_map : !p.summed || i == 0) groups += ceil_div(channels, kGroup);
    if (!is_map) rows = checked_int(rows + channels * height);
  }
  p.groups = Divisor(std::max(groups, 1)), p.rows = Divisor(std::max(rows, 1));
  p.all_rows = backward ? checked_int(problem.batch * rows, kThreads) : 0;
  p.row_blocks = static_cast<int>(ceil_div(p.all_rows, kThreads / kWarpSize));
  visit_dtype(problem.dtype, [&]<class T>(T) {
    launch(backward ? join_grids_backward_kernel<T> : join_grids_forward_kernel<T>,
           {p.row_blocks + problem.batch * groups * p.chunks, kThreads}, device.stream(), p);
  });
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::join_grids_forward(const JoinGrids& problem, Device& device) {
  cuda::run(problem, false, device);
}

void mbaops::join_grids_backward(const JoinGrids& problem, Device& device) {
  cuda::run(problem, true, device);
}
