// The ESP pyramid and the gradient of its input, on NCHW maps:
//   arm[a][o, p] = sum over taps and c of weight[a][o, c, tap] * reduced[c, p + 2^a * tap]
//   out = epilogue(cat(arm0, running sums of arms 1 to 4) + residual)
//   grad_reduced = sum over a of the flipped arm applied to the gradient of arm a
//
// One launch lays out the operands (esp_pyramid.h). In the next, a warp takes 32 pixels of one tile
// of output channels through all five arms. Its accumulators are therefore the running sums, and
// each lane ends with 16-byte runs of pixels. The L1 cache serves the taps. With tensor cores,
// moving the residual and the output limits the speed; without them, loading the operands does.
#include "cuda/esp_pyramid/esp_pyramid.h"

#include <algorithm>

#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_warps("esp_pyramid.warps", {4, 2});

constexpr int kPrepareThreads = 256, kProductThreads = 128, kWarpPixels = 32;

// The first `map_blocks` blocks lay out a map. The others lay out the weights and the epilogue.
struct Preparation {
  EspPyramid problem;
  PyramidPlan plan;
  Epilogue epilogue;
  const void* map;
  void *operands, *weights, *coefficients;
  Divisor pixel_blocks, depth, rows;
  int64_t map_blocks;
  bool backward;  // the map is grad_out, and the weights are transposed and flipped
};

template <class T, bool kTensor, int N>
__device__ __forceinline__ Pack<Operand<T, kTensor>, N> to_operands(Pack<Acc<T>, N> values) {
  if constexpr (kTensor && std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = round_to_tf32(values[i]);
  }
  return downcast<Operand<T, kTensor>>(values);
}

// If kArms is 1, the map is the reduced one. Otherwise it is grad_out, and an arm's gradient is the
// sum of the slices that the arm was added to. Two lanes write 32 adjacent bytes.
template <class T, bool kTensor, int kArms>
__device__ __forceinline__ void lay_out_map(const Preparation& job) {
  using U = Operand<T, kTensor>;
  constexpr int N = kPackSize<U>;
  const EspPyramid& p = job.problem;
  int pair = blockIdx.x;
  const int pixel = job.pixel_blocks.peel(pair) * (kPrepareThreads / 2) + threadIdx.x / 2;
  if (pixel >= job.plan.pixels) return;
  const int channel = (2 * pair + threadIdx.x % 2) * N;
  int image = pixel;
  const int64_t plane = job.plan.plane, in_plane = job.plan.plane.peel(image);
  const T* source = static_cast<const T*>(job.map) + in_plane +
                    (image * (kArms == 1 ? p.channels : p.out_channels()) + channel) * plane;
  Pack<T, N> slices[kArms];
#pragma unroll
  for (int arm = 0; arm < kArms; ++arm) {
    const int channels = static_cast<int>(kArms == 1 ? p.channels : p.arm_channels(arm));
    slices[arm] = gather<N>(source + p.arm_start(arm) * plane, plane, channels - channel);
  }
  const int64_t tile = job.plan.tile, in_tile = channel & (tile - 1);
  U* target = static_cast<U*>(job.operands) + (channel - in_tile) * job.plan.pixels + pixel * tile +
              in_tile;
  Pack<Acc<T>, N> sum{};
#pragma unroll
  for (int arm = kArms - 1; arm >= 0; --arm) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = upcast(slices[arm][i]) + (arm ? sum[i] : 0);
    store(as_pack<N>(target + int64_t{arm} * job.depth * job.plan.pixels),
          to_operands<T, kTensor>(sum));
  }
}

// Returns where a (tile, tile) matrix of weights keeps entry k of row r. For the tensor cores, the
// matrix is a series of mma fragments, with k in the order in which the lanes load the pixels.
template <class U, bool kTensor>
__device__ __forceinline__ int weight_position(int tile, int r, int k) {
  if constexpr (kTensor) {
    constexpr int kPerWord = 4 / sizeof(U);
    const int pair = k / kPerWord / 2;
    const bool short_loads = tile * sizeof(U) == 32;  // one pair of words for each lane, not two
    const int t = short_loads ? pair : pair / 2 % 4,
              product = short_loads ? 0 : pair / 8 * 2 + pair % 2;
    const int lane = (product * (tile / 16) + r / 16) * kWarpSize + r % 8 * 4 + t;
    return (lane * 4 + k / kPerWord % 2 * 2 + r / 8 % 2) * kPerWord + k % kPerWord;
  } else {
    return r * tile + k;
  }
}

// The weights become (row tiles, arms, depth tiles, taps) matrices.
template <class T, bool kTensor>
__global__ void __launch_bounds__(kPrepareThreads, 2)
    esp_pyramid_prepare_kernel(const __grid_constant__ Preparation job) {
  if (blockIdx.x < job.map_blocks) {
    return job.backward ? lay_out_map<T, kTensor, kEspArms>(job) : lay_out_map<T, kTensor, 1>(job);
  }
  const EspPyramid& p = job.problem;
  const int index = static_cast<int>(global_thread() - job.map_blocks * kPrepareThreads);
  int rest = index;
  const int k = job.depth.peel(rest), row = job.rows.peel(rest), arm = rest / 9;
  const int64_t out = job.backward ? k : row, in = job.backward ? row : k;
  const int tap = job.backward ? 8 - rest % 9 : rest % 9;
  Pack<Acc<T>, 1> weight{};
  if (out < p.arm_channels(arm) && in < p.channels) {
    const int64_t pair = out * p.channels + in;
    weight[0] = read<T>(p.weights[arm], p.separable ? pair : pair * 9 + tap) *
                read<T>(p.depthwise[arm], in * 9 + tap, 1);
  }
  using U = Operand<T, kTensor>;
  const int tile = job.plan.tile, r = row & (tile - 1), in_tile = k & (tile - 1);
  const int position = ((row - r) * kEspArms + arm * tile) * job.depth * 9 +
                       ((k - in_tile) * 9 + rest % 9 * tile) * tile +
                       weight_position<U, kTensor>(tile, r, in_tile);
  store(static_cast<U*>(job.weights) + position, to_operands<T, kTensor>(weight)[0]);
  if (job.coefficients && index < p.out_channels()) {
    scatter(static_cast<Acc<T>*>(job.coefficients) + 4 * index, 1, 4,
            bit_cast<Pack<Acc<T>, 4>>(read<T>(job.epilogue, index)));
  }
}

struct Products {
  const void *operands, *weights, *coefficients, *residual;
  void* out;
  Activation activation;
  PyramidPlan plan;
  int64_t warps;
  int64_t arm_stride;  // between the arms' operands; zero in the forward pass
  Divisor row_tiles, runs;
  int depth, used_depth, channels, first_channels, out_channels;
  int alignment;  // the bytes that every plane of the residual and the output is aligned to
};

// Lane 4g + t holds sums for eight of the warp's pixels. This returns the one at index `slot`.
template <class T>
__device__ __forceinline__ int warp_pixel(int t, int slot) {
  constexpr int N = kPackSize<T>;
  return slot / N * 4 * N + t * N + slot % N;
}

template <class T>
__device__ __forceinline__ Words load_pixels(const T* address, int count, int alignment) {
  if (sizeof(T) != 2 || alignment != 8) return load_words(address, count, alignment == 16);
  const auto* halves = reinterpret_cast<const Pack<uint32_t, 2>*>(address);
  const auto low = load(halves, count > 0), high = load(halves + 1, count > 4);
  return {{low[0], low[1], high[0], high[1]}};
}

template <class T, int N>
__device__ __forceinline__ void store_pixels(T* address, int count, int alignment,
                                             const Pack<T, N>& pack) {
  if (sizeof(T) != 2 || alignment != 8) return store_run(address, count, alignment == 16, pack);
  const auto halves = bit_cast<Pack<Pack<T, N / 2>, 2>>(pack);
  store(as_pack<N / 2>(address), halves[0], count > 0);
  store(as_pack<N / 2>(address) + 1, halves[1], count > N / 2);
}

// A lane's part in a warp's products. sums[r][slot] belongs to row 8r + g of the tile.
template <class T, bool kTensor, int kTile>
struct Lane {
  using U = Operand<T, kTensor>;
  static constexpr int kRows = kTile / 8;
  // A lane loads kPixels pixels, kLoad channels at a time. A step of the warp takes kStep channels.
  static constexpr int kPixels = kTensor ? 4 : 8;
  static constexpr int kLoad = kTensor && kTile * sizeof(U) == 32 ? 4 : kPackSize<U>;
  static constexpr int kStep = kTensor ? 4 * kLoad : kLoad;

  __device__ __forceinline__ int pixel(int j) const {
    return kTensor ? warp_pixel<T>(g / 2, 2 * j + g % 2) : warp_pixel<T>(t, j);
  }

  using Pixels = Pack<U, kLoad>[kPixels];

  __device__ __forceinline__ void load_tap(const Products& p, const U* operands, int down,
                                           int across, Pixels& x) const {
    operands += (int64_t{down} * p.plan.width + across) * kTile;
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      x[j] = load(as_pack<kLoad>(operands + warp_pixel<T>(0, kTensor ? 2 * j : j) * kTile),
                  within(row[j] + down, p.plan.height) & within(col[j] + across, p.plan.width));
    }
  }

  // Adds one step of one tap. `weights` points at this lane's first weights.
  __device__ __forceinline__ void add_tap(const U* weights, const Pixels& x) {
    if constexpr (kTensor) {
      constexpr int kWords = kLoad * sizeof(U) / 4;
#pragma unroll
      for (int fragment = 0; fragment < kWords / 2 * kRows / 2; ++fragment) {
        const int r = fragment % (kRows / 2) * 2, i = fragment / (kRows / 2) * 2;
        const auto a = load(reinterpret_cast<const Words*>(weights) + fragment * kWarpSize);
#pragma unroll
        for (int j = 0; j < kPixels; ++j) {
          const auto b = bit_cast<Pack<uint32_t, kWords>>(x[j]);
          mma<T>(sums[r][2 * j], sums[r][2 * j + 1], sums[r + 1][2 * j], sums[r + 1][2 * j + 1], a,
                 {{b[i], b[i + 1]}});
        }
      }
    } else {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto w = load(as_pack<kLoad>(weights + 8 * r * kTile));
#pragma unroll
        for (int j = 0; j < kPixels; ++j) {
#pragma unroll
          for (int i = 0; i < kLoad; ++i) sums[r][j] += w[i] * x[j][i];
        }
      }
    }
  }

  __device__ __forceinline__ void add_arm(const Products& p, const U* weights, const U* operands,
                                          int rate) {
    constexpr int kTapsAtOnce = kTensor ? 3 : 1;
#pragma unroll 1
    for (int first = 0; first < p.used_depth; first += kStep) {
      const int in_tile = first % kTile, before = first - in_tile;
      const U* matrix = weights + before * 9 * kTile + in_tile * (kTensor ? kTile : 1);
      const U* pixels = operands + int64_t{before} * p.plan.pixels + in_tile;
#pragma unroll 1
      for (int tap = 0; tap < 9; tap += kTapsAtOnce, matrix += kTapsAtOnce * kTile * kTile) {
        Pixels x[kTapsAtOnce];  // all these loads start before the first product
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          load_tap(p, pixels, (tap / 3 - 1) * rate, ((kTensor ? i : tap % 3) - 1) * rate, x[i]);
        }
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) add_tap(matrix + i * kTile * kTile, x[i]);
      }
    }
  }

  int g, t, row[kPixels], col[kPixels];
  Acc<T> sums[kRows][8];
};

template <class T, bool kTensor, int kTile>
__global__ void __launch_bounds__(kProductThreads, sizeof(T) == 8 || kTile == 32 ? 2 : 3)
    esp_pyramid_kernel(const __grid_constant__ Products p) {
  using A = Acc<T>;
  using U = Operand<T, kTensor>;
  constexpr int N = kPackSize<T>, kRows = kTile / 8, kRuns = 8 / N;
  if (global_thread() / kWarpSize >= p.warps) return;
  int image = static_cast<int>(global_thread() / kWarpSize);
  const int first_row = p.row_tiles.peel(image) * kTile;
  const int first_pixel = p.runs.peel(image) * kWarpPixels;
  const int64_t plane = p.plan.plane;
  const bool backward = p.arm_stride != 0;

  Lane<T, kTensor, kTile> lane{};
  lane.g = threadIdx.x % kWarpSize / 4, lane.t = threadIdx.x % 4;
#pragma unroll
  for (int j = 0; j < lane.kPixels; ++j) {
    lane.row[j] = first_pixel + lane.pixel(j);
    lane.col[j] = p.plan.width.peel(lane.row[j]);
  }
  const U* operands = static_cast<const U*>(p.operands) +
                      (image * plane + first_pixel + lane.pixel(0)) * kTile +
                      (kTensor ? lane.t * lane.kLoad : 0);
  const U* weights = static_cast<const U*>(p.weights) + first_row * kEspArms * 9 * p.depth +
                     (kTensor ? (4 * lane.g + lane.t) * kPackSize<U> : lane.g * kTile);

#pragma unroll 1
  for (int arm = 0; arm < kEspArms; ++arm) {
    // The lane starts at output channel `channel`, from which the arm has `channels` left.
    const int own_row = first_row + lane.g;
    const int channel =
        own_row + (backward || !arm ? 0 : p.first_channels + (arm - 1) * p.channels);
    const int channels = (backward || arm ? p.channels : p.first_channels) - own_row;
    if (channels + lane.g <= 0) continue;
    const int own_pixel = pinned(first_pixel + warp_pixel<T>(lane.t, 0));
    const int64_t start = (int64_t{image} * p.out_channels + channel) * plane + own_pixel;
    const auto offset = [&](int r, int run) {
      return start + 8 * r * plane + warp_pixel<T>(0, run * N);
    };
    const auto count = [&](int r, int run) {
      return 8 * r < channels ? p.plan.plane - own_pixel - warp_pixel<T>(0, run * N) : 0;
    };

    // The residual is loaded early, so that the products hide its latency.
    Words residual[kRows][kRuns] = {};
    if (p.residual) {
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) {
        const int r = i / kRuns, run = i % kRuns;
        residual[r][run] = load_pixels(static_cast<const T*>(p.residual) + offset(r, run),
                                       count(r, run), p.alignment);
      }
    }
    lane.add_arm(p, weights + arm * 9 * kTile * p.depth, operands + arm * p.arm_stride, 1 << arm);
    if (backward && arm < kEspArms - 1) continue;

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Coefficients<A> c{0, 1, 0, 1};
      if (p.coefficients)
        c = load(static_cast<const Coefficients<A>*>(p.coefficients) + channel + 8 * r,
                 8 * r < channels);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Pack<A, N> values = unpack<T>(residual[r][run]);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          A& sum = lane.sums[r][run * N + i];
          values[i] += sum;
          if (arm == 0) sum = 0;  // the first arm is not part of the running sum
        }
        store_pixels(static_cast<T*>(p.out) + offset(r, run), count(r, run), p.alignment,
                     downcast<T>(activate(c.normalise(values), p.activation, c.slope)));
      }
    }
  }
}

PyramidPlan plan_of(const EspPyramid& p) {
  PyramidPlan plan;
  plan.tensor = (bytes_of(p.dtype) == 2 || (p.dtype == DType::f32 && p.tf32)) &&
                has_mma(esp_pyramid_kernel<__half, true, 16>);
  const int64_t widest = std::max(p.channels, p.first_channels);
  plan.tile = widest > 16 && (plan.tensor || p.dtype == DType::f32) ? 32 : 16;
  plan.reduced_depth = checked_int(round_up(p.channels, plan.tile));
  plan.arm_depth = checked_int(round_up(widest, plan.tile));
  plan.height = Divisor(p.height);
  plan.width = Divisor(p.width);
  plan.plane = Divisor(p.height * p.width);
  plan.pixels = checked_int(p.batch * plan.plane, kPrepareThreads);
  return plan;
}

// Lays out a map, the weights if they are wanted, and the epilogue if there is one.
template <class T, bool kTensor>
Preparation prepare(const EspPyramid& p, const PyramidPlan& plan, const void* map, bool backward,
                    bool with_weights, const Epilogue* epilogue, Device& device) {
  using U = Operand<T, kTensor>;
  Preparation job{p, plan, epilogue ? *epilogue : Epilogue{}, map};
  job.backward = backward;
  job.depth = Divisor(backward ? plan.arm_depth : plan.reduced_depth);
  job.rows = Divisor(backward ? plan.reduced_depth : plan.arm_depth);
  job.pixel_blocks = Divisor(ceil_div(plan.pixels, kPrepareThreads / 2));
  job.map_blocks = int64_t{job.pixel_blocks} * (job.depth / (2 * kPackSize<U>));
  job.operands =
      device.scratch_array<U>(int64_t{backward ? kEspArms : 1} * plan.pixels * job.depth);
  const int weights = with_weights ? checked_int(int64_t{kEspArms} * 9 * job.rows * job.depth) : 0;
  if (with_weights) job.weights = device.scratch_array<U>(weights);
  if (epilogue) job.coefficients = device.scratch_array<Coefficients<Acc<T>>>(p.out_channels());
  // The number of weights in a tile is a multiple of the block's size.
  launch(esp_pyramid_prepare_kernel<T, kTensor>,
         {job.map_blocks + weights / kPrepareThreads, kPrepareThreads}, device.stream(), job);
  return job;
}

template <class T, bool kTensor, int kTile>
void multiply(const Preparation& job, const void* residual, void* out, Device& device) {
  const EspPyramid& problem = job.problem;
  Products p{job.operands, job.weights, job.coefficients, residual, out, job.epilogue.activation,
             job.plan};
  p.arm_stride = job.backward ? int64_t{job.plan.pixels} * job.depth : 0;
  p.row_tiles = Divisor(job.rows / kTile);
  p.runs = Divisor(ceil_div(job.plan.plane, kWarpPixels));
  p.warps = checked_int(problem.batch * p.runs * p.row_tiles);
  p.depth = job.depth;
  p.channels = checked_int(problem.channels);
  p.first_channels = checked_int(problem.first_channels);
  p.used_depth = job.backward ? std::max(p.channels, p.first_channels) : p.channels;
  p.out_channels = job.backward ? p.channels : checked_int(problem.out_channels());
  const uintptr_t bits = reinterpret_cast<uintptr_t>(residual) | reinterpret_cast<uintptr_t>(out) |
                         job.plan.plane * sizeof(T);
  p.alignment = bits % 16 == 0 ? 16 : bits % 8 == 0 ? 8 : 0;
  // Smaller blocks spread a single image over more multiprocessors.
  const int warps = power_of_two(p.warps / gpu::multiprocessors(), 1, block_warps);
  launch(esp_pyramid_kernel<T, kTensor, kTile>, {ceil_div(p.warps, warps), warps * kWarpSize},
         device.stream(), p);
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::esp_pyramid_forward(const EspPyramid& p, const EspPyramidForward& data,
                                 Device& device) {
  using namespace cuda;
  const PyramidPlan plan = plan_of(p);
  visit_plan(p.dtype, plan, [&]<class T>(T, auto tensor, auto tile) {
    const auto job =
        prepare<T, tensor()>(p, plan, data.reduced, false, true, &data.epilogue, device);
    multiply<T, tensor(), tile()>(job, data.residual, data.out, device);
  });
}

void mbaops::esp_pyramid_backward(const EspPyramid& p, const EspPyramidBackward& data,
                                  Device& device) {
  using namespace cuda;
  const PyramidPlan plan = plan_of(p);
  visit_plan(p.dtype, plan, [&]<class T>(T, auto tensor, auto tile) {
    const auto reduced = prepare<T, tensor()>(p, plan, data.reduced, false, false, nullptr, device);
    const auto grads = prepare<T, tensor()>(p, plan, data.grad_out, true, true, nullptr, device);
    multiply<T, tensor(), tile()>(grads, nullptr, data.grad_reduced, device);
    pyramid_weight_gradients(p, plan, reduced.operands, grads.operands, data, device);
  });
}
