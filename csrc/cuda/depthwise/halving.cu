// Depthwise 3x3 convolution at stride 2 and padding 1, on NCHW planes whose rows are aligned.
//
// A thread owns a column of the input that is 128 bits wide, and walks down it two rows at a time.
// The one element that it needs from beside that column comes from the next lane, by a shuffle.
// A warp keeps to one channel, and so makes one table of the weights' gradient. Memory limits the
// speed.
#include <algorithm>

#include "cuda/common/activation.h"
#include "cuda/common/map.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable strip_rows("depthwise.halving_strip_rows", {8, 4, 16});

constexpr int kThreads = 128, kTaps = 9;

struct Strips {
  Map<int> in, out;
  Divisor columns, count;  // columns across a plane; strips down it
  int rows;                // of the output, in a strip
  int64_t walks;           // for one channel
};

// A thread's output rows [begin, end) of one column. A spare thread has none.
template <class T>
struct Walk {
  __device__ __forceinline__ Walk(const Strips& s, const void* weights) {
    int64_t image = warp = global_thread() / kWarpSize;
    lane = threadIdx.x % kWarpSize;
    channel = s.in.channels.peel(image);
    image = image * kWarpSize + lane;
    const bool active = image < s.walks;
    if (!active) image = 0;
    col = s.columns.peel(image) * kPackSize<T>;
    begin = s.count.peel(image) * s.rows;
    end = active ? min(begin + s.rows, int{s.out.height}) : begin;
    in = s.in.offset(image, channel, 2 * begin, col);
    out = s.out.offset(image, channel, begin, col / 2);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      weight[tap] = widen(load(static_cast<const T*>(weights) + int64_t{channel} * kTaps + tap));
    }
  }

  int64_t warp, in, out;  // the last two are the offsets of the walk's first elements
  int lane, channel, col, begin, end;
  float weight[kTaps];
};

// N adjacent elements, and then the one before or after them, which is zero outside the plane.
template <class T, int N, bool kBefore>
struct Run {
  __device__ __forceinline__ Run(const T* first, bool exists, bool has_neighbour, int lane)
      : own(load(as_pack<N>(first), exists)),
        shuffled(has_neighbour && lane != (kBefore ? 0 : kWarpSize - 1)),
        beside(load(first + (kBefore ? -1 : N), exists && has_neighbour && !shuffled)) {}

  // The whole warp calls this.
  __device__ __forceinline__ void unpack(float (&values)[N + 1]) const {
    const Pack<float, N> wide = widen(own);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i + kBefore] = wide[i];
    const float passed = kBefore ? __shfl_up_sync(kWholeWarp, wide[N - 1], 1)
                                 : __shfl_down_sync(kWholeWarp, wide[0], 1);
    values[kBefore ? 0 : N] = shuffled ? passed : widen(beside);
  }

  Pack<T, N> own;
  bool shuffled;
  T beside;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 8)
    depthwise_halving_kernel(const Strips s, const Stencil stencil) {
  constexpr int V = kPackSize<T>;
  const Walk<T> walk(s, stencil.weight);
  const T* x = static_cast<const T*>(stencil.source) + walk.in;
  T* out = static_cast<T*>(stencil.target) + walk.out;
  const float bias =
      stencil.bias ? widen(load(static_cast<const T*>(stencil.bias) + walk.channel)) : 0;
  auto fetch = [&](const T* first, bool exists) {
    return Run<T, V, true>(first, exists, walk.col > 0, walk.lane);
  };

  float rows[3][V + 1];
  fetch(x - s.in.row_stride, walk.begin > 0 && walk.begin < walk.end).unpack(rows[0]);
#pragma unroll 1
  for (int step = 0; step < s.rows; ++step, x += 2 * s.in.row_stride, out += s.out.row_stride) {
    const int row = walk.begin + step;
    const auto even = fetch(x, row < walk.end);
    const auto odd = fetch(x + s.in.row_stride, row < walk.end && 2 * row + 1 < s.in.height);
    even.unpack(rows[1]);
    odd.unpack(rows[2]);
    Pack<float, V / 2> sums;
#pragma unroll
    for (int v = 0; v < V / 2; ++v) {
      sums[v] = bias;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        sums[v] += walk.weight[tap] * rows[tap / 3][2 * v + tap % 3];
      }
    }
    store(as_pack<V / 2>(out), narrow<T>(activate(sums, stencil.activation)), row < walk.end);
#pragma unroll
    for (int v = 0; v <= V; ++v) rows[0][v] = rows[2][v];
  }
}

// Along each axis, tap 1 links output o to input 2o; taps 2 and 0 link o and o + 1 to input 2o + 1.
template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    depthwise_halving_backward_kernel(const Strips s, const Stencil stencil, float* tables,
                                      int64_t warps) {
  constexpr int V = kPackSize<T>;
  const Walk<T> walk(s, stencil.weight);
  const T* grad_out = static_cast<const T*>(stencil.source) + walk.out;
  const T* x = static_cast<const T*>(stencil.x ? stencil.x : stencil.target);
  T* grad_x = static_cast<T*>(stencil.target ? stencil.target : const_cast<void*>(stencil.x));
  const bool has_right = walk.col + V < s.in.width;
  auto fetch = [&](bool exists) {
    return Run<T, V / 2, false>(grad_out, exists, has_right, walk.lane);
  };

  float grads[2][V / 2 + 1], sums[kTaps + 1] = {};
  fetch(walk.begin < walk.end).unpack(grads[0]);
  int64_t offset = walk.in;
#pragma unroll 1
  for (int step = 0; step < s.rows; ++step, offset += 2 * s.in.row_stride) {
    const int row = walk.begin + step;
    const bool has_input[2] = {row < walk.end, row < walk.end && 2 * row + 1 < s.in.height};
    const bool has_below = row < walk.end && row + 1 < s.out.height;
    grad_out += s.out.row_stride;
    const auto below = fetch(has_below);
    Pack<T, V> inputs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      inputs[i] = load(as_pack<V>(x + offset + i * s.in.row_stride), has_input[i] && stencil.x);
    }
    below.unpack(grads[1]);

    Pack<float, V> results[2] = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int i = tap / 3 != 1, j = tap % 3 != 1, down = tap / 3 == 0, right = tap % 3 == 0;
      const Pack<float, V> input = widen(inputs[i]);
#pragma unroll
      for (int v = 0; v < V / 2; ++v) {
        const float grad = grads[down][v + right];
        results[i][2 * v + j] += walk.weight[tap] * grad;
        const bool linked = (down ? has_below : has_input[i]) && (v + right < V / 2 || has_right);
        if (linked) sums[tap] += input[2 * v + j] * grad;  // else 0 * NaN might count
        if (linked && tap == kTaps / 2) sums[kTaps] += grad;
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store(as_pack<V>(grad_x + offset + i * s.in.row_stride), narrow<T>(results[i]),
            has_input[i] && stencil.target);
    }
#pragma unroll
    for (int v = 0; v <= V / 2; ++v) grads[0][v] = grads[1][v];
  }
  if (!stencil.x) return;

  float mine = 0;
#pragma unroll
  for (int entry = 0; entry <= kTaps; ++entry) {
    const float sum = warp_sum(sums[entry]);
    if (walk.lane == entry) mine = sum;
  }
  store(tables + walk.warp * (kTaps + 1) + walk.lane, mine,
        walk.lane <= kTaps && walk.warp < warps);
}

}  // namespace

std::optional<PartialSums> stencil_halving(const Depthwise& p, const Stencil& stencil,
                                           Device& device) {
  const int64_t pack = 16 / bytes_of(p.dtype);
  if (p.layout != Layout::nchw || p.rows.kernel != 3 || p.rows.padding != 1 ||
      p.cols.padding != 1 || p.cols.in % pack != 0 ||
      !are_aligned(stencil.source, stencil.target, stencil.x) ||
      p.channels > INT32_MAX / 2 / p.rows.in / p.cols.in) {
    return {};
  }

  Strips s;
  s.in = Map<int>(p.layout, p.batch, p.channels, p.rows.in, p.cols.in);
  s.out = Map<int>(p.layout, p.batch, p.channels, p.rows.out, p.cols.out);
  s.columns = Divisor(p.cols.in / pack);
  // Strips are short where that fills the GPU, or the warps of a channel.
  const int64_t steps = p.batch * p.rows.out * s.columns;
  const int64_t rows_to_fill =
      std::min(p.channels * steps / (1024 * gpu::multiprocessors()), steps / kWarpSize);
  s.rows = even_piece(p.rows.out, std::clamp<int64_t>(rows_to_fill, 2, strip_rows));
  s.count = Divisor(ceil_div(p.rows.out, s.rows));
  s.walks = p.batch * s.count * s.columns;

  PartialSums partial{nullptr, ceil_div(s.walks, kWarpSize), false};
  const int64_t warps = partial.splits * p.channels;
  if (stencil.x) partial.data = device.scratch_array<float>(warps * (kTaps + 1));
  const Grid grid{ceil_div(warps * kWarpSize, kThreads), kThreads};
  visit_narrow_dtype(p.dtype, [&]<class T>(T) {
    if (stencil.flipped) {
      launch(depthwise_halving_backward_kernel<T>, grid, device.stream(), s, stencil,
             static_cast<float*>(partial.data), warps);
    } else {
      launch(depthwise_halving_kernel<T>, grid, device.stream(), s, stencil);
    }
  });
  return partial;
}

}  // namespace mbaops::cuda
