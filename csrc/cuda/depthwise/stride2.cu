// Depthwise convolution at stride 2, for undilated 3x3 and 5x5 windows.
//
// Cut the padded input into 2x2 cells. Along each axis, tap t of output o reads cell o + t / 2, at
// phase t % 2. A thread walks down a strip of cells. In the forward pass it reads each row once,
// for all the outputs that use the row. In the backward pass one window of grad_out gives both
// gradients of a cell. Windows overlap little at this stride, so the L1 cache takes the place of a
// tile in shared memory. Memory bandwidth limits the speed.
//
// In the general kernels, for any padding and either layout, a strip is one cell wide and has a few
// channels. The vector kernels serve the commonest NCHW case: 3x3, padding 1 and aligned rows.
// Their strips are 128 bits wide, and the one element beside a strip comes from the next lane.
#include <algorithm>

#include "cuda/common/map.h"
#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable general_strip_rows("depthwise.stride2_strip_rows", {12, 6, 24});
Tunable vector_strip_rows("depthwise.stride2_vector_strip_rows", {8, 4, 16});

constexpr int kThreads = 128;

// The number of channels for one thread, if they are adjacent in memory and aligned.
constexpr int packed_channels(int window) { return window == 3 ? 4 : 2; }

struct Strips {
  // Cuts each image's `cols` columns of `height` cells into strips of at most `longest` cells.
  Strips(const Depthwise& p, int64_t height, int64_t cols, int64_t longest)
      : in(p.layout, p.batch, p.channels, p.rows.in, p.cols.in),
        out(p.layout, p.batch, p.channels, p.rows.out, p.cols.out),
        rows(Split::even(height, longest)),
        cols(cols),
        height(checked_int(height)),
        count(p.batch * rows.count * cols) {}

  Map<int> in, out;
  Split rows;
  Divisor cols;
  int height;
  int64_t count;  // for one channel
};

// One thread's strip: rows [begin, end) of one column. It is empty if the thread is not `active`.
struct Strip {
  __device__ __forceinline__ Strip(const Strips& s, int64_t index, bool has_channel)
      : active(has_channel && index < s.count), image(active ? index : 0) {
    col = s.cols.peel(image);
    begin = s.rows.peel_start(image);
    end = active ? min(begin + s.rows.size, s.height) : begin;
  }

  bool active;
  int64_t image;
  int col, begin, end;
};

struct GeneralStrips : Strips {
  int top_padding, left_padding;
  Divisor lanes, groups;  // threads across a block's channels; blocks across all channels
  // If `store_pairs`, the NCHW backward pass stores a cell's two columns together. A cell must then
  // start at an even column, so at an odd padding columns and taps run from right to left.
  bool store_pairs, mirrored;

  // Returns where a tap lies among the weights. The bias's entry in a table stays in place.
  template <int K>
  __device__ __forceinline__ int weight_index(int tap) const {
    return mirrored && tap < K * K ? tap + K - 1 - 2 * (tap % K) : tap;
  }

  // Returns this thread's strip, and sets the first of its V channels.
  template <int V>
  __device__ __forceinline__ Strip own_strip(int& channel) const {
    int block = blockIdx.x, thread = threadIdx.x;
    channel = (groups.peel(block) * lanes + lanes.peel(thread)) * V;
    const Strip strip(*this, int64_t{block} * lanes.quotient(kThreads) + thread,
                      channel < in.channels);
    if (!strip.active) channel = 0;
    return strip;
  }
};

// Returns how many blocks of a general kernel a multiprocessor should hold, which limits the
// kernel's registers. Without the limit ptxas takes a few more, and fewer blocks fit. After sm_90
// it spills.
constexpr int resident_blocks(bool backward, int element_bytes, int window, int channels) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ <= 900
  constexpr int kMost = __CUDA_ARCH__ < 800 ? 8 : 10;
  if (channels == 1 && window == 3) return backward ? 8 : kMost;
  if (!backward) return channels == 1 ? 8 : window == 3 && element_bytes == 2 ? 6 : 5;
#endif
  return backward && window == 5 ? 2 : 3;
}

template <class T, int K, int V>
__global__ void __launch_bounds__(kThreads, resident_blocks(false, sizeof(T), K, V))
    depthwise_stride2_kernel(const GeneralStrips s, const __grid_constant__ Pass<T> pass) {
  constexpr int R = K / 2;
  int channel;
  const Strip strip = s.own_strip<V>(channel);
  if (!strip.active) return;
  FoldedFilter<K, V> filter;
  filter.template load_from<true>(pass, channel, [](int tap) { return tap; });
  const int left = 2 * strip.col - s.left_padding;
  const T* x = pass.source + s.in.offset(strip.image, channel, 0, left);
  T* out = pass.target + s.out.offset(strip.image, channel, 0, strip.col);

  Pack<float, V> results[R + 1] = {};  // entry a belongs to output row `cell - a`
#pragma unroll 1
  for (int cell = strip.begin; cell < strip.end + R; ++cell) {
    Pack<T, V> values[2][K];
#pragma unroll
    for (int phase = 0; phase < 2; ++phase) {
      const int row = 2 * cell + phase - s.top_padding;
      const bool wanted = within(row, s.in.height) && cell + phase < strip.end + R;
#pragma unroll
      for (int j = 0; j < K; ++j) {
        values[phase][j] =
            load(as_pack<V>(x + s.in.offset(0, row, j)), wanted && within(left + j, s.in.width));
      }
    }
#pragma unroll
    for (int a = R; a > 0; --a) results[a] = results[a - 1];
    results[0] = filter.bias;
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      results[tap / K / 2] += filter.weight[tap] * upcast(values[tap / K % 2][tap % K]);
    }
    store(as_pack<V>(out + (cell - R) * s.out.row_stride),
          downcast<T>(activate(results[R], pass.epilogue.activation, filter.slope)),
          cell - R >= strip.begin);
  }
}

template <class T, int K, int V>
__global__ void __launch_bounds__(kThreads, resident_blocks(true, sizeof(T), K, V))
    depthwise_stride2_backward_kernel(const GeneralStrips s, const Pass<T> pass, float* tables) {
  constexpr int R = K / 2, kEntries = K * K + 1;
  using Floats = Pack<float, V>;
  int channel;
  const Strip strip = s.own_strip<V>(channel);
  FoldedFilter<K, V> filter;
  filter.template load_from<false>(pass, channel, [&](int tap) { return s.weight_index<K>(tap); });
  const int step = s.mirrored ? -1 : 1, out_col = s.mirrored ? strip.col + 1 - R : strip.col;
  const int in_col = 2 * (strip.col + s.mirrored) - s.left_padding;
  const T* grad_out = pass.source + s.out.offset(strip.image, channel, 0, out_col);
  const int64_t first = s.in.offset(strip.image, channel, 0, in_col);
  const T* x = pass.x + first;
  T* grad_x = pass.target + first;

  Floats sums[kEntries] = {};
  Floats grads[R + 1][R + 1] = {};  // entry (a, b) belongs to output (cell - a, out_col - step * b)
  auto has_output = [&](int row, int b) {
    return within(row, s.out.height) && within(out_col - step * b, s.out.width);
  };
#pragma unroll 1
  for (int cell = strip.active ? strip.begin - R : strip.end; cell < strip.end; ++cell) {
    const int top = 2 * cell - s.top_padding;
    auto offset = [&](int phase) { return s.in.offset(0, top + phase / 2, step * (phase % 2)); };
    Pack<T, V> inputs[4];
    bool has_input[4];
#pragma unroll
    for (int phase = 0; phase < 4; ++phase) {
      has_input[phase] = cell >= strip.begin && within(top + phase / 2, s.in.height) &&
                         within(in_col + step * (phase % 2), s.in.width);
      inputs[phase] =
          load(as_pack<V>(x + offset(phase)), has_input[phase] && pass.wants_weight_gradient);
    }
#pragma unroll
    for (int b = 0; b <= R; ++b) {
#pragma unroll
      for (int a = R; a > 0; --a) grads[a][b] = grads[a - 1][b];
      grads[0][b] = upcast(
          load(as_pack<V>(grad_out + s.out.offset(0, cell, -step * b)), has_output(cell, b)));
    }
    if (cell < strip.begin) continue;

    Floats results[4] = {};
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const int a = tap / K / 2, b = tap % K / 2, phase = tap / K % 2 * 2 + tap % K % 2;
      results[phase] += filter.weight[tap] * grads[a][b];
      // Products with the padding are skipped, because 0 * NaN would spread the NaN.
      if (has_input[phase] && has_output(cell - a, b))
        sums[tap] += upcast(inputs[phase]) * grads[a][b];
    }
    sums[K * K] += grads[0][0];
    if (V == 1 && s.store_pairs) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float even = results[2 * i][0], odd = results[2 * i + 1][0];
        store(as_pack<2>(grad_x + s.in.offset(0, top + i, -s.mirrored)),
              downcast<T>(Pack<float, 2>{{s.mirrored ? odd : even, s.mirrored ? even : odd}}),
              has_input[2 * i] && pass.wants_target);
      }
      continue;
    }
#pragma unroll
    for (int phase = 0; phase < 4; ++phase) {
      store(as_pack<V>(grad_x + offset(phase)), downcast<T>(results[phase]),
            has_input[phase] && pass.wants_target);
    }
  }
  if (!pass.wants_weight_gradient) return;

  // The block writes its channels' rows of one table.
  int part = blockIdx.x;
  const int first_channel = s.groups.peel(part) * s.lanes * V;
  float* table = tables + int64_t{part} * s.in.channels * kEntries;
  const auto by_channel =
      generate<V * kEntries>([&](int i) { return sums[i % kEntries][i / kEntries]; });
  sum_columns<V * kEntries>(
      by_channel, s.lanes, shared_memory<float>(), [&](int lane, int i, float total) {
        const int64_t row = first_channel + lane * V + i / kEntries;
        store(table + row * kEntries + s.weight_index<K>(i % kEntries), total, row < s.in.channels);
      });
}

// N adjacent elements of a row, and the one before or after them, which is zero outside the plane.
template <class T, int N, bool kBefore>
struct RowSegment {
  __device__ __forceinline__ RowSegment(const T* first, bool exists, bool has_neighbour)
      : own(load(as_pack<N>(first), exists)),
        shuffled(has_neighbour && threadIdx.x % kWarpSize != (kBefore ? 0 : kWarpSize - 1)),
        beside(load(first + (kBefore ? -1 : N), exists && has_neighbour && !shuffled)) {}

  // Waits for the loads, and returns the elements in memory order. The whole warp calls this.
  __device__ __forceinline__ auto values() const {
    const Pack<float, N> floats = upcast(own);
    const float passed = kBefore ? __shfl_up_sync(kWholeWarp, floats[N - 1], 1)
                                 : __shfl_down_sync(kWholeWarp, floats[0], 1);
    const float neighbour = shuffled ? passed : upcast(beside);
    return generate<N + 1>(
        [&](int i) { return within(i - kBefore, N) ? floats[i - kBefore] : neighbour; });
  }

  Pack<T, N> own;
  bool shuffled;
  T beside;
};

// Returns this thread's strip in the vector kernels, and sets `channel`, which a warp shares.
__device__ __forceinline__ Strip vector_strip(const Strips& s, int& channel) {
  int64_t warp = global_thread() / kWarpSize;
  channel = s.in.channels.peel(warp);
  return {s, warp * kWarpSize + threadIdx.x % kWarpSize, true};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8)
    depthwise_stride2_vector_kernel(const Strips s, const Pass<T> pass) {
  constexpr int V = kPackSize<T>;
  using Row = RowSegment<T, V, true>;
  int channel;
  const Strip strip = vector_strip(s, channel);
  FoldedFilter<3, 1> filter;
  filter.load_from<true>(pass, channel, [](int tap) { return tap; });
  const T* x = pass.source + s.in.offset(strip.image, channel, 2 * strip.begin, strip.col * V);
  T* out = pass.target + s.out.offset(strip.image, channel, strip.begin, strip.col * V / 2);
  const bool has_left = strip.col > 0;

  Pack<float, V + 1> rows[3];
  rows[0] = Row(x - s.in.row_stride, strip.begin > 0 && strip.active, has_left).values();
#pragma unroll 1
  for (int step = 0; step < s.rows.size;
       ++step, x += 2 * s.in.row_stride, out += s.out.row_stride) {
    const int row = strip.begin + step;
    const Row even(x, row < strip.end, has_left);
    const Row odd(x + s.in.row_stride, row < strip.end && 2 * row + 1 < s.in.height, has_left);
    rows[1] = even.values(), rows[2] = odd.values();
    auto sums = generate<V / 2>([&](int) { return filter.bias[0]; });
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      sums += generate<V / 2>([&](int v) { return rows[tap / 3][2 * v + tap % 3]; }) *
              filter.weight[tap];
    }
    store(as_pack<V / 2>(out), downcast<T>(activate(sums, pass.epilogue.activation, filter.slope)),
          row < strip.end);
    rows[0] = rows[2];
  }
}

// Along each axis, tap 1 links output o to input 2o. Taps 2 and 0 link o and o + 1 to input 2o + 1.
template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    depthwise_stride2_vector_backward_kernel(const Strips s, const Pass<T> pass, float* tables,
                                             int64_t warps) {
  constexpr int V = kPackSize<T>;
  using Row = RowSegment<T, V / 2, false>;
  int channel;
  const Strip strip = vector_strip(s, channel);
  FoldedFilter<3, 1> filter;
  filter.load_from<false>(pass, channel, [](int tap) { return tap; });
  const T* grad_out =
      pass.source + s.out.offset(strip.image, channel, strip.begin, strip.col * V / 2);
  int64_t offset = s.in.offset(strip.image, channel, 2 * strip.begin, strip.col * V);
  const bool has_right = strip.col + 1 < s.cols;

  float sums[10] = {};  // nine taps and the bias
  Pack<float, V / 2 + 1> grads[2];
  grads[0] = Row(grad_out, strip.active, has_right).values();
#pragma unroll 1
  for (int step = 0; step < s.rows.size; ++step, offset += 2 * s.in.row_stride) {
    const int row = strip.begin + step;
    const bool has_input[2] = {row < strip.end, row < strip.end && 2 * row + 1 < s.in.height};
    const bool has_below = row < strip.end && row + 1 < s.out.height;
    const Row below(grad_out += s.out.row_stride, has_below, has_right);
    const auto inputs = generate<2>([&](int i) {
      return load(as_pack<V>(pass.x + offset + i * s.in.row_stride),
                  has_input[i] && pass.wants_weight_gradient);
    });
    grads[1] = below.values();

    Pack<float, V> results[2] = {};
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const int i = tap / 3 != 1, j = tap % 3 != 1, down = tap / 3 == 0, right = tap % 3 == 0;
      const Pack<float, V> input = upcast(inputs[i]);
#pragma unroll
      for (int v = 0; v < V / 2; ++v) {
        const float grad = grads[down][v + right];
        results[i][2 * v + j] += filter.weight[tap][0] * grad;
        const bool inside = (down ? has_below : has_input[i]) && (v + right < V / 2 || has_right);
        if (inside) sums[tap] += input[2 * v + j] * grad;  // 0 * NaN would spread the NaN
        if (inside && tap == 4) sums[9] += grad;
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store(as_pack<V>(pass.target + offset + i * s.in.row_stride), downcast<T>(results[i]),
            has_input[i] && pass.wants_target);
    }
    grads[0] = grads[1];
  }
  const int64_t warp = global_thread() / kWarpSize;
  if (pass.wants_weight_gradient) store_warp_sums(sums, tables + warp * 10, warp < warps);
}

// Returns the strip length at which `cells` cells still give each multiprocessor 1024 threads.
int64_t rows_to_fill_gpu(int64_t cells) { return cells / (1024 * gpu::multiprocessors()); }

PartialSums run_vector(const Depthwise& p, const Pass<>& pass, int64_t cols, Device& device) {
  // Strips are shortened if that fills the GPU, or the warps of a channel.
  const int64_t cells = p.batch * p.rows.out * cols;
  const int64_t rows = std::min(rows_to_fill_gpu(p.channels * cells), cells / kWarpSize);
  const Strips s(p, p.rows.out, cols, std::clamp<int64_t>(rows, 2, vector_strip_rows));
  const PartialSums tables = pass.tables(p, ceil_div(s.count, kWarpSize), false, device);
  const int64_t warps = tables.parts * p.channels;
  const Grid grid = Grid::covering(warps * kWarpSize, kThreads);
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    if (!pass.backward)
      return launch(depthwise_stride2_vector_kernel<T>, grid, device.stream(), s, pass);
    launch(depthwise_stride2_vector_backward_kernel<T>, grid, device.stream(), s, pass, tables.data,
           warps);
  });
  return tables;
}

PartialSums run_general(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int window = static_cast<int>(p.rows.kernel);
  const bool nhwc = p.layout == Layout::nhwc;
  const bool store_pairs = pass.backward && !nhwc && p.cols.in % 2 == 0 && are_aligned(pass.target);
  const bool mirrored = store_pairs && p.cols.padding % 2 == 1;
  const bool packed = nhwc && p.channels % packed_channels(window) == 0 && pass.is_aligned();
  const int per_thread = packed ? packed_channels(window) : 1;
  const int64_t packs = p.channels / per_thread;
  int lanes = nhwc ? power_of_two(packs, 1, kWarpSize) : 1;
  while (lanes > 8 && round_up(packs, lanes) > packs * 9 / 8) lanes /= 2;

  // In the backward pass the cells cover every input, and also every output, which the bias needs.
  auto cells = [&](const ConvAxis& axis) {
    return pass.backward ? std::max(axis.out, ceil_div(axis.in + axis.padding, 2)) : axis.out;
  };
  const int64_t height = cells(p.rows), cols = cells(p.cols) + (mirrored && window == 5);
  const int64_t rows = rows_to_fill_gpu(p.batch * packs * height * cols);
  const GeneralStrips s{{p, height, cols, std::clamp<int64_t>(rows, 4, general_strip_rows)},
                        checked_int(p.rows.padding),
                        checked_int(p.cols.padding),
                        Divisor(lanes),
                        Divisor(ceil_div(packs, lanes)),
                        store_pairs,
                        mirrored};

  const PartialSums tables = pass.tables(p, ceil_div(s.count, kThreads / lanes), false, device);
  const int64_t sum_bytes =
      column_sum_bytes<float>(kThreads, lanes, per_thread * (window * window + 1));
  const Grid grid{tables.parts * s.groups, kThreads, pass.wants_weight_gradient ? sum_bytes : 0};
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    visit_constant<3, 5>(window, [&]<int K>(Constant<K>) {
      visit_constant<1, packed_channels(K)>(per_thread, [&]<int V>(Constant<V>) {
        if (!pass.backward)
          return launch(depthwise_stride2_kernel<T, K, V>, grid, device.stream(), s, pass);
        launch(depthwise_stride2_backward_kernel<T, K, V>, grid, device.stream(), s, pass,
               tables.data);
      });
    });
  });
  return tables;
}

}  // namespace

PartialSums depthwise_stride2(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int64_t pack = 16 / bytes_of(p.dtype);
  const bool vector = p.layout == Layout::nchw && p.rows.kernel == 3 && p.rows.padding == 1 &&
                      p.cols.padding == 1 && p.cols.in % pack == 0 && pass.is_aligned() &&
                      p.channels <= INT32_MAX / 2 / p.rows.in / p.cols.in;
  return vector ? run_vector(p, pass, p.cols.in / pack, device) : run_general(p, pass, device);
}

}  // namespace mbaops::cuda
