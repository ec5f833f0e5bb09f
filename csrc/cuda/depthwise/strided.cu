// Depthwise convolution at stride 2, for undilated 3x3 and 5x5 windows, any padding, either layout.
//
// Cut the padded input into 2x2 cells. Along each axis, tap t of output o reads cell o + t / 2, at
// phase t % 2. A thread owns a few channels of one column, and walks down the cells:
//   forward:   it reads each row of cells once, for all the outputs that the row belongs to;
//   backward:  it owns the cell, and one window of grad_out gives both gradients.
// Windows overlap little at this stride, so the L1 cache stands in for a tile in shared memory.
// Memory limits the speed.
#include <algorithm>

#include "cuda/common/activation.h"
#include "cuda/common/map.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable strip_rows("depthwise.strided_strip_rows", {12, 6, 24});

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

// Channels for one thread, where they are adjacent in memory and aligned.
constexpr int packed_channels(int window) { return window == 3 ? 4 : 2; }

struct Strips {
  Map<int> in, out;
  int top_padding, left_padding;
  Divisor lanes, groups;  // threads across a block's channels; blocks across all channels
  Divisor cols, count;    // columns to walk; strips down an image
  int rows, all_rows;     // to walk, in a strip and in an image
  // Backward at an odd padding, columns and taps run from right to left, so that a cell starts at
  // an even column. `paired` says that its two columns can then be stored as one.
  bool mirrored, paired;
  int64_t walks;  // for one channel
};

// Where a tap lies among the weights. Other entries of a table stay in place.
template <int K>
__device__ __forceinline__ int weight_index(const Strips& s, int tap) {
  return s.mirrored && tap < K * K ? tap + K - 1 - 2 * (tap % K) : tap;
}

// A thread's channels, and its rows [begin, end) of one column. A spare thread has no rows.
template <class T, int K, int V>
struct Walk {
  __device__ __forceinline__ Walk(const Strips& s, const void* weights) {
    int block = blockIdx.x, place = threadIdx.x;
    first_channel = s.groups.peel(block) * s.lanes * V;
    channel = first_channel + s.lanes.peel(place) * V;
    split = block;
    image = int64_t{block} * s.lanes.quotient(kThreads) + place;
    active = image < s.walks && channel < s.in.channels;
    if (!active) image = channel = 0;
    col = s.cols.peel(image);
    begin = s.count.peel(image) * s.rows;
    end = active ? min(begin + s.rows, s.all_rows) : begin;
    const T* first = static_cast<const T*>(weights) + int64_t{channel} * (K * K);
#pragma unroll
    for (int i = 0; i < V * K * K; ++i) {
      const int tap = i % (K * K);
      weight[tap][i / (K * K)] = pinned(widen(load(first + i - tap + weight_index<K>(s, tap))));
    }
  }

  int64_t image;
  int first_channel, channel, split, col, begin, end;
  bool active;
  Pack<float, V> weight[K * K];
};

template <class T, int K, int V>
__global__ void __launch_bounds__(kThreads, 3)
    depthwise_strided_kernel(const Strips s, const Stencil stencil) {
  constexpr int R = K / 2;
  using Floats = Pack<float, V>;
  const Walk<T, K, V> walk(s, stencil.weight);
  if (!walk.active) return;
  const int left = 2 * walk.col - s.left_padding;
  const T* x =
      static_cast<const T*>(stencil.source) + s.in.offset(walk.image, walk.channel, 0, left);
  T* out = static_cast<T*>(stencil.target) + s.out.offset(walk.image, walk.channel, 0, walk.col);
  Floats bias = {};
  if (stencil.bias)
    bias = widen(gather<V>(static_cast<const T*>(stencil.bias) + walk.channel, 1, V));

  Floats results[R + 1] = {};  // entry a belongs to output row `cell - a`
#pragma unroll 1
  for (int cell = walk.begin; cell < walk.end + R; ++cell) {
    Pack<T, V> values[2][K];
#pragma unroll
    for (int phase = 0; phase < 2; ++phase) {
      const int row = 2 * cell + phase - s.top_padding;
      const bool wanted = within(row, s.in.height) && cell + phase < walk.end + R;
#pragma unroll
      for (int j = 0; j < K; ++j) {
        values[phase][j] =
            load(as_pack<V>(x + s.in.offset(0, row, j)), wanted && within(left + j, s.in.width));
      }
    }
#pragma unroll
    for (int a = R; a > 0; --a) results[a] = results[a - 1];
    results[0] = bias;
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const Floats wide = widen(values[tap / K % 2][tap % K]);
#pragma unroll
      for (int v = 0; v < V; ++v) results[tap / K / 2][v] += walk.weight[tap][v] * wide[v];
    }
    store(as_pack<V>(out + (cell - R) * s.out.row_stride),
          narrow<T>(activate(results[R], stencil.activation)), cell - R >= walk.begin);
  }
}

// Adds up the block's sums for each of its channels, into one table of PartialSums.
template <int K, int V>
__device__ __forceinline__ void write_table(const Strips& s,
                                            const Pack<float, V> (&sums)[K * K + 1],
                                            int first_channel, float* table) {
  constexpr int kEntries = K * K + 1;
  const int lane = threadIdx.x % kWarpSize, size = s.lanes * V * kEntries;
  float* shared = shared_memory<float>();
#pragma unroll
  for (int i = 0; i < V * kEntries; ++i) {
    float sum = sums[i % kEntries][i / kEntries];
#pragma unroll
    for (int bit = kWarpSize / 2; bit > 0; bit /= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, sum, bit);
      if (bit >= s.lanes) sum += other;
    }
    store_shared(shared + threadIdx.x / kWarpSize * size + (lane * V + i / kEntries) * kEntries +
                     weight_index<K>(s, i % kEntries),
                 sum, lane < s.lanes);
  }
  __syncthreads();
  const int end = min(s.lanes * V, s.in.channels - first_channel) * kEntries;
#pragma unroll 1
  for (int entry = threadIdx.x; entry < end; entry += kThreads) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += load_shared(shared + warp * size + entry);
    store(table + int64_t{first_channel} * kEntries + entry, sum);
  }
}

template <class T, int K, int V>
__global__ void __launch_bounds__(kThreads, K == 3 ? 3 : 2)
    depthwise_strided_backward_kernel(const Strips s, const Stencil stencil, float* tables) {
  constexpr int R = K / 2;
  using Floats = Pack<float, V>;
  const Walk<T, K, V> walk(s, stencil.weight);
  const int step = s.mirrored ? -1 : 1, out_col = s.mirrored ? walk.col + 1 - R : walk.col;
  const int in_col = 2 * (walk.col + s.mirrored) - s.left_padding;
  const T* grad_out =
      static_cast<const T*>(stencil.source) + s.out.offset(walk.image, walk.channel, 0, out_col);
  const int64_t first = s.in.offset(walk.image, walk.channel, 0, in_col);
  const T* x = static_cast<const T*>(stencil.x ? stencil.x : stencil.target) + first;
  T* grad_x =
      static_cast<T*>(stencil.target ? stencil.target : const_cast<void*>(stencil.x)) + first;

  Floats sums[K * K + 1] = {};
  Floats grads[R + 1][R + 1] = {};  // entry (a, b) is of output (cell - a, out_col - step * b)
  auto has_output = [&](int row, int b) {
    return within(row, s.out.height) && within(out_col - step * b, s.out.width);
  };
#pragma unroll 1
  for (int cell = walk.active ? walk.begin - R : walk.end; cell < walk.end; ++cell) {
    const int top = 2 * cell - s.top_padding;
    Pack<T, V> inputs[4];
    bool has_input[4];
#pragma unroll
    for (int phase = 0; phase < 4; ++phase) {
      has_input[phase] = cell >= walk.begin && within(top + phase / 2, s.in.height) &&
                         within(in_col + step * (phase % 2), s.in.width);
      inputs[phase] = load(as_pack<V>(x + s.in.offset(0, top + phase / 2, step * (phase % 2))),
                           has_input[phase] && stencil.x);
    }
#pragma unroll
    for (int b = 0; b <= R; ++b) {
#pragma unroll
      for (int a = R; a > 0; --a) grads[a][b] = grads[a - 1][b];
      grads[0][b] =
          widen(load(as_pack<V>(grad_out + s.out.offset(0, cell, -step * b)), has_output(cell, b)));
    }
    if (cell < walk.begin) continue;

    Floats results[4] = {};
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const int a = tap / K / 2, b = tap % K / 2, phase = tap / K % 2 * 2 + tap % K % 2;
      const Floats input = widen(inputs[phase]);
      const bool linked = has_input[phase] && has_output(cell - a, b);  // else 0 * NaN might count
#pragma unroll
      for (int v = 0; v < V; ++v) {
        results[phase][v] += walk.weight[tap][v] * grads[a][b][v];
        if (linked) sums[tap][v] += input[v] * grads[a][b][v];
      }
    }
#pragma unroll
    for (int v = 0; v < V; ++v) sums[K * K][v] += grads[0][0][v];
    if (V == 1 && s.paired) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float even = results[2 * i][0], odd = results[2 * i + 1][0];
        store(as_pack<2>(grad_x + s.in.offset(0, top + i, -s.mirrored)),
              narrow<T>(Pack<float, 2>{{s.mirrored ? odd : even, s.mirrored ? even : odd}}),
              has_input[2 * i] && stencil.target);
      }
      continue;
    }
#pragma unroll
    for (int phase = 0; phase < 4; ++phase) {
      store(as_pack<V>(grad_x + s.in.offset(0, top + phase / 2, step * (phase % 2))),
            narrow<T>(results[phase]), has_input[phase] && stencil.target);
    }
  }
  if (stencil.x) {
    write_table<K>(s, sums, walk.first_channel,
                   tables + int64_t{walk.split} * s.in.channels * (K * K + 1));
  }
}

}  // namespace

std::optional<PartialSums> stencil_strided(const Depthwise& p, const Stencil& stencil,
                                           Device& device) {
  const int window = static_cast<int>(p.rows.kernel), entries = window * window + 1;
  const bool backward = stencil.flipped;
  auto extent = [&](const ConvAxis& axis) { return axis.in + 2 * axis.padding + 2 * window; };
  if (p.channels > INT32_MAX / extent(p.rows) / extent(p.cols)) return {};

  Strips s;
  s.in = Map<int>(p.layout, p.batch, p.channels, p.rows.in, p.cols.in);
  s.out = Map<int>(p.layout, p.batch, p.channels, p.rows.out, p.cols.out);
  s.top_padding = static_cast<int>(p.rows.padding);
  s.left_padding = static_cast<int>(p.cols.padding);
  s.paired = backward && !s.in.interleaved && p.cols.in % 2 == 0 && are_aligned(stencil.target);
  s.mirrored = s.paired && s.left_padding % 2 == 1;
  const bool packed = s.in.interleaved && p.channels % packed_channels(window) == 0 &&
                      are_aligned(stencil.source, stencil.target, stencil.x);
  const int per_thread = packed ? packed_channels(window) : 1;
  const int64_t packs = p.channels / per_thread;
  int lanes = s.in.interleaved ? power_of_two(packs, 1, kWarpSize) : 1;
  while (lanes > 8 && round_up(packs, lanes) > packs * 9 / 8) lanes /= 2;
  s.lanes = Divisor(lanes);
  s.groups = Divisor(ceil_div(packs, lanes));

  // Backward, the cells cover every input, and every output for the bias's sake.
  auto cells = [&](const ConvAxis& axis) {
    return backward ? std::max(axis.out, ceil_div(axis.in + axis.padding, 2)) : axis.out;
  };
  s.cols = Divisor(cells(p.cols) + (s.mirrored && window == 5));
  s.all_rows = static_cast<int>(cells(p.rows));
  const int64_t rows_to_fill =
      p.batch * packs * s.all_rows * s.cols / (1024 * gpu::multiprocessors());
  s.rows = even_piece(s.all_rows, std::clamp<int64_t>(rows_to_fill, 4, strip_rows));
  s.count = Divisor(ceil_div(s.all_rows, s.rows));
  s.walks = p.batch * s.count * s.cols;

  PartialSums partial{nullptr, ceil_div(s.walks, kThreads / lanes), false};
  if (stencil.x) partial.data = device.scratch_array<float>(partial.splits * entries * p.channels);
  const Grid grid{partial.splits * s.groups, kThreads,
                  stencil.x ? kWarps * lanes * per_thread * entries * int{sizeof(float)} : 0};
  visit_narrow_dtype(p.dtype, [&]<class T>(T) {
    auto run = [&](auto size, auto width) {
      if (backward) {
        launch(depthwise_strided_backward_kernel<T, size(), width()>, grid, device.stream(), s,
               stencil, static_cast<float*>(partial.data));
      } else {
        launch(depthwise_strided_kernel<T, size(), width()>, grid, device.stream(), s, stencil);
      }
    };
    auto with_window = [&](auto size) {
      packed ? run(size, Constant<packed_channels(size())>{}) : run(size, Constant<1>{});
    };
    window == 3 ? with_window(Constant<3>{}) : with_window(Constant<5>{});
  });
  return partial;
}

}  // namespace mbaops::cuda
