// Depthwise convolution at stride 1, on NHWC maps.
//
// Along each axis, sort the positions by their residue modulo the dilation; the rows of all images
// follow one another. In that order, adjacent taps are adjacent places, unless they lie in the
// padding. A tile is a rectangle in that order, times 128 bytes of channels. Its halo is therefore
// K / 2 pixels at any dilation, and nothing where the taps fall in the padding.
//
// A block copies its tile to shared memory in 128-bit pieces. A thread keeps the weights of a few
// channels in registers and walks down a column. It reads each row once, and adds it to those of K
// results that use it. Memory bandwidth limits the speed.
#include <algorithm>

#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {
namespace {

Tunable tile_rows("depthwise.nhwc_tile_rows", {16, 8, 12});
Tunable slice_bytes("depthwise.nhwc_slice_bytes", {128, 64, 256});

constexpr int kMaxThreads = 128;

// A thread takes as many channels as its registers can hold the weights and sums of.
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

struct NhwcTiling {
  ResidueOrder row_order, col_order;
  int all_rows, channels, row_stride;
  Split rows, cols, slices;  // `slices` cuts the channels
  Divisor lanes, packs;      // the threads, and the 128-bit pieces, across a slice
  bool packed;               // whether every pixel of every map starts on a 16-byte boundary
  int weights_offset, source_offset, x_offset;  // in shared memory, in bytes
};

// A row or column of a tile or its halo. `index` is its position in the map, where rows count
// through the batch, or -1 in the padding. Bit i of `feeds` is set if it is tap i of a line inside
// the tile.
struct alignas(8) TileLine {
  int index, feeds;
};

// Describes line `line` of a tile whose own lines are places [first, first + count).
template <int K>
__device__ __forceinline__ TileLine describe(const ResidueOrder& order, int first, int count,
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
  return within(position, order.size) ? TileLine{image * order.size + position, feeds}
                                      : TileLine{-1, 0};
}

// Copies the pixels where the given rows and columns cross into a dense [row][col][slice] array.
template <class T>
__device__ __forceinline__ void fetch(const NhwcTiling& t, const T* tensor, int first_channel,
                                      const TileLine* rows, int row_count, const TileLine* cols,
                                      int col_count, T* shared) {
  constexpr int N = kPackSize<T>;
#pragma unroll 1
  for (int item = threadIdx.x; item < col_count * t.packs; item += blockDim.x) {
    int col = item;
    const int channel = first_channel + t.packs.peel(col) * N;
    const int x = load_shared(cols + col).index;
    if (x < 0) continue;
    const T* column = tensor + (x * t.channels + channel);
    T* slot = shared + item * N;
    auto copy_rows = [&](bool packed) {
#pragma unroll 2
      for (int row = 0; row < row_count; ++row, slot += col_count * t.slices.size) {
        const int y = load_shared(&rows[row].index);
        if (y >= 0)
          stage_pack(slot, column + int64_t{y} * t.row_stride, t.channels - channel, packed);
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
__global__ void __launch_bounds__(kMaxThreads, K == 3 ? 3 : 2)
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
  TileLine *row_lines = shared_memory<TileLine>(), *col_lines = row_lines + t.rows.size + 2 * R;
  float* weights = reinterpret_cast<float*>(shared + t.weights_offset);
  T* source = reinterpret_cast<T*>(shared + t.source_offset);
  T* x = reinterpret_cast<T*>(shared + t.x_offset);
#pragma unroll 1
  for (int line = threadIdx.x; line < max(rows, cols) + 2 * R; line += blockDim.x) {
    store_shared(row_lines + line, describe<K>(t.row_order, top, rows, line), line < rows + 2 * R);
    store_shared(col_lines + line, describe<K>(t.col_order, left, cols, line), line < cols + 2 * R);
  }
  __syncthreads();
  fetch(t, pass.source, first_channel, row_lines, rows + 2 * R, col_lines, cols + 2 * R, source);
  if (kWeightGradient) fetch(t, pass.x, first_channel, row_lines + R, rows, col_lines + R, cols, x);
  commit_copies();

  // The weights go to shared memory as floats, in [tap][slice]. Three more rows hold the epilogue.
#pragma unroll 2
  for (int item = threadIdx.x; item < kTaps * t.slices.size; item += blockDim.x) {
    int tap = item;
    const int64_t channel = first_channel + t.slices.size.peel(tap);
    const T* weight = pass.weight + channel * kTaps + (pass.backward ? kTaps - 1 - tap : tap);
    store_shared(weights + item, upcast(load(weight, channel < t.channels)));
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < t.slices.size && !kWeightGradient; i += blockDim.x) {
    const auto c = read<T>(pass.epilogue, min(first_channel + i, t.channels - 1));
    store_shared(weights + kTaps * t.slices.size + i, c.scale);
    store_shared(weights + (kTaps + 1) * t.slices.size + i, c.normalise(0.f));
    store_shared(weights + (kTaps + 2) * t.slices.size + i, c.slope);
  }
  wait_copies();
  __syncthreads();

  int first_col = threadIdx.x;
  const int lane_channel = t.lanes.peel(first_col) * V, col_step = t.lanes.quotient(blockDim.x);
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

#pragma unroll 1
  for (int col = first_col; col < cols; col += col_step) {
    bool has_col[K];
#pragma unroll
    for (int j = 0; j < K; ++j) has_col[j] = load_shared(col_lines + col + j).feeds >> j & 1;
    T* column = pass.target + (load_shared(col_lines + col + R).index * t.channels + channel);
    const T *next = source + col * t.slices.size + lane_channel,
            *centre = x + col * t.slices.size + lane_channel;
    // `results` and `centres` are ring buffers, with row `line - i` at (turn - i) modulo K.
    // Unrolling K rows rotates them without moves, but is too much code for windows above 3x3.
    constexpr int kTurns = K == 3 ? K : 1;
    Floats results[K] = {}, centres[K] = {};
#pragma unroll 1
    for (int line = 0; line < rows + 2 * R;) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, ++line) {
        if (turn > 0 && line >= rows + 2 * R) break;
        const int feeds = load_shared(&row_lines[line].feeds);
        results[turn] = filter.bias;
        if (kWeightGradient && line < rows) centres[turn] = upcast(load_shared(as_pack<V>(centre)));
        Floats values[K];  // entries in the padding are undefined, and are not used
#pragma unroll
        for (int j = 0; j < K; ++j)
          values[j] = upcast(load_shared(as_pack<V>(next + j * t.slices.size)));
        next += (cols + 2 * R) * t.slices.size;
        centre += cols * t.slices.size;
#pragma unroll
        for (int i = 0; i < K; ++i) {
          if (!(feeds >> i & 1)) continue;
          const int entry = (turn - i + K) % K;
#pragma unroll
          for (int j = 0; j < K; ++j) {
            if (j != R && !has_col[j]) continue;
            results[entry] += filter.weight[i * K + j] * values[j];
            if (kWeightGradient) sums[i * K + j] += centres[entry] * values[j];
            if (kWeightGradient && i == R && j == R) sums[kTaps] += values[j];
          }
        }
        if (line >= 2 * R && pass.wants_target) {
          const Floats& done = results[(turn + 1) % K];
          store_run(column + int64_t{load_shared(&row_lines[line - R].index)} * t.row_stride,
                    t.channels - channel, t.packed,
                    downcast<T>(kWeightGradient
                                    ? done
                                    : activate(done, pass.epilogue.activation, filter.slope)));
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
      store_shared(
          as_pack<V>(thread_sums + first_col * entries + tap * t.slices.size + lane_channel),
          sums[tap < kTaps ? kTaps - 1 - tap : kTaps]);
    }
    __syncthreads();
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      float sum = 0;
#pragma unroll 4
      for (int col = 0; col < col_step; ++col)
        sum += load_shared(thread_sums + col * entries + entry);
      int tap = entry;
      const int summed_channel = first_channel + t.slices.size.peel(tap);
      store(tables + (int64_t{tile} * (kTaps + 1) + tap) * t.channels + summed_channel, sum,
            summed_channel < t.channels);
    }
  }
}

}  // namespace

std::optional<PartialSums> depthwise_nhwc(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int window = static_cast<int>(p.rows.kernel), halo = window - 1;
  const int element = static_cast<int>(bytes_of(p.dtype)), entries = window * window + 1;
  const bool gradient = pass.wants_weight_gradient;
  const int per_thread = channels_per_thread(element, window, gradient);
  const int64_t all_rows = p.batch * p.rows.in;
  if (std::max(all_rows, p.cols.in * p.channels) > (1 << 28)) return {};

  NhwcTiling t;
  t.row_order = ResidueOrder(p.rows);
  t.col_order = ResidueOrder(p.cols);
  t.all_rows = static_cast<int>(all_rows);
  t.channels = static_cast<int>(p.channels);
  const int slice = power_of_two(p.channels, 16 / element, slice_bytes / element);
  t.slices = Split(p.channels, slice);
  t.lanes = Divisor(slice / per_thread);
  t.packs = Divisor(slice * element / 16);
  t.row_stride = static_cast<int>(p.cols.in * p.channels);
  t.packed = p.channels * element % 16 == 0 && pass.is_aligned();

  // A row of the tile is about 2 KiB. If the map is narrower, the tile is taller.
  const int pixel_bytes = slice * element, full_cols = 2048 / pixel_bytes;
  t.cols = Split::even(p.cols.in, full_cols);
  const int cols = t.cols.size;
  const int64_t threads =
      round_up(Split::even(cols, kMaxThreads / t.lanes).size * t.lanes, kWarpSize);
  Grid grid{0, threads};
  auto set_rows = [&](int most) {
    t.rows = Split::even(all_rows, most);
    const int rows = t.rows.size, staged_rows = gradient ? entries : entries + 2;
    t.weights_offset = round_up((rows + cols + 2 * halo) * sizeof(TileLine), 128);
    t.source_offset = round_up(t.weights_offset + staged_rows * slice * sizeof(float), 128);
    t.x_offset = t.source_offset + (rows + halo) * (cols + halo) * pixel_bytes;
    const int64_t sum_bytes = threads * per_thread * entries * sizeof(float);
    grid.blocks = int64_t{t.rows.count} * t.cols.count * t.slices.count;
    grid.shared_bytes = gradient
                            ? std::max<int64_t>(t.x_offset + rows * cols * pixel_bytes, sum_bytes)
                            : t.x_offset;
  };
  // Tiles are shortened until three blocks share a multiprocessor and each multiprocessor has work.
  // They always stay larger than their table of sums.
  const int budget = std::max(gpu::max_shared_bytes() / 3, 32 << 10);
  const int enough_blocks = 2 * gpu::multiprocessors();
  const int fewest = std::max<int>(4, gradient ? ceil_div(6 * entries, cols * element) : 0);
  int rows = std::max(fewest, std::min(64, tile_rows * full_cols / cols));
  set_rows(rows);
  while (rows > fewest && (grid.shared_bytes > budget || grid.blocks < enough_blocks)) {
    set_rows(rows = std::max(fewest, rows * 7 / 8));
  }
  if (grid.shared_bytes > gpu::max_shared_bytes()) return {};

  const PartialSums tables = pass.tables(p, grid.blocks / t.slices.count, true, device);
  visit_stride1(p, pass, [&]<class T, int K, int kGradient>(T, Constant<K>, Constant<kGradient>) {
    constexpr int V = channels_per_thread(sizeof(T), K, kGradient);
    launch(depthwise_nhwc_kernel<T, K, kGradient, V>, grid, device.stream(), t, pass, tables.data);
  });
  return tables;
}

}  // namespace mbaops::cuda
