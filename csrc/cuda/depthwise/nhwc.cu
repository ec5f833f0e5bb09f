// The depthwise stencil of depthwise.h on channels_last maps.
//
// Along each axis, list the positions of one residue modulo the dilation, then those of the next
// residue, and so on; along the rows, go on through the batch. In that order a tap is one place
// away, or else in the padding. A tile is a rectangle of that order times 128 bytes of channels, so
// its halo is K / 2 pixels at any dilation, and none where the taps fall in the padding.
//
// A block copies its tile to shared memory in 128-bit pieces. A thread keeps the weights of a few
// channels in registers and walks down a column: each row of the source is read once, and added to
// the K results that it belongs to, except those that it is padding for. Memory limits the speed.
#include <algorithm>

#include "cuda/common/activation.h"
#include "cuda/common/divide.h"
#include "cuda/common/launch.h"
#include "cuda/common/ptx.h"
#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable tile_rows("depthwise.interleaved_tile_rows", {16, 8, 12});
Tunable slice_bytes("depthwise.interleaved_slice_bytes", {128, 64, 256});

constexpr int kMaxThreads = 128;

// As many channels for one thread as leave room in its registers for their weights and sums.
constexpr int channels_per_thread(int element_bytes, int window, bool weight_gradient) {
  if (window == 3) return weight_gradient ? 4 : 16 / element_bytes;
  return window == 7 && weight_gradient ? 1 : 2;
}

// One axis, ordered by residue. The first `long_residues` have one position more than the rest.
struct ResidueOrder {
  ResidueOrder() = default;
  explicit ResidueOrder(const ConvAxis& axis)
      : size(axis.in),
        dilation(static_cast<int>(std::min(axis.dilation, axis.in))),
        long_count(ceil_div(size, dilation)),
        short_count(std::max(long_count - 1, 1)),
        long_residues(size - (long_count - 1) * dilation) {}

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
};

struct Tiling {
  ResidueOrder row_order, col_order;
  int all_rows, channels, row_stride;
  Divisor slices, tiles_across;
  int rows, cols;
  Divisor slice, lanes;  // channels in a tile, and threads across them
  Divisor packs;         // 128-bit pieces across them
  bool packed;           // whether every pixel of every map starts on a 16-byte boundary
  int weights_offset, source_offset, x_offset;  // in shared memory, in bytes
};

// A row or column of a tile or its halo. `index` counts the rows of the whole batch, and is -1 if
// the line is not needed. Bit i of `feeds` says that it is tap i of a line inside the tile.
struct alignas(8) Line {
  int index, feeds;
};

// Describes line `line` of a tile whose own lines are places [first, first + count).
template <int K>
__device__ __forceinline__ Line describe(const ResidueOrder& order, int first, int count,
                                         int line) {
  const int own = line - K / 2, nearest = min(max(own, 0), count - 1);
  int image = first + nearest;
  const int position = order.position(order.size.peel(image)) + (own - nearest) * order.dilation;
  int feeds = 0;
#pragma unroll
  for (int i = 0; i < K; ++i) {
    const bool linked = within(position - (i - K / 2) * order.dilation, order.size);
    feeds |= (linked && within(line - i, count)) << i;
  }
  return within(position, order.size) ? Line{image * order.size + position, feeds} : Line{-1, 0};
}

// Copies the pixels where the given rows and columns cross into a dense [row][col][slice] array.
template <class T>
__device__ __forceinline__ void fetch(const Tiling& t, const void* tensor, int first_channel,
                                      const Line* rows, int row_count, const Line* cols,
                                      int col_count, T* shared) {
  constexpr int N = kPackSize<T>;
#pragma unroll 1
  for (int item = threadIdx.x; item < col_count * t.packs; item += blockDim.x) {
    int col = item;
    const int channel = first_channel + t.packs.peel(col) * N;
    const int x = load_shared(cols + col).index;
    if (x < 0) continue;
    const T* column = static_cast<const T*>(tensor) + (x * t.channels + channel);
    T* slot = shared + item * N;
    auto for_each_row = [&](auto copy) {
#pragma unroll 2
      for (int row = 0; row < row_count; ++row, slot += col_count * t.slice) {
        const int y = load_shared(&rows[row].index);
        if (y >= 0) copy(column + int64_t{y} * t.row_stride);
      }
    };
    if (t.packed) {
      for_each_row([&](const T* pixel) { copy_async(slot, pixel, channel < t.channels); });
    } else {
      for_each_row([&](const T* pixel) {
        store_shared(as_pack<N>(slot), gather<N>(pixel, 1, t.channels - channel));
      });
    }
  }
}

template <int V>
__device__ __forceinline__ Pack<float, V> load_floats(const float* shared) {
  if constexpr (V <= 4) {
    return load_shared(as_pack<V>(shared));
  } else {
    return bit_cast<Pack<float, V>>(
        Pack<Pack<float, 4>, 2>{{load_floats<4>(shared), load_floats<4>(shared + 4)}});
  }
}

template <class T, int K, bool kWeightGradient, int V>
__global__ void __launch_bounds__(kMaxThreads, K == 3 ? 3 : 2)
    depthwise_nhwc_kernel(const Tiling t, const Stencil stencil, float* tables) {
  constexpr int R = K / 2, kTaps = K * K;
  using Floats = Pack<float, V>;
  int tile = blockIdx.x;
  const int first_channel = t.slices.peel(tile) * t.slice;
  int down = tile;
  const int left = t.tiles_across.peel(down) * t.cols, top = down * t.rows;
  const int cols = min(t.cols, t.col_order.size - left), rows = min(t.rows, t.all_rows - top);

  char* shared = shared_memory<char>();
  Line *row_lines = shared_memory<Line>(), *col_lines = row_lines + t.rows + 2 * R;
  float* weights = reinterpret_cast<float*>(shared + t.weights_offset);
  T* source = reinterpret_cast<T*>(shared + t.source_offset);
  T* x = reinterpret_cast<T*>(shared + t.x_offset);
#pragma unroll 1
  for (int line = threadIdx.x; line < max(rows, cols) + 2 * R; line += blockDim.x) {
    store_shared(row_lines + line, describe<K>(t.row_order, top, rows, line), line < rows + 2 * R);
    store_shared(col_lines + line, describe<K>(t.col_order, left, cols, line), line < cols + 2 * R);
  }
  __syncthreads();
  fetch(t, stencil.source, first_channel, row_lines, rows + 2 * R, col_lines, cols + 2 * R, source);
  if (kWeightGradient)
    fetch(t, stencil.x, first_channel, row_lines + R, rows, col_lines + R, cols, x);
  commit_copies();

  // The weights, and the bias as one more tap, as floats in [tap][slice].
#pragma unroll 2
  for (int item = threadIdx.x; item < (kTaps + 1) * t.slice; item += blockDim.x) {
    int tap = item;
    const int64_t channel = first_channel + t.slice.peel(tap);
    const T* weight = static_cast<const T*>(stencil.weight) + channel * kTaps +
                      (stencil.flipped ? kTaps - 1 - tap : tap);
    if (tap == kTaps && stencil.bias) weight = static_cast<const T*>(stencil.bias) + channel;
    const bool exists = channel < t.channels && (tap < kTaps || stencil.bias);
    store_shared(weights + item, widen(load(weight, exists)));
  }
  wait_copies();
  __syncthreads();

  int first_col = threadIdx.x;
  const int lane_channel = t.lanes.peel(first_col) * V, col_step = t.lanes.quotient(blockDim.x);
  const int channel = first_channel + lane_channel;
  Floats weight[kTaps], sums[kTaps + 1] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    weight[tap] = load_floats<V>(weights + tap * t.slice + lane_channel);
  }
  const Floats bias =
      kWeightGradient ? Floats{} : load_floats<V>(weights + kTaps * t.slice + lane_channel);

#pragma unroll 1
  for (int col = first_col; col < cols; col += col_step) {
    bool has_col[K];
#pragma unroll
    for (int j = 0; j < K; ++j) has_col[j] = load_shared(col_lines + col + j).feeds >> j & 1;
    T* column = static_cast<T*>(stencil.target ? stencil.target : const_cast<void*>(stencil.x)) +
                (load_shared(col_lines + col + R).index * t.channels + channel);
    const T *next = source + col * t.slice + lane_channel,
            *centre = x + col * t.slice + lane_channel;
    // Two rings, in which the entry for the tile's row `line - i` is at (turn - i) modulo K.
    // Turning them by unrolling saves the moves, but for wide windows that is too much code.
    constexpr int kTurns = K == 3 ? K : 1;
    Floats results[K] = {}, centres[K] = {};
#pragma unroll 1
    for (int line = 0; line < rows + 2 * R;) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, ++line) {
        if (turn > 0 && line >= rows + 2 * R) break;
        const int feeds = load_shared(&row_lines[line].feeds);
        results[turn] = bias;
        if (kWeightGradient && line < rows) centres[turn] = widen(load_shared(as_pack<V>(centre)));
        Floats values[K];  // those in the padding hold anything, and are not used
#pragma unroll
        for (int j = 0; j < K; ++j) values[j] = widen(load_shared(as_pack<V>(next + j * t.slice)));
        next += (cols + 2 * R) * t.slice;
        centre += cols * t.slice;
#pragma unroll
        for (int i = 0; i < K; ++i) {
          if (!(feeds >> i & 1)) continue;
          const int entry = (turn - i + K) % K;
#pragma unroll
          for (int j = 0; j < K; ++j) {
            if (j != R && !has_col[j]) continue;
#pragma unroll
            for (int v = 0; v < V; ++v) {
              results[entry][v] += weight[i * K + j][v] * values[j][v];
              if (kWeightGradient) sums[i * K + j][v] += centres[entry][v] * values[j][v];
              if (kWeightGradient && i == R && j == R) sums[kTaps][v] += values[j][v];
            }
          }
        }
        if (line >= 2 * R && stencil.target) {
          const Floats& done = results[(turn + 1) % K];
          store_run(column + int64_t{load_shared(&row_lines[line - R].index)} * t.row_stride,
                    t.channels - channel, t.packed,
                    narrow<T>(kWeightGradient ? done : activate(done, stencil.activation)));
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
    // The threads' sums meet in [thread's column][tap][slice], over the tile.
    float* meeting = shared_memory<float>();
    const int entries = (kTaps + 1) * t.slice;
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      store_shared(as_pack<V>(meeting + first_col * entries + tap * t.slice + lane_channel),
                   sums[tap < kTaps ? kTaps - 1 - tap : kTaps]);
    }
    __syncthreads();
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      float sum = 0;
#pragma unroll 4
      for (int col = 0; col < col_step; ++col) sum += load_shared(meeting + col * entries + entry);
      int tap = entry;
      const int summed_channel = first_channel + t.slice.peel(tap);
      store(tables + (int64_t{tile} * (kTaps + 1) + tap) * t.channels + summed_channel, sum,
            summed_channel < t.channels);
    }
  }
}

}  // namespace

std::optional<PartialSums> stencil_interleaved(const Depthwise& p, const Stencil& stencil,
                                               Device& device) {
  const int window = static_cast<int>(p.rows.kernel), halo = window - 1;
  const int element = static_cast<int>(bytes_of(p.dtype)), entries = window * window + 1;
  const int per_thread = channels_per_thread(element, window, stencil.x);
  const int64_t all_rows = p.batch * p.rows.in;
  if (std::max(all_rows, p.cols.in * p.channels) > (1 << 28)) return {};

  Tiling t;
  t.row_order = ResidueOrder(p.rows);
  t.col_order = ResidueOrder(p.cols);
  t.all_rows = static_cast<int>(all_rows);
  t.channels = static_cast<int>(p.channels);
  t.slice = Divisor(power_of_two(p.channels, 16 / element, slice_bytes / element));
  t.lanes = Divisor(t.slice / per_thread);
  t.packs = Divisor(t.slice * element / 16);
  t.slices = Divisor(ceil_div(p.channels, t.slice));
  t.row_stride = static_cast<int>(p.cols.in * p.channels);
  t.packed =
      p.channels * element % 16 == 0 && are_aligned(stencil.source, stencil.target, stencil.x);

  // A row of the tile is about 2 KiB. Where the map is narrower, the tile is taller.
  const int full_cols = 2048 / (t.slice * element);
  t.cols = even_piece(p.cols.in, full_cols);
  t.tiles_across = Divisor(ceil_div(p.cols.in, t.cols));
  const int64_t threads = round_up(even_piece(t.cols, kMaxThreads / t.lanes) * t.lanes, kWarpSize);
  Grid grid{0, static_cast<unsigned>(threads)};
  auto set_rows = [&](int rows) {
    t.rows = even_piece(all_rows, rows);
    t.weights_offset = round_up((t.rows + t.cols + 2 * halo) * sizeof(Line), 128);
    t.source_offset = round_up(t.weights_offset + entries * t.slice * sizeof(float), 128);
    t.x_offset = t.source_offset + (t.rows + halo) * (t.cols + halo) * t.slice * element;
    grid.blocks = ceil_div(all_rows, t.rows) * t.tiles_across * t.slices;
    grid.shared_bytes = !stencil.x
                            ? t.x_offset
                            : std::max<int64_t>(t.x_offset + t.rows * t.cols * t.slice * element,
                                                threads * per_thread * entries * 4);
  };
  // Shorter tiles let three blocks share a multiprocessor, and small problems reach all of them. A
  // tile stays larger than its table.
  const int budget = std::max(gpu::max_shared_bytes() / 3, 32 << 10);
  const int enough_blocks = 2 * gpu::multiprocessors();
  const int64_t fewest =
      std::max<int64_t>(4, stencil.x ? ceil_div(6 * entries, t.cols * element) : 0);
  int rows = std::max<int64_t>(fewest, std::min(64, tile_rows * full_cols / t.cols));
  set_rows(rows);
  while (rows > fewest && (grid.shared_bytes > budget || grid.blocks < enough_blocks)) {
    set_rows(rows = std::max<int64_t>(fewest, rows * 7 / 8));
  }
  if (grid.shared_bytes > gpu::max_shared_bytes()) return {};

  PartialSums partial{nullptr, grid.blocks / t.slices, true};
  if (stencil.x) partial.data = device.scratch_array<float>(partial.splits * entries * p.channels);
  visit_stencil(p, stencil, [&]<class T>(T, auto size, auto weight_gradient) {
    constexpr int V = channels_per_thread(sizeof(T), size(), weight_gradient());
    launch(depthwise_nhwc_kernel<T, size(), weight_gradient(), V>, grid, device.stream(), t,
           stencil, static_cast<float*>(partial.data));
  });
  return partial;
}

}  // namespace mbaops::cuda
