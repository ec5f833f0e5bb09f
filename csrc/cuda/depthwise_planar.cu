// The depthwise stencil of depthwise.h on NCHW planes of any width and alignment.
//
// Write a plane as a matrix whose rows are `period` = dilation * W elements long. A vertical tap is
// then one matrix row away at any dilation, so a tile, which is a rectangle of that matrix, needs a
// halo of K / 2 rows and not of K / 2 * dilation. A tile as wide as the matrix is one run of memory.
//
// A team of warps copies its tile to shared memory in aligned 128-bit pieces, keeping each row at
// the alignment that it has in global memory. A thread then slides a window down one column,
// reading K new values for each result, and the results leave the way that the inputs came. Memory
// limits fp32; half types at 3x3 also come near the rate at which instructions issue.
#include <algorithm>

#include "cuda/activation.h"
#include "cuda/depthwise.h"
#include "cuda/divide.h"
#include "cuda/ptx.h"
#include "cuda/reduce.h"
#include "cuda/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable tile_bytes("depthwise.planar_tile_bytes", {8192, 4096, 16384});
Tunable thread_bytes("depthwise.planar_thread_bytes", {64, 32, 128});

constexpr int kMaxThreads = 256;

// How the rows of a rectangle lie in shared memory.
struct Buffer {
  int pitch;      // equal to the period, modulo the pack size
  Divisor packs;  // the most aligned packs that one run touches
  int size;
};

struct Tiling {
  int64_t tiles, elements;
  Divisor channels, width, tiles_across, tiles_down;
  int plane, period, steps, col_dilation;
  int rows, slide;  // matrix rows in a tile, and in one thread's slide
  Divisor cols;
  int slides;  // in a tile
  Buffer source, target;
};

// Rows [top, bottom) and columns [left, right) of a plane's matrix, and their copy in shared memory.
template <class T>
struct Rectangle {
  static constexpr int V = kPackSize<T>;

  __device__ __forceinline__ Rectangle(const Tiling& t, const Buffer& buffer, T* shared,
                                       const void* tensor, int64_t plane, int top, int bottom,
                                       int left, int right)
      : period(t.period), pitch(buffer.pitch), packs(buffer.packs) {
    const int start = top * period + left;
    const bool one_run = t.cols == period;
    runs = one_run ? min(1, bottom - top) : bottom - top;
    length = one_run ? (bottom - top) * period : right - left;
    rest_of_plane = t.plane - start;
    offset = plane * t.plane + start;
    global = static_cast<T*>(const_cast<void*>(tensor)) + offset;
    phase = misalignment(global);
    first = shared + phase;
    origin = -top * pitch - left;
  }

  __device__ __forceinline__ T* at(int row, int col) const {
    return first + (origin + row * pitch + col);
  }

  // Calls visit(index in global, pointer into shared, begin, end) for each aligned pack, of which
  // the elements in [begin, end), a range that may reach past the pack, belong to the rectangle.
  template <class Visitor>
  __device__ __forceinline__ void for_each_pack(Visitor visit) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < runs * packs; item += blockDim.x) {
      int run = item;
      const int pack = packs.peel(run);
      const int col = pack * V - ((phase + run * period) & (V - 1));
      const int end = min(length, rest_of_plane - run * period) - col;
      if (end > 0) visit(run * period + col, first + (run * pitch + col), -col, end);
    }
  }

  // Whole packs are fetched, neighbours' elements included, except at the tensor's two ends.
  __device__ __forceinline__ void fetch(int64_t elements) const {
    const int lowest = -min(offset, int64_t{V}), highest = min(elements - offset, int64_t{1 << 30});
    for_each_pack([&](int index, T* shared, int begin, int end) {
      if (index >= lowest && index + V <= highest) return copy_async(shared, global + index);
#pragma unroll 1
      for (int i = max(begin, 0); i < min(end, V); ++i) {
        store_shared(shared + i, load(global + index + i));
      }
    });
  }

  __device__ __forceinline__ void write_back() const {
    for_each_pack([&](int index, T* shared, int begin, int end) {
      const Pack<T, V> pack = load_shared(as_pack<V>(shared));
      const bool whole = begin <= 0 && end >= V;
      store(as_pack<V>(global + index), pack, whole);
      if (whole) return;
#pragma unroll
      for (int i = 0; i < V; ++i) store(global + index + i, pack[i], begin <= i && i < end);
    });
  }

  T *global, *first;
  int64_t offset;
  int period, pitch, phase, origin, runs, length, rest_of_plane;
  Divisor packs;
};

// Writes one table of PartialSums for the calling warp.
template <int kTaps>
__device__ __forceinline__ void write_table(const float (&sums)[kTaps + 1], float* table,
                                            bool active) {
  const int lane = threadIdx.x % kWarpSize;
  float mine = 0;
#pragma unroll
  for (int entry = 0; entry <= kTaps; ++entry) {
    const float sum = warp_sum(sums[entry < kTaps ? kTaps - 1 - entry : kTaps]);
    if (lane == entry % kWarpSize) mine = sum;
    if (entry % kWarpSize == kWarpSize - 1 || entry == kTaps) {
      store(table + entry / kWarpSize * kWarpSize + lane, mine,
            active && lane <= entry % kWarpSize);
    }
  }
}

// threadIdx.y picks the team, and so the tile.
template <class T, int K, bool kWeightGradient>
__global__ void __launch_bounds__(kMaxThreads, K == 3 ? 3 : 1)
    depthwise_planar_kernel(const Tiling t, const Stencil stencil, float* tables) {
  constexpr int R = K / 2, kTaps = K * K;
  int64_t plane = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool active = plane < t.tiles;
  if (!active) plane = 0;
  const int across = t.tiles_across.peel(plane), down = t.tiles_down.peel(plane);
  int64_t image = plane;
  const int channel = t.channels.peel(image);
  const int left = across * t.cols, right = min(left + t.cols, t.period);
  const int top = down * t.rows, bottom = active ? min(top + t.rows, t.steps) : 0;

  T* shared = shared_memory<T>() +
              threadIdx.y * (t.source.size + t.target.size * (kWeightGradient ? 2 : 1));
  const int reach = R * t.col_dilation;
  const Rectangle<T> source(t, t.source, shared, stencil.source, plane, max(top - R, 0),
                            active ? min(bottom + R, t.steps) : 0, max(left - reach, 0),
                            min(right + reach, t.period));
  shared += t.source.size;
  const Rectangle<T> target(t, t.target, shared, stencil.target ? stencil.target : stencil.source,
                            plane, top, bottom, left, right);
  const Rectangle<T> x(t, t.target, shared + t.target.size,
                       kWeightGradient ? stencil.x : stencil.source, plane, top, bottom, left,
                       right);
  source.fetch(t.elements);
  if (kWeightGradient) x.fetch(t.elements);
  commit_copies();

  float weight[kTaps], sums[kTaps + 1] = {};
  const T* weights = static_cast<const T*>(stencil.weight) + int64_t{channel} * kTaps;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    weight[tap] = widen(load(weights + (kWeightGradient || stencil.flipped ? kTaps - 1 - tap : tap)));
  }
  const float bias = stencil.bias ? widen(load(static_cast<const T*>(stencil.bias) + channel)) : 0;
  wait_copies();
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < t.slides; item += blockDim.x) {
    int slide = item;
    const int col = left + t.cols.peel(slide), row = top + slide * t.slide;
    const int end = col < right ? min(min(row + t.slide, bottom) * t.period, t.plane) : 0;
    int index = row * t.period + col;  // of the window's centre in the plane
    int image_row = col;
    const int image_col = t.width.peel(image_row);
    bool has_col[K];
#pragma unroll
    for (int j = 0; j < K; ++j) {
      has_col[j] = index < end && within(image_col + (j - R) * t.col_dilation, t.width);
    }

    const T *next = source.at(row - R, col), *centre_x = x.at(row, col);
    T* result = target.at(row, col);
    float window[K][K];  // a ring of rows
    auto read_row = [&](float (&values)[K], int rows_below_centre) {
      const bool has_row = within(index + rows_below_centre * t.period, t.plane);
#pragma unroll
      for (int j = 0; j < K; ++j) {
        values[j] = widen(load_shared(next + (j - R) * t.col_dilation, has_row && has_col[j]));
      }
      next += source.pitch;
    };
#pragma unroll
    for (int i = 0; i < K - 1; ++i) read_row(window[i], i - R);

    // Turning the ring by unrolling saves the moves; for wide windows that is too much code.
    constexpr int kTurns = K == 3 ? 3 : 1;
#pragma unroll 1
    while (index < end) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn > 0 && index >= end) break;
        read_row(window[(turn + K - 1) % K], R);
        const float centre = kWeightGradient ? widen(load_shared(centre_x)) : 0;
        float sum = bias;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          const float value = window[(turn + tap / K) % K][tap % K];
          sum += weight[tap] * value;
          if (kWeightGradient) sums[tap] += centre * value;
        }
        if (kWeightGradient) sums[kTaps] += window[(turn + R) % K][R];
        store_shared(result, narrow<T>(kWeightGradient ? sum : activate(sum, stencil.activation)));
        index += t.period;
        result += target.pitch;
        centre_x += target.pitch;
      }
      if constexpr (kTurns == 1) {
#pragma unroll
        for (int tap = 0; tap < kTaps - K; ++tap) {
          window[tap / K][tap % K] = window[tap / K + 1][tap % K];
        }
      }
    }
  }
  __syncthreads();
  if (stencil.target) target.write_back();

  if constexpr (kWeightGradient) {
    const int64_t tile = (image * t.tiles_down + down) * t.tiles_across + across;
    const int64_t split = tile * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    write_table<kTaps>(sums, tables + (split * t.channels + channel) * (kTaps + 1), active);
  }
}

Buffer plan_buffer(const Tiling& t, int64_t rows, int64_t cols, int pack) {
  rows = std::min<int64_t>(rows, t.steps);
  const bool one_run = t.cols == t.period;
  const int64_t run = one_run ? std::min<int64_t>(rows * t.period, t.plane)
                              : std::min<int64_t>(cols, t.period);
  const int64_t room = round_up(run + pack - 1, pack);
  const int64_t pitch = one_run ? t.period : room + pack + t.period % pack;
  const int64_t size = one_run ? room : round_up(rows * pitch, pack);
  return {static_cast<int>(pitch), Divisor(room / pack),
          static_cast<int>(std::min<int64_t>(size, 1 << 20))};
}

// The slide that leaves the busiest thread the least work; starting one costs about K rows.
int best_slide(const Tiling& t, int threads, int window) {
  auto cost = [&](int slide) {
    return ceil_div(ceil_div(t.rows, slide) * t.cols, threads) * (slide + window);
  };
  int best = t.rows;
  for (int pieces = 2; pieces <= std::min(t.rows, 32); ++pieces) {
    const int slide = static_cast<int>(ceil_div(t.rows, pieces));
    if (cost(slide) < cost(best)) best = slide;
  }
  return best;
}

}  // namespace

std::optional<PartialSums> stencil_planar(const Depthwise& p, const Stencil& stencil,
                                          Device& device) {
  const int window = static_cast<int>(p.rows.kernel), radius = window / 2;
  const int element = static_cast<int>(bytes_of(p.dtype));
  const int table_bytes = (window * window + 1) * sizeof(float);
  const int64_t planes = p.batch * p.channels, plane = p.rows.in * p.cols.in;
  // Offsets within a plane are 32-bit, and a tiny plane would be outweighed by its table.
  if (plane > (1 << 28) || plane < kWarpSize) return {};
  if (stencil.x && plane * element < 2 * table_bytes) return {};

  Tiling t;
  t.elements = planes * plane;
  t.channels = Divisor(p.channels);
  t.width = Divisor(p.cols.in);
  t.plane = static_cast<int>(plane);
  t.period = static_cast<int>(std::min(p.rows.dilation, p.rows.in) * p.cols.in);
  t.steps = static_cast<int>(ceil_div(plane, t.period));
  t.col_dilation = static_cast<int>(std::min(p.cols.dilation, p.cols.in));

  // Small problems take smaller tiles, to reach every multiprocessor twice.
  const int64_t area = std::clamp<int64_t>(t.elements / (2 * gpu::multiprocessors()), 1024,
                                           tile_bytes / element);
  const int tall = std::min(t.steps, 12 * radius);  // keeps the halo to a sixth
  if (plane <= area * 5 / 4 || int64_t{t.period} * tall <= area) {
    t.rows = plane <= area * 5 / 4 ? t.steps : even_piece(t.steps, area / t.period);
    t.cols = Divisor(t.period);
  } else {
    t.rows = even_piece(t.steps, 16 * radius);
    const int cols = even_piece(t.period, area / t.rows);
    t.cols = Divisor(std::min<int64_t>(round_up(cols, kWarpSize), t.period));
  }
  t.tiles_across = Divisor(ceil_div(t.period, t.cols));
  t.tiles_down = Divisor(ceil_div(t.steps, t.rows));
  t.tiles = planes * t.tiles_across * t.tiles_down;
  t.source = plan_buffer(t, t.rows + 2 * radius, t.cols + int64_t{2} * radius * t.col_dilation,
                         16 / element);
  t.target = plan_buffer(t, t.rows, t.cols, 16 / element);

  const int64_t used_bytes = std::min<int64_t>(int64_t{t.rows} * t.cols, plane) * element;
  const int threads = power_of_two(used_bytes * 3 / (4 * thread_bytes), kWarpSize, kMaxThreads);
  const int teams = std::max(1, 128 / threads);
  t.slide = best_slide(t, threads, window);
  t.slides = static_cast<int>(ceil_div(t.rows, t.slide) * t.cols);
  const Grid grid{ceil_div(t.tiles, teams), dim3(threads, teams),
                  int64_t{teams} * element * (t.source.size + t.target.size * (stencil.x ? 2 : 1))};
  if (grid.shared_bytes > gpu::max_shared_bytes()) return {};

  PartialSums partial;
  if (stencil.x) {
    partial.splits = t.tiles / p.channels * (threads / kWarpSize);
    partial.data = device.scratch(partial.splits * p.channels * table_bytes);
  }
  visit_stencil(p, stencil, [&]<class T>(T, auto size, auto weight_gradient) {
    launch(depthwise_planar_kernel<T, size(), weight_gradient()>, grid, device.stream(), t, stencil,
           static_cast<float*>(partial.data));
  });
  return partial;
}

}  // namespace mbaops::cuda
