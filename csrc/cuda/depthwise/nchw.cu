// The depthwise stencil of depthwise.h on NCHW planes of any width and alignment.
//
// Write a plane as a matrix whose rows are `period` = dilation * W elements long. A vertical tap is
// then one matrix row away at any dilation, so a tile, which is a rectangle of that matrix, needs a
// halo of K / 2 rows and not of K / 2 * dilation. A tile as wide as the matrix is one run of
// memory.
//
// A team of warps copies its tile to shared memory in aligned 128-bit pieces, keeping each row at
// the alignment that it has in global memory. A thread then slides down a column: it reads each row
// that is not padding once, and adds it to the K results that it belongs to. At 3x3, where image
// rows are aligned, a column is 128 bits wide, and memory limits the speed. Otherwise it is one
// element wide, the results leave through shared memory, and in the half types the rate at which
// instructions issue is the limit.
#include <algorithm>

#include "cuda/common/activation.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"
#include "cuda/depthwise/nchw.h"

namespace mbaops::cuda {
namespace {

using namespace planar;

Tunable tile_bytes("depthwise.planar_tile_bytes", {8192, 4096, 16384});
Tunable thread_bytes("depthwise.planar_thread_bytes", {128, 64, 256});

constexpr int kMaxThreads = 128;
constexpr int kZeroBytes = 16;  // shared memory starts with zeros, which stand for the padding

// Reads, row after row, the K horizontal taps of a column that is V elements wide.
template <class T, int K, int V>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const Tiling& t, const T* centre, int image_col)
      : centre_(centre), pitch_(t.source.pitch), shift_(t.col_dilation % V) {
    near_ = t.col_dilation - shift_;
    has_near_[0] = image_col >= near_;
    has_near_[1] = image_col + near_ < t.width;
    has_far_[0] = image_col >= near_ + V;
    has_far_[1] = image_col + near_ + V < t.width;
  }

  __device__ __forceinline__ void read(Pack<float, V> (&values)[3]) {
    values[1] = widen(load_shared(as_pack<V>(centre_)));
    const auto left = load_shared(as_pack<V>(centre_ - near_), has_near_[0]);
    const auto right = load_shared(as_pack<V>(centre_ + near_), has_near_[1]);
    if (shift_ == 0) {
      values[0] = widen(left);
      values[2] = widen(right);
    } else {
      const auto far_left = load_shared(as_pack<V>(centre_ - near_ - V), has_far_[0]);
      const auto far_right = load_shared(as_pack<V>(centre_ + near_ + V), has_far_[1]);
      with_shift<1, V>([&](auto shift) {
        values[0] = straddle<V - shift()>(far_left, left);
        values[2] = straddle<shift()>(right, far_right);
      });
    }
    centre_ += pitch_;
  }

 private:
  // Registers can be picked only by constants, so the shift, the same in all threads, is branched
  // on.
  template <int kLow, int kHigh, class Visitor>
  __device__ __forceinline__ void with_shift(Visitor visit) const {
    if constexpr (kLow + 1 == kHigh) {
      visit(Constant<kLow>{});
    } else if (shift_ < (kLow + kHigh) / 2) {
      with_shift<kLow, (kLow + kHigh) / 2>(visit);
    } else {
      with_shift<(kLow + kHigh) / 2, kHigh>(visit);
    }
  }

  template <int kSkip>
  static __device__ __forceinline__ Pack<float, V> straddle(const Pack<T, V>& first,
                                                            const Pack<T, V>& second) {
    const Pack<float, V> low = widen(first), high = widen(second);
    Pack<float, V> values;
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = (kSkip + v < V ? low : high)[(kSkip + v) % V];
    return values;
  }

  const T* centre_;
  int pitch_, shift_, near_;
  bool has_near_[2], has_far_[2];
};

// A tap in the padding reads the zeros and stays there, which costs no test in the loop.
template <class T, int K>
class RowReader<T, K, 1> {
 public:
  __device__ __forceinline__ RowReader(const Tiling& t, const T* centre, int image_col) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      const int offset = (j - K / 2) * t.col_dilation;
      const bool inside = offset == 0 || within(image_col + offset, t.width);
      next_[j] = inside ? centre + offset : shared_memory<T>();
      pitch_[j] = inside ? t.source.pitch : 0;
    }
  }

  __device__ __forceinline__ void read(Pack<float, 1> (&values)[K]) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      values[j][0] = widen(load_shared(next_[j]));
      next_[j] += pitch_[j];
    }
  }

 private:
  const T* next_[K];
  int pitch_[K];
};

// Rows [begin, end) of one column of a tile.
struct Slide {
  __device__ __forceinline__ Slide(const Tiling& t, int item, int top, int bottom, int left,
                                   int right, int column_width) {
    col = left + t.columns.peel(item) * column_width;
    int image_row = col;
    image_col = t.width.peel(image_row);
    steps = t.steps - ((t.steps - 1) * t.period + col >= t.plane);
    begin = top + item * t.slide;
    end = col < right ? min(min(begin + t.slide, bottom), steps) : 0;
  }

  int col, image_col, begin, end;
  int steps;  // rows that the plane has in this column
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
template <class T, int K, bool kWeightGradient, int V>
__global__ void __launch_bounds__(kMaxThreads, K > 3                      ? 2
                                               : kWeightGradient && V > 1 ? 3
                                                                          : 5)
    depthwise_nchw_kernel(const Tiling t, const Stencil stencil, float* tables) {
  constexpr int R = K / 2, kTaps = K * K;
  using Floats = Pack<float, V>;
  int plane = blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = plane < t.tiles;
  if (!active) plane = 0;
  const int across = t.tiles_across.peel(plane), down = t.tiles_down.peel(plane);
  int image = plane;
  const int channel = t.channels.peel(image);
  const int left = across * t.cols, right = min(left + t.cols, t.period);
  const int top = down * t.rows, bottom = active ? min(top + t.rows, t.steps) : 0;

  T* shared = shared_memory<T>() + kZeroBytes / sizeof(T) + threadIdx.y * t.team_size;
  const Rectangle<T> source(t, t.source, shared, stencil.source, plane, max(top - R, 0),
                            active ? min(bottom + R, t.steps) : 0, max(left - t.reach, 0),
                            min(right + t.reach, t.period));
  auto own_rectangle = [&](const void* tensor, int buffer) {
    return Rectangle<T>(t, t.own, shared + t.source.size + buffer * t.own.size,
                        tensor ? tensor : stencil.source, plane, top, bottom, left, right);
  };
  const Rectangle<T> x = own_rectangle(stencil.x, 0);
  const Rectangle<T> target = own_rectangle(stencil.target, kWeightGradient);
  source.fetch(t.elements);
  if (kWeightGradient) x.fetch(t.elements);
  commit_copies();
  store_shared(shared_memory<uint32_t>(), 0u, threadIdx.x + threadIdx.y == 0);

  float weight[kTaps], sums[kTaps + 1] = {};
  const T* weights = static_cast<const T*>(stencil.weight) + int64_t{channel} * kTaps;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const bool flipped = kWeightGradient || stencil.flipped;
    weight[tap] = pinned(widen(load(weights + (flipped ? kTaps - 1 - tap : tap))));
  }
  const bool has_bias = !kWeightGradient && stencil.bias;
  const float bias = has_bias ? widen(load(static_cast<const T*>(stencil.bias) + channel)) : 0;
  wait_copies();
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < t.slides; item += blockDim.x) {
    const Slide slide(t, item, top, bottom, left, right, V);
    if (slide.begin >= slide.end) continue;
    int row = max(slide.begin - R, 0);
    RowReader<T, K, V> reader(t, source.at(row, slide.col), slide.image_col);
    // Once `row` is read, entry i of `results` and of `centres` belongs to row `row + R - i`.
    Floats results[K], centres[K];
    const T* next_centre = x.at(row, slide.col);
    auto centre = [&](int own_row) {  // called for successive rows
      const bool owned = within(own_row - slide.begin, slide.end - slide.begin);
      const auto values = load_shared(as_pack<V>(next_centre), owned);
      next_centre += t.own.pitch;
      return widen(values);
    };
    T* next_result = V == 1 ? target.at(row - R, slide.col)
                            : target.global + ((row - R - top) * t.period + slide.col - left);
    auto finish = [&](int own_row, const Floats& result) {  // likewise
      const auto rounded =
          narrow<T>(kWeightGradient ? result : activate(result, stencil.activation));
      if constexpr (V == 1) {
        store_shared(as_pack<V>(next_result), rounded, own_row >= slide.begin);
      } else {
        store(as_pack<V>(next_result), rounded, own_row >= slide.begin && stencil.target);
      }
      next_result += V == 1 ? t.own.pitch : t.period;
    };
#pragma unroll
    for (int i = K - 1; i >= 0; --i) {
      centres[i] = kWeightGradient && i < R ? centre(row + R - 1 - i) : Floats{};
#pragma unroll
      for (int v = 0; v < V; ++v) results[i][v] = bias;
    }

#pragma unroll 1
    for (const int last = min(slide.end + R, slide.steps); row < last; ++row) {
      Floats values[K];
      reader.read(values);
#pragma unroll
      for (int i = K - 1; i >= 0; --i) {
        if (kWeightGradient) centres[i] = i > 0 ? centres[i - 1] : centre(row + R);
#pragma unroll
        for (int v = 0; v < V; ++v) {
          float sum = i > 0 ? results[i - 1][v] : bias;
#pragma unroll
          for (int j = 0; j < K; ++j) {
            sum += weight[i * K + j] * values[j][v];
            if (kWeightGradient) sums[i * K + j] += centres[i][v] * values[j][v];
          }
          results[i][v] = sum;
        }
      }
      if (kWeightGradient && within(row - slide.begin, slide.end - slide.begin)) {
#pragma unroll
        for (int v = 0; v < V; ++v) sums[kTaps] += values[R][v];
      }
      finish(row - R, results[K - 1]);
    }
    // The rows whose lower taps lie in the padding.
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (row - R + i < slide.end) finish(row - R + i, results[K - 2 - i]);
    }
  }
  if constexpr (V == 1) {
    __syncthreads();
    if (stencil.target) target.write_back();
  }

  if constexpr (kWeightGradient) {
    // The loop multiplies by the zeros of padding and halo. Where that may have spread a NaN or an
    // infinity to a tap that it does not belong to, the sums are made again without them.
    float probe = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) probe += sums[tap] * 0;
    if (probe != 0) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) sums[tap] = 0;
#pragma unroll 1
      for (int item = threadIdx.x; item < t.slides; item += blockDim.x) {
        const Slide slide(t, item, top, bottom, left, right, V);
#pragma unroll 1
        for (int element = slide.begin * V; element < slide.end * V; ++element) {
          const int row = element / V, col = slide.col + element % V;
          const float centre = widen(load_shared(x.at(row, col)));
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
            const int tap_row = row + tap / K - R, offset = (tap % K - R) * t.col_dilation;
            if (within(tap_row, slide.steps) &&
                within(slide.image_col + element % V + offset, t.width)) {
              sums[tap] += centre * widen(load_shared(source.at(tap_row, col + offset)));
            }
          }
        }
      }
    }
    const int64_t tile = (int64_t{image} * t.tiles_down + down) * t.tiles_across + across;
    const int64_t split = tile * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    write_table<kTaps>(sums, tables + (split * t.channels + channel) * (kTaps + 1), active);
  }
}

// The slide that leaves the busiest thread the least work; starting one costs about K rows.
int best_slide(const Tiling& t, int threads, int window) {
  auto cost = [&](int slide) {
    return ceil_div(ceil_div(t.rows, slide) * t.columns, threads) * (slide + window);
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
  if (plane > (1 << 28) || planes > (1 << 28) || plane < kWarpSize) return {};
  if (stencil.x && plane * element < 2 * table_bytes) return {};

  Tiling t;
  t.elements = planes * plane;
  t.channels = Divisor(p.channels);
  t.width = Divisor(p.cols.in);
  t.plane = static_cast<int>(plane);
  t.period = static_cast<int>(std::min(p.rows.dilation, p.rows.in) * p.cols.in);
  t.steps = static_cast<int>(ceil_div(plane, t.period));
  t.col_dilation = static_cast<int>(std::min(p.cols.dilation, p.cols.in));

  const int pack = 16 / element;
  const bool wide = window == 3 && p.cols.in % pack == 0 &&
                    are_aligned(stencil.source, stencil.target, stencil.x);
  t.reach = static_cast<int>(round_up(radius * t.col_dilation, wide ? pack : 1));

  // Small problems take smaller tiles, to reach every multiprocessor twice.
  const int64_t area =
      std::clamp<int64_t>(t.elements / (2 * gpu::multiprocessors()), 1024, tile_bytes / element);
  const int tall = std::min(t.steps, 12 * radius);  // keeps the halo to a sixth
  if (plane <= area * 5 / 4 || int64_t{t.period} * tall <= area) {
    t.rows = plane <= area * 5 / 4 ? t.steps : even_piece(t.steps, area / t.period);
    t.cols = t.period;
  } else {
    t.rows = even_piece(t.steps, 16 * radius);
    const int cols = even_piece(t.period, area / t.rows);
    t.cols = std::min<int>(round_up(cols, kWarpSize), t.period);
  }
  t.tiles_across = Divisor(ceil_div(t.period, t.cols));
  t.tiles_down = Divisor(ceil_div(t.steps, t.rows));
  t.tiles = planes * t.tiles_across * t.tiles_down;
  t.columns = Divisor(t.cols / (wide ? pack : 1));
  t.source = plan_buffer(t, t.rows + 2 * radius, t.cols + int64_t{2} * t.reach, pack);
  t.own = plan_buffer(t, t.rows, t.cols, pack);
  t.team_size = t.source.size + t.own.size * (!wide + !!stencil.x);

  const int64_t used_bytes = std::min<int64_t>(int64_t{t.rows} * t.cols, plane) * element;
  const int threads =
      power_of_two(used_bytes * 3 / ((wide ? 4 : 2) * thread_bytes), kWarpSize, kMaxThreads);
  const int teams = kMaxThreads / threads;
  t.slide = best_slide(t, threads, window);
  t.slides = static_cast<int>(ceil_div(t.rows, t.slide) * t.columns);
  const Grid grid{ceil_div(t.tiles, teams), dim3(threads, teams),
                  kZeroBytes + int64_t{teams} * element * t.team_size};
  if (grid.shared_bytes > gpu::max_shared_bytes() || t.tiles > (1 << 30)) return {};

  PartialSums partial;
  if (stencil.x) {
    partial.splits = t.tiles / p.channels * (threads / kWarpSize);
    partial.data = device.scratch(partial.splits * p.channels * table_bytes);
  }
  visit_stencil(p, stencil, [&]<class T>(T, auto size, auto weight_gradient) {
    constexpr int kWide = size() == 3 ? kPackSize<T> : 1;
    launch(wide ? depthwise_nchw_kernel<T, size(), weight_gradient(), kWide>
                : depthwise_nchw_kernel<T, size(), weight_gradient(), 1>,
           grid, device.stream(), t, stencil, static_cast<float*>(partial.data));
  });
  return partial;
}

}  // namespace mbaops::cuda
