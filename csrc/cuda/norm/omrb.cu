// The two paths of an OMRB on a (pixels, channels) map z, and their gradients:
//   normed = unit * ln_weight + ln_bias,  unit = (z - mean_c z) / sqrt(var_c z + eps)
//   vertical = relu(z * scale + shift) * dropout
//   grad_z = (h - mean_c h - unit * mean_c(h * unit)) / sqrt(var_c z + eps) + g * scale
// with h = grad_normed * ln_weight, and g the gradient at the ReLU's input.
//
// A block owns a run of pixels. First, eight lanes for each pixel find its means. Then each thread
// takes 16 bytes of channels through the pixels, which are now cached, with its coefficients and
// their gradients in registers. Memory bandwidth limits the speed.
#include "core/omrb.h"
#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable backward_pixels("omrb.pixels", {64, 32, 128});

constexpr int kThreads = 256, kPixelLanes = 8, kPixelsAtOnce = kThreads / kPixelLanes;

template <class T>
struct Paths {
  const T *z, *dropout, *grad_normed, *grad_vertical;
  const Acc<T>* affine;
  int64_t pixels;
  int channels, block_pixels, lanes;
  Acc<T> eps, inverse_channels;
  bool packed;

  __device__ __forceinline__ Words read(const T* map, int64_t offset, int count) const {
    return load_words(map + offset, count, packed);
  }

  // Returns one thread's channels of a row of `affine`.
  __device__ __forceinline__ auto coefficients(int row, int channel) const {
    return load_run<kPackSize<T>>(affine + int64_t{row} * channels + channel, channels - channel,
                                  packed);
  }
};

// Shared memory starts with one row of each of these for the block's pixels.
enum SharedRow { kMean, kInverseDeviation, kMeanOfH, kMeanOfHUnit, kSharedRows };

// Returns a pixel's means of d = z - centre, of d * d, and in the backward pass of h and of h * d.
template <class T, bool kBackward>
__device__ __forceinline__ Pack<Acc<T>, 4> means_around(const Paths<T>& p, int64_t start,
                                                        int channels, Acc<T> centre) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>;
  Pack<A, 4> sums{};
#pragma unroll 2
  for (int channel = threadIdx.x % kPixelLanes * N; channel < channels;
       channel += kPixelLanes * N) {
    const int count = channels - channel;
    const Words packed_z = p.read(p.z, start + channel, count);
    const Words packed_grad = kBackward ? p.read(p.grad_normed, start + channel, count) : Words{};
    const auto h = kBackward ? p.coefficients(0, channel) * unpack<T>(packed_grad) : Pack<A, N>{};
    const auto z = unpack<T>(packed_z);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A d = i < count ? z[i] - centre : 0;
      sums[0] += d, sums[1] += d * d;
      if (kBackward) sums[2] += h[i], sums[3] += h[i] * d;
    }
  }
  return generate<4>([&](int k) {
    return k < 2 || kBackward ? warp_sum(sums[k], 1, kPixelLanes) * p.inverse_channels : 0;
  });
}

// The sums are centred on a pixel's first channel, so that a large mean costs no precision. If that
// channel is over four standard deviations from the mean, they are made again around the mean.
template <class T, bool kBackward>
__device__ __forceinline__ void find_pixel_means(const Paths<T>& p, int64_t first_pixel) {
  using A = Acc<T>;
#pragma unroll 1
  for (int index = threadIdx.x / kPixelLanes; index < p.block_pixels; index += kPixelsAtOnce) {
    const int channels = first_pixel + index < p.pixels ? p.channels : 0;
    const int64_t start = (first_pixel + index) * p.channels;
    A centre = upcast(load(p.z + start, channels > 0)), variance;
    Pack<A, 4> means;
#pragma unroll 1
    for (bool first_try = true;; first_try = false) {
      means = means_around<T, kBackward>(p, start, channels, centre);
      variance = means[1] - means[0] * means[0];
      const bool repeat = first_try && means[0] * means[0] > 16 * variance;
      if (!__ballot_sync(kWholeWarp, repeat)) break;
      if (repeat) centre += means[0];
    }
    if (threadIdx.x % kPixelLanes != 0) continue;
    const A inverse = inverse_sqrt((variance < 0 ? 0 : variance) + p.eps);
    A* cell = shared_memory<A>() + index;
    store_shared(cell + kMean * p.block_pixels, centre + means[0]);
    store_shared(cell + kInverseDeviation * p.block_pixels, inverse);
    store_shared(cell + kMeanOfH * p.block_pixels, means[2]);
    store_shared(cell + kMeanOfHUnit * p.block_pixels, (means[3] - means[0] * means[2]) * inverse);
  }
  __syncthreads();
}

// The forward pass writes `normed` to `out`, and `vertical`. The backward pass writes grad_z to
// `out`, and this block's (4, channels) part of grad_affine to `sums`.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2)
    omrb_kernel(const __grid_constant__ Paths<T> p, T* out, T* vertical, Acc<T>* sums) {
  using A = Acc<T>;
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
      const auto of_pixel = [&](SharedRow row) {
        return load_shared(shared_memory<A>() + row * p.block_pixels + index);
      };
      const A inverse = of_pixel(kInverseDeviation);
      const auto z = unpack<T>(packed_z), unit = (z - of_pixel(kMean)) * inverse,
                 level = z * scale + shift;
      const auto dropout = [&](const Pack<A, N>& x) { return p.dropout ? x * unpack<T>(kept) : x; };
      if constexpr (kBackward) {
        const auto grad = unpack<T>(grad_normed);
        const auto g =
            activate_backward(level, dropout(unpack<T>(grad_vertical)), Activation::relu);
        grads[0] += grad * unit, grads[1] += grad, grads[2] += g * z, grads[3] += g;
        const auto centred_h = grad * weight - of_pixel(kMeanOfH) - unit * of_pixel(kMeanOfHUnit);
        store_run(out + offset, count, p.packed, downcast<T>(centred_h * inverse + g * scale));
      } else {
        store_run(out + offset, count, p.packed, downcast<T>(unit * weight + bias));
        store_run(vertical + offset, count, p.packed,
                  downcast<T>(dropout(activate(level, Activation::relu, 0))));
      }
    }
#pragma unroll 1
    for (int row = 0; row < (kBackward ? 4 : 0); ++row) {
      A* target = sums + (int64_t{blockIdx.x} * 4 + row) * p.channels + first_channel;
      sum_columns<N>(grads[0], p.lanes, shared_memory<A>() + kSharedRows * p.block_pixels,
                     [&](int lane, int k, A total) {
                       store(target + lane * N + k, total,
                             first_channel + lane * N + k < p.channels);
                     });
#pragma unroll
      for (int next = 1; next < 4; ++next) grads[next - 1] = grads[next];
    }
  }
}

// Runs either pass, and returns the backward pass's partial sums.
template <bool kBackward>
PartialSums run(const Omrb& p, const OmrbInputs& in, const void* grad_normed,
                const void* grad_vertical, void* out, void* vertical, Device& device) {
  const bool fills_gpu = kBackward && p.pixels >= int64_t{backward_pixels} * gpu::multiprocessors();
  const int block_pixels = fills_gpu ? backward_pixels : kPixelsAtOnce;
  PartialSums sums{nullptr, ceil_div(p.pixels, block_pixels)};
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    constexpr int N = kPackSize<T>;
    const int lanes = power_of_two(ceil_div(p.channels, N), 1, kWarpSize);
    const bool packed = p.channels % N == 0 && are_aligned(in.z, in.dropout, in.affine, grad_normed,
                                                           grad_vertical, out, vertical);
    const auto map = [](const void* data) { return static_cast<const T*>(data); };
    const Paths<T> paths{map(in.z),
                         map(in.dropout),
                         map(grad_normed),
                         map(grad_vertical),
                         static_cast<const A*>(in.affine),
                         p.pixels,
                         checked_int(p.channels),
                         block_pixels,
                         lanes,
                         A(p.eps),
                         A(1. / p.channels),
                         packed};
    if (kBackward) sums.data = device.scratch_array<A>(sums.parts * 4 * p.channels);
    const int64_t bytes =
        kSharedRows * block_pixels * sizeof(A) + column_sum_bytes<A>(kThreads, lanes, N);
    launch(omrb_kernel<T, kBackward>, {sums.parts, kThreads, bytes}, device.stream(), paths, out,
           vertical, sums.data);
  });
  return sums;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::omrb_forward(const Omrb& p, const OmrbForward& data, Device& device) {
  cuda::run<false>(p, data.in, nullptr, nullptr, data.normed, data.vertical, device);
}

void mbaops::omrb_backward(const Omrb& p, const OmrbBackward& data, Device& device) {
  const cuda::PartialSums sums = cuda::run<true>(p, data.in, data.grad_normed, data.grad_vertical,
                                                 data.grad_z, nullptr, device);
  sum_tables(sums, {accumulator(p.dtype), 4 * p.channels, 1, data.grad_affine}, device);
}
