// Depthwise convolution at stride 1, on NCHW planes of any width and alignment.
//
// Write a plane as a matrix whose rows are `period` = dilation * W elements long. A vertical tap is
// then one matrix row away at any dilation, so a tile, which is a rectangle of that matrix, needs a
// halo of K / 2 rows and not of K / 2 * dilation. A tile as wide as the matrix is one run of
// memory.
//
// A team of warps copies its tile to shared memory in aligned 128-bit pieces, keeping each row at
// the alignment that it has in global memory. A thread then walks down a segment of a column: it
// reads each row once, and adds it to the K results that use it. For a 3x3 window on aligned image
// rows, a column is 128 bits wide, and memory bandwidth limits the speed. Otherwise a column is one
// element wide, the results are written through shared memory, and instruction issue limits the
// half types.
#include <algorithm>

#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"
#include "cuda/depthwise/nchw.h"

namespace mbaops::cuda {
namespace {

Tunable tile_bytes("depthwise.nchw_tile_bytes", {8192, 4096, 16384});
Tunable thread_bytes("depthwise.nchw_thread_bytes", {128, 64, 256});

constexpr int kMaxThreads = 128;
constexpr int kZeroBytes = 16;  // shared memory starts with zeros, which stand for the padding

// Reads, row after row, the K horizontal taps of a column that is V elements wide.
template <class T, int K, int V>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const NchwTiling& t, const T* centre, int image_col)
      : centre_(centre), pitch_(t.source.pitch), shift_(t.col_dilation % V) {
    near_ = t.col_dilation - shift_;
    has_near_[0] = image_col >= near_;
    has_near_[1] = image_col + near_ < t.width;
    has_far_[0] = image_col >= near_ + V;
    has_far_[1] = image_col + near_ + V < t.width;
  }

  __device__ __forceinline__ void read(Pack<float, V> (&values)[3]) {
    values[1] = upcast(load_shared(as_pack<V>(centre_)));
    const auto left = load_shared(as_pack<V>(centre_ - near_), has_near_[0]);
    const auto right = load_shared(as_pack<V>(centre_ + near_), has_near_[1]);
    if (shift_ == 0) {
      values[0] = upcast(left);
      values[2] = upcast(right);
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
  // Registers can be indexed only by constants, so this branches on the shift, which is uniform.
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
    const Pack<float, V> low = upcast(first), high = upcast(second);
    return generate<V>([&](int v) { return (kSkip + v < V ? low : high)[(kSkip + v) % V]; });
  }

  const T* centre_;
  int pitch_, shift_, near_;
  bool has_near_[2], has_far_[2];
};

// For single elements, a tap in the padding points at the zeros, so the loop needs no test.
template <class T, int K>
class RowReader<T, K, 1> {
 public:
  __device__ __forceinline__ RowReader(const NchwTiling& t, const T* centre, int image_col) {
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
      values[j][0] = upcast(load_shared(next_[j]));
      next_[j] += pitch_[j];
    }
  }

 private:
  const T* next_[K];
  int pitch_[K];
};

// Rows [begin, end) of one column of a tile.
struct ColumnSegment {
  __device__ __forceinline__ ColumnSegment(const NchwTiling& t, int item, int top, int bottom,
                                           int left, int right, int column_width) {
    col = left + t.columns.peel(item) * column_width;
    int image_row = col;
    image_col = t.width.peel(image_row);
    steps = t.steps - ((t.steps - 1) * t.period + col >= t.plane);
    begin = top + item * t.segment_rows;
    end = col < right ? min(min(begin + t.segment_rows, bottom), steps) : 0;
  }

  int col, image_col, begin, end;
  int steps;  // rows that the plane has in this column
};

// threadIdx.y picks the team. Each team has a tile of its own.
template <class T, int K, bool kWeightGradient, int V>
__global__ void __launch_bounds__(kMaxThreads, K > 3                      ? 2
                                               : kWeightGradient && V > 1 ? 3
                                                                          : 5)
    depthwise_nchw_kernel(const NchwTiling t, const Pass<T> pass, float* tables) {
  constexpr int R = K / 2, kTaps = K * K;
  using Floats = Pack<float, V>;
  int plane = blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = plane < t.tiles;
  if (!active) plane = 0;
  const int across = t.cols.count.peel(plane), down = t.rows.count.peel(plane);
  int image = plane;
  const int channel = t.channels.peel(image);
  const int left = across * t.cols.size, right = min(left + t.cols.size, t.period);
  const int top = down * t.rows.size, bottom = active ? min(top + t.rows.size, t.steps) : 0;

  T* shared = shared_memory<T>() + kZeroBytes / sizeof(T) + threadIdx.y * t.team_size;
  const Rectangle<T> source(t, t.source, shared, pass.source, plane, max(top - R, 0),
                            active ? min(bottom + R, t.steps) : 0, max(left - t.halo_width, 0),
                            min(right + t.halo_width, t.period));
  auto own_rectangle = [&](const T* tensor, int buffer) {
    return Rectangle<T>(t, t.own, shared + t.source.size + buffer * t.own.size, tensor, plane, top,
                        bottom, left, right);
  };
  const Rectangle<T> x = own_rectangle(pass.x, 0);
  const Rectangle<T> target = own_rectangle(pass.target, kWeightGradient);
  source.fetch(t.elements);
  if (kWeightGradient) x.fetch(t.elements);
  commit_copies();
  store_shared(shared_memory<uint32_t>(), 0u, threadIdx.x + threadIdx.y == 0);

  FoldedFilter<K, 1> filter;
  filter.template load_from<!kWeightGradient>(pass, channel, [&](int tap) {
    return kWeightGradient || pass.backward ? kTaps - 1 - tap : tap;
  });
  const Floats bias = generate<V>([&](int) { return filter.bias[0]; });
  float sums[kTaps + 1] = {};  // in the order of the weights in memory, and then the bias
  wait_copies();
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < t.segments; item += blockDim.x) {
    const ColumnSegment segment(t, item, top, bottom, left, right, V);
    if (segment.begin >= segment.end) continue;
    int row = max(segment.begin - R, 0);
    RowReader<T, K, V> reader(t, source.at(row, segment.col), segment.image_col);
    // Once `row` is read, entry i of `results` and of `centres` belongs to row `row + R - i`.
    Floats results[K], centres[K];
    const T* next_centre = x.at(row, segment.col);
    // Each call of centre() or finish() moves on to its next row.
    auto centre = [&](int own_row) {
      const bool owned = within(own_row - segment.begin, segment.end - segment.begin);
      const auto values = load_shared(as_pack<V>(next_centre), owned);
      next_centre += t.own.pitch;
      return upcast(values);
    };
    T* next_result = V == 1 ? target.at(row - R, segment.col)
                            : target.global + ((row - R - top) * t.period + segment.col - left);
    auto finish = [&](int own_row, const Floats& result) {
      const auto rounded = downcast<T>(
          kWeightGradient ? result : activate(result, pass.epilogue.activation, filter.slope));
      if constexpr (V == 1) {
        store_shared(as_pack<V>(next_result), rounded, own_row >= segment.begin);
      } else {
        store(as_pack<V>(next_result), rounded, own_row >= segment.begin && pass.wants_target);
      }
      next_result += V == 1 ? t.own.pitch : t.period;
    };
#pragma unroll
    for (int i = K - 1; i >= 0; --i) {
      centres[i] = kWeightGradient && i < R ? centre(row + R - 1 - i) : Floats{};
      results[i] = bias;
    }

#pragma unroll 1
    for (const int last = min(segment.end + R, segment.steps); row < last; ++row) {
      Floats values[K];
      reader.read(values);
#pragma unroll
      for (int i = K - 1; i >= 0; --i) {
        if (kWeightGradient) centres[i] = i > 0 ? centres[i - 1] : centre(row + R);
        results[i] = i > 0 ? results[i - 1] : bias;
#pragma unroll
        for (int j = 0; j < K; ++j) {
          results[i] += values[j] * filter.weight[i * K + j];
#pragma unroll
          for (int v = 0; v < V && kWeightGradient; ++v) {
            sums[kTaps - 1 - (i * K + j)] += centres[i][v] * values[j][v];
          }
        }
      }
      if (kWeightGradient && within(row - segment.begin, segment.end - segment.begin)) {
#pragma unroll
        for (int v = 0; v < V; ++v) sums[kTaps] += values[R][v];
      }
      finish(row - R, results[K - 1]);
    }
    // The last rows are still unfinished if their lower taps lie in the padding.
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (row - R + i < segment.end) finish(row - R + i, results[K - 2 - i]);
    }
  }
  if constexpr (V == 1) {
    __syncthreads();
    if (pass.wants_target) target.write_back();
  }

  if constexpr (kWeightGradient) {
    // The loop above multiplies by zeros in the padding and the halo, which can spread a NaN or an
    // infinity to other taps. If a sum is not finite, the thread sums again without them.
    float probe = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) probe += sums[tap] * 0;
    if (probe != 0) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) sums[tap] = 0;
#pragma unroll 1
      for (int item = threadIdx.x; item < t.segments; item += blockDim.x) {
        const ColumnSegment segment(t, item, top, bottom, left, right, V);
#pragma unroll 1
        for (int element = segment.begin * V; element < segment.end * V; ++element) {
          const int row = element / V, col = segment.col + element % V;
          const float centre = upcast(load_shared(x.at(row, col)));
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
            const int tap_row = row + tap / K - R, offset = (tap % K - R) * t.col_dilation;
            if (within(tap_row, segment.steps) &&
                within(segment.image_col + element % V + offset, t.width)) {
              sums[kTaps - 1 - tap] +=
                  centre * upcast(load_shared(source.at(tap_row, col + offset)));
            }
          }
        }
      }
    }
    const int64_t tile = (int64_t{image} * t.rows.count + down) * t.cols.count + across;
    const int64_t part = tile * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    store_warp_sums(sums, tables + (part * t.channels + channel) * (kTaps + 1), active);
  }
}

// Returns the segment height that gives the busiest thread the least work. Starting a segment costs
// about as much as `window` rows.
int best_segment_rows(const NchwTiling& t, int threads, int window) {
  auto cost = [&](int rows) {
    return ceil_div(ceil_div(t.rows.size, rows) * t.columns, threads) * (rows + window);
  };
  int best = t.rows.size;
  for (int pieces = 2; pieces <= std::min<int>(t.rows.size, 32); ++pieces) {
    const int rows = static_cast<int>(ceil_div(t.rows.size, pieces));
    if (cost(rows) < cost(best)) best = rows;
  }
  return best;
}

}  // namespace

std::optional<PartialSums> depthwise_nchw(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int window = static_cast<int>(p.rows.kernel), radius = window / 2;
  const int element = static_cast<int>(bytes_of(p.dtype));
  const int table_bytes = (window * window + 1) * sizeof(float);
  const int64_t planes = p.batch * p.channels, plane = p.rows.in * p.cols.in;
  // Offsets within a plane are 32-bit. A tiny plane would cost less traffic than its table.
  if (plane > (1 << 28) || planes > (1 << 28) || plane < kWarpSize) return {};
  if (pass.wants_weight_gradient && plane * element < 2 * table_bytes) return {};

  NchwTiling t;
  t.elements = planes * plane;
  t.channels = Divisor(p.channels);
  t.width = Divisor(p.cols.in);
  t.plane = static_cast<int>(plane);
  t.period = static_cast<int>(std::min(p.rows.dilation, p.rows.in) * p.cols.in);
  t.steps = static_cast<int>(ceil_div(plane, t.period));
  t.col_dilation = static_cast<int>(std::min(p.cols.dilation, p.cols.in));

  const int pack = 16 / element;
  const bool vector = window == 3 && p.cols.in % pack == 0 && pass.is_aligned();
  t.halo_width = static_cast<int>(round_up(radius * t.col_dilation, vector ? pack : 1));

  // Small problems take smaller tiles, so that every multiprocessor gets two.
  const int64_t area =
      std::clamp<int64_t>(t.elements / (2 * gpu::multiprocessors()), 1024, tile_bytes / element);
  const int tall = std::min(t.steps, 12 * radius);  // keeps the halo to a sixth of the tile
  if (plane <= area * 5 / 4 || int64_t{t.period} * tall <= area) {
    t.rows = Split::even(t.steps, plane <= area * 5 / 4 ? t.steps : area / t.period);
    t.cols = Split(t.period, t.period);
  } else {
    t.rows = Split::even(t.steps, 16 * radius);
    const int cols = Split::even(t.period, area / t.rows.size).size;
    t.cols = Split(t.period, std::min<int64_t>(round_up(cols, kWarpSize), t.period));
  }
  const int64_t rows = t.rows.size, cols = t.cols.size;
  t.tiles = planes * t.cols.count * t.rows.count;
  t.columns = Divisor(cols / (vector ? pack : 1));
  t.source = plan_buffer(t, rows + 2 * radius, cols + int64_t{2} * t.halo_width, pack);
  t.own = plan_buffer(t, rows, cols, pack);
  t.team_size = t.source.size + t.own.size * (!vector + pass.wants_weight_gradient);

  const int64_t used_bytes = std::min(rows * cols, plane) * element;
  const int threads =
      power_of_two(used_bytes * 3 / ((vector ? 4 : 2) * thread_bytes), kWarpSize, kMaxThreads);
  const int teams = kMaxThreads / threads;
  t.segment_rows = best_segment_rows(t, threads, window);
  t.segments = static_cast<int>(ceil_div(rows, t.segment_rows) * t.columns);
  const Grid grid{ceil_div(t.tiles, teams), dim3(threads, teams),
                  kZeroBytes + int64_t{teams} * element * t.team_size};
  if (grid.shared_bytes > gpu::max_shared_bytes() || t.tiles > (1 << 30)) return {};

  const PartialSums tables =
      pass.tables(p, t.tiles / p.channels * (threads / kWarpSize), false, device);
  visit_stride1(p, pass, [&]<class T, int K, int kGradient>(T, Constant<K>, Constant<kGradient>) {
    launch(vector                      ? depthwise_nchw_kernel < T, K, kGradient,
           K == 3 ? kPackSize<T> : 1 > : depthwise_nchw_kernel<T, K, kGradient, 1>, grid,
           device.stream(), t, pass, tables.data);
  });
  return tables;
}

}  // namespace mbaops::cuda
