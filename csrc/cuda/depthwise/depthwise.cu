// Depthwise convolution: the choice of kernel, and the kernels for any geometry and for fp64.
//   out[n,c,y,x] = act(bias[c] + sum_ij weight[c,i,j] * x[n,c, rows.source(y,i), cols.source(x,j)])
//
// Here a thread owns one element of the output or of grad_x, in memory order, and leaves reuse to
// the L1 cache, so load instructions limit the speed. Every weight gradient, tiled or not, is first
// summed into tables that each have one owner, and then across the tables in a fixed order.
#include <algorithm>

#include "cuda/common/activation.h"
#include "cuda/common/map.h"
#include "cuda/common/reduce.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTapsAtOnce = 9;

struct Geometry {
  explicit Geometry(const Depthwise& p)
      : in(p.layout, p.batch, p.channels, p.rows.in, p.cols.in),
        out(p.layout, p.batch, p.channels, p.rows.out, p.cols.out),
        rows(p.rows),
        cols(p.cols),
        row_stride(p.rows.stride),
        col_stride(p.cols.stride),
        window_width(p.cols.kernel),
        taps(Divisor(p.rows.kernel * p.cols.kernel)) {}

  Map<> in, out;
  ConvAxis rows, cols;
  Divisor row_stride, col_stride, window_width;
  int taps;
};

// The position in the source that a tap links to `position` in the target, or -1.
template <bool kBackward>
__device__ __forceinline__ int64_t linked(const ConvAxis& axis, const Divisor& stride, int position,
                                          int tap) {
  if constexpr (kBackward) {
    int64_t source = position + axis.padding - tap * axis.dilation;
    return source >= 0 && stride.peel(source) == 0 && source < axis.out ? source : -1;
  } else {
    const int64_t source = axis.source(position, tap);
    return source < axis.in ? source : -1;
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 4)
    depthwise_any_kernel(const Geometry g, const Stencil stencil) {
  const Map<>&from = kBackward ? g.out : g.in, &to = kBackward ? g.in : g.out;
  const int64_t index = global_thread();
  if (index >= to.size) return;
  const Position at = to.position(index);
  const T* plane = static_cast<const T*>(stencil.source) + from.offset(at.image, at.channel, 0, 0);
  const T* weight = static_cast<const T*>(stencil.weight) + int64_t{at.channel} * g.taps;
  Wide<T> sum = stencil.bias ? widen(load(static_cast<const T*>(stencil.bias) + at.channel)) : 0;
#pragma unroll 1
  for (int i = 0; i < g.rows.kernel; ++i, weight += g.window_width) {
    const int64_t row = linked<kBackward>(g.rows, g.row_stride, at.row, i);
#pragma unroll 3
    for (int j = 0; j < g.window_width; ++j) {
      const int64_t col = linked<kBackward>(g.cols, g.col_stride, at.col, j);
      const bool inside = row >= 0 && col >= 0;
      sum +=
          widen(load(weight + j, inside)) * widen(load(plane + from.offset(0, row, col), inside));
    }
  }
  if (!kBackward) sum = activate(sum, stencil.activation);
  store(static_cast<T*>(stencil.target) + index, narrow<T>(sum));
}

struct WeightSplit {
  Divisor tap_groups, channel_groups;
  int64_t warps, pixels, pixels_per_split;
};

// A warp owns up to nine taps over one split of the output's pixels. Its lanes take 32 channels if
// those are adjacent in memory, and else 32 pixels of one channel.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    depthwise_any_weight_kernel(const Geometry g, const WeightSplit split, const T* grad_out,
                                const T* x, Wide<T>* tables) {
  int64_t warp = global_thread() / kWarpSize;
  if (warp >= split.warps) return;
  const int lane = threadIdx.x % kWarpSize;
  const int first_tap = split.tap_groups.peel(warp) * kTapsAtOnce;
  const int group = split.channel_groups.peel(warp);
  const bool across_channels = g.in.interleaved;
  const int64_t channel = across_channels ? int64_t{group} * kWarpSize + lane : group;
  const bool has_channel = channel < g.in.channels;

  Wide<T> sums[kTapsAtOnce + 1] = {};
  const int64_t begin = warp * split.pixels_per_split;
  const int64_t end = has_channel ? min(begin + split.pixels_per_split, split.pixels) : 0;
#pragma unroll 1
  for (int64_t pixel = begin + (across_channels ? 0 : lane); pixel < end;
       pixel += across_channels ? 1 : kWarpSize) {
    int64_t image = pixel;
    const int out_col = g.out.width.peel(image), out_row = g.out.height.peel(image);
    const Wide<T> grad = widen(load(grad_out + g.out.offset(image, channel, out_row, out_col)));
    const T* plane = x + g.in.offset(image, channel, 0, 0);
#pragma unroll
    for (int k = 0; k < kTapsAtOnce; ++k) {
      int i = first_tap + k;
      const int j = g.window_width.peel(i);
      const int64_t row = g.rows.source(out_row, i), col = g.cols.source(out_col, j);
      const bool inside = first_tap + k < g.taps && g.in.contains(row, col);
      const Wide<T> value = widen(load(plane + g.in.offset(0, row, col), inside));
      if (inside) sums[k] += grad * value;
    }
    sums[kTapsAtOnce] += grad;
  }

  Wide<T>* table = tables + (warp * g.in.channels + channel) * (g.taps + 1);
  const bool writes = has_channel && (across_channels || lane == 0);
#pragma unroll
  for (int k = 0; k <= kTapsAtOnce; ++k) {
    const Wide<T> sum = across_channels ? sums[k] : warp_sum(sums[k]);
    if (k < kTapsAtOnce) {
      store(table + first_tap + k, sum, writes && first_tap + k < g.taps);
    } else {
      store(table + g.taps, sum, writes && first_tap == 0);
    }
  }
}

// A block owns 32 entries of the table, and each of its warps a share of the splits.
template <class T>
__global__ void __launch_bounds__(1024)
    depthwise_sum_tables_kernel(const PartialSums partial, int64_t entries, const Divisor minor,
                                int taps, T* grad_weight, T* grad_bias) {
  const int64_t entry = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const auto* column = static_cast<const Wide<T>*>(partial.data) + entry;
  Wide<T> sum = 0;
#pragma unroll 4
  for (int64_t split = threadIdx.y; split < partial.splits; split += blockDim.y) {
    sum += load(column + split * entries, entry < entries);
  }
  Wide<T>* shares = shared_memory<Wide<T>>() + threadIdx.x;
  store_shared(shares + threadIdx.y * kWarpSize, sum);
  __syncthreads();
  if (threadIdx.y != 0 || entry >= entries) return;
#pragma unroll 1
  for (int warp = 1; warp < int(blockDim.y); ++warp) sum += load_shared(shares + warp * kWarpSize);
  int64_t slow = entry;
  const int64_t fast = minor.peel(slow);
  const int64_t channel = partial.tap_major ? fast : slow, tap = partial.tap_major ? slow : fast;
  store(tap < taps ? grad_weight + channel * taps + tap : grad_bias + channel, narrow<T>(sum));
}

std::optional<PartialSums> run_tiled(const Depthwise& p, const Stencil& stencil, Device& device) {
  const int64_t window = p.rows.kernel;
  auto keeps_size = [&](const ConvAxis& axis) {
    return axis.kernel == window && axis.stride == 1 && axis.padding == window / 2 * axis.dilation;
  };
  auto halves_size = [&](const ConvAxis& axis) {
    return axis.kernel == window && axis.stride == 2 && axis.dilation == 1;
  };
  if (p.dtype == DType::f64 || (window != 3 && window != 5 && window != 7)) return {};
  if (window != 7 && halves_size(p.rows) && halves_size(p.cols)) {
    const auto partial = stencil_halving(p, stencil, device);
    return partial ? partial : stencil_strided(p, stencil, device);
  }
  if (!keeps_size(p.rows) || !keeps_size(p.cols)) return {};
  return p.layout == Layout::nchw ? stencil_planar(p, stencil, device)
                                  : stencil_interleaved(p, stencil, device);
}

template <bool kBackward>
void run_any(const Depthwise& p, const Stencil& stencil, Device& device) {
  const Geometry g(p);
  const Grid grid{ceil_div(kBackward ? g.in.size : g.out.size, kThreads), kThreads};
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(depthwise_any_kernel<T, kBackward>, grid, device.stream(), g, stencil);
  });
}

PartialSums sum_any_weight_gradient(const Depthwise& p, const DepthwiseBackward& data,
                                    Device& device) {
  const Geometry g(p);
  WeightSplit split;
  split.tap_groups = Divisor(ceil_div(g.taps, kTapsAtOnce));
  split.channel_groups = Divisor(ceil_div(p.channels, g.in.interleaved ? kWarpSize : 1));
  split.pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t warps_per_split = int64_t{split.tap_groups} * split.channel_groups;
  const int64_t wanted = ceil_div(64 * gpu::multiprocessors(), warps_per_split);
  // The lower limit keeps the tables under a quarter of the output.
  split.pixels_per_split = std::max(ceil_div(split.pixels, wanted), 8 * (g.taps + int64_t{1}));
  const int64_t splits = ceil_div(split.pixels, split.pixels_per_split);
  split.warps = splits * warps_per_split;
  return visit_dtype(p.dtype, [&]<class T>(T) {
    auto* tables = device.scratch_array<Wide<T>>(splits * p.channels * (g.taps + 1));
    launch(depthwise_any_weight_kernel<T>, {ceil_div(split.warps * kWarpSize, kThreads), kThreads},
           device.stream(), g, split, static_cast<const T*>(data.grad_out),
           static_cast<const T*>(data.x), tables);
    return PartialSums{tables, splits, false};
  });
}

void sum_tables(const Depthwise& p, const PartialSums& partial, const DepthwiseBackward& data,
                Device& device) {
  const int taps = static_cast<int>(p.rows.kernel * p.cols.kernel);
  const int64_t entries = p.channels * (taps + 1);
  const int warps = power_of_two(partial.splits / 4, 1, 32);
  const Grid grid{ceil_div(entries, kWarpSize), dim3(kWarpSize, warps),
                  warps * kWarpSize * bytes_of(accumulator(p.dtype))};
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(depthwise_sum_tables_kernel<T>, grid, device.stream(), partial, entries,
           Divisor(partial.tap_major ? p.channels : taps + 1), taps,
           static_cast<T*>(data.grad_weight), static_cast<T*>(data.grad_bias));
  });
}

}  // namespace
}  // namespace mbaops::cuda

namespace mbaops {

void depthwise_forward(const Depthwise& problem, const DepthwiseForward& data, Device& device) {
  const cuda::Stencil stencil{data.x,  data.weight, data.bias,      data.out,
                              nullptr, false,       data.activation};
  if (!cuda::run_tiled(problem, stencil, device)) cuda::run_any<false>(problem, stencil, device);
}

void depthwise_backward(const Depthwise& problem, const DepthwiseBackward& data, Device& device) {
  if (!data.grad_x && !data.grad_weight) return;
  const void* x = data.grad_weight ? data.x : nullptr;
  const cuda::Stencil stencil{data.grad_out, data.weight,     nullptr, data.grad_x, x,
                              true,          Activation::none};
  std::optional<cuda::PartialSums> partial = cuda::run_tiled(problem, stencil, device);
  if (!partial) {
    if (data.grad_x) cuda::run_any<true>(problem, stencil, device);
    if (data.grad_weight) partial = cuda::sum_any_weight_gradient(problem, data, device);
  }
  if (data.grad_weight) cuda::sum_tables(problem, *partial, data, device);
}

}  // namespace mbaops
