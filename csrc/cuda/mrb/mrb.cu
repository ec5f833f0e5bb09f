// The whole MRB for inference in the half types, on NHWC maps of at most 128 channels:
//   out = residual + b_project + w_project hardswish(b_depthwise + depthwise3x3(active)),
//   active = hardswish(b_expand + w_expand x)
//
// A block owns up to 12 x 16 output pixels. Its warps keep x for those pixels and their halo in
// registers, as matrix operands, along with the output's sums. They take the hidden channels 32 at
// a time: they expand on the tensor cores, filter, and project on the tensor cores, while the next
// weights arrive. The hidden map exists only in shared memory. The filter's arithmetic limits the
// speed.
//
// Both products take their output channels in an order that leaves each lane eight adjacent ones:
// column n of a group's j-th product is channel 8 * (n / 2) + 2 * j + n % 2.
#include "core/mrb.h"

#include <algorithm>

#include "cuda/common/tunable.h"
#include "cuda/mrb/mrb_hidden.h"

namespace mbaops::cuda {
namespace {

Tunable tile_rows("mrb.rows", {12, 6});

constexpr int kThreads = 256, kChunk = 32, kMaxChannels = 128;
constexpr int kTileColumns = 16, kTilePixels = 192, kHaloPixels = 256;

struct MrbTiling {
  int height, width, in_channels, hidden_channels, out_channels;
  Split rows, cols;
  Divisor halo_width;
  bool packed;
};

// A chunk's weights in shared memory. The padding of `expand` keeps two rows in different banks.
template <class T, int kWidth>
struct alignas(128) Weights {
  T expand[kChunk][kWidth + 32], project[kWidth][kChunk];
  T depthwise[kChunk * 9], expand_bias[kChunk], depthwise_bias[kChunk];
};

template <class T, int kWidth>
struct Shared {
  Weights<T, kWidth> weights[2];
  T active[kHaloPixels][kChunk], filtered[kTilePixels][kChunk];
};

// `project` and `filtered` permute each row's channels, so that ldmatrix has no bank conflicts.
__device__ __forceinline__ int swizzled(int row, int channel) {
  return channel ^ (row / 2 % 4 * 8);
}

template <class T, int kWidth>
__device__ __forceinline__ void stage_weights(const MrbTiling& t, const MrbForward& data, int first,
                                              Weights<T, kWidth>& target) {
  const int left = t.hidden_channels - first;
#pragma unroll 1
  for (int index = threadIdx.x; index < kChunk * kWidth / 8; index += kThreads) {
    int row = index / (kWidth / 8), col = index % (kWidth / 8) * 8;
    stage_pack(&target.expand[row][col],
               static_cast<const T*>(data.w_expand) + int64_t{first + row} * t.in_channels + col,
               row < left ? t.in_channels - col : 0, t.packed);
    row = index / 4, col = index % 4 * 8;
    const int out = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    stage_pack(
        &target.project[row][swizzled(row, col)],
        static_cast<const T*>(data.w_project) + int64_t{out} * t.hidden_channels + first + col,
        out < t.out_channels ? left - col : 0, t.packed);
  }
  // The filters and the two biases are adjacent in shared memory, so one statement copies them.
  const int index = threadIdx.x * 8, col = index % kChunk;
  if (index < 11 * kChunk) {
    const bool is_filter = index < 9 * kChunk;
    const T* bias = static_cast<const T*>(index < 10 * kChunk ? data.expand.bias.data
                                                              : data.depthwise.bias.data);
    const T* filters = static_cast<const T*>(data.w_depthwise) + int64_t{first} * 9;
    stage_pack(reinterpret_cast<T*>(&target.depthwise) + index,
               is_filter ? filters + index : (bias ? bias + first + col : filters),
               is_filter ? min(left, kChunk) * 9 - index : (bias ? left - col : 0), t.packed);
  }
  commit_copies();
}

// A warp expands 32 pixels of the halo tile. x[r][s] holds pixel 8r + g's channels from 32s + 8t.
template <class T, int kWidth>
__device__ __forceinline__ void expand(const Words (&x)[4][kWidth / 32], unsigned inside,
                                       const Weights<T, kWidth>& weights, T (*active)[kChunk]) {
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  Words results[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto bias = upcast(load_shared(as_pack<2>(&weights.expand_bias[8 * t + 2 * j])));
    Pack<float, 2> sums[4] = {bias, bias, bias, bias};
#pragma unroll
    for (int s = 0; s < kWidth / 32; ++s) {
      const auto w = bit_cast<Words>(
          load_shared(as_pack<8>(&weights.expand[g / 2 * 8 + 2 * j + g % 2][32 * s + 8 * t])));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          mma<T>(sums[r][0], sums[r][1], sums[r + 1][0], sums[r + 1][1],
                 {{x[r][s][i], x[r + 1][s][i], x[r][s][i + 1], x[r + 1][s][i + 1]}},
                 {{w[i], w[i + 1]}});
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      results[r][j] = inside >> r & 1 ? bit_cast<uint32_t>(downcast<T>(hardswish(sums[r]))) : 0;
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    store_shared(as_pack<8>(&active[threadIdx.x / kWarpSize * 32 + 8 * r + g][8 * t]),
                 bit_cast<Pack<T, 8>>(results[r]));
  }
}

// Sixteen lanes, with two channels each, run down one column of the tile.
template <class T, int kWidth>
__device__ __forceinline__ void filter_columns(const MrbTiling& t,
                                               const Weights<T, kWidth>& weights,
                                               Shared<T, kWidth>& shared) {
  const int col = threadIdx.x / 16, channel = threadIdx.x % 16 * 2;
  if (col >= t.cols.size) return;
  ColumnFilter<float, 2> filter;
#pragma unroll
  for (int i = 0; i < 18; i += 2) {
    filter.set_weights(i, upcast(load_shared(as_pack<2>(&weights.depthwise[9 * channel + i]))));
  }
  filter.bias = upcast(load_shared(as_pack<2>(&weights.depthwise_bias[channel])));
  int source = col;
  const auto next = [&] {
    const auto row = load_triple<2>(&shared.active[source][channel], kChunk);
    source += t.halo_width;
    return filter.push(row);
  };
  next();
  next();
#pragma unroll 2
  for (int row = 0; row < t.rows.size; ++row) {
    const int pixel = row * t.cols.size + col;
    store_shared(as_pack<2>(&shared.filtered[pixel][swizzled(pixel, channel)]),
                 downcast<T>(hardswish(next())));
  }
}

// A warp projects 48 pixels onto half of the output channels. sums[r][s] holds pixel 8r + g's
// channels from 32s + 8t of that half.
template <class T, int kWidth>
__device__ __forceinline__ void project(const T (*filtered)[kChunk],
                                        const Weights<T, kWidth>& weights,
                                        Pack<float, 8> (&sums)[6][kWidth / 64]) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int s = 0; s < kWidth / 64; ++s) {
    Words w[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = warp % 2 * (kWidth / 2) + 32 * s + 8 * j + lane % 8;
      w[j] = load_matrices(&weights.project[row][swizzled(row, lane / 8 * 8)]);
    }
#pragma unroll
    for (int r = 0; r < 6; r += 2) {
      const int pixel = warp / 2 * 48 + 8 * r + lane % 16;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Words a = load_matrices(&filtered[pixel][swizzled(pixel, 8 * i + lane / 16 * 8)]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma<T>(sums[r][s][2 * j], sums[r][s][2 * j + 1], sums[r + 1][s][2 * j],
                 sums[r + 1][s][2 * j + 1], a, {{w[j][i], w[j][i + 1]}});
        }
      }
    }
  }
}

// Neither the input nor the output has more than kWidth channels.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    mrb_kernel(const __grid_constant__ MrbTiling t, const __grid_constant__ MrbForward data) {
  Shared<T, kWidth>& shared = *shared_memory<Shared<T, kWidth>>();
  stage_weights(t, data, 0, shared.weights[0]);
  int image = blockIdx.x;
  const int left = t.cols.peel_start(image), top = t.rows.peel_start(image);
  const int warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4;
  const int lane_channel = threadIdx.x % 4 * 8;
  // Maps an index into the tile, with a halo of 0 or 1, to the map's pixel, or to -1 outside.
  const auto pixel_at = [&](int index, int halo) -> int64_t {
    const int col = left - halo + (halo ? t.halo_width : t.cols.size).peel(index);
    const int row = top - halo + index;
    const bool exists =
        index < t.rows.size + 2 * halo && within(row, t.height) && within(col, t.width);
    return exists ? (int64_t{image} * t.height + row) * t.width + col : -1;
  };

  Words x[4][kWidth / 32];
  unsigned inside = 0;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int64_t pixel = pixel_at(warp * 32 + 8 * r + g, 1);
    inside |= unsigned{pixel >= 0} << r;
#pragma unroll
    for (int s = 0; s < kWidth / 32; ++s) {
      const int channel = 32 * s + lane_channel;
      x[r][s] = load_words(static_cast<const T*>(data.x) + pixel * t.in_channels + channel,
                           pixel >= 0 ? t.in_channels - channel : 0, t.packed);
    }
  }
  wait_copies();
  __syncthreads();

  Pack<float, 8> sums[6][kWidth / 64] = {};
#pragma unroll 1
  for (int first = 0, buffer = 0; first < t.hidden_channels; first += kChunk, buffer ^= 1) {
    expand(x, inside, shared.weights[buffer], shared.active);
    __syncthreads();
    if (first + kChunk < t.hidden_channels) {
      stage_weights(t, data, first + kChunk, shared.weights[buffer ^ 1]);
    }
    filter_columns(t, shared.weights[buffer], shared);
    wait_copies();
    __syncthreads();
    project(shared.filtered, shared.weights[buffer], sums);
  }

  const T *bias = static_cast<const T*>(data.project.bias.data),
          *residual = static_cast<const T*>(data.residual);
#pragma unroll
  for (int s = 0; s < kWidth / 64; ++s) {
    const int channel = warp % 2 * (kWidth / 2) + 32 * s + lane_channel;
    const int channels = t.out_channels - channel;
    const auto added =
        bias ? upcast(load_run<8>(bias + channel, channels, t.packed)) : Pack<float, 8>{};
    int64_t pixels[6];
    Words residuals[6] = {};
#pragma unroll
    for (int r = 0; r < 6; ++r) {
      pixels[r] = pixel_at(warp / 2 * 48 + 8 * r + g, 0);
      if (!residual) continue;
      residuals[r] = load_words(residual + pixels[r] * t.out_channels + channel,
                                pixels[r] >= 0 ? channels : 0, t.packed);
    }
#pragma unroll
    for (int r = 0; r < 6; ++r) {
      const auto values = sums[r][s] + added + unpack<T>(residuals[r]);
      store_run(static_cast<T*>(data.out) + pixels[r] * t.out_channels + channel,
                pixels[r] >= 0 ? channels : 0, t.packed, downcast<T>(values));
    }
  }
}

template <class T, int kWidth>
void run(const Mrb& p, const MrbForward& data, Device& device) {
  if (!has_mma(mrb_kernel<T, kWidth>)) {
    throw std::invalid_argument("mrb: the fused kernel needs a GPU and a build for sm_80 or later");
  }
  MrbTiling t{checked_int(p.height), checked_int(p.width), checked_int(p.in_channels),
              checked_int(p.hidden_channels), checked_int(p.out_channels)};
  t.cols = Split::even(p.width, kTileColumns);
  t.halo_width = Divisor(t.cols.size + 2);
  const int fitting = std::min(kTilePixels / t.cols.size, kHaloPixels / t.halo_width - 2);
  t.rows = Split::even(p.height, fitting * tile_rows / 12);
  t.packed = (p.in_channels | p.hidden_channels | p.out_channels) % 8 == 0 &&
             are_aligned(data.x, data.w_expand, data.expand.bias.data, data.w_depthwise,
                         data.depthwise.bias.data, data.w_project, data.project.bias.data,
                         data.residual, data.out);
  launch(mrb_kernel<T, kWidth>,
         {p.batch * t.rows.count * t.cols.count, kThreads, sizeof(Shared<T, kWidth>)},
         device.stream(), t, data);
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::mrb_forward(const Mrb& problem, const MrbForward& data, Device& device) {
  const int64_t channels = std::max(problem.in_channels, problem.out_channels);
  if (bytes_of(problem.dtype) != 2 || data.hidden || channels > cuda::kMaxChannels) {
    throw std::invalid_argument(
        "mrb: the fused kernel is for inference in half types, with at most 128 channels");
  }
  auto is_bias_and = [&](const Epilogue& e, Activation activation) {
    return !e.mean.data && !e.weight.data && e.activation == activation &&
           (!e.bias.data || e.bias.dtype == problem.dtype);
  };
  if (!is_bias_and(data.expand, Activation::hardswish) ||
      !is_bias_and(data.depthwise, Activation::hardswish) ||
      !is_bias_and(data.project, Activation::none)) {
    throw std::invalid_argument(
        "mrb: the fused kernel takes only biases of the maps' dtype, and two Hardswishes");
  }
  cuda::visit_dtype<__half>(problem.dtype, [&]<class T>(T) {
    (channels <= 64 ? cuda::run<T, 64> : cuda::run<T, cuda::kMaxChannels>)(problem, data, device);
  });
}
