// The two paths of an OMRB on a (pixels, channels) map z, and their gradients:
//   normed = unit * ln_weight + ln_bias,  unit = (z - mean_c z) / sqrt(var_c z + eps)
//   vertical = dropout(relu((z - mean) * scale + bias)) + offset
//   grad_z = (h - mean_c h - unit * mean_c(h * unit)) / sqrt(var_c z + eps)
//            + scale * (g - level - (z - mean) * tilt)
// with h = grad_normed * ln_weight, and g the gradient at the ReLU's input. With batch statistics,
// level = mean_p g and tilt = mean_p(g * (z - mean)) / (variance + eps). Otherwise both are zero.
// Batch statistics thus make the backward pass read its inputs twice, first for those means.
//
// A block owns a run of pixels. First, eight lanes for each pixel find its means. Then each thread
// takes 16 bytes of channels through the pixels, which are now cached, with its coefficients and
// their gradients in registers. A z in NCHW is transposed through shared memory, and so is its
// gradient. Memory bandwidth limits the speed.
#include "core/omrb.h"
#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable summed_pixels("omrb.pixels", {64, 32, 128});

constexpr int kThreads = 256, kPixelLanes = 8, kPixelsAtOnce = kThreads / kPixelLanes;

// A backward launch makes the parameters' partial sums, or grad_z, or both.
enum Pass { kForward = 0, kSums = 1, kGradZ = 2, kBoth = kSums | kGradZ };

// After any transposed z, shared memory has one row of each of these for the block's pixels.
enum SharedRow { kMean, kInverseDeviation, kMeanOfH, kMeanOfHUnit, kSharedRows };

template <class T>
struct Paths {
  using A = Acc<T>;
  static constexpr int N = kPackSize<T>;

  OmrbInputs in;
  Dropout dropout;
  const T *grad_normed, *grad_vertical;
  const A* batch_sums;  // grad_parameters
  T *out, *vertical;    // `out` is normed, or grad_z
  A* sums;              // (blocks, kOmrbParameters, channels)
  int64_t pixels;
  Divisor area;
  int channels, block_pixels, lanes;
  int pitch;  // of a transposed z in shared memory; 0 in NHWC
  A eps, inverse_channels, inverse_pixels, kept_scale;
  bool packed;

  __device__ __forceinline__ int64_t pixel(int index) const {
    return int64_t{blockIdx.x} * block_pixels + index;
  }

  __device__ __forceinline__ A* row(int kind) const {
    return reinterpret_cast<A*>(shared_memory<T>() + block_pixels * pitch) + kind * block_pixels;
  }

  __device__ __forceinline__ Words* transposed(int index, int channel) const {
    return reinterpret_cast<Words*>(shared_memory<T>() + index * pitch + channel);
  }

  __device__ __forceinline__ Words read(const T* map, int index, int channel, int count) const {
    return load_words(map + pixel(index) * channels + channel, count, packed);
  }

  __device__ __forceinline__ Words z(int index, int channel, int count) const {
    if (pitch) return load_shared(transposed(index, channel), count > 0);
    return read(static_cast<const T*>(in.z), index, channel, count);
  }

  // Returns one thread's channels of a parameter.
  __device__ __forceinline__ Pack<A, N> read(const Parameter& array, int channel,
                                             A absent = 0) const {
    if (!array.data) return Pack<A, N>{} + absent;
    if (sizeof(T) == 2 && array.dtype != DType::f32) {
      return unpack<T>(
          load_words(static_cast<const T*>(array.data) + channel, channels - channel, packed));
    }
    return load_run<N>(static_cast<const A*>(array.data) + channel, channels - channel, packed);
  }

  __device__ __forceinline__ Pack<A, N> dropped(const Pack<A, N>& x, int index, int channel) const {
    if (!in.seed) return x;
    const uint64_t seed = load(in.seed), first = dropout.word_index(pixel(index), channel);
    auto words = generate<(N + 3) / 4>([&](int i) { return Dropout::word(seed, first + i); });
    if (N < 4) words[0] >>= channel % 4 * 16;
    return x * generate<N>([&](int i) {
             const uint32_t draw = words[i / 4] >> i % 4 * 16 & 0xffff;
             return draw < dropout.threshold ? 0 : kept_scale;
           });
  }

  // Calls use(index, channel, offset in NCHW, count) for packs of channels. Each lane has a pixel.
  template <class Use>
  __device__ __forceinline__ void for_each_nchw_pack(Use use) const {
    const int index = threadIdx.x % kWarpSize;
    int64_t image = pixel(index);
    const bool exists = image < pixels;
    const int in_plane = area.peel(image);
#pragma unroll 2
    for (int channel = threadIdx.x / kWarpSize * N; channel < channels;
         channel += kThreads / kWarpSize * N) {
      use(index, channel, (image * channels + channel) * area + in_plane,
          exists ? channels - channel : 0);
    }
  }
};

// Returns a pixel's means of d = z - centre, of d * d, and for grad_z those of h and of h * d.
template <class T, bool kGradient>
__device__ __forceinline__ Pack<Acc<T>, 4> means_around(const Paths<T>& p, int index, int channels,
                                                        Acc<T> centre) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>;
  Pack<A, 4> sums{};
#pragma unroll 2
  for (int channel = threadIdx.x % kPixelLanes * N; channel < channels;
       channel += kPixelLanes * N) {
    const int count = channels - channel;
    const Words packed_z = p.z(index, channel, count);
    const Words packed_grad = kGradient ? p.read(p.grad_normed, index, channel, count) : Words{};
    const auto h =
        kGradient ? p.read(p.in.ln_weight, channel) * unpack<T>(packed_grad) : Pack<A, N>{};
    const auto z = unpack<T>(packed_z);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A d = i < count ? z[i] - centre : 0;
      sums[0] += d, sums[1] += d * d;
      if (kGradient) sums[2] += h[i], sums[3] += h[i] * d;
    }
  }
  return generate<4>([&](int k) {
    return k < 2 || kGradient ? warp_sum(sums[k], 1, kPixelLanes) * p.inverse_channels : 0;
  });
}

// The sums are centred on a pixel's first channel, so that a large mean costs no precision. If that
// channel is over four standard deviations from the mean, they are made again around the mean.
template <class T, bool kGradient>
__device__ __forceinline__ void find_pixel_means(const Paths<T>& p) {
  using A = Acc<T>;
#pragma unroll 1
  for (int index = threadIdx.x / kPixelLanes; index < p.block_pixels; index += kPixelsAtOnce) {
    const int channels = p.pixel(index) < p.pixels ? p.channels : 0;
    A centre = unpack<T>(p.z(index, 0, channels))[0], variance;
    Pack<A, 4> means;
#pragma unroll 1
    for (bool first_try = true;; first_try = false) {
      means = means_around<T, kGradient>(p, index, channels, centre);
      variance = means[1] - means[0] * means[0];
      const bool repeat = first_try && means[0] * means[0] > 16 * variance;
      if (!__ballot_sync(kWholeWarp, repeat)) break;
      if (repeat) centre += means[0];
    }
    if (threadIdx.x % kPixelLanes != 0) continue;
    const A inverse = inverse_sqrt((variance < 0 ? 0 : variance) + p.eps);
    store_shared(p.row(kMean) + index, centre + means[0]);
    store_shared(p.row(kInverseDeviation) + index, inverse);
    store_shared(p.row(kMeanOfH) + index, means[2]);
    store_shared(p.row(kMeanOfHUnit) + index, (means[3] - means[0] * means[2]) * inverse);
  }
  __syncthreads();
}

// One thread's part of a pass, for the block's channels from `first_channel`.
template <class T, Pass kPass>
__device__ __forceinline__ void walk_pixels(const Paths<T>& p, int first_channel) {
  using A = Acc<T>;
  using Values = Pack<A, kPackSize<T>>;
  constexpr int N = kPackSize<T>;
  const int pixels = static_cast<int>(min(p.pixels - p.pixel(0), int64_t{p.block_pixels}));
  const int shift_of_lanes = __popc(p.lanes - 1);
  const int channel = first_channel + (threadIdx.x & (p.lanes - 1)) * N;
  const int count = p.channels - channel;
  const Epilogue& norm = p.in.norm;
  // This is computed again where it is needed after the loop, to save registers within it.
  const auto inverse = [&] {
    const Values variance = p.read(norm.variance, channel, 1);
    if (!norm.variance.data) return variance;
    return generate<N>([&](int i) { return inverse_sqrt(variance[i] + A(norm.eps)); });
  };
  const Values mean = p.read(norm.mean, channel), bias = p.read(norm.bias, channel),
               scale = inverse() * p.read(norm.weight, channel, 1);
  Values weight{}, ln_bias{}, offset{}, level{}, tilt{}, sums[kOmrbParameters] = {};
  if (kPass != kSums) weight = p.read(p.in.ln_weight, channel);
  if (kPass == kForward) {
    ln_bias = p.read(p.in.ln_bias, channel), offset = p.read(p.in.offset, channel);
  }
  if (kPass == kGradZ) {
    const auto average = [&](int64_t row) {
      return load_run<N>(p.batch_sums + row * p.channels + channel, count, p.packed) *
             p.inverse_pixels;
    };
    level = average(kNormBias), tilt = average(kNormWeight) * inverse();
  }
#pragma unroll 1
  for (int index = threadIdx.x >> shift_of_lanes; index < pixels;
       index += kThreads >> shift_of_lanes) {
    Words packed_normed{}, packed_vertical{};
    if (kPass != kForward) {
      packed_normed = p.read(p.grad_normed, index, channel, count);
      packed_vertical = p.read(p.grad_vertical, index, channel, count);
    }
    const Values z = unpack<T>(p.z(index, channel, count));
    const auto of_pixel = [&](SharedRow row) { return load_shared(p.row(row) + index); };
    const auto write = [&](T* map, const Values& values) {
      store_run(map + p.pixel(index) * p.channels + channel, count, p.packed, downcast<T>(values));
    };
    // LayerNorm's path is finished before the other starts, which saves registers.
    const auto unit = [&] { return (z - of_pixel(kMean)) * of_pixel(kInverseDeviation); };
    const auto normalised = [&] { return (z - mean) * scale + bias; };
    if constexpr (kPass == kForward) {
      write(p.out, unit() * weight + ln_bias);
      write(p.vertical,
            p.dropped(activate(normalised(), Activation::relu, 0), index, channel) + offset);
      continue;
    }
    const Values of_normed = unpack<T>(packed_normed);
    Values grad{};
    if constexpr (kPass & kSums) {
      sums[kLnWeight] += of_normed * unit(), sums[kLnBias] += of_normed;
      sums[kOffset] += unpack<T>(packed_vertical);
    }
    if constexpr (kPass & kGradZ) {
      grad = (of_normed * weight - of_pixel(kMeanOfH) - unit() * of_pixel(kMeanOfHUnit)) *
             of_pixel(kInverseDeviation);
    }
    const Values dropped = p.dropped(unpack<T>(packed_vertical), index, channel);
    const Values g = activate_backward(normalised(), dropped, Activation::relu);
    if constexpr (kPass & kSums) sums[kNormWeight] += g * (z - mean), sums[kNormBias] += g;
    if constexpr (kPass == kSums) continue;
    grad += (kPass == kBoth ? g : g - level - (z - mean) * tilt) * scale;
    if (p.pitch) {
      store_shared(p.transposed(index, channel), bit_cast<Words>(downcast<T>(grad)), count > 0);
    } else {
      write(p.out, grad);
    }
  }
  if constexpr (kPass & kSums) {
    sums[kNormWeight] *= inverse();
    // The loop stays rolled to keep the code short, so the rows take turns in sums[0].
#pragma unroll 1
    for (int row = 0; row < kOmrbParameters; ++row) {
      A* target = p.sums + (int64_t{blockIdx.x} * kOmrbParameters + row) * p.channels;
      sum_columns<N>(sums[0], p.lanes, p.row(kSharedRows), [&](int lane, int k, A total) {
        const int own = first_channel + lane * N + k;
        store(target + own, total, own < p.channels);
      });
#pragma unroll
      for (int next = 1; next < kOmrbParameters; ++next) sums[next - 1] = sums[next];
    }
  }
}

template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads, kPass == kBoth && sizeof(T) == 2 ? 1 : 2)
    omrb_kernel(const __grid_constant__ Paths<T> p) {
  constexpr int N = kPackSize<T>;
  if (p.pitch) {
    p.for_each_nchw_pack([&](int index, int channel, int64_t at, int count) {
      const auto values = gather<N>(static_cast<const T*>(p.in.z) + at, int64_t{p.area}, count);
      store_shared(p.transposed(index, channel), bit_cast<Words>(values));
    });
    __syncthreads();
  }
  find_pixel_means<T, (kPass & kGradZ) != 0>(p);
#pragma unroll 1
  for (int first_channel = 0; first_channel < p.channels; first_channel += p.lanes * N) {
    walk_pixels<T, kPass>(p, first_channel);
  }
  if (kPass & kGradZ && p.pitch) {
    __syncthreads();
    p.for_each_nchw_pack([&](int index, int channel, int64_t at, int count) {
      const auto values = bit_cast<Pack<T, N>>(load_shared(p.transposed(index, channel)));
      scatter(p.out + at, int64_t{p.area}, count, values);
    });
  }
}

// Runs one pass, and returns the partial sums if it makes them.
template <Pass kPass>
PartialSums run(const Omrb& p, const OmrbBackward& data, void* out, void* vertical,
                Device& device) {
  const bool transposes = p.z_layout == Layout::nchw;
  if (transposes && p.channels * bytes_of(p.dtype) > 1024) {
    throw std::invalid_argument("omrb: a pixel of an NCHW map has at most 1024 bytes");
  }
  const int64_t pixels = p.batch * p.pixels;
  const bool takes_more =
      kPass & kSums && !transposes && pixels >= int64_t{summed_pixels} * gpu::multiprocessors();
  const int block_pixels = takes_more ? summed_pixels : kPixelsAtOnce;
  PartialSums sums{nullptr, ceil_div(pixels, block_pixels)};
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    constexpr int N = kPackSize<T>;
    const OmrbInputs& in = data.in;
    if (kPass & kSums) {
      sums.data = device.scratch_array<A>(sums.parts * kOmrbParameters * p.channels);
    }
    const Paths<T> paths{
        .in = in,
        .dropout = p.dropout,
        .grad_normed = static_cast<const T*>(data.grad_normed),
        .grad_vertical = static_cast<const T*>(data.grad_vertical),
        .batch_sums = static_cast<A*>(data.grad_parameters),
        .out = static_cast<T*>(out),
        .vertical = static_cast<T*>(vertical),
        .sums = static_cast<A*>(sums.data),
        .pixels = pixels,
        .area = Divisor(transposes ? p.pixels : 1),
        .channels = checked_int(p.channels),
        .block_pixels = block_pixels,
        .lanes = power_of_two(ceil_div(p.channels, N), 1, kWarpSize),
        // An odd number of packs spreads adjacent pixels over the banks.
        .pitch = transposes ? static_cast<int>(ceil_div(p.channels, N) | 1) * N : 0,
        .eps = A(p.eps),
        .inverse_channels = A(1. / p.channels),
        .inverse_pixels = A(1. / pixels),
        .kept_scale = A(p.dropout.scale),
        .packed =
            p.channels % N == 0 &&
            are_aligned(in.z, in.ln_weight.data, in.ln_bias.data, in.offset.data, in.norm.mean.data,
                        in.norm.variance.data, in.norm.weight.data, in.norm.bias.data,
                        data.grad_normed, data.grad_vertical, data.grad_parameters, out, vertical)};
    const int64_t bytes = block_pixels * (paths.pitch * sizeof(T) + kSharedRows * sizeof(A)) +
                          (sums.data ? column_sum_bytes<A>(kThreads, paths.lanes, N) : 0);
    launch(omrb_kernel<T, kPass>, {sums.parts, kThreads, bytes}, device.stream(), paths);
  });
  return sums;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::omrb_forward(const Omrb& p, const OmrbForward& data, Device& device) {
  cuda::run<cuda::kForward>(p, {data.in}, data.normed, data.vertical, device);
}

void mbaops::omrb_backward(const Omrb& p, const OmrbBackward& data, Device& device) {
  using namespace cuda;
  const PartialSums sums = data.batch_statistics
                               ? run<kSums>(p, data, nullptr, nullptr, device)
                               : run<kBoth>(p, data, data.grad_z, nullptr, device);
  sum_tables(sums, {accumulator(p.dtype), kOmrbParameters * p.channels, 1, data.grad_parameters},
             device);
  if (data.batch_statistics) run<kGradZ>(p, data, data.grad_z, nullptr, device);
}
