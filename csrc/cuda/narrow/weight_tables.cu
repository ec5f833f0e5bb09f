// The gradient of the narrow convolution's weight, on tensor cores:
//   grad[r, c, i, j] = sum over n, y, x of small[n, r, y, x] *
//                      large[n, c, y * stride + i - padding, x * stride + j - padding]
// The small map is the output's gradient and the large one the input, or the reverse if transposed.
//
// A block owns a tile of (r, c) and a range of pixels, for which it writes a table of sums. Pixels
// are the depth of the mma, so a lane's run is its operand. Adjacent blocks have the tiles of one
// range, and share its pixels through the L2 cache. Loads limit the speed.
#include "cuda/narrow/windows.h"

namespace mbaops::cuda {
namespace {

constexpr int kRows = 32, kShortestRange = 16 * kNarrowWarps;

// A tile has as many columns as keep a lane at 64 to 72 sums.
template <class W>
constexpr int kColumns = W::size == 1   ? 64
                         : W::size == 2 ? 16
                                        : 8;
template <class W>
constexpr int kPitch = kColumns<W> * W::taps + 1;

struct Job {
  Parts small, large;
  Runs runs;
  Divisor row_tiles, column_tiles;
  int length;  // of a range, in runs
  float* tables;
};

template <class T, class W>
__global__ void __launch_bounds__(kNarrowThreads, 3)
    narrow_weight_kernel(const __grid_constant__ Job p) {
  constexpr int kGroups = kColumns<W> / 8;
  const int warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  int range = blockIdx.x;
  const int first_column = p.column_tiles.peel(range) * kColumns<W>;
  const int first_row = p.row_tiles.peel(range) * kRows;
  const int begin = range * p.length, end = begin + min(p.length, p.runs.count - begin);

  // sums[r][group][tap][e] belongs to row 8r + g and column 8 * group + 2t + e.
  float sums[4][kGroups][W::taps][2] = {};
#pragma unroll 1
  for (int run = begin + 4 * warp; run < end; run += 4 * kNarrowWarps) {
    const Place place = p.runs[run + t];
    const auto small = p.small.from(first_row, place.image);
    const auto large = p.large.from(first_column, place.image);
    const int channel = pinned(g);  // each line's offset would otherwise be kept in registers
    Line<T, Pointwise> rows[4];
    Line<T, W> columns[kGroups][W::size];
    visit_flag(p.small.packed && p.large.packed, [&](auto packed) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        rows[r].template fetch<packed()>(p.small, small, 8 * r + channel, place, 0);
      }
#pragma unroll
      for (int i = 0; i < kGroups * W::size; ++i) {
        const int group = i / W::size, down = i % W::size;
        columns[group][down].template fetch<packed()>(p.large, large, 8 * group + channel, place,
                                                      down);
      }
    });
#pragma unroll
    for (int first = 0; first < kRun; first += 2 * kPerWord<T>) {
      const auto word_of = [&](const auto& line, int word, int across) {
        return operand_word<T>(first + word * kPerWord<T>,
                               [&](int pixel) { return line.at(pixel, across); });
      };
#pragma unroll
      for (int r = 0; r < 4; r += 2) {
        if (r > 0 && 8 * r >= small.count) break;
        const Words a = generate<4>([&](int i) { return word_of(rows[r + i % 2], i / 2, 0); });
#pragma unroll
        for (int i = 0; i < kGroups * W::taps; ++i) {
          const int group = i / W::taps, tap = i % W::taps;
          const auto& line = columns[group][tap / W::size];
          float *upper = sums[r][group][tap], *lower = sums[r + 1][group][tap];
          mma<T>(upper[0], upper[1], lower[0], lower[1], a,
                 {{word_of(line, 0, tap % W::size), word_of(line, 1, tap % W::size)}});
        }
      }
    }
  }

  // The warps' sums meet in shared memory, in the order of the weight.
  float* shared = shared_memory<float>();
  float* own = shared + (warp * kRows + g) * kPitch<W> + 2 * t * W::taps;
#pragma unroll
  for (int i = 0; i < 8 * kGroups * W::taps; ++i) {
    const int e = i % 2, r = i / 2 % 4, group = i / 8 / W::taps, tap = i / 8 % W::taps;
    store_shared(own + 8 * r * kPitch<W> + (8 * group + e) * W::taps + tap, sums[r][group][tap][e]);
  }
  __syncthreads();
  const auto small = p.small.from(first_row), large = p.large.from(first_column);
  const int64_t pitch = p.large.channels * W::taps;
  float* table =
      p.tables + (int64_t{range} * p.small.channels + small.index) * pitch + large.index * W::taps;
#pragma unroll 2
  for (int i = threadIdx.x; i < kRows * (kPitch<W> - 1); i += kNarrowThreads) {
    const int row = i / (kPitch<W> - 1), entry = i % (kPitch<W> - 1);
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kNarrowWarps; ++other) {
      sum += load_shared(shared + (other * kRows + row) * kPitch<W> + entry);
    }
    store(table + row * pitch + entry, sum, row < small.count && entry < large.count * W::taps);
  }
}

}  // namespace

WeightTables narrow_weight_tables(const NarrowConv& p, float* grad_weight, Device& device) {
  WeightTables result{};
  visit_window(p, [&]<class W>(W) {
    Job job{Parts(p.transposed ? p.input : p.output, p.dtype, kRows, p.is_pointwise()),
            Parts(p.transposed ? p.output : p.input, p.dtype, kColumns<W>, p.is_pointwise())};
    job.runs = Runs(p.batch, job.small.height, job.small.width);
    job.row_tiles = Divisor(job.small.padded_channels / kRows);
    job.column_tiles = Divisor(job.large.padded_channels / kColumns<W>);
    const int64_t tiles = int64_t{job.row_tiles} * job.column_tiles;
    const int64_t most = std::max<int64_t>(1, 3 * gpu::multiprocessors() / tiles);
    job.length = static_cast<int>(round_up(ceil_div(job.runs.count, most), kShortestRange));
    const int ranges = static_cast<int>(ceil_div(job.runs.count, job.length));
    const int entries = checked_int(int64_t{job.small.channels} * job.large.channels * W::taps);
    job.tables = ranges == 1 ? grad_weight : device.scratch_array<float>(int64_t{ranges} * entries);
    if (ranges > 1) result = {job.tables, grad_weight, ranges, entries};
    visit_dtype<float>(p.dtype, [&]<class T>(T) {
      launch(narrow_weight_kernel<T, W>,
             {ranges * tiles, kNarrowThreads, kNarrowWarps * kRows * kPitch<W> * sizeof(float)},
             device.stream(), job);
    });
  });
  return result;
}

}  // namespace mbaops::cuda
