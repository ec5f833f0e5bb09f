// Depthwise convolution at stride 1, on NCHW planes of any width and alignment.
//
// Write a plane as a matrix whose rows are `period` = dilation * W elements long. A vertical tap is
// then one matrix row away at any dilation, so a tile, which is a rectangle of that matrix, needs a
// halo of K / 2 rows and not of K / 2 * dilation. A tile as wide as the matrix is one run of
// memory.
//
// A team of threads copies its tile to shared memory in aligned 128-bit pieces, keeping each row at
// the alignment that it has in global memory. A thread then takes segments of columns. A segment
// has a fixed height, so its code has no loop: it reads each row once, and adds it to those of its
// results that use it. For a 3x3 window on aligned image rows, a column is 128 bits wide. Otherwise
// it is one element wide, and the results are written through shared memory. Memory bandwidth
// limits a 3x3 window in float32, and instruction issue limits the rest.
#include <algorithm>

#include "cuda/common/tunable.h"
#include "cuda/depthwise/depthwise.h"
#include "cuda/depthwise/nchw.h"

namespace mbaops::cuda {
namespace {

Tunable tile_bytes("depthwise.nchw_tile_bytes", {8192, 4096, 16384});
// Teams are large enough that a multiprocessor has shared memory for this many threads.
Tunable resident_threads("depthwise.nchw_resident_threads", {512, 768, 1536});

constexpr int kMaxThreads = 128;
constexpr int kZeroBytes = 16;  // shared memory starts with zeros, which stand for the padding

// The height of a segment. Seven rows divide the maps of ImageNet's networks.
__host__ __device__ constexpr int segment_rows(int column_width) {
  return column_width == 1 ? 7 : 4;
}
// At a large rate, a 3x3 window's columns have at most this many rows, and each is one segment.
constexpr int kShortRows = 4;

// A team's buffers follow its filter: the weights, the bias and the slope, as packs of four floats.
__host__ __device__ constexpr int filter_packs(int window) { return (window * window + 5) / 4; }

// Reads the K horizontal taps in the rows of a column that is V elements wide. Rows count from the
// one of `centre`.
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

  __device__ __forceinline__ void read(int row, bool, Pack<float, V> (&values)[3]) const {
    const T* centre = centre_ + row * pitch_;
    values[1] = upcast(load_shared(as_pack<V>(centre)));
    const auto left = load_shared(as_pack<V>(centre - near_), has_near_[0]);
    const auto right = load_shared(as_pack<V>(centre + near_), has_near_[1]);
    if (shift_ == 0) {
      values[0] = upcast(left);
      values[2] = upcast(right);
    } else {
      const auto far_left = load_shared(as_pack<V>(centre - near_ - V), has_far_[0]);
      const auto far_right = load_shared(as_pack<V>(centre + near_ + V), has_far_[1]);
      with_shift<1, V>([&](auto shift) {
        values[0] = straddle<V - shift()>(far_left, left);
        values[2] = straddle<shift()>(right, far_right);
      });
    }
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

// For single elements, a tap in the padding points at the zeros, so reading it needs no test.
template <class T, int K>
class RowReader<T, K, 1> {
 public:
  __device__ __forceinline__ RowReader(const NchwTiling& t, const T* centre, int image_col) {
#pragma unroll
    for (int j = 0; j < K; ++j) {
      const int offset = (j - K / 2) * t.col_dilation;
      const bool inside =
          j == K / 2 || (j < K / 2 ? image_col >= -offset : image_col < t.width - offset);
      first_[j] = inside ? centre + offset : shared_memory<T>();
      pitch_[j] = pinned<int>(inside ? t.source.pitch * sizeof(T) : 0);
    }
  }

  __device__ __forceinline__ void read(int row, bool exists, Pack<float, 1> (&values)[K]) const {
#pragma unroll
    for (int j = 0; j < K; ++j)
      values[j][0] = upcast(load_shared(advance(first_[j], row, pitch_[j]), exists));
  }

 private:
  const T* first_[K];
  int pitch_[K];  // in bytes
};

// The rows of one column of a tile that start at `top`.
struct ColumnSegment {
  int top, col, image_col;
};

// Returns the filter of a channel, with the epilogue's scale folded in, after a block barrier. It
// passes through shared memory, because ptxas would move plain loads below the barrier, where their
// latency would add to the tile's.
template <int K, bool kEpilogue, class T>
__device__ __forceinline__ auto share_filter(const Pass<T>& pass, int channel, float* shared) {
  constexpr int kTaps = K * K, kTurns = ceil_div(kTaps, kFewestLanes);
  auto tap = [](int turn) { return int(turn * blockDim.x + threadIdx.x); };
  Pack<float, kTurns> weights;
  pass.visit_weight([&](const auto* all) {
    const auto* own = all + int64_t{channel} * kTaps;
    weights =
        generate<kTurns>([&](int i) { return pass.load_weight(own + tap(i), tap(i) < kTaps); });
  });
  const auto c = kEpilogue ? read<T>(pass.epilogue, channel) : Coefficients<float>{0, 1, 0, 1};
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    store_shared(shared + (pass.backward ? kTaps - 1 - tap(i) : tap(i)), weights[i] * c.scale,
                 tap(i) < kTaps);
  }
  store_shared(shared + kTaps + threadIdx.x, threadIdx.x ? c.slope : c.normalise(0.f),
               threadIdx.x < 2);
  wait_copies();
  __syncthreads();
  return bit_cast<Pack<float, 4 * filter_packs(K)>>(
      generate<filter_packs(K)>([&](int i) { return load_shared(as_pack<4>(shared) + i); }));
}

// threadIdx.y picks the team. Each team has a tile of its own.
template <class T, int K, bool kWeightGradient, int V>
__global__ void __launch_bounds__(kMaxThreads, K == 7                                 ? 2
                                               : K == 5 || (kWeightGradient && V > 1) ? 3
                                                                                      : 4)
    depthwise_nchw_kernel(const NchwTiling t, const Pass<T> pass, float* tables) {
  constexpr int R = K / 2, kTaps = K * K, kRows = segment_rows(V);
  using Floats = Pack<float, V>;
  int plane = blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = plane < t.tiles;
  if (!active) plane = 0;
  const int across = t.cols.count.peel(plane), down = t.rows.count.peel(plane);
  int image = plane;
  const int channel = t.channels.peel(image);
  const int left = across * t.cols.size, right = active ? min(left + t.cols.size, t.period) : 0;
  const int top = down * t.rows.size, bottom = min(top + t.rows.size, t.steps);

  const int team = kZeroBytes / sizeof(T) + threadIdx.y * t.team_size;
  const int buffers = team + filter_packs(K) * kPackSize<T>;
  const Rectangle<T> source(t, t.source, buffers, pass.source, plane, max(top - R, 0),
                            min(bottom + R, t.steps), max(left - t.halo_width, 0),
                            min(right + t.halo_width, t.period));
  auto own_rectangle = [&](const T* tensor, int buffer) {
    return Rectangle<T>(t, t.own, buffers + t.source.size + buffer * t.own.size, tensor, plane, top,
                        bottom, left, right);
  };
  const Rectangle<T> x = own_rectangle(pass.x, 0);
  const Rectangle<T> target = own_rectangle(pass.target, kWeightGradient);
  if (active) source.fetch(t, t.source_place);
  if (active && kWeightGradient) x.fetch(t, t.own_place);
  commit_copies();
  store_shared(shared_memory<uint32_t>(), 0u, threadIdx.x + threadIdx.y == 0);
  const auto filter = share_filter<K, !kWeightGradient>(
      pass, channel, reinterpret_cast<float*>(shared_memory<T>() + team));
  float sums[kTaps + 1] = {};  // in the order of the weights in memory, and then the bias
  const bool activates = !kWeightGradient && pass.activates;
  const int own_pitch = t.own.pitch * sizeof(T);

  // Computes H rows. If kWhole, they are the whole matrix, so only the last one may be missing.
  auto convolve = [&](const ColumnSegment& segment, auto height, auto is_whole) {
    constexpr int H = height(), kWhole = is_whole();
    const int rows_left = pinned(t.steps - (segment.col >= t.long_columns) - segment.top);
    auto exists = [&](int row) {
      return kWhole    ? row < H - 1 || segment.col < t.long_columns
             : row < 0 ? segment.top > 0
                       : row < rows_left;
    };
    const RowReader<T, K, V> reader(t, source.at(segment.top, segment.col), segment.image_col);
    const T* own_x = x.at(segment.top, segment.col);
    const auto centres = generate<H>([&](int row) {
      if constexpr (!kWeightGradient) return Floats{};
      return upcast(load_shared(as_pack<V>(advance(own_x, row, own_pitch)), exists(row)));
    });
    auto results = generate<H * V>([&](int) { return filter[kTaps]; });
#pragma unroll
    for (int row = kWhole ? 0 : -R; row < (kWhole ? H : H + R); ++row) {
      // Where a row is little work, reading zeros costs no more than a branch, and loads overlap.
      const bool may_skip = V > 1 || K > 3 || kWhole;
      if (may_skip && !exists(row)) continue;
      Floats values[K];
      reader.read(row, may_skip || exists(row), values);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int user = row + R - tap / K;  // the row whose tap this is
#pragma unroll
        for (int v = 0; v < V; ++v) {
          if (user < 0 || user >= H) continue;
          const float value = values[tap % K][v];
          results[user * V + v] += filter[tap] * value;
          if (kWeightGradient) sums[kTaps - 1 - tap] += centres[user][v] * value;
          if (kWeightGradient && tap == kTaps / 2) sums[kTaps] += value;
        }
      }
    }
    if (activates) results = activate(results, pass.epilogue.activation, filter[kTaps + 1]);
    T* own = V == 1 ? target.at(segment.top, segment.col)
                    : target.global + (segment.top * t.period + segment.col);
#pragma unroll
    for (int row = 0; row < H; ++row) {
      const auto rounded = downcast<T>(generate<V>([&](int v) { return results[row * V + v]; }));
      if constexpr (V == 1) {
        store_shared(as_pack<V>(advance(own, row, own_pitch)), rounded, exists(row));
      } else {
        store(as_pack<V>(own + row * t.period), rounded, exists(row) && pass.wants_target);
      }
    }
  };
  auto image_col_of = [&](int col) { return t.width.peel(col); };
  auto for_each_segment = [&](auto visit) {
#pragma unroll 1
    for (int item = threadIdx.x; item < t.segments; item += blockDim.x) {
      int below = item;
      const int col = left + t.columns.peel(below) * V, row = top + below * kRows;
      if (col < right && row < bottom) visit(ColumnSegment{row, col, image_col_of(col)});
    }
  };
  auto whole_columns = [&](auto height) {
    if (t.steps != height()) return;
    const unsigned step = image_col_of(blockDim.x), width = t.width;
    unsigned image_col = image_col_of(left + threadIdx.x);
#pragma unroll 1
    for (int col = left + threadIdx.x; col < right; col += blockDim.x) {
      convolve(ColumnSegment{0, col, int(image_col)}, height, Constant<1>{});
      image_col = min(image_col + step, image_col + step - width);  // modulo the width
    }
  };
  if (K > 3 || V > 1 || t.steps > kShortRows) {
    for_each_segment(
        [&](const ColumnSegment& segment) { convolve(segment, Constant<kRows>{}, Constant<0>{}); });
  } else if constexpr (K == 3 && V == 1) {
    whole_columns(Constant<1>{});
    whole_columns(Constant<2>{});
    whole_columns(Constant<3>{});
    whole_columns(Constant<kShortRows>{});
  }
  if constexpr (V == 1) {
    __syncthreads();
    if (active && pass.wants_target) target.write_back(t, t.own_place);
  }

  if constexpr (kWeightGradient) {
    // The code above multiplies by zeros in the padding, which can spread a NaN or an infinity to
    // other taps. If a sum is not finite, the thread sums its own elements again without them.
    float probe = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) probe += sums[tap] * 0;
    if (probe != 0) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) sums[tap] = 0;
      for_each_segment([&](const ColumnSegment& segment) {
        const int end = min(segment.top + kRows, t.steps), rate = t.width.quotient(t.period);
#pragma unroll 1
        for (int element = segment.top * V; element < end * V; ++element) {
          const int row = element / V, col = segment.col + element % V;
          const int image_row = t.width.quotient(col) + row * rate,
                    image_col = segment.image_col + element % V;
          if (!t.own_place.contains(image_row, image_col)) continue;
          const float centre = upcast(load_shared(x.at(row, col)));
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
            const int below = tap / K - R, offset = (tap % K - R) * t.col_dilation;
            if (t.source_place.contains(image_row + below * rate, image_col + offset)) {
              sums[kTaps - 1 - tap] +=
                  centre * upcast(load_shared(source.at(row + below, col + offset)));
            }
          }
        }
      });
    }
    // Each warp of a team writes a row of a table, and so does each team that is less than a warp.
    const int lanes = min(int(blockDim.x), kWarpSize), warps = max(int(blockDim.x / kWarpSize), 1);
    const int tile = (image * t.rows.count + down) * t.cols.count + across;
    const int64_t part = int64_t{tile} * warps + threadIdx.x / kWarpSize;
    store_warp_sums(sums, tables + (part * t.channels + channel) * (kTaps + 1), active, lanes);
  }
}

// Returns the size of a team, given the shared memory that its tile takes.
int team_threads(const NchwTiling& t, int64_t tile_bytes) {
  const int fewest = t.cols.size == t.period ? kFewestLanes : kWarpSize;
  const int most = power_of_two(t.segments, fewest, kMaxThreads);
  const int64_t to_fill_gpu = int64_t{gpu::multiprocessors()} * 384 / t.tiles;
  const int64_t to_fill_multiprocessor = tile_bytes * resident_threads / gpu::max_shared_bytes();
  return power_of_two(std::max(to_fill_gpu, to_fill_multiprocessor), std::min(most, kWarpSize),
                      most);
}

}  // namespace

PartialSums depthwise_nchw(const Depthwise& p, const Pass<>& pass, Device& device) {
  const int window = static_cast<int>(p.rows.kernel), radius = window / 2;
  const int element = static_cast<int>(bytes_of(p.dtype)), pack = 16 / element;
  const int height = grid_size(p.rows), width = grid_size(p.cols);
  const int64_t planes = p.batch * p.channels;

  NchwTiling t;
  t.channels = Divisor(p.channels);
  t.width = Divisor(width);
  t.plane = height * width;
  t.end_planes = static_cast<int>(ceil_div(pack, t.plane));
  t.inner_planes = static_cast<int>(std::max<int64_t>(planes - 2 * t.end_planes, 0));
  t.period = static_cast<int>(std::min<int64_t>(p.rows.dilation, height) * width);
  t.steps = static_cast<int>(ceil_div(t.plane, t.period));
  t.long_columns = t.plane - (t.steps - 1) * t.period;
  t.col_dilation = static_cast<int>(std::min<int64_t>(p.cols.dilation, width));
  t.source_place = Placement(p, pass.backward);
  t.own_place = Placement(p, !pass.backward);

  const bool vector = window == 3 && width % pack == 0 && pass.is_aligned() &&
                      t.source_place.fills_grid && t.own_place.fills_grid;
  const int column_width = vector ? pack : 1, segment = segment_rows(column_width);
  t.halo_width = static_cast<int>(round_up(radius * t.col_dilation, column_width));

  // Small problems take smaller tiles, so that every multiprocessor gets two.
  const int64_t area =
      std::clamp<int64_t>(planes * t.plane / (2 * gpu::multiprocessors()), 1024,
                          std::min<int>(tile_bytes, gpu::max_shared_bytes() / 6) / element);
  // A tile is a whole number of segments tall, unless it has all the rows.
  auto cut_rows = [&](int64_t most) {
    const int64_t rows =
        even_split(t.steps, std::max<int64_t>(most / segment, 1) * segment, segment);
    t.rows = Split(t.steps, most >= t.steps ? t.steps : std::min<int64_t>(rows, t.steps));
  };
  const int tall = std::min(t.steps, 14 * radius);  // keeps the halo to a seventh of the tile
  if (t.plane <= area * 5 / 4 || int64_t{t.period} * tall <= area) {
    cut_rows(t.plane <= area * 5 / 4 ? t.steps : area / t.period);
    t.cols = Split(t.period, t.period);
  } else {
    cut_rows(16 * radius);
    const int cols = Split::even(t.period, area / t.rows.size).size;
    t.cols = Split(t.period, std::min<int64_t>(round_up(cols, kWarpSize), t.period));
  }
  auto plan_buffers = [&] {
    t.source = plan_buffer(t, t.rows.size + 2 * radius, t.cols.size + 2 * t.halo_width, pack);
    t.own = plan_buffer(t, t.rows.size, t.cols.size, pack);
    t.team_size = filter_packs(window) * pack + t.source.size +
                  t.own.size * (!vector + pass.wants_weight_gradient);
    return int64_t{t.team_size} * element;
  };
  const int budget = gpu::max_shared_bytes() - kZeroBytes;
  while (plan_buffers() > budget && t.rows.size > segment) cut_rows(t.rows.size / 2);
  const int64_t team_bytes = plan_buffers();
  t.tiles = checked_int(planes * t.cols.count * t.rows.count, kMaxThreads);
  t.columns = Divisor(t.cols.size / column_width);
  t.segments = static_cast<int>(ceil_div(t.rows.size, segment) * t.columns);

  const int threads = team_threads(t, team_bytes);
  const int teams =
      static_cast<int>(std::clamp<int64_t>(budget / team_bytes, 1, kMaxThreads / threads));
  const Grid grid{ceil_div(t.tiles, teams), dim3(threads, teams), kZeroBytes + teams * team_bytes};
  const PartialSums tables =
      pass.tables(p, t.tiles / p.channels * ceil_div(threads, kWarpSize), false, device);
  visit_stride1(p, pass, [&]<class T, int K, int kGradient>(T, Constant<K>, Constant<kGradient>) {
    constexpr int V = K == 3 ? kPackSize<T> : 1;
    launch(vector ? depthwise_nchw_kernel<T, K, kGradient, V>
                  : depthwise_nchw_kernel<T, K, kGradient, 1>,
           grid, device.stream(), t, pass, tables.data);
  });
  return tables;
}

}  // namespace mbaops::cuda
