// The levels of a pooling transformer, p = pool(x) and out = p + depthwise3x3(p), and their
// gradients. Each kernel works on all levels in one launch.
//
// Forward, one kernel transposes the parameters into a table of (tap, channel), one pools, and one
// filters the levels straight into the sequence. Backward, the same filter runs mirrored, one
// kernel gathers the gradient of x from all levels, and two sum the gradients of all parameters. A
// thread keeps 16 bytes of channels. Memory bandwidth and the L1 cache limit the speed.
#include "core/pooled_levels.h"

#include "cuda/common/channel_packs.h"
#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"
#include "cuda/pool/windows.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;         // the pixels of a row that one thread filters
constexpr int kTapsAtOnce = 9;  // the taps whose gradients one thread sums
constexpr int kTapLanes = 16;   // the most threads across the channels in that kernel

// The work of one launch. Each job has a range of the blocks.
template <class Job>
struct Jobs {
  void add(const Job& job, int64_t blocks) {
    jobs[count] = job, ends[count] = checked_int(total() + blocks), ++count;
  }
  int64_t total() const { return count ? ends[count - 1] : 0; }

  // Returns this block's job, and sets `block` to its number within the job.
  __device__ __forceinline__ const Job& find(int64_t& block) const {
    int index = 0;
#pragma unroll 1
    while (static_cast<int>(blockIdx.x) >= ends[index]) ++index;
    block = blockIdx.x - (index ? ends[index - 1] : 0);
    return jobs[index];
  }

  Job jobs[2 * PooledLevels::kMostLevels];
  int ends[2 * PooledLevels::kMostLevels], count = 0;
};

// One level's pixels within a tensor of (batch, tokens, channels).
struct Slice {
  const void* data;
  int64_t tokens, first;

  template <class T>
  __device__ __forceinline__ T* at(int64_t image, int channels, int channel) const {
    return static_cast<T*>(const_cast<void*>(data)) + (image * tokens + first) * channels + channel;
  }
};

struct Level {
  Windows windows;
  Divisor cells, runs;  // `runs` counts those of one row
  Slice pooled, argmax, tokens;
  int pool_row, position_row;  // where its filters start in the table
  int ratio;
};

struct Shared {
  int64_t batch;
  int channels;
  Divisor packs;
  Pooling pooling;
  const void* table;

  template <class T, int N>
  __device__ __forceinline__ Pack<Acc<T>, N> row(int index, int channel) const {
    return load_channels<N>(static_cast<const Acc<T>*>(table) + int64_t{index} * channels +
                            channel);
  }
};

// `tokens` is a tensor shaped like the output.
std::vector<Level> levels_of(const PooledLevels& p, const void* x, const PooledLevelsSaved& saved,
                             const void* tokens) {
  std::vector<Level> levels;
  const bool conv = p.pooling == Pooling::conv;
  const int64_t all = p.tokens(), all_pooled = p.tokens(true);
  int64_t token = 0, pooled = 0;
  int row = 0;
  for (const int ratio : p.ratios) {
    const int64_t height = p.shrunk(p.height, ratio), width = p.shrunk(p.width, ratio);
    const WindowAxis rows(conv ? ratio * height : p.height, height);
    const WindowAxis cols(conv ? ratio * width : p.width, width);
    Level& level = levels.emplace_back();
    level.windows = Windows(p.height, p.width, rows, cols), level.ratio = ratio;
    level.cells = Divisor(height * width), level.runs = Divisor(ceil_div(width, kRun));
    level.tokens = {tokens, all, token}, level.argmax = {saved.argmax, all_pooled, pooled};
    level.pooled = {saved.pooled, all_pooled, pooled};
    if (!p.is_pooled(ratio)) level.pooled = {x, height * width, 0};
    level.pool_row = row, level.position_row = row + (conv ? ratio * ratio + 1 : 0);
    token += level.cells, pooled += p.is_pooled(ratio) * level.cells, row = level.position_row + 10;
  }
  return levels;
}

// A filter's parameters or their gradients, and its rows in a table or in each of several.
struct FilterRows {
  Parameter weight, bias;
  int taps;
  void* table;
  int64_t parts;  // the tables of partial sums, which lie one after another
  bool adds_input;
};

// A thread owns one cell of a table. It copies a parameter there, or adds up a gradient from there.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2)
    levels_table_kernel(const __grid_constant__ Jobs<FilterRows> jobs, const Divisor channels) {
  using A = Acc<T>;
  int64_t tap;
  const FilterRows& filter = jobs.find(tap);
  tap = tap * kThreads + threadIdx.x;
  A* cell = static_cast<A*>(filter.table) + tap;
  const int64_t channel = channels.peel(tap);
  if (tap > filter.taps) return;
  const Parameter array = tap < filter.taps ? filter.weight : filter.bias;
  const int64_t index = tap < filter.taps ? channel * filter.taps + tap : channel;
  if constexpr (kBackward) {
    A total = 0;
#pragma unroll 8
    for (int64_t part = 0; part < filter.parts; ++part) {
      total += load(cell + part * (filter.taps + 1) * channels);
    }
    void* data = const_cast<void*>(array.data);
    if (array.dtype == DType::f32) {
      store(static_cast<A*>(data) + index, total);
    } else {
      store(static_cast<T*>(data) + index, downcast<T>(total));
    }
  } else {
    // Adding the input is the same as adding 1 to the centre tap.
    store(cell, read<T>(array, index) + (filter.adds_input && tap == filter.taps / 2));
  }
}

template <bool kBackward>
void move_tables(const PooledLevels& p, const std::vector<FilterRows>& filters, Device& device) {
  Jobs<FilterRows> jobs;
  for (const FilterRows& f : filters) jobs.add(f, ceil_div((f.taps + 1) * p.channels, kThreads));
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(levels_table_kernel<T, kBackward>, {jobs.total(), kThreads}, device.stream(), jobs,
           Divisor(p.channels));
  });
}

// A thread owns one pixel of a level.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 3)
    levels_pool_kernel(const __grid_constant__ Jobs<Level> jobs, const Shared p, const T* x) {
  using A = Acc<T>;
  int64_t image;
  const Level& level = jobs.find(image);
  image = image * kThreads + threadIdx.x;
  const int channel = p.packs.peel(image) * N, cell = level.cells.peel(image);
  if (image >= p.batch) return;
  const Windows windows = level.windows;
  x += image * windows.pixels() * p.channels + channel;
  const auto input = [&](int pixel, bool inside) {
    return load_channels<N>(x + int64_t{pixel} * p.channels, inside);
  };
  const int64_t offset = int64_t{cell} * p.channels;
  Pack<A, N> result{};
  if (p.pooling == Pooling::avg) {
    const int area =
        windows.for_pixels(cell, [&](int at, int, bool) { result += input(at, true); });
    result *= fast_divide(A(1), A(area));
  } else if (p.pooling == Pooling::conv) {
    const int area = windows.for_pixels(cell, [&](int at, int tap, bool inside) {
      result += input(at, inside) * p.row<T, N>(level.pool_row + tap, channel);
    });
    result += p.row<T, N>(level.pool_row + area, channel);
  } else {
    Pack<A, N> argmax{};
    result = generate<N>([](int) { return A(-INFINITY); });
    windows.for_pixels(cell, [&](int at, int tap, bool) {
      const auto values = input(at, true);
#pragma unroll
      for (int i = 0; i < N; ++i) {  // NaN beats every number, and the first of equal numbers wins
        const bool wins = values[i] > result[i] || values[i] != values[i];
        result[i] = wins ? values[i] : result[i], argmax[i] = wins ? A(tap) : argmax[i];
      }
    });
    if (level.argmax.data) {
      store_channels(level.argmax.at<T>(image, p.channels, channel) + offset, argmax);
    }
  }
  store_channels(level.pooled.at<T>(image, p.channels, channel) + offset, result);
}

// Filters each level's `pooled` into its `tokens`. A thread owns kRun pixels of a row. With
// `mirrored` this is the gradient of the filter's input.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    levels_filter_kernel(const __grid_constant__ Jobs<Level> jobs, const Shared p, bool mirrored) {
  int64_t image;
  const Level& level = jobs.find(image);
  image = image * kThreads + threadIdx.x;
  const int height = level.windows.rows.cells, width = level.windows.cols.cells;
  const int channel = p.packs.peel(image) * N, col = level.runs.peel(image) * kRun;
  const int row = level.windows.rows.cells.peel(image);
  if (image >= p.batch) return;
  const int64_t offset = (int64_t{row} * width + col) * p.channels;
  const T* source = level.pooled.at<T>(image, p.channels, channel) + offset;
  const auto bias = mirrored ? Pack<Acc<T>, N>{} : p.row<T, N>(level.position_row + 9, channel);
  auto sums = generate<kRun>([&](int) { return bias; });
#pragma unroll 1
  for (int dy = -1; dy <= 1; ++dy) {
    const T* line = source + int64_t{dy} * width * p.channels;
    const auto pixels = generate<kRun + 2>([&](int i) {
      return load(as_pack<N>(line + int64_t{i - 1} * p.channels),
                  within(row + dy, height) && within(col + i - 1, width));
    });
#pragma unroll
    for (int dx = -1; dx <= 1; ++dx) {
      const int step = 3 * dy + dx;
      const auto weight = p.row<T, N>(level.position_row + 4 + (mirrored ? -step : step), channel);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] += upcast(pixels[i + dx + 1]) * weight;
    }
  }
  T* target = level.tokens.at<T>(image, p.channels, channel) + offset;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    store_channels(target + int64_t{i} * p.channels, sums[i], col + i < width);
  }
}

template <class T, int N>
void filter(const std::vector<Level>& levels, const Shared& p, bool mirrored, Device& device) {
  Jobs<Level> jobs;
  for (const Level& level : levels) {
    jobs.add(level, ceil_div(p.batch * level.windows.rows.cells * level.runs * p.packs, kThreads));
  }
  launch(levels_filter_kernel<T, N>, {jobs.total(), kThreads}, device.stream(), jobs, p, mirrored);
}

// A thread owns one pixel of x, and gathers from each level's `tokens`, which hold its gradient.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 4)
    levels_input_gradient_kernel(const __grid_constant__ Jobs<Level> levels, const Shared p,
                                 const Divisor pixels, T* grad_x) {
  using A = Acc<T>;
  int64_t image = global_thread();
  grad_x += image * N;
  const int channel = p.packs.peel(image) * N, pixel = pixels.peel(image);
  if (image >= p.batch) return;
  Pack<A, N> total{};
#pragma unroll 1
  for (int index = 0; index < levels.count; ++index) {
    const Level& level = levels.jobs[index];
    const T* grads = level.tokens.at<T>(image, p.channels, channel);
    if (level.ratio == 1 && p.pooling != Pooling::conv) {
      total += load_channels<N>(grads + int64_t{pixel} * p.channels);
      continue;
    }
    level.windows.for_cells(pixel, [&](int cell, int tap, int area) {
      const int64_t offset = int64_t{cell} * p.channels;
      const auto grad = load_channels<N>(grads + offset);
      if (p.pooling == Pooling::avg) {
        total += grad * fast_divide(A(1), A(area));
      } else if (p.pooling == Pooling::conv) {
        total += grad * p.row<T, N>(level.pool_row + tap, channel);
      } else {
        const auto argmax =
            load_channels<N>(level.argmax.at<T>(image, p.channels, channel) + offset);
        total += generate<N>([&](int i) { return argmax[i] == A(tap) ? grad[i] : 0; });
      }
    });
  }
  store_channels(grad_x, total);
}

// A depthwise convolution of `input`, whose result has the gradient `grad`.
struct Convolution {
  Slice input, grad;
  int input_height, input_width, stride, padding;
  Divisor height, width, size, tap_groups;
  void* sums;  // (parts, taps + 1, channels)
};

// A block owns some channels, kTapsAtOnce taps and `part_pixels` of the result's pixels.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    levels_tap_gradient_kernel(const __grid_constant__ Jobs<Convolution> jobs, const Shared p,
                               int lanes, const Divisor slices, int part_pixels) {
  using A = Acc<T>;
  int64_t part;
  const Convolution& conv = jobs.find(part);
  const int first_channel = slices.peel(part) * lanes * N, lane_bits = __popc(lanes - 1);
  const int first_tap = conv.tap_groups.peel(part) * kTapsAtOnce, taps = conv.size * conv.size;
  const int channel = first_channel + (threadIdx.x & (lanes - 1)) * N;
  const int64_t end = min((part + 1) * part_pixels, p.batch * conv.height * conv.width);
  Pack<Pack<A, N>, kTapsAtOnce + 1> sums{};
#pragma unroll 1
  for (int64_t index = part * part_pixels + (threadIdx.x >> lane_bits);
       index < end && channel < p.channels; index += kThreads >> lane_bits) {
    int64_t image = index;
    const int col = conv.width.peel(image), row = conv.height.peel(image);
    const auto grad = load_channels<N>(conv.grad.at<T>(image, p.channels, channel) +
                                       int64_t{row * conv.width + col} * p.channels);
    const T* input = conv.input.at<T>(image, p.channels, channel);
    const auto values = generate<kTapsAtOnce>([&](int k) {
      int y = first_tap + k;
      const int x = conv.size.peel(y) + col * conv.stride - conv.padding;
      y += row * conv.stride - conv.padding;
      return load(
          as_pack<N>(input + int64_t{y * conv.input_width + x} * p.channels),
          first_tap + k < taps && within(y, conv.input_height) && within(x, conv.input_width));
    });
#pragma unroll
    for (int k = 0; k < kTapsAtOnce; ++k) sums[k] += upcast(values[k]) * grad;
    sums[kTapsAtOnce] += grad;
  }
  A* table = static_cast<A*>(conv.sums) + part * (taps + 1) * p.channels;
  const auto flat = generate<(kTapsAtOnce + 1) * N>([&](int i) { return sums[i / N][i % N]; });
  sum_columns<N>(flat, lanes, shared_memory<A>(), [&](int lane, int i, A total) {
    const int own = first_channel + lane * N + i % N, tap = first_tap + i / N;
    const bool is_bias = i / N == kTapsAtOnce;
    store(table + int64_t{is_bias ? taps : tap} * p.channels + own, total,
          own < p.channels && (is_bias ? first_tap == 0 : tap < taps));
  });
}

// `given` holds the output's gradient in its `tokens`, and `levels` those of the pooled maps.
template <class T, int N>
void sum_parameter_gradients(const PooledLevels& problem, const Shared& p, const void* x,
                             const std::vector<Level>& given, const std::vector<Level>& levels,
                             const std::vector<Parameter>& grads, Device& device) {
  const int lanes = power_of_two(p.channels / N, 1, kTapLanes);
  const Divisor slices(ceil_div(p.channels / N, lanes));
  const int64_t share = p.batch * problem.tokens() * slices / (4 * gpu::multiprocessors());
  const int part_pixels = std::clamp<int64_t>(share, 4 * kThreads / lanes, 1 << 20);
  Jobs<Convolution> jobs;
  std::vector<FilterRows> filters;
  const auto add = [&](const Level& level, const Slice& input, int height, int width, int size,
                       int stride, int padding) {
    const int64_t parts = ceil_div(p.batch * level.cells, part_pixels), taps = size * size;
    const Divisor groups(ceil_div(taps, kTapsAtOnce));
    void* sums = device.scratch_array<Acc<T>>(parts * (taps + 1) * p.channels);
    jobs.add({input, level.tokens, height, width, stride, padding, level.windows.rows.cells,
              level.windows.cols.cells, Divisor(size), groups, sums},
             parts * groups * slices);
    const Parameter* own = &grads[2 * filters.size()];
    filters.push_back({own[0], own[1], size * size, sums, parts});
  };
  for (size_t i = 0; i < levels.size(); ++i) {
    const Windows& w = levels[i].windows;
    if (const int ratio = levels[i].ratio; p.pooling == Pooling::conv) {
      add(levels[i], {x, w.pixels(), 0}, w.height, w.width, ratio, ratio, 0);
    }
    add(given[i], given[i].pooled, w.rows.cells, w.cols.cells, 3, 1, 1);
  }
  const int64_t bytes = column_sum_bytes<Acc<T>>(kThreads, lanes, (kTapsAtOnce + 1) * N);
  launch(levels_tap_gradient_kernel<T, N>, {jobs.total(), kThreads, bytes}, device.stream(), jobs,
         p, lanes, slices, part_pixels);
  move_tables<true>(problem, filters, device);
}

Shared shared_of(const PooledLevels& p, const PooledLevelsSaved& saved, int pack_size) {
  return {p.batch, checked_int(p.channels), Divisor(p.channels / pack_size), p.pooling,
          saved.table};
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::pooled_levels_forward(const PooledLevels& problem, const void* x,
                                   const std::vector<Parameter>& parameters,
                                   const PooledLevelsSaved& saved, void* out, Device& device) {
  using namespace cuda;
  const std::vector<Level> levels = levels_of(problem, x, saved, out);
  std::vector<FilterRows> filters;
  const auto add = [&](int row, int taps, bool adds_input) {
    const Parameter* own = &parameters[2 * filters.size()];
    const int64_t row_bytes = problem.channels * bytes_of(accumulator(problem.dtype));
    void* table = static_cast<char*>(saved.table) + row * row_bytes;
    filters.push_back({own[0], own[1], taps, table, 1, adds_input});
  };
  for (const Level& level : levels) {
    if (problem.pooling == Pooling::conv) add(level.pool_row, level.ratio * level.ratio, false);
    add(level.position_row, 9, true);
  }
  move_tables<false>(problem, filters, device);

  const bool aligned = are_aligned(x, saved.pooled, saved.argmax, saved.table, out);
  visit_channel_packs(
      problem.dtype, problem.channels, aligned, [&]<class T, int N>(T, Constant<N>) {
        const Shared p = shared_of(problem, saved, N);
        Jobs<Level> jobs;
        // The last levels have the largest windows, so their threads start first.
        for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
          if (!problem.is_pooled(level->ratio)) continue;
          jobs.add(*level, ceil_div(p.batch * level->cells * p.packs, kThreads));
        }
        launch(levels_pool_kernel<T, N>, {jobs.total(), kThreads}, device.stream(), jobs, p, x);
        filter<T, N>(levels, p, false, device);
      });
}

void mbaops::pooled_levels_backward(const PooledLevels& problem, const void* grad_out,
                                    const void* x, const PooledLevelsSaved& saved, void* grad_x,
                                    const std::vector<Parameter>& grad_parameters, Device& device) {
  using namespace cuda;
  void* grad_pooled =
      device.scratch(problem.batch * problem.tokens() * problem.channels * bytes_of(problem.dtype));
  const std::vector<Level> given = levels_of(problem, x, saved, grad_out);
  std::vector<Level> levels = levels_of(problem, x, saved, grad_pooled);
  Jobs<Level> all;
  for (size_t i = 0; i < levels.size(); ++i)
    levels[i].pooled = given[i].tokens, all.add(levels[i], 0);

  const bool aligned = are_aligned(grad_out, x, saved.pooled, saved.argmax, saved.table, grad_x);
  visit_channel_packs(problem.dtype, problem.channels, aligned,
                      [&]<class T, int N>(T, Constant<N>) {
                        const Shared p = shared_of(problem, saved, N);
                        filter<T, N>(levels, p, true, device);
                        const Divisor pixels(problem.height * problem.width);
                        launch(levels_input_gradient_kernel<T, N>,
                               Grid::covering(p.batch * pixels * p.packs, kThreads),
                               device.stream(), all, p, pixels, grad_x);
                        // Four channels of ten sums are as many as the registers hold.
                        sum_parameter_gradients<T, (N < 4 ? N : 4)>(problem, p, x, given, levels,
                                                                    grad_parameters, device);
                      });
}
