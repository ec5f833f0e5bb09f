// The two paths of an OMRB on a (pixels, channels) map z, and their gradients:
//   normed = unit * ln_weight + ln_bias,  unit = (z - mean_c z) / sqrt(var_c z + eps)
//   vertical = relu(z * scale + shift) * dropout
//   grad_z = (h - mean_c h - unit * mean_c(h * unit)) / sqrt(var_c z + eps) + g * scale
// with h = grad_normed * ln_weight, and g the gradient at the ReLU's input.
//
// A block owns a run of pixels. First eight lanes to a pixel find its means. Then each thread takes
// 16 bytes of channels down the pixels, which are now cached, with its coefficients and their
// gradients in registers. Memory limits the speed.
#include "core/omrb.h"
#include "cuda/common/columns.h"
#include "cuda/common/divide.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable backward_pixels("omrb.pixels", {64, 32, 128});

constexpr int kThreads = 256, kPixelLanes = 8, kPixelsAtOnce = kThreads / kPixelLanes;

template <class T>
struct Paths {
  const T *z, *dropout, *grad_normed, *grad_vertical;
  const Wide<T>* affine;
  int64_t pixels;
  int channels, block_pixels, lanes;
  Wide<T> eps, share;  // share = 1 / channels
  bool packed;

  __device__ __forceinline__ Words read(const T* map, int64_t offset, int count) const {
    return load_words(map + offset, count, packed);
  }

  // One thread's channels of a row of `affine`.
  __device__ __forceinline__ auto coefficients(int row, int channel) const {
    constexpr int M = kPackSize<Wide<T>>;
    Pack<Wide<T>, kPackSize<T>> values;
#pragma unroll
    for (int first = 0; first < kPackSize<T>; first += M) {
      const auto part = load_run<M>(affine + int64_t{row} * channels + channel + first,
                                    channels - channel - first, packed);
#pragma unroll
      for (int i = 0; i < M; ++i) values[first + i] = part[i];
    }
    return values;
  }
};

// Shared memory starts with a row of each of these for the block's pixels.
enum Row { kMean, kInverseDeviation, kMeanOfH, kMeanOfHUnit, kRows };

// Sums run around the pixel's first channel, so that no large mean cancels.
template <class T, bool kBackward>
__device__ __forceinline__ void find_pixel_means(const Paths<T>& p, int64_t first_pixel) {
  using A = Wide<T>;
  constexpr int N = kPackSize<T>;
#pragma unroll 1
  for (int index = threadIdx.x / kPixelLanes; index < p.block_pixels; index += kPixelsAtOnce) {
    const int channels = first_pixel + index < p.pixels ? p.channels : 0;
    const int64_t start = (first_pixel + index) * p.channels;
    const A pivot = widen(load(p.z + start, channels > 0));
    Pack<A, 4> means{};
#pragma unroll 2
    for (int channel = threadIdx.x % kPixelLanes * N; channel < channels;
         channel += kPixelLanes * N) {
      const int count = channels - channel;
      const Words packed_z = p.read(p.z, start + channel, count);
      const Words packed_grad = kBackward ? p.read(p.grad_normed, start + channel, count) : Words{};
      const auto weight = kBackward ? p.coefficients(0, channel) : Pack<A, N>{};
      const auto z = unpack<T>(packed_z), grad = unpack<T>(packed_grad);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A deviation = i < count ? z[i] - pivot : 0, h = grad[i] * weight[i];
        means[0] += deviation;
        means[1] += deviation * deviation;
        if (kBackward) means[2] += h, means[3] += h * deviation;
      }
    }
#pragma unroll
    for (int k = 0; k < (kBackward ? 4 : 2); ++k) {
      means[k] = warp_sum(means[k], 1, kPixelLanes) * p.share;
    }
    if (threadIdx.x % kPixelLanes != 0) continue;
    const A variance = means[1] - means[0] * means[0];
    const A spread = (variance < 0 ? 0 : variance) + p.eps;
    const A inverse = std::is_same_v<A, float> ? rsqrtf(spread) : rsqrt(double{spread});
    A* cell = shared_memory<A>() + index;
    store_shared(cell + kMean * p.block_pixels, pivot + means[0]);
    store_shared(cell + kInverseDeviation * p.block_pixels, inverse);
    store_shared(cell + kMeanOfH * p.block_pixels, means[2]);
    store_shared(cell + kMeanOfHUnit * p.block_pixels, (means[3] - means[0] * means[2]) * inverse);
  }
  __syncthreads();
}

// Forward, the outputs are `normed` and `vertical`. Backward, they are grad_z and nothing, and
// `sums` gets this block's (4, channels) share of grad_affine.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2)
    omrb_kernel(const __grid_constant__ Paths<T> p, T* first_out, T* second_out, Wide<T>* sums) {
  using A = Wide<T>;
  constexpr int N = kPackSize<T>;
  const int64_t first_pixel = int64_t{blockIdx.x} * p.block_pixels;
  const int pixels = static_cast<int>(min(p.pixels - first_pixel, int64_t{p.block_pixels}));
  find_pixel_means<T, kBackward>(p, first_pixel);

  const int shift_of_lanes = __popc(p.lanes - 1);
#pragma unroll 1
  for (int first_channel = 0; first_channel < p.channels; first_channel += p.lanes * N) {
    const int channel = first_channel + (threadIdx.x & (p.lanes - 1)) * N;
    const int count = p.channels - channel;
    const auto weight = p.coefficients(0, channel), scale = p.coefficients(2, channel),
               shift = p.coefficients(3, channel);
    const auto bias = kBackward ? Pack<A, N>{} : p.coefficients(1, channel);
    Pack<A, N> grads[4] = {};
#pragma unroll 1
    for (int index = threadIdx.x >> shift_of_lanes; index < pixels;
         index += kThreads >> shift_of_lanes) {
      const int64_t offset = (first_pixel + index) * p.channels + channel;
      Words kept{}, grad_normed{}, grad_vertical{};
      const Words packed_z = p.read(p.z, offset, count);
      if (p.dropout) kept = p.read(p.dropout, offset, count);
      if (kBackward) {
        grad_normed = p.read(p.grad_normed, offset, count);
        grad_vertical = p.read(p.grad_vertical, offset, count);
      }
      const auto of_pixel = [&](Row row) {
        return load_shared(shared_memory<A>() + row * p.block_pixels + index);
      };
      const A mean = of_pixel(kMean), inverse = of_pixel(kInverseDeviation);
      const A mean_h = kBackward ? of_pixel(kMeanOfH) : 0;
      const A mean_h_unit = kBackward ? of_pixel(kMeanOfHUnit) : 0;
      const auto z = unpack<T>(packed_z), keep = unpack<T>(kept);
      auto first = unpack<T>(grad_normed), second = unpack<T>(grad_vertical);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A unit = (z[i] - mean) * inverse, level = z[i] * scale[i] + shift[i];
        const A factor = p.dropout ? keep[i] : 1;
        if (kBackward) {
          const A g = level <= 0 ? 0 : second[i] * factor;
          grads[0][i] += first[i] * unit;
          grads[1][i] += first[i];
          grads[2][i] += g * z[i];
          grads[3][i] += g;
          first[i] = (first[i] * weight[i] - mean_h - unit * mean_h_unit) * inverse + g * scale[i];
        } else {
          first[i] = unit * weight[i] + bias[i];
          second[i] = (level < 0 ? 0 : level) * factor;
        }
      }
      store_run(first_out + offset, count, p.packed, narrow<T>(first));
      if (!kBackward) store_run(second_out + offset, count, p.packed, narrow<T>(second));
    }
#pragma unroll 1
    for (int row = 0; row < (kBackward ? 4 : 0); ++row) {
      A* target = sums + (int64_t{blockIdx.x} * 4 + row) * p.channels + first_channel;
      sum_columns<N>(grads[0], p.lanes, shared_memory<A>() + kRows * p.block_pixels,
                     [&](int lane, int k, A total) {
                       store(target + lane * N + k, total,
                             first_channel + lane * N + k < p.channels);
                     });
#pragma unroll
      for (int next = 1; next < 4; ++next) grads[next - 1] = grads[next];
    }
  }
}

template <class A>
__global__ void __launch_bounds__(Totals::kThreads, 1)
    omrb_affine_kernel(const A* sums, int64_t blocks, int64_t columns, A* grad_affine) {
  const A total = Totals::sum(sums, blocks, columns, Totals::column() < columns);
  store(grad_affine + Totals::column(), total, Totals::writes(columns));
}

template <class T>
Paths<T> paths_of(const Omrb& p, const OmrbInputs& in, int block_pixels) {
  Paths<T> paths{};
  paths.z = static_cast<const T*>(in.z);
  paths.dropout = static_cast<const T*>(in.dropout);
  paths.affine = static_cast<const Wide<T>*>(in.affine);
  paths.pixels = p.pixels;
  paths.channels = Divisor(p.channels);
  paths.block_pixels = block_pixels;
  paths.lanes = power_of_two(ceil_div(p.channels, kPackSize<T>), 1, kWarpSize);
  paths.eps = static_cast<Wide<T>>(p.eps);
  paths.share = static_cast<Wide<T>>(1. / p.channels);
  paths.packed = p.channels % kPackSize<T> == 0 && are_aligned(in.z, in.dropout, in.affine);
  return paths;
}

template <class T>
Grid grid_of(const Paths<T>& p) {
  return {ceil_div(p.pixels, p.block_pixels), kThreads,
          kRows * p.block_pixels * int64_t{sizeof(Wide<T>)} +
              column_sum_bytes<Wide<T>>(kThreads, p.lanes, kPackSize<T>)};
}

template <class T>
void run_forward(const Omrb& p, const OmrbForward& data, Device& device) {
  Paths<T> paths = paths_of<T>(p, data.in, kPixelsAtOnce);
  paths.packed &= are_aligned(data.normed, data.vertical);
  launch(omrb_kernel<T, false>, grid_of(paths), device.stream(), paths,
         static_cast<T*>(data.normed), static_cast<T*>(data.vertical), nullptr);
}

template <class T>
void run_backward(const Omrb& p, const OmrbBackward& data, Device& device) {
  using A = Wide<T>;
  const bool fills_gpu = p.pixels >= int64_t{backward_pixels} * gpu::multiprocessors();
  Paths<T> paths = paths_of<T>(p, data.in, fills_gpu ? backward_pixels : kPixelsAtOnce);
  paths.grad_normed = static_cast<const T*>(data.grad_normed);
  paths.grad_vertical = static_cast<const T*>(data.grad_vertical);
  paths.packed &= are_aligned(data.grad_normed, data.grad_vertical, data.grad_z);
  const Grid grid = grid_of(paths);
  A* sums = device.scratch_array<A>(grid.blocks * 4 * p.channels);
  launch(omrb_kernel<T, true>, grid, device.stream(), paths, static_cast<T*>(data.grad_z), nullptr,
         sums);
  launch(omrb_affine_kernel<A>, Totals::grid<A>(4 * p.channels), device.stream(), sums, grid.blocks,
         4 * p.channels, static_cast<A*>(data.grad_affine));
}

}  // namespace
}  // namespace mbaops::cuda

namespace mbaops {

void omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_forward<T>(problem, data, device); });
}

void omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_backward<T>(problem, data, device); });
}

}  // namespace mbaops
