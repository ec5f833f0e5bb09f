// Depthwise convolution: the two variants, and the plain kernels for any geometry and dtype.
//
// In the plain kernels a thread computes one element of the output or of grad_x, in memory order,
// and leaves reuse to the L1 cache. The number of load instructions limits the speed.
#include <algorithm>

#include "cuda/common/map.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTapsAtOnce = 9;

struct PlainShape {
  explicit PlainShape(const Depthwise& p)
      : in(p.layout, p.batch, p.channels, p.rows.in, p.cols.in),
        out(p.layout, p.batch, p.channels, p.rows.out, p.cols.out),
        rows(p.rows),
        cols(p.cols),
        row_stride(p.rows.stride),
        col_stride(p.cols.stride),
        window_width(p.cols.kernel),
        taps(checked_int(p.rows.kernel * p.cols.kernel)) {}

  Map<> in, out;
  ConvAxis rows, cols;
  Divisor row_stride, col_stride, window_width;
  int taps;
};

// Returns the position in the source that a tap links to `position` in the target. The result is
// negative if there is none.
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
    depthwise_plain_kernel(const PlainShape g, const Pass<T> pass) {
  const Map<>&from = kBackward ? g.out : g.in, &to = kBackward ? g.in : g.out;
  const int64_t index = global_thread();
  if (index >= to.size) return;
  const Position at = to.position(index);
  const T* plane = pass.source + from.offset(at.image, at.channel, 0, 0);
  Pack<Acc<T>, 1> sum{};
  pass.visit_weight([&](const auto* weight) {
    weight += int64_t{at.channel} * g.taps;
#pragma unroll 1
    for (int i = 0; i < g.rows.kernel; ++i, weight += g.window_width) {
      const int64_t row = linked<kBackward>(g.rows, g.row_stride, at.row, i);
#pragma unroll 3
      for (int j = 0; j < g.window_width; ++j) {
        const int64_t col = linked<kBackward>(g.cols, g.col_stride, at.col, j);
        const bool inside = row >= 0 && col >= 0;
        sum += pass.load_weight(weight + j, inside) *
               upcast(load(plane + from.offset(0, row, col), inside));
      }
    }
  });
  if constexpr (!kBackward) {
    const auto coefficients = read<T>(pass.epilogue, at.channel);
    sum = activate(coefficients.normalise(sum), pass.epilogue.activation, coefficients.slope);
  }
  store(pass.target + index, downcast<T>(sum[0]));
}

struct WeightPlan {
  Divisor tap_groups, channel_groups;
  int64_t warps, pixels, pixels_per_part;
};

// A warp sums up to nine taps over one part of the output's pixels. Its lanes take 32 channels in
// NHWC, and 32 pixels of one channel in NCHW.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    depthwise_plain_weight_kernel(const PlainShape g, const WeightPlan plan, const T* grad_out,
                                  const T* x, Acc<T>* tables) {
  int64_t warp = global_thread() / kWarpSize;
  if (warp >= plan.warps) return;
  const int lane = threadIdx.x % kWarpSize;
  const int first_tap = plan.tap_groups.peel(warp) * kTapsAtOnce;
  const int group = plan.channel_groups.peel(warp);
  const bool across_channels = g.in.nhwc;
  const int64_t channel = across_channels ? int64_t{group} * kWarpSize + lane : group;
  const bool has_channel = channel < g.in.channels;

  Acc<T> sums[kTapsAtOnce + 1] = {};
  const int64_t begin = warp * plan.pixels_per_part;
  const int64_t end = has_channel ? min(begin + plan.pixels_per_part, plan.pixels) : 0;
#pragma unroll 1
  for (int64_t pixel = begin + (across_channels ? 0 : lane); pixel < end;
       pixel += across_channels ? 1 : kWarpSize) {
    int64_t image = pixel;
    const int out_col = g.out.width.peel(image), out_row = g.out.height.peel(image);
    const Acc<T> grad = upcast(load(grad_out + g.out.offset(image, channel, out_row, out_col)));
    const T* plane = x + g.in.offset(image, channel, 0, 0);
#pragma unroll
    for (int k = 0; k < kTapsAtOnce; ++k) {
      int i = first_tap + k;
      const int j = g.window_width.peel(i);
      const int64_t row = g.rows.source(out_row, i), col = g.cols.source(out_col, j);
      const bool inside = first_tap + k < g.taps && g.in.contains(row, col);
      const Acc<T> value = upcast(load(plane + g.in.offset(0, row, col), inside));
      if (inside) sums[k] += grad * value;
    }
    sums[kTapsAtOnce] += grad;
  }

  Acc<T>* table = tables + (warp * g.in.channels + channel) * (g.taps + 1);
  const bool writes = has_channel && (across_channels || lane == 0);
#pragma unroll
  for (int k = 0; k <= kTapsAtOnce; ++k) {
    const Acc<T> sum = across_channels ? sums[k] : warp_sum(sums[k]);
    if (k < kTapsAtOnce) {
      store(table + first_tap + k, sum, writes && first_tap + k < g.taps);
    } else {
      store(table + g.taps, sum, writes && first_tap == 0);
    }
  }
}

PartialSums plain_weight_gradient(const Depthwise& p, const PlainShape& g, const Pass<>& pass,
                                  Device& device) {
  WeightPlan plan;
  plan.tap_groups = Divisor(ceil_div(g.taps, kTapsAtOnce));
  plan.channel_groups = Divisor(ceil_div(p.channels, g.in.nhwc ? kWarpSize : 1));
  plan.pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t warps_per_part = int64_t{plan.tap_groups} * plan.channel_groups;
  const int64_t wanted = ceil_div(64 * gpu::multiprocessors(), warps_per_part);
  // The lower limit keeps the tables under a quarter of the output's size.
  plan.pixels_per_part = std::max(ceil_div(plan.pixels, wanted), 8 * (g.taps + int64_t{1}));
  const PartialSums tables =
      pass.tables(p, ceil_div(plan.pixels, plan.pixels_per_part), false, device);
  plan.warps = tables.parts * warps_per_part;
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(depthwise_plain_weight_kernel<T>, Grid::covering(plan.warps * kWarpSize, kThreads),
           device.stream(), g, plan, pass.source, pass.x, tables.data);
  });
  return tables;
}

PartialSums run_plain(const Depthwise& p, const Pass<>& pass, Device& device) {
  const PlainShape g(p);
  const int64_t size = !pass.wants_target ? 0 : pass.backward ? g.in.size : g.out.size;
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(pass.backward ? depthwise_plain_kernel<T, true> : depthwise_plain_kernel<T, false>,
           Grid::covering(size, kThreads), device.stream(), g, pass);
  });
  return pass.wants_weight_gradient ? plain_weight_gradient(p, g, pass, device) : PartialSums{};
}

// ops/depthwise.py has the same conditions, so that it never chooses the tiled kernels in vain.
bool suits_tiles(const Depthwise& p) {
  const int64_t window = p.rows.kernel, stride = p.rows.stride;
  if (p.dtype == DType::f64 || p.cols.kernel != window || p.cols.stride != stride) return false;
  // Offsets within an image are 32-bit, and the halo of a tile must fit in shared memory.
  auto padded = [&](const ConvAxis& axis) { return axis.in + 2 * (axis.padding + window); };
  constexpr int64_t kMost = 1 << 28;
  const int64_t height = padded(p.rows), width = padded(p.cols);
  const bool fits = height <= kMost / width && p.channels * height * width <= INT32_MAX &&
                    p.batch * std::max(p.channels, height) <= kMost &&
                    window / 2 * p.cols.dilation <= 256;
  const bool small_window = window == 3 || window == 5;
  if (stride == 1) return fits && (small_window || window == 7);
  return fits && small_window && stride == 2 && p.rows.dilation == 1 && p.cols.dilation == 1;
}

PartialSums run_tiled(const Depthwise& p, const Pass<>& pass, Device& device) {
  if (!suits_tiles(p)) {
    throw std::invalid_argument(
        "depthwise_conv2d: the tiled kernels need float32 or a half type, an image of fewer than "
        "2^31 elements, and either a 3x3, 5x5 or 7x7 window at stride 1 that reaches at most 256 "
        "columns to each side, or an undilated 3x3 or 5x5 window at stride 2");
  }
  const auto run = p.rows.stride == 2         ? depthwise_stride2
                   : p.layout == Layout::nchw ? depthwise_nchw
                                              : depthwise_nhwc;
  return run(p, pass, device);
}

Pass<> pass_of(const Depthwise& p, const DepthwiseForward& data) {
  return {{false, true, false, data.epilogue},
          data.x,
          {data.weight, p.weight_dtype},
          data.out,
          data.out};
}

template <class Run>
void run_backward(Run run, const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  if (!data.grad_x && !data.grad_weight) return;
  const void* x = data.grad_weight ? data.x : data.grad_x;
  void* target = data.grad_x ? data.grad_x : const_cast<void*>(x);
  const PassOptions options{true, data.grad_x != nullptr, data.grad_weight != nullptr, {}};
  const PartialSums tables =
      run(p, {options, data.grad_out, {data.weight, p.weight_dtype}, target, x}, device);
  if (!data.grad_weight) return;
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  sum_tables(tables, {p.weight_dtype, p.channels, taps, data.grad_weight, data.grad_bias}, device);
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::depthwise_tiled_forward(const Depthwise& p, const DepthwiseForward& data,
                                     Device& device) {
  cuda::run_tiled(p, cuda::pass_of(p, data), device);
}

void mbaops::depthwise_plain_forward(const Depthwise& p, const DepthwiseForward& data,
                                     Device& device) {
  cuda::run_plain(p, cuda::pass_of(p, data), device);
}

void mbaops::depthwise_tiled_backward(const Depthwise& p, const DepthwiseBackward& data,
                                      Device& device) {
  cuda::run_backward(cuda::run_tiled, p, data, device);
}

void mbaops::depthwise_plain_backward(const Depthwise& p, const DepthwiseBackward& data,
                                      Device& device) {
  cuda::run_backward(cuda::run_plain, p, data, device);
}
