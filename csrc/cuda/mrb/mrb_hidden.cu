// The middle of an MRB, on NHWC maps:
//   active = hardswish(hidden),  level = bias + depthwise3x3(active),  out = hardswish(level)
//   g = hardswish'(level) * grad_out,  grad_hidden = hardswish'(hidden) * flipped_depthwise3x3(g)
//   grad_weight[tap] = sum g * active[+tap],  grad_bias = sum g
//
// A block copies a tile of pixels with its halo to shared memory, 16 bytes at a time. Sixteen lanes
// then share a column of the tile, each with a few channels and their filters in registers, and run
// down it. The backward pass computes `level` again, one pixel beyond the tile, and keeps g in
// shared memory, so each map moves once. Memory limits the speed, with arithmetic close behind in
// the half types.
#include "cuda/mrb/mrb_hidden.h"

#include <algorithm>

#include "core/mrb_hidden.h"
#include "cuda/common/columns.h"
#include "cuda/common/divide.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable tile_kib("mrb_hidden.tile_kib", {64, 44, 30});

constexpr int kLanes = 16, kColumns = 16, kThreads = kLanes * kColumns;
constexpr int kSums = 11;  // for each channel: nine taps, the bias, and grad_hidden

// Channels for each lane.
template <class T>
constexpr int kForwardWidth = sizeof(T) == 2 ? 4 : 2;
constexpr int kBackwardWidth = 2;

struct Tiling {
  int height, width, channels, tile_height, tile_width;
  Divisor slabs, tiles_across, tiles_down;
  Divisor halo_width[2];  // with a halo of one pixel, and of two
  bool packed;
};

// A block's tile, and one thread's column and channels in it.
template <class T, int V>
struct Tile {
  static constexpr int kSlab = kLanes * V;  // a block's channels

  __device__ __forceinline__ explicit Tile(const Tiling& tiling) : t(tiling) {
    int index = blockIdx.x;
    slab = t.slabs.peel(index) * kSlab;
    part = index;
    left = t.tiles_across.peel(index) * t.tile_width;
    top = t.tiles_down.peel(index) * t.tile_height;
    image = int64_t{index} * t.height * t.width * t.channels;
    rows = min(t.tile_height, t.height - top);
    cols = min(t.tile_width, t.width - left);
    lane_channel = threadIdx.x % kLanes * V;
    count = t.channels - slab - lane_channel;
  }

  __device__ __forceinline__ int64_t offset(int row, int col, int channel) const {
    return image + (int64_t{top + row} * t.width + left + col) * t.channels + slab + channel;
  }

  __device__ __forceinline__ bool contains(int row, int col) const {
    return within(top + row, t.height) && within(left + col, t.width);
  }

  template <int kHalo>
  __device__ __forceinline__ void stage(T* shared, const T* map) const {
    constexpr int N = kPackSize<T>, kPacks = kSlab / N;
    const Divisor& pitch = t.halo_width[kHalo - 1];
    const int channel = threadIdx.x % kPacks * N;
#pragma unroll 1
    for (int pixel = threadIdx.x / kPacks; pixel < (rows + 2 * kHalo) * pitch;
         pixel += blockDim.x / kPacks) {
      int row = pixel;
      const int col = pitch.peel(row) - kHalo;
      stage_pack(shared + pixel * kSlab + channel, map + offset(row - kHalo, col, channel),
                 contains(row - kHalo, col) ? t.channels - slab - channel : 0, t.packed);
    }
    commit_copies();
  }

  __device__ __forceinline__ ColumnFilter<Wide<T>, V> filter(const T* weight, const T* bias) const {
    const int64_t channel = slab + lane_channel;
    ColumnFilter<Wide<T>, V> filter;
#pragma unroll
    for (int first = 0; first < 9 * V; first += V) {
      const auto run =
          widen(load_run<V>(weight + channel * 9 + first, 9 * min(count, V) - first, t.packed));
#pragma unroll
      for (int i = 0; i < V; ++i) filter.weights[(first + i) % 9][(first + i) / 9] = run[i];
    }
    filter.bias = bias ? widen(load_run<V>(bias + channel, count, t.packed)) : Pack<Wide<T>, V>{};
    return filter;
  }

  __device__ __forceinline__ void write(T* address, const Pack<Wide<T>, V>& values) const {
    store_run(address, count, t.packed, narrow<T>(values));
  }

  const Tiling& t;
  int64_t image;
  int part, slab, top, left, rows, cols, lane_channel, count;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    mrb_hidden_forward_kernel(const __grid_constant__ Tiling t, const T* hidden, const T* weight,
                              const T* bias, T* out) {
  constexpr int V = kForwardWidth<T>, kSlab = Tile<T, V>::kSlab;
  const Tile<T, V> tile(t);
  tile.template stage<1>(shared_memory<T>(), hidden);
  auto filter = tile.filter(weight, bias);
  wait_copies();
  __syncthreads();

  const int col = threadIdx.x / kLanes, pitch = t.halo_width[0] * kSlab;
  if (col >= tile.cols) return;
  const T* source = shared_memory<T>() + col * kSlab + tile.lane_channel;
  filter.push(hardswish(load_triple<V>(source, kSlab)));
  filter.push(hardswish(load_triple<V>(source += pitch, kSlab)));
  out += tile.offset(0, col, tile.lane_channel);
#pragma unroll 2
  for (int row = 0; row < tile.rows; ++row, out += int64_t{t.width} * t.channels) {
    tile.write(out, hardswish(filter.push(hardswish(load_triple<V>(source += pitch, kSlab)))));
  }
}

// `sums` is (tiles, kSums, channels).
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    mrb_hidden_backward_kernel(const __grid_constant__ Tiling t, const MrbHiddenBackward data,
                               Wide<T>* sums) {
  using A = Wide<T>;
  constexpr int V = kBackwardWidth, kSlab = Tile<T, V>::kSlab;
  const Tile<T, V> tile(t);
  const int grad_pitch = t.halo_width[0] * kSlab, hidden_pitch = t.halo_width[1] * kSlab;
  T* const grads = shared_memory<T>();
  T* const hiddens = grads + (t.tile_height + 2) * grad_pitch;
  tile.template stage<2>(hiddens, static_cast<const T*>(data.hidden));
  tile.template stage<1>(grads, static_cast<const T*>(data.grad_out));
  auto filter = tile.filter(static_cast<const T*>(data.weight), static_cast<const T*>(data.bias));
  wait_copies();
  __syncthreads();

  // First g replaces grad_out, in the columns from -1 on. Only the tile's own pixels are summed.
  Pack<A, kSums * V> own_sums{};
  const int column = threadIdx.x / kLanes, own = column * kSlab + tile.lane_channel;
  const int64_t map_pitch = int64_t{t.width} * t.channels;
  if (column < tile.cols + 2) {
    const T* source = hiddens + own;
    Triple<A, V> window[3];
    window[0] = hardswish(load_triple<V>(source, kSlab));
    window[1] = hardswish(load_triple<V>(source += hidden_pitch, kSlab));
    auto* cell = as_pack<V>(grads + own);
    int64_t offset = tile.offset(-1, column - 1, tile.lane_channel);
#pragma unroll 3
    for (int row = -1; row <= tile.rows; ++row, cell += grad_pitch / V, offset += map_pitch) {
      window[2] = hardswish(load_triple<V>(source += hidden_pitch, kSlab));
      Pack<A, V> level = filter.bias, g = widen(load_shared(cell));
#pragma unroll
      for (int i = 0; i < 3; ++i) level = filter.add_row(level, i, window[i]);
#pragma unroll
      for (int v = 0; v < V; ++v) g[v] = hardswish_backward(level[v], g[v]);
      store_shared(cell, narrow<T>(g), tile.contains(row, column - 1));
      if (within(row, tile.rows) && within(column - 1, tile.cols)) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
#pragma unroll
          for (int tap = 0; tap < 9; ++tap) {
            own_sums[tap * V + v] += g[v] * window[tap / 3].pixel[tap % 3][v];
          }
          own_sums[9 * V + v] += g[v];
        }
        if (data.out) tile.write(static_cast<T*>(data.out) + offset, hardswish(level));
      }
      window[0] = window[1];
      window[1] = window[2];
    }
  }
  __syncthreads();

  if (column < tile.cols) {
    ColumnFilter<A, V> flipped{};
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) flipped.weights[tap] = filter.weights[8 - tap];
    const T *source = grads + own, *centre = hiddens + own + hidden_pitch + 2 * kSlab;
    flipped.push(load_triple<V>(source, kSlab));
    flipped.push(load_triple<V>(source += grad_pitch, kSlab));
    T* target = static_cast<T*>(data.grad_hidden) + tile.offset(0, column, tile.lane_channel);
#pragma unroll 2
    for (int row = 0; row < tile.rows; ++row, target += map_pitch) {
      Pack<A, V> grad = flipped.push(load_triple<V>(source += grad_pitch, kSlab));
      const Pack<A, V> x = widen(load_shared(as_pack<V>(centre += hidden_pitch)));
#pragma unroll
      for (int v = 0; v < V; ++v) {
        grad[v] = hardswish_backward(x[v], grad[v]);
        own_sums[10 * V + v] += grad[v];
      }
      tile.write(target, grad);
    }
  }
  __syncthreads();

  sum_columns<V>(own_sums, kLanes, shared_memory<A>(), [&](int lane, int k, A total) {
    const int channel = tile.slab + lane * V + k % V;
    store(sums + (int64_t{tile.part} * kSums + k / V) * t.channels + channel, total,
          channel < t.channels);
  });
}

template <class T>
__global__ void __launch_bounds__(Totals::kThreads, 1)
    mrb_hidden_weight_kernel(const Wide<T>* sums, int64_t tiles, Divisor channels,
                             const MrbHiddenBackward data) {
  const int64_t columns = int64_t{kSums} * channels;
  const T total = narrow<T>(Totals::sum(sums, tiles, columns, Totals::column() < columns));
  if (!Totals::writes(columns)) return;
  int64_t index = Totals::column();
  const int64_t channel = channels.peel(index);
  store(index < 9    ? static_cast<T*>(data.grad_weight) + channel * 9 + index
        : index == 9 ? static_cast<T*>(data.grad_bias) + channel
                     : static_cast<T*>(data.grad_hidden_sum) + channel,
        total);
}

// Tiles are as tall as shared memory allows, unless that leaves multiprocessors idle.
template <class T>
std::pair<Tiling, Grid> plan(const MrbHidden& p, int lane_width, bool backward) {
  const int slab = kLanes * lane_width, ring = backward ? 2 : 0;
  Tiling t;
  t.height = Divisor(p.height);
  t.width = Divisor(p.width);
  t.channels = Divisor(p.channels);
  t.tile_width = even_piece(p.width, kColumns - ring);
  t.halo_width[0] = Divisor(t.tile_width + 2);
  t.halo_width[1] = Divisor(t.tile_width + 4);
  t.slabs = Divisor(ceil_div(p.channels, slab));
  t.tiles_across = Divisor(ceil_div(p.width, t.tile_width));
  t.packed = p.channels % kPackSize<T> == 0;
  const auto bytes = [&](int64_t rows) {
    const int64_t pixels = (rows + 2) * t.halo_width[0] + backward * (rows + 4) * t.halo_width[1];
    return pixels * slab * int64_t{sizeof(T)};
  };
  const int64_t strips = p.batch * t.slabs * t.tiles_across;
  // The backward pass has the wider halo, and its pixels grow with the type. Two blocks fit.
  const int budget =
      std::min(tile_kib * (backward && sizeof(T) > 2 ? 1700 : 1024), gpu::max_shared_bytes() / 2);
  const int64_t fitting = (budget - bytes(0)) / (bytes(1) - bytes(0));
  const int64_t spread = ceil_div(p.height, ceil_div(2 * gpu::multiprocessors(), strips));
  t.tile_height = even_piece(p.height, std::min(fitting, std::max<int64_t>(spread, 4)));
  t.tiles_down = Divisor(ceil_div(p.height, t.tile_height));
  const auto threads = static_cast<unsigned>(round_up((t.tile_width + ring) * kLanes, kWarpSize));
  const int64_t sum_bytes = column_sum_bytes<Wide<T>>(threads, kLanes, kSums * lane_width);
  return {t,
          {strips * t.tiles_down, threads, std::max(bytes(t.tile_height), backward * sum_bytes)}};
}

template <class T>
void run_forward(const MrbHidden& p, const MrbHiddenForward& data, Device& device) {
  auto [tiling, grid] = plan<T>(p, kForwardWidth<T>, false);
  tiling.packed &= are_aligned(data.hidden, data.weight, data.bias, data.out);
  launch(mrb_hidden_forward_kernel<T>, grid, device.stream(), tiling,
         static_cast<const T*>(data.hidden), static_cast<const T*>(data.weight),
         static_cast<const T*>(data.bias), static_cast<T*>(data.out));
}

template <class T>
void run_backward(const MrbHidden& p, const MrbHiddenBackward& data, Device& device) {
  using A = Wide<T>;
  auto [tiling, grid] = plan<T>(p, kBackwardWidth, true);
  tiling.packed &=
      are_aligned(data.grad_out, data.hidden, data.weight, data.bias, data.out, data.grad_hidden);
  const int64_t tiles = grid.blocks / tiling.slabs;
  A* sums = device.scratch_array<A>(tiles * kSums * p.channels);
  launch(mrb_hidden_backward_kernel<T>, grid, device.stream(), tiling, data, sums);
  launch(mrb_hidden_weight_kernel<T>, Totals::grid<A>(kSums * p.channels), device.stream(), sums,
         tiles, Divisor(p.channels), data);
}

}  // namespace
}  // namespace mbaops::cuda

namespace mbaops {

void mrb_hidden_forward(const MrbHidden& problem, const MrbHiddenForward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_forward<T>(problem, data, device); });
}

void mrb_hidden_backward(const MrbHidden& problem, const MrbHiddenBackward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_backward<T>(problem, data, device); });
}

}  // namespace mbaops
