// Depthwise convolution at stride 1, on NHWC maps.
//
// Along each axis, sort the positions by their residue modulo the dilation; the rows of all images
// follow one another. In that order, adjacent taps are adjacent places, unless they lie in the
// padding. A tile is a rectangle in that order, times a slice of the channels. Its halo is
// therefore K / 2 pixels at any dilation, and nothing where the taps fall in the padding.
//
// A tile is tall. Its rows stream through two buffers in shared memory, in 128-bit pieces, so that
// a block fetches the next few rows while it works on the last. A thread keeps the weights of a few
// channels in registers and walks down one column. It reads each row once, and adds it to those of
// K results that use it. Memory bandwidth limits the speed.
#include <algorithm>

#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable tile_rows("depthwise.nhwc_tile_rows", {64, 32, 128});
Tunable buffer_rows("depthwise.nhwc_buffer_rows", {6, 3, 12});
Tunable slice_lanes("depthwise.nhwc_slice_lanes", {8, 16});

constexpr int kMaxThreads = 128;
constexpr int kRowsAtOnce = 3;  // a buffer has a multiple of this many rows

// The blocks of kMaxThreads that a multiprocessor has registers for.
constexpr int resident_blocks(int window) { return window == 7 ? 2 : 3; }

// A thread takes as many channels as its registers can hold the weights and sums of.
constexpr int channels_per_thread(int element_bytes, int window, bool weight_gradient) {
  if (window == 3) return weight_gradient ? 4 : 16 / element_bytes;
  return window == 7 && weight_gradient ? 1 : 2;
}

// One axis, ordered by residue. The first `long_residues` have one position more than the rest.
struct ResidueOrder {
  ResidueOrder() = default;
  ResidueOrder(const ConvAxis& axis, bool backward)
      : size(grid_size(axis)),
        dilation(static_cast<int>(std::min<int64_t>(axis.dilation, size))),
        long_count(ceil_div(size, dilation)),
        short_count(std::max(long_count - 1, 1)),
        long_residues(size - (long_count - 1) * dilation),
        source(axis, backward),
        target(axis, !backward) {}

  __device__ __forceinline__ int position(int place) const {
    const int beyond = place - long_residues * long_count;
    int residue = beyond < 0 ? place : beyond;
    const int step = beyond < 0 ? long_count.peel(residue) : short_count.peel(residue);
    return residue + (beyond < 0 ? 0 : long_residues) + step * dilation;
  }

  Divisor size;
  int dilation;
  Divisor long_count, short_count;
  int long_residues;
  Extent source, target;
};

struct NhwcTiling {
  ResidueOrder row_order, col_order;
  int all_rows, channels;
  int source_stride, target_stride;  // between the rows of the maps, in bytes
  Split rows, cols, slices;          // `slices` cuts the channels
  Divisor lanes, packs;              // the threads, and the 128-bit pieces, across a slice
  bool packed;  // whether every pixel of every map starts on a 16-byte boundary
  int buffer_rows;
  int weights_offset, buffers_offset;  // in shared memory, in bytes
  // A row of a buffer holds the source's pixels, and then any of x. These two are in elements.
  int x_start, buffer_pitch;
};

// A row or column of a tile or its halo. `source` and `target` are its positions in those maps,
// where rows count through the batch. They are -1 where the map has no such line, and the halo has
// no target. Bit i of `feeds` is set if it is tap i of a target in the tile, and bit K if it is a
// source in the tile.
struct alignas(16) TileLine {
  int source, target, feeds;
};

// Describes line `line` of a tile whose own lines are places [first, first + count).
template <int K>
__device__ __forceinline__ TileLine describe(const ResidueOrder& order, int first, int count,
                                             int line) {
  const int own = line - K / 2, nearest = min(max(own, 0), count - 1);
  int image = first + nearest;
  const int position = order.position(order.size.peel(image)) + (own - nearest) * order.dilation;
  int feeds = (own == nearest) << K;
#pragma unroll
  for (int i = 0; i < K; ++i) {
    const bool linked = order.target.contains(position - (i - K / 2) * order.dilation);
    feeds |= (linked && within(line - i, count)) << i;
  }
  auto index = [&](const Extent& map) {
    return map.contains(position) ? image * map.size + position - map.margin : -1;
  };
  return {index(order.source), own == nearest ? index(order.target) : -1,
          order.source.contains(position) ? feeds : 0};
}

// Copies the pixels where the given rows and columns of a map cross into the rows of a buffer, each
// as [col][slice]. Pixels that the map lacks become zeros.
template <int TileLine::* kIndex, class T>
__device__ __forceinline__ void fetch(const NhwcTiling& t, const T* tensor, int row_stride,
                                      int first_channel, const TileLine* rows, int row_count,
                                      const TileLine* cols, int col_count, T* shared) {
  constexpr int N = kPackSize<T>;
#pragma unroll 1
  for (int item = threadIdx.x; item < col_count * t.packs; item += blockDim.x) {
    int col = item;
    const int channel = first_channel + t.packs.peel(col) * N;
    const int x = load_shared(&(cols[col].*kIndex)), count = x < 0 ? 0 : t.channels - channel;
    const T* column = tensor + (max(x, 0) * t.channels + channel);
    T* slot = shared + item * N;
    auto copy_rows = [&](bool packed) {
#pragma unroll 1
      for (int row = 0; row < row_count; row += kRowsAtOnce) {
        const auto y =
            generate<kRowsAtOnce>([&](int i) { return load_shared(&(rows[row + i].*kIndex)); });
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i, slot += t.buffer_pitch) {
          stage_pack(slot, advance(column, y[i], row_stride), y[i] < 0 ? 0 : count, packed);
        }
      }
    };
    t.packed ? copy_rows(true) : copy_rows(false);  // keeps the test out of the loop
  }
}

template <int V>
__device__ __forceinline__ Pack<float, V> load_floats(const float* shared) {
  constexpr int N = V < 4 ? V : 4;
  return bit_cast<Pack<float, V>>(
      generate<V / N>([&](int i) { return load_shared(as_pack<N>(shared) + i); }));
}

template <class T, int K, bool kWeightGradient, int V>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(K))
    depthwise_nhwc_kernel(const NhwcTiling t, const Pass<T> pass, float* tables) {
  constexpr int R = K / 2, kTaps = K * K;
  using Floats = Pack<float, V>;
  int tile = blockIdx.x;
  const int first_channel = t.slices.peel_start(tile);
  int rest = tile;
  const int left = t.cols.peel_start(rest), top = rest * t.rows.size;
  const int cols = min(int{t.cols.size}, t.col_order.size - left),
            rows = min(int{t.rows.size}, t.all_rows - top);

  char* shared = shared_memory<char>();
  TileLine *row_lines = shared_memory<TileLine>(),
           *col_lines = row_lines + t.rows.size + 2 * R + kRowsAtOnce;
  float* weights = reinterpret_cast<float*>(shared + t.weights_offset);
  const int lines = rows + 2 * R;  // empty ones follow them, because rows are fetched in groups
#pragma unroll 1
  for (int line = threadIdx.x; line < max(lines + kRowsAtOnce, cols + 2 * R); line += blockDim.x) {
    store_shared(row_lines + line,
                 line < lines ? describe<K>(t.row_order, top, rows, line) : TileLine{-1, -1, 0},
                 line < lines + kRowsAtOnce);
    store_shared(col_lines + line, describe<K>(t.col_order, left, cols, line), line < cols + 2 * R);
  }
  __syncthreads();
  auto buffer = [&](int which) {
    return reinterpret_cast<T*>(shared + t.buffers_offset) + which * t.buffer_rows * t.buffer_pitch;
  };
  // Beside a row of the source lies the row of x whose first tap it is.
  auto fetch_from = [&](int line, T* buffer) {
    fetch<&TileLine::source>(t, pass.source, t.source_stride, first_channel, row_lines + line,
                             min(t.buffer_rows, lines - line), col_lines, cols + 2 * R, buffer);
    if constexpr (kWeightGradient) {
      fetch<&TileLine::target>(t, pass.x, t.target_stride, first_channel, row_lines + line + R,
                               min(t.buffer_rows, rows - line), col_lines + R, cols,
                               buffer + t.x_start);
    }
    commit_copies();
  };
  fetch_from(0, buffer(0));

  // The weights go to shared memory as floats, in [tap][slice]. Three more rows hold the epilogue.
  pass.visit_weight([&](const auto* all) {
#pragma unroll 2
    for (int item = threadIdx.x; item < kTaps * t.slices.size; item += blockDim.x) {
      int tap = item;
      const int64_t channel = first_channel + t.slices.size.peel(tap);
      const auto* weight = all + channel * kTaps + (pass.backward ? kTaps - 1 - tap : tap);
      store_shared(weights + item, pass.load_weight(weight, channel < t.channels));
    }
  });
#pragma unroll 1
  for (int i = threadIdx.x; i < t.slices.size && !kWeightGradient; i += blockDim.x) {
    const auto c = read<T>(pass.epilogue, min(first_channel + i, t.channels - 1));
    store_shared(weights + kTaps * t.slices.size + i, c.scale);
    store_shared(weights + (kTaps + 1) * t.slices.size + i, c.normalise(0.f));
    store_shared(weights + (kTaps + 2) * t.slices.size + i, c.slope);
  }
  __syncthreads();

  int col = threadIdx.x;
  const int lane_channel = t.lanes.peel(col) * V;
  const int channel = first_channel + lane_channel;
  auto staged = [&](int row) {
    return load_floats<V>(weights + row * t.slices.size + lane_channel);
  };
  FoldedFilter<K, V> filter{};
  const Floats scale = kWeightGradient ? Floats{} : staged(kTaps);
  if (!kWeightGradient) filter.bias = staged(kTaps + 1), filter.slope = staged(kTaps + 2);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    filter.weight[tap] = kWeightGradient ? staged(tap) : staged(tap) * scale;
  }
  Floats sums[kTaps + 1] = {};

  const bool active = col < cols;
  int col_taps = 0;  // bit j is set if this column has its tap j
#pragma unroll
  for (int j = 0; j < K; ++j) col_taps |= load_shared(&col_lines[col + j].feeds, active) & 1 << j;
  col_taps = pinned(col_taps);
  const int target_col = load_shared(&col_lines[col + R].target, active);
  const bool writes = pass.wants_target && target_col >= 0 && channel < t.channels;
  T* column = pass.target + (max(target_col, 0) * t.channels + channel);
  // `results` and `centres` are ring buffers, with row `line - i` at (turn - i) modulo K.
  // Unrolling K rows rotates them without moves, but is too much code for windows above 3x3.
  constexpr int kTurns = K == 3 ? K : 1;
  Floats results[K] = {}, centres[K] = {};

#pragma unroll 1
  for (int first = 0, which = 0; first < lines; first += t.buffer_rows, which ^= 1) {
    wait_copies();
    __syncthreads();
    if (first + t.buffer_rows < lines) fetch_from(first + t.buffer_rows, buffer(which ^ 1));
    const T* next = buffer(which) + col * t.slices.size + lane_channel;
    const int end = active ? min(first + t.buffer_rows, lines) : 0;
#pragma unroll 1
    for (int line = first; line < end;) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, ++line, next += t.buffer_pitch) {
        if (turn > 0 && line >= end) break;
        const int feeds = load_shared(&row_lines[line].feeds);
        results[turn] = filter.bias;
        if (kWeightGradient) centres[turn] = upcast(load_shared(as_pack<V>(next + t.x_start)));
        Floats values[K];
#pragma unroll
        for (int j = 0; j < K; ++j)
          values[j] = upcast(load_shared(as_pack<V>(next + j * t.slices.size)));
        if (kWeightGradient && feeds >> K) sums[kTaps] += values[R];
#pragma unroll
        for (int i = 0; i < K; ++i) {
          if (!(feeds >> i & 1)) continue;
          const int entry = (turn - i + K) % K;
#pragma unroll
          for (int j = 0; j < K; ++j) {
            const bool has_col = col_taps & 1 << j;
            if (j == R || has_col) results[entry] += filter.weight[i * K + j] * values[j];
            if (kWeightGradient && has_col) sums[i * K + j] += centres[entry] * values[j];
          }
        }
        const int row = load_shared(&row_lines[max(line - R, 0)].target);
        if (row >= 0 && writes) {
          Floats done = results[(turn + 1) % K];
          if (!kWeightGradient && pass.activates) {
            done = activate(done, pass.epilogue.activation, filter.slope);
          }
          store_run(advance(column, row, t.target_stride), t.packed ? V : t.channels - channel,
                    t.packed, downcast<T>(done));
        }
      }
      if constexpr (kTurns == 1) {
#pragma unroll
        for (int entry = 1; entry < K; ++entry) {
          results[entry] = results[(entry + 1) % K];
          centres[entry] = centres[(entry + 1) % K];
        }
      }
    }
  }

  if constexpr (kWeightGradient) {
    // The threads' sums overwrite the tile, as [thread's column][tap][slice], to be added up.
    float* thread_sums = shared_memory<float>();
    const int entries = (kTaps + 1) * t.slices.size;
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      store_shared(as_pack<V>(thread_sums + col * entries + tap * t.slices.size + lane_channel),
                   sums[tap < kTaps ? kTaps - 1 - tap : kTaps]);
    }
    __syncthreads();
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      float sum = 0;
#pragma unroll 4
      for (int other = 0; other < cols; ++other)
        sum += load_shared(thread_sums + other * entries + entry);
      int tap = entry;
      const int summed_channel = first_channel + t.slices.size.peel(tap);
      store(tables + (int64_t{tile} * (kTaps + 1) + tap) * t.channels + summed_channel, sum,
            summed_channel < t.channels);
    }
  }
}

// Cuts the rows into the tiles that a GPU finishes soonest, if it runs `places` blocks at a time
// and `across` blocks share the same rows. Starting and ending a tile costs `overhead` rows.
Split cut_rows(int rows, int64_t across, int64_t places, int overhead) {
  auto cost = [&](int64_t size) {
    return ceil_div(ceil_div(rows, size) * across, places) * (size + overhead);
  };
  int64_t best = even_split(rows, tile_rows);
  for (int64_t size = best; size > 4;) {
    size = even_split(rows, size * 7 / 8);
    if (cost(size) < cost(best)) best = size;
  }
  return {rows, best};
}

}  // namespace

PartialSums depthwise_nhwc(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int window = static_cast<int>(p.rows.kernel), halo = window - 1;
  const int element = static_cast<int>(bytes_of(p.dtype)), entries = window * window + 1;
  const bool gradient = pass.wants_weight_gradient;
  const int per_thread = channels_per_thread(element, window, gradient);

  NhwcTiling t;
  t.row_order = ResidueOrder(p.rows, pass.backward);
  t.col_order = ResidueOrder(p.cols, pass.backward);
  t.all_rows = static_cast<int>(p.batch * t.row_order.size);
  t.channels = static_cast<int>(p.channels);
  t.source_stride = t.col_order.source.size * t.channels * element;
  t.target_stride = t.col_order.target.size * t.channels * element;
  t.packed = p.channels * element % 16 == 0 && pass.is_aligned();
  // A slice is at least a 32-byte sector, if there are that many channels.
  const int slice =
      power_of_two(p.channels, 16 / element, std::max(slice_lanes * per_thread, 32 / element));
  t.slices = Split(p.channels, slice);
  t.lanes = Divisor(slice / per_thread);
  t.packs = Divisor(slice * element / 16);
  t.cols = Split::even(t.col_order.size, kMaxThreads / t.lanes);
  const int cols = t.cols.size, threads = static_cast<int>(round_up(cols * t.lanes, kWarpSize));
  const int resident = resident_blocks(window) * kMaxThreads / threads;
  const int64_t across = int64_t{t.cols.count} * t.slices.count;
  t.rows = cut_rows(t.all_rows, across, int64_t{resident} * gpu::multiprocessors(),
                    halo + (gradient ? 8 : 4));

  t.weights_offset =
      round_up((t.rows.size + cols + 2 * halo + kRowsAtOnce) * sizeof(TileLine), 128);
  t.buffers_offset = round_up(t.weights_offset + (entries + 2) * slice * sizeof(float), 128);
  t.x_start = (cols + halo) * slice;
  t.buffer_pitch = t.x_start + (gradient ? cols * slice : 0);
  // The buffers leave room for the other blocks. Each block costs a further kilobyte, which the
  // limit for a single one already lacks.
  const int budget = (gpu::max_shared_bytes() + 1024) / resident - 1024 - t.buffers_offset;
  const int row_bytes = 2 * t.buffer_pitch * element;
  t.buffer_rows =
      std::clamp<int>(budget / row_bytes / kRowsAtOnce * kRowsAtOnce, kRowsAtOnce, buffer_rows);
  const int sum_bytes = gradient ? threads * per_thread * entries * sizeof(float) : 0;
  const Grid grid{t.rows.count * across, threads,
                  std::max(t.buffers_offset + t.buffer_rows * row_bytes, sum_bytes)};

  const PartialSums tables = pass.tables(p, grid.blocks / t.slices.count, true, device);
  visit_stride1(p, pass, [&]<class T, int K, int kGradient>(T, Constant<K>, Constant<kGradient>) {
    constexpr int V = channels_per_thread(sizeof(T), K, kGradient);
    launch(depthwise_nhwc_kernel<T, K, kGradient, V>, grid, device.stream(), t, pass, tables.data);
  });
  return tables;
}

}  // namespace mbaops::cuda
