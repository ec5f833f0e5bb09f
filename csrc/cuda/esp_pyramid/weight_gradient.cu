// The gradients of the ESP pyramid's weights, from the operands of esp_pyramid.h:
//   dense[a][o, c, tap] = sum over pixels p of arm_grad[a][p, o] * reduced[p + 2^a * tap, c]
// and, for separable arms,
//   pointwise[o, c] = sum over taps of dense[o, c, tap] * depthwise[c, tap]
//   depthwise[c, tap] = sum over o of dense[o, c, tap] * pointwise[o, c]
//
// A block owns one arm, one tile of (o, c) and a range of pixels; each of its nine warps owns a
// tap. A second launch adds up the ranges in order. Loads from the L1 cache limit the speed.
#include <algorithm>

#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"
#include "cuda/esp_pyramid/esp_pyramid.h"

namespace mbaops::cuda {
namespace {

Tunable blocks_per_multiprocessor("esp_pyramid.weight_blocks", {2, 4, 8});

constexpr int kTapThreads = 9 * kWarpSize, kThreads = 256;

struct Ranges {
  PyramidPlan plan;
  Divisor out_tiles, in_tiles;
  int length;  // pixels in a range, a multiple of the warp's size
};

// Returns the word of an mma operand with channel v of the first or second half of a lane's pixels.
template <class U, int V, int kPixels>
__device__ __forceinline__ uint32_t word(const Pack<U, V> (&pixels)[kPixels], int v, int half) {
  if constexpr (sizeof(U) == 4) {
    return bit_cast<uint32_t>(pixels[half][v]);
  } else {
    return bit_cast<uint32_t>(Pack<U, 2>{{pixels[2 * half][v], pixels[2 * half + 1][v]}});
  }
}

// `partials` is (ranges, arms, taps, arm_depth, reduced_depth). Lane 4g + t holds V rows from V * g
// and 2V columns from 2V * t.
template <class U, bool kTensor, int kTile>
__global__ void __launch_bounds__(kTapThreads, 2)
    esp_pyramid_taps_kernel(const __grid_constant__ Ranges ranges, const U* reduced,
                            const U* arm_grads, Acc<U>* partials) {
  constexpr int V = kTile / 8;
  const PyramidPlan& plan = ranges.plan;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const int tap = threadIdx.x / kWarpSize, arm = blockIdx.x % kEspArms;
  int range = blockIdx.x / kEspArms;
  const int first_in = ranges.in_tiles.peel(range) * kTile;
  const int first_out = ranges.out_tiles.peel(range) * kTile;
  const int down = (tap / 3 - 1) * (1 << arm), across = (tap % 3 - 1) * (1 << arm);
  const int begin = range * ranges.length, end = begin + min(ranges.length, plan.pixels - begin);
  const int first_pixel = kTensor ? t : 0;
  arm_grads += (int64_t{arm} * plan.arm_depth + first_out) * plan.pixels +
               (int64_t{begin} + first_pixel) * kTile + V * g;
  reduced += int64_t{first_in} * plan.pixels +
             (begin + first_pixel + int64_t{down} * plan.width + across) * kTile +
             (kTensor ? V * g : 2 * V * t);

  Pack<Acc<U>, V> sums[V][2] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kWarpSize) {
    int rest = first + lane;
    const int col = plan.width.peel(rest), row = plan.height.peel(rest);
    const unsigned inside =
        __ballot_sync(kWholeWarp, first + lane < end && within(row + down, plan.height) &&
                                      within(col + across, plan.width));
    const auto pixel_of = [&](const U* matrix, int pixel) {
      return load(as_pack<V>(matrix + pixel * kTile), inside >> first_pixel >> pixel & 1);
    };
    if constexpr (kTensor) {
      constexpr int kPixels = 8 / sizeof(U);  // for each lane in one product
#pragma unroll 2
      for (int step = 0; step < kWarpSize; step += 4 * kPixels) {
        Pack<U, V> a[kPixels], b[kPixels];
#pragma unroll
        for (int q = 0; q < kPixels; ++q) {
          a[q] = pixel_of(arm_grads, step + 4 * q);
          b[q] = pixel_of(reduced, step + 4 * q);
        }
#pragma unroll
        for (int i = 0; i < V * V / 2; ++i) {
          const int r = i / V * 2, j = i % V;
          mma<U>(sums[r][0][j], sums[r][1][j], sums[r + 1][0][j], sums[r + 1][1][j],
                 {{word(a, r, 0), word(a, r + 1, 0), word(a, r, 1), word(a, r + 1, 1)}},
                 {{word(b, j, 0), word(b, j, 1)}});
        }
      }
    } else {
#pragma unroll 2
      for (int pixel = 0; pixel < kWarpSize; ++pixel) {
        const auto a = pixel_of(arm_grads, pixel);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto b = pixel_of(reduced + half * V, pixel);
#pragma unroll
          for (int r = 0; r < V; ++r) sums[r][half] += b * a[r];
        }
      }
    }
    arm_grads += kWarpSize * kTile;
    reduced += kWarpSize * kTile;
  }

  const int64_t row = ((int64_t{range} * kEspArms + arm) * 9 + tap) * plan.arm_depth + first_out;
#pragma unroll
  for (int i = 0; i < 2 * V; ++i) {
    store(as_pack<V>(partials + (row + V * g + i / 2) * plan.reduced_depth + first_in + 2 * V * t) +
              i % 2,
          sums[i / 2][i % 2]);
  }
}

// Each arm's array has the shape (arm_channels(a), channels, taps).
template <class A>
using DenseGradients = Pack<A*, kEspArms>;

// A thread adds up one entry of the ranges' partial sums. The entries fill whole blocks.
template <class A>
__global__ void __launch_bounds__(kThreads, 1)
    esp_pyramid_dense_kernel(const __grid_constant__ EspPyramid p, const A* partials, int ranges,
                             Divisor arm_depth, Divisor reduced_depth,
                             const __grid_constant__ DenseGradients<A> dense) {
  int rest = static_cast<int>(global_thread());
  const int in = reduced_depth.peel(rest), out = arm_depth.peel(rest), arm = rest / 9;
  if (in >= p.channels || out >= p.arm_channels(arm)) return;
  A sum = 0;
#pragma unroll 8
  for (int64_t range = 0; range < ranges; ++range) {
    sum += load(partials + range * gridDim.x * kThreads + global_thread());
  }
  store(dense[arm] + (out * p.channels + in) * 9 + rest % 9, sum);
}

// Each arm and input channel has nine threads for the taps, and then one for each output channel.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    esp_pyramid_separable_kernel(const __grid_constant__ EspPyramid p, Divisor channels,
                                 const __grid_constant__ DenseGradients<Acc<T>> dense,
                                 const __grid_constant__ EspPyramidBackward data) {
  using A = Acc<T>;
  int rest = static_cast<int>(global_thread());
  const int64_t in = channels.peel(rest);
  const int arm = rest % kEspArms, tap = rest / kEspArms, out = tap - 9;
  A sum = 0;
  if (out < 0) {
#pragma unroll 4
    for (int64_t pair = in; pair < p.arm_channels(arm) * p.channels; pair += p.channels) {
      sum += load(dense[arm] + pair * 9 + tap) * read<T>(p.weights[arm], pair);
    }
    store(static_cast<A*>(data.grad_depthwise[arm]) + in * 9 + tap, sum);
  } else if (out < p.arm_channels(arm)) {
    const int64_t pair = out * p.channels + in;
#pragma unroll 3
    for (int i = 0; i < 9; ++i) {
      sum += load(dense[arm] + pair * 9 + i) * read<T>(p.depthwise[arm], in * 9 + i);
    }
    store(static_cast<A*>(data.grad_weights[arm]) + pair, sum);
  }
}

template <class T, bool kTensor, int kTile>
void run(const EspPyramid& p, const PyramidPlan& plan, const void* reduced, const void* arm_grads,
         const EspPyramidBackward& data, Device& device) {
  using A = Acc<T>;
  using U = Operand<T, kTensor>;
  Ranges ranges{plan, Divisor(plan.arm_depth / kTile), Divisor(plan.reduced_depth / kTile)};
  const int tiles = kEspArms * ranges.out_tiles * ranges.in_tiles;
  const int most = std::max(1, blocks_per_multiprocessor * gpu::multiprocessors() / tiles);
  ranges.length = static_cast<int>(round_up(ceil_div(plan.pixels, most), 4 * kWarpSize));
  const int count = static_cast<int>(ceil_div(plan.pixels, ranges.length));
  const int64_t entries = int64_t{tiles} * 9 * kTile * kTile;
  A* partials = device.scratch_array<A>(count * entries);
  launch(esp_pyramid_taps_kernel<U, kTensor, kTile>, {int64_t{count} * tiles, kTapThreads},
         device.stream(), ranges, reduced, arm_grads, partials);

  A* scratch = p.separable ? device.scratch_array<A>(p.out_channels() * p.channels * 9) : nullptr;
  DenseGradients<A> dense;
  for (int arm = 0; arm < kEspArms; ++arm) {
    dense[arm] = p.separable ? scratch + p.arm_start(arm) * p.channels * 9
                             : static_cast<A*>(data.grad_weights[arm]);
  }
  launch(esp_pyramid_dense_kernel<A>, {entries / kThreads, kThreads}, device.stream(), p, partials,
         count, Divisor(plan.arm_depth), Divisor(plan.reduced_depth), dense);
  if (!p.separable) return;
  launch(esp_pyramid_separable_kernel<T>,
         Grid::covering(p.channels * kEspArms * (9 + plan.arm_depth), kThreads), device.stream(), p,
         Divisor(p.channels), dense, data);
}

}  // namespace

void pyramid_weight_gradients(const EspPyramid& problem, const PyramidPlan& plan,
                              const void* reduced, const void* arm_grads,
                              const EspPyramidBackward& data, Device& device) {
  visit_plan(problem.dtype, plan, [&]<class T>(T, auto tensor, auto tile) {
    run<T, tensor(), tile()>(problem, plan, reduced, arm_grads, data, device);
  });
}

}  // namespace mbaops::cuda
