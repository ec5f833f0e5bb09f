// The middle of an MRB, on NHWC maps:
//   active = hardswish(hidden),  level = bias + depthwise3x3(active),  out = hardswish(level)
//   g = hardswish'(level) * grad_out,  grad_hidden = hardswish'(hidden) * flipped_depthwise3x3(g)
//   grad_weight[tap] = sum g * active[+tap],  grad_bias = sum g
//
// A block copies a tile of pixels with its halo to shared memory, 16 bytes at a time. Sixteen lanes
// then run down each column of the tile, each with the filters of a few channels in registers. The
// backward pass recomputes `level` up to one pixel beyond the tile and keeps g in shared memory, so
// each map moves once. Memory bandwidth limits the speed, though in the half types arithmetic takes
// nearly as long.
#include "cuda/mrb/mrb_hidden.h"

#include <algorithm>

#include "core/mrb_hidden.h"
#include "cuda/common/partial_sums.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable tile_kib("mrb_hidden.tile_kib", {64, 44, 30});

constexpr int kColumnLanes = 16, kColumns = 16, kThreads = kColumnLanes * kColumns;
constexpr int kSums = 11;  // for each channel: nine taps, the bias, and grad_hidden

// The number of channels for each lane.
template <class T>
constexpr int kForwardWidth = sizeof(T) == 2 ? 4 : 2;
constexpr int kBackwardWidth = 2;

struct HiddenTiling {
  int height, width, channels;
  Split rows, cols, slabs;  // `slabs` cuts the channels
  Divisor halo_width[2];    // with a halo of one pixel, and of two
  bool packed;
};

// A block's tile, and one thread's column and channels in it.
template <class T, int V>
struct HiddenTile {
  static constexpr int kSlab = kColumnLanes * V;  // a block's channels

  __device__ __forceinline__ explicit HiddenTile(const HiddenTiling& tiling) : t(tiling) {
    int index = blockIdx.x;
    slab = t.slabs.peel_start(index);
    part = index;
    left = t.cols.peel_start(index);
    top = t.rows.peel_start(index);
    image = int64_t{index} * t.height * t.width * t.channels;
    rows = min(int{t.rows.size}, t.height - top);
    cols = min(int{t.cols.size}, t.width - left);
    lane_channel = threadIdx.x % kColumnLanes * V;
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

  __device__ __forceinline__ ColumnFilter<Acc<T>, V> filter(const T* weight, const T* bias) const {
    const int64_t channel = slab + lane_channel;
    ColumnFilter<Acc<T>, V> filter;
#pragma unroll
    for (int first = 0; first < 9 * V; first += V) {
      const int left = 9 * min(count, V) - first;
      filter.set_weights(first, upcast(load_run<V>(weight + channel * 9 + first, left, t.packed)));
    }
    filter.bias = bias ? upcast(load_run<V>(bias + channel, count, t.packed)) : Pack<Acc<T>, V>{};
    return filter;
  }

  __device__ __forceinline__ void write(T* address, const Pack<Acc<T>, V>& values) const {
    store_run(address, count, t.packed, downcast<T>(values));
  }

  const HiddenTiling& t;
  int64_t image;
  int part, slab, top, left, rows, cols, lane_channel, count;
};

// Loads three adjacent pixels from a tile, and applies Hardswish.
template <int V, class T>
__device__ __forceinline__ Triple<Acc<T>, V> load_active(const T* shared) {
  const auto x = load_triple<V>(shared, kColumnLanes * V);
  return generate<3>([&](int j) { return hardswish(x[j]); });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    mrb_hidden_forward_kernel(const __grid_constant__ HiddenTiling t, const T* hidden,
                              const T* weight, const T* bias, T* out) {
  constexpr int V = kForwardWidth<T>, kSlab = HiddenTile<T, V>::kSlab;
  const HiddenTile<T, V> tile(t);
  tile.template stage<1>(shared_memory<T>(), hidden);
  auto filter = tile.filter(weight, bias);
  wait_copies();
  __syncthreads();

  const int col = threadIdx.x / kColumnLanes, pitch = t.halo_width[0] * kSlab;
  if (col >= tile.cols) return;
  const T* source = shared_memory<T>() + col * kSlab + tile.lane_channel;
  filter.push(load_active<V>(source));
  filter.push(load_active<V>(source += pitch));
  out += tile.offset(0, col, tile.lane_channel);
#pragma unroll 2
  for (int row = 0; row < tile.rows; ++row, out += int64_t{t.width} * t.channels) {
    tile.write(out, hardswish(filter.push(load_active<V>(source += pitch))));
  }
}

// `sums` is (tiles, kSums, channels).
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    mrb_hidden_backward_kernel(const __grid_constant__ HiddenTiling t, const MrbHiddenBackward data,
                               Acc<T>* sums) {
  using A = Acc<T>;
  constexpr int V = kBackwardWidth, kSlab = HiddenTile<T, V>::kSlab;
  const HiddenTile<T, V> tile(t);
  const int grad_pitch = t.halo_width[0] * kSlab, hidden_pitch = t.halo_width[1] * kSlab;
  T* const grads = shared_memory<T>();
  T* const hiddens = grads + (t.rows.size + 2) * grad_pitch;
  tile.template stage<2>(hiddens, static_cast<const T*>(data.hidden));
  tile.template stage<1>(grads, static_cast<const T*>(data.grad_out));
  auto filter = tile.filter(static_cast<const T*>(data.weight), static_cast<const T*>(data.bias));
  wait_copies();
  __syncthreads();

  // First, g overwrites grad_out in the tile and its halo. Only the tile's own pixels are summed.
  Pack<Pack<A, V>, kSums> own_sums{};
  const int column = threadIdx.x / kColumnLanes, own = column * kSlab + tile.lane_channel;
  const int64_t map_pitch = int64_t{t.width} * t.channels;
  if (column < tile.cols + 2) {
    const T* source = hiddens + own;
    Triple<A, V> window[3];
    window[0] = load_active<V>(source);
    window[1] = load_active<V>(source += hidden_pitch);
    auto* cell = as_pack<V>(grads + own);
    T* out = static_cast<T*>(data.out ? data.out : data.grad_hidden) +
             tile.offset(-1, column - 1, tile.lane_channel);
#pragma unroll 3
    for (int row = -1; row <= tile.rows; ++row, cell += grad_pitch / V, out += map_pitch) {
      window[2] = load_active<V>(source += hidden_pitch);
      Pack<A, V> level = filter.bias;
#pragma unroll
      for (int i = 0; i < 3; ++i) level = filter.add_row(level, i, window[i]);
      const auto g = activate_backward(level, upcast(load_shared(cell)), Activation::hardswish);
      store_shared(cell, downcast<T>(g), tile.contains(row, column - 1));
      if (within(row, tile.rows) && within(column - 1, tile.cols)) {
#pragma unroll
        for (int tap = 0; tap < 9; ++tap) own_sums[tap] += g * window[tap / 3][tap % 3];
        own_sums[9] += g;
        if (data.out) tile.write(out, hardswish(level));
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
      const auto grad_active = flipped.push(load_triple<V>(source += grad_pitch, kSlab));
      const auto x = upcast(load_shared(as_pack<V>(centre += hidden_pitch)));
      auto grad = activate_backward(x, grad_active, Activation::hardswish);
      own_sums[10] += grad;
      tile.write(target, grad);
    }
  }
  __syncthreads();

  const auto flat_sums = generate<kSums * V>([&](int k) { return own_sums[k / V][k % V]; });
  sum_columns<V>(flat_sums, kColumnLanes, shared_memory<A>(), [&](int lane, int k, A total) {
    const int channel = tile.slab + lane * V + k % V;
    store(sums + (int64_t{tile.part} * kSums + k / V) * t.channels + channel, total,
          channel < t.channels);
  });
}

// Tiles are as tall as shared memory allows, unless that leaves multiprocessors idle.
template <class T>
std::pair<HiddenTiling, Grid> plan(const MrbHidden& p, int lane_width, bool backward,
                                   bool aligned) {
  const int slab = kColumnLanes * lane_width, halo_columns = backward ? 2 : 0;
  HiddenTiling t{checked_int(p.height), checked_int(p.width), checked_int(p.channels)};
  t.cols = Split::even(p.width, kColumns - halo_columns);
  t.halo_width[0] = Divisor(t.cols.size + 2);
  t.halo_width[1] = Divisor(t.cols.size + 4);
  t.slabs = Split(p.channels, slab);
  t.packed = aligned && p.channels % kPackSize<T> == 0;
  const auto bytes = [&](int64_t rows) {
    const int64_t pixels = (rows + 2) * t.halo_width[0] + backward * (rows + 4) * t.halo_width[1];
    return pixels * slab * int64_t{sizeof(T)};
  };
  const int64_t strips = p.batch * t.slabs.count * t.cols.count;
  // The backward pass of wide types gets more room for its wider halo. Two blocks always fit.
  const int budget =
      std::min(tile_kib * (backward && sizeof(T) > 2 ? 1700 : 1024), gpu::max_shared_bytes() / 2);
  const int64_t fitting = (budget - bytes(0)) / (bytes(1) - bytes(0));
  const int64_t spread = ceil_div(p.height, ceil_div(2 * gpu::multiprocessors(), strips));
  t.rows = Split::even(p.height, std::min(fitting, std::max<int64_t>(spread, 4)));
  const int threads = round_up((t.cols.size + halo_columns) * kColumnLanes, kWarpSize);
  const int64_t sum_bytes = column_sum_bytes<Acc<T>>(threads, kColumnLanes, kSums * lane_width);
  return {t, {strips * t.rows.count, threads, std::max(bytes(t.rows.size), backward * sum_bytes)}};
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::mrb_hidden_forward(const MrbHidden& p, const MrbHiddenForward& data, Device& device) {
  using namespace cuda;
  const bool aligned = are_aligned(data.hidden, data.weight, data.bias, data.out);
  visit_dtype(p.dtype, [&]<class T>(T) {
    const auto [tiling, grid] = plan<T>(p, kForwardWidth<T>, false, aligned);
    launch(mrb_hidden_forward_kernel<T>, grid, device.stream(), tiling, data.hidden, data.weight,
           data.bias, data.out);
  });
}

void mbaops::mrb_hidden_backward(const MrbHidden& p, const MrbHiddenBackward& data,
                                 Device& device) {
  using namespace cuda;
  const bool aligned =
      are_aligned(data.grad_out, data.hidden, data.weight, data.bias, data.out, data.grad_hidden);
  visit_dtype(p.dtype, [&]<class T>(T) {
    const auto [tiling, grid] = plan<T>(p, kBackwardWidth, true, aligned);
    const int64_t tiles = grid.blocks / tiling.slabs.count;
    auto* sums = device.scratch_array<Acc<T>>(tiles * kSums * p.channels);
    launch(mrb_hidden_backward_kernel<T>, grid, device.stream(), tiling, data, sums);
    sum_tables({sums, tiles, true},
               {p.dtype, p.channels, 9, data.grad_weight, data.grad_bias, data.grad_hidden_sum},
               device);
  });
}
