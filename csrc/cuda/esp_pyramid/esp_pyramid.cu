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

// The NCHW maps to lay out.
struct Sources {
  const void *reduced, *grad_out;
  Divisor pixel_blocks;
  int reduced_blocks, grad_blocks;
};

// If kArms is 1, the map is the reduced one. Otherwise it is grad_out, and an arm's gradient is the
// sum of the slices that the arm was added to. Two lanes write 32 adjacent bytes.
template <class T, bool kTensor, int kArms>
__device__ __forceinline__ void lay_out_map(const Preparation& job, const Sources& maps, int pair) {
  using U = Operand<T, kTensor>;
  constexpr int N = kPackSize<U>;
  const EspPyramid& p = job.problem;
  const int pixel = maps.pixel_blocks.peel(pair) * (kPrepareThreads / 2) + threadIdx.x / 2;
  if (pixel >= job.plan.pixels) return;
  const int channel = (2 * pair + threadIdx.x % 2) * N;
  int image = pixel;
  const int64_t plane = job.plan.plane, in_plane = job.plan.plane.peel(image);
  const T* source = static_cast<const T*>(kArms == 1 ? maps.reduced : maps.grad_out) + in_plane +
                    (image * (kArms == 1 ? p.channels : p.out_channels()) + channel) * plane;
  Pack<T, N> slices[kArms];
#pragma unroll
  for (int arm = 0; arm < kArms; ++arm) {
    const int channels = static_cast<int>(kArms == 1 ? p.channels : p.arm_channels(arm));
    slices[arm] = gather<N>(source + p.arm_start(arm) * plane, plane, channels - channel);
  }
  const int64_t tile = job.plan.tile, in_tile = channel & (tile - 1);
  U* target = static_cast<U*>(kArms == 1 ? job.reduced : job.arm_grads) +
              (channel - in_tile) * job.plan.pixels + pixel * tile + in_tile;
  Pack<Acc<T>, N> sum{};
#pragma unroll
  for (int arm = kArms - 1; arm >= 0; --arm) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = upcast(slices[arm][i]) + (arm ? sum[i] : 0);
    store(as_pack<N>(target + int64_t{arm} * job.depth * job.plan.pixels),
          to_operands<T, kTensor>(sum));
  }
}

// The first blocks lay out the reduced map, the next ones any gradient, and the last the weights.
template <class T, bool kTensor>
__global__ void __launch_bounds__(kPrepareThreads, 2)
    esp_pyramid_prepare_kernel(const __grid_constant__ Preparation job,
                               const __grid_constant__ Sources maps) {
  int block = blockIdx.x;
  if (block < maps.reduced_blocks) return lay_out_map<T, kTensor, 1>(job, maps, block);
  block -= maps.reduced_blocks;
  if (block < maps.grad_blocks) return lay_out_map<T, kTensor, kEspArms>(job, maps, block);
  lay_out_weights<T, kTensor>(job, (block - maps.grad_blocks) * kPrepareThreads + threadIdx.x);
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

void prepare(const Preparation& job, const void* reduced, const void* grad_out, Device& device) {
  visit_plan(job.problem.dtype, job.plan, [&]<class T>(T, auto tensor, auto) {
    const Divisor pixel_blocks(ceil_div(job.plan.pixels, kPrepareThreads / 2));
    const auto blocks = [&](int64_t depth) {
      return checked_int(pixel_blocks * depth / (2 * kPackSize<Operand<T, tensor()>>));
    };
    const Sources maps{reduced, grad_out, pixel_blocks, blocks(job.plan.reduced_depth),
                       grad_out ? blocks(job.plan.arm_depth) : 0};
    launch(esp_pyramid_prepare_kernel<T, tensor()>,
           {int64_t{maps.reduced_blocks} + maps.grad_blocks + job.weight_count / kPrepareThreads,
            kPrepareThreads},
           device.stream(), job, maps);
  });
}

template <class T, bool kTensor, int kTile>
void multiply(const Preparation& job, const void* residual, void* out, Device& device) {
  const EspPyramid& problem = job.problem;
  Products p{job.backward ? job.arm_grads : job.reduced,
             job.weights,
             job.coefficients,
             residual,
             out,
             job.epilogue.activation,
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

Preparation::Preparation(const EspPyramid& p, const Epilogue* given, Device& device)
    : problem(p),
      plan(plan_of(p)),
      backward(!given),
      depth(backward ? plan.arm_depth : plan.reduced_depth),
      rows(backward ? plan.reduced_depth : plan.arm_depth),
      weight_count(checked_int(int64_t{kEspArms} * 9 * rows * depth)) {
  const int64_t sum_bytes = bytes_of(accumulator(p.dtype));
  const int64_t bytes = plan.tensor ? bytes_of(p.dtype) : sum_bytes;
  reduced = device.scratch(bytes * plan.pixels * plan.reduced_depth);
  weights = device.scratch(bytes * weight_count);
  if (backward) {
    arm_grads = device.scratch(bytes * plan.pixels * plan.arm_depth * kEspArms);
  } else {
    epilogue = *given;
    coefficients = device.scratch(4 * sum_bytes * p.out_channels());
  }
}

void pyramid_products(const Preparation& job, const void* residual, void* out, Device& device) {
  visit_plan(job.problem.dtype, job.plan, [&]<class T>(T, auto tensor, auto tile) {
    multiply<T, tensor(), tile()>(job, residual, out, device);
  });
}

}  // namespace mbaops::cuda

void mbaops::esp_pyramid_forward(const EspPyramid& p, const EspPyramidForward& data,
                                 Device& device) {
  using namespace cuda;
  const Preparation job(p, &data.epilogue, device);
  prepare(job, data.reduced, nullptr, device);
  pyramid_products(job, data.residual, data.out, device);
}

void mbaops::esp_pyramid_backward(const EspPyramid& p, const EspPyramidBackward& data,
                                  Device& device) {
  using namespace cuda;
  const Preparation job(p, nullptr, device);
  prepare(job, data.reduced, data.grad_out, device);
  pyramid_products(job, nullptr, data.grad_reduced, device);
  pyramid_weight_gradients(p, job.plan, job.reduced, job.arm_grads, data, device);
}
