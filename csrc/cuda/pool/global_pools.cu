// The mean, the maximum and a weighted sum of each plane of an NHWC map, in one read of the map.
// The weight applies to the map averaged to the weight's size, so a pixel's own weight is
//   w[pixel] = sum of weight[cell] / area(cell) over the cells that hold the pixel.
//
// Forward, a block owns 32 to 128 bytes of channels of one image, and its threads share the pixels.
// Backward, a thread owns 16 bytes of either gradient. Memory bandwidth limits the speed.
#include "core/global_pools.h"

#include "cuda/common/channel_packs.h"
#include "cuda/common/launch.h"
#include "cuda/common/ptx.h"
#include "cuda/pool/windows.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;

struct Problem : GlobalPools {
  Problem(const GlobalPools& p, int pack_size)
      : GlobalPools(p),
        // Without a weight the windows are not used, and one cell keeps their products in range.
        windows(height, width, {height, weight ? weight_height : 1},
                {width, weight ? weight_width : 1}),
        packs(channels / pack_size),
        pixels(height * width),
        same_size(height == weight_height && width == weight_width) {}

  template <class T, int N>
  __device__ __forceinline__ Pack<Acc<T>, N> weight_of(int pixel, int channel) const {
    const T* first = static_cast<const T*>(weight) + channel;
    if (same_size) return load_channels<N>(first + pixel * channels);
    Pack<Acc<T>, N> sum{};
    windows.for_cells(pixel, [&](int cell, int, int area) {
      sum += load_channels<N>(first + cell * channels) * fast_divide(Acc<T>(1), Acc<T>(area));
    });
    return sum;
  }

  // Returns where the pooling with this number keeps an image's channel.
  __device__ __forceinline__ int64_t offset(int pooling, int64_t image, int channel) const {
    return (pooling * batch + image) * channels + channel;
  }

  Windows windows;
  Divisor packs, pixels;
  bool same_size;
};

// Takes `count` more pixels of some value into a maximum. NaN beats every number.
template <class A>
__device__ __forceinline__ void offer(A& max, A& ties, A value, A count) {
  const bool wins = value > max || value != value;
  ties = wins ? count : value == max ? ties + count : ties;
  max = wins ? value : max;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 3)
    global_pools_kernel(const __grid_constant__ Problem p, int lanes, const Divisor slices,
                        T* pooled, Acc<T>* all_ties) {
  using A = Acc<T>;
  int image = blockIdx.x;
  const int first_channel = slices.peel(image) * lanes * N, lane_bits = __popc(lanes - 1);
  const int lane = threadIdx.x & (lanes - 1), rows = kThreads >> lane_bits;
  const int channel = first_channel + lane * N, pixels = channel < p.channels ? p.pixels : 0;
  const T* x = static_cast<const T*>(p.x) + int64_t{image} * p.pixels * p.channels + channel;

  Pack<A, N> sum{}, weighted{}, ties{}, max = generate<N>([](int) { return A(-INFINITY); });
  int pixel = threadIdx.x >> lane_bits;
  auto next = load(as_pack<N>(x + pixel * p.channels), pixel < pixels);
#pragma unroll 1
  for (; pixel < pixels; pixel += rows) {
    const auto values = upcast(next);
    next = load(as_pack<N>(x + (pixel + rows) * p.channels), pixel + rows < pixels);
    sum += values;
#pragma unroll
    for (int i = 0; i < N; ++i) offer(max[i], ties[i], values[i], A(1));
    if (p.weight) weighted += values * p.weight_of<T, N>(pixel, channel);
  }

  // One thread for each channel merges the rows of threads.
  const int pitch = kThreads + lanes;
  const auto cell = [&](int kind, int i, int thread) {
    return shared_memory<A>() + (kind * N + i) * pitch + thread;
  };
#pragma unroll
  for (int i = 0; i < N; ++i) {
    store_shared(cell(0, i, threadIdx.x), sum[i]);
    store_shared(cell(1, i, threadIdx.x), weighted[i]);
    store_shared(cell(2, i, threadIdx.x), max[i]);
    store_shared(cell(3, i, threadIdx.x), ties[i]);
  }
  __syncthreads();
  const int i = threadIdx.x >> lane_bits, own = channel + i;
  if (i >= N || own >= p.channels) return;
  A total = 0, weighted_total = 0, largest = -INFINITY, count = 0;
#pragma unroll 4
  for (int thread = lane; thread < kThreads; thread += lanes) {
    total += load_shared(cell(0, i, thread)), weighted_total += load_shared(cell(1, i, thread));
    offer(largest, count, load_shared(cell(2, i, thread)), load_shared(cell(3, i, thread)));
  }
  store(pooled + p.offset(0, image, own), downcast<T>(total * fast_divide(A(1), A(p.pixels))),
        p.mean);
  store(pooled + p.offset(p.mean, image, own), downcast<T>(largest), p.max);
  store(pooled + p.offset(p.mean + p.max, image, own), downcast<T>(weighted_total), p.weight);
  store(all_ties + p.offset(0, image, own), count);
}

struct Others {
  const void* maps[GlobalPools::kMostOthers];
  int count;
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 3)
    global_pools_input_gradient_kernel(const __grid_constant__ Problem p,
                                       const __grid_constant__ Others others, const T* grad,
                                       const T* pooled, const Acc<T>* all_ties, T* grad_x) {
  using A = Acc<T>;
  int64_t image = global_thread();
  const int64_t offset = image * N;
  const int channel = p.packs.peel(image) * N, pixel = p.pixels.peel(image);
  if (image >= p.batch) return;
  const auto x = load(as_pack<N>(static_cast<const T*>(p.x) + offset), p.max);
  const auto maps = generate<GlobalPools::kMostOthers>([&](int k) {
    return load(as_pack<N>(static_cast<const T*>(others.maps[k]) + offset), k < others.count);
  });
  auto total =
      load_channels<N>(grad + p.offset(0, image, channel), p.mean) * fast_divide(A(1), A(p.pixels));
#pragma unroll
  for (int k = 0; k < GlobalPools::kMostOthers; ++k) {
    if (k < others.count) total += upcast(maps[k]);
  }
  if (p.max) {
    const int64_t at = p.offset(p.mean, image, channel);
    const auto values = upcast(x), max = load_channels<N>(pooled + at);
    const auto share = load_channels<N>(grad + at);
    const auto ties = load_channels<N>(all_ties + p.offset(0, image, channel));
    total += generate<N>(
        [&](int i) { return values[i] == max[i] ? fast_divide(share[i], ties[i]) : 0; });
  }
  if (p.weight) {
    total += load_channels<N>(grad + p.offset(p.mean + p.max, image, channel)) *
             p.weight_of<T, N>(pixel, channel);
  }
  store_channels(grad_x + offset, total);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, 2)
    global_pools_weight_gradient_kernel(const __grid_constant__ Problem p, const T* grad,
                                        T* grad_weight) {
  int64_t cell = global_thread();
  const int channel = p.packs.peel(cell) * N;
  if (cell >= p.windows.cells()) return;
  const T* x = static_cast<const T*>(p.x) + channel;
  grad += p.offset(p.mean + p.max, 0, channel);
  Pack<Acc<T>, N> total{};
  const int area = p.windows.for_pixels(static_cast<int>(cell), [&](int pixel, int, bool) {
#pragma unroll 4
    for (int64_t image = 0; image < p.batch; ++image) {
      total += load_channels<N>(x + (image * p.pixels + pixel) * p.channels) *
               load_channels<N>(grad + image * p.channels);
    }
  });
  store_channels(grad_weight + cell * p.channels + channel,
                 total * fast_divide(Acc<T>(1), Acc<T>(area)));
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::global_pools_forward(const GlobalPools& given, void* pooled, void* ties,
                                  Device& device) {
  using namespace cuda;
  const bool aligned = are_aligned(given.x, given.weight);
  visit_channel_packs(given.dtype, given.channels, aligned, [&]<class T, int N>(T, Constant<N>) {
    const Problem p(given, N);
    // Narrower slices make more blocks. The narrowest reads one 32-byte sector of each pixel.
    const int fewest = 32 / (N * sizeof(T));
    const int64_t spare = p.batch * p.packs / (8 * gpu::multiprocessors());
    const int lanes = power_of_two(spare, fewest, std::min(4 * fewest, kWarpSize));
    const Divisor slices(ceil_div(p.packs, lanes));
    const int64_t bytes = 4 * N * (kThreads + lanes) * sizeof(Acc<T>);
    launch(global_pools_kernel<T, N>, {p.batch * slices, kThreads, bytes}, device.stream(), p,
           lanes, slices, pooled, ties);
  });
}

void mbaops::global_pools_backward(const GlobalPools& given, const GlobalPoolsBackward& data,
                                   Device& device) {
  using namespace cuda;
  bool aligned = are_aligned(given.x, given.weight, data.grad_pooled, data.pooled, data.ties,
                             data.grad_x, data.grad_weight);
  Others others{};
  for (const void* map : data.others)
    others.maps[others.count++] = map, aligned &= are_aligned(map);
  // An unused entry is never read, but its address is computed.
  std::fill(others.maps + others.count, std::end(others.maps), given.x);
  visit_channel_packs(given.dtype, given.channels, aligned, [&]<class T, int N>(T, Constant<N>) {
    const Problem p(given, N);
    if (data.grad_x) {
      launch(global_pools_input_gradient_kernel<T, N>,
             Grid::covering(p.batch * p.pixels * p.packs, kThreads), device.stream(), p, others,
             data.grad_pooled, data.pooled, data.ties, data.grad_x);
    }
    if (data.grad_weight) {
      launch(global_pools_weight_gradient_kernel<T, N>,
             Grid::covering(int64_t{p.windows.cells()} * p.packs, kThreads), device.stream(), p,
             data.grad_pooled, data.grad_weight);
    }
  });
}
