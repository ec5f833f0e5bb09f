// CARAFE's forward pass and mask gradient for 3x3 and 5x5 windows, with t a tap and P an output
// pixel:
//   out[c,P] = sum_t mask[t,P] * x[c, P/s + t]
//   grad_mask[t,P] = sum_c grad_out[c,P] * x[c, P/s + t]
//
// A thread owns a quad: 2x2 output pixels that share one window of x, or a single pixel at an odd
// scale. Their masks, or the masks' gradients, stay in its registers while it walks the channels.
// Pixel shuffle and softmax happen there too. A block keeps its tile of x in shared memory, so that
// one load of four channels feeds sixteen multiply-adds. With 25 multiply-adds for each output
// element, arithmetic limits the speed about as much as memory bandwidth does.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_threads("carafe.window_threads", {kCarafeThreads, 128, 96});
Tunable nhwc_lanes("carafe.nhwc_lanes", {4, 2, 8});

// A thread's quad. The lanes that share a quad take its packs of channels in turn.
template <int K, int Q>
struct Quad : ThreadUnit {
  __device__ __forceinline__ Quad(const CarafeShapes<int>& g, const CarafeTiling& t)
      : ThreadUnit(g, t, Q) {
    active = in_tile && row < g.out.height && col < g.out.width;
    if (!active) row = top, col = left;
    x_top = g.scale.quotient(top) - K / 2;
    x_left = g.scale.quotient(left) - K / 2;
    window = (g.scale.quotient(row) - K / 2 - x_top) * t.shared.row_pitch + g.scale.quotient(col) -
             K / 2 - x_left;
  }

  // Calls visit(channel, window) for each of this thread's packs. The channel counts from
  // `first_channel`, and `window` points at the window's first pixel in shared memory.
  template <class T, class Visitor>
  __device__ __forceinline__ void for_each_pack(const CarafeShapes<int>& g, const CarafeTiling& t,
                                                const T* x, Visitor visit) const {
    ChannelPack<T>* shared = shared_memory<ChannelPack<T>>();
#pragma unroll 1
    for (int done = 0; done < channels; done += t.shared.packs * kCarafeChannels) {
      if (done > 0) __syncthreads();
      t.shared.fetch(g.in, x + g.in.offset(image, first_channel + done, 0, 0), channels - done,
                     x_top, x_left, shared);
      __syncthreads();
      const int end = active ? min(t.shared.packs * kCarafeChannels, channels - done) : 0;
#pragma unroll 1
      for (int pack = lane; pack * kCarafeChannels < end; pack += t.lanes) {
        visit(done + pack * kCarafeChannels, shared + pack * t.shared.pack_pitch + window);
      }
    }
  }

  __device__ __forceinline__ int64_t mask_offset(const CarafeShapes<int>& g, int pixel) const {
    return g.mask_offset(image, group, row, col) +
           (pixel / Q * g.sub_row_stride + pixel % Q * g.sub_col_stride);
  }

  int x_top, x_left, window;
  bool active;
};

template <int kTaps, class T>
__device__ __forceinline__ Pack<float, kTaps> load_masks(const CarafeShapes<int>& g,
                                                         const T* first) {
  int offset = 0;
  return generate<kTaps>([&](int tap) {
    if (tap > 0) offset = pinned(offset + g.tap_stride);
    return upcast(load(first + offset));
  });
}

template <int kTaps>
__device__ __forceinline__ Pack<float, kTaps> softmax(Pack<float, kTaps> values) {
  float largest = values[0], sum = 0;
#pragma unroll
  for (int tap = 1; tap < kTaps; ++tap) largest = fmaxf(largest, values[tap]);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) sum += values[tap] = fast_exp(values[tap] - largest);
  return values * fast_divide(1.0f, sum);
}

// Four channels of each pixel of a quad.
template <int Q>
using QuadValues = Pack<ChannelPack<float>, Q * Q>;

template <int Q, class T>
__device__ __forceinline__ void store_quad(const Map<int>& map, MapAccess access, T* first,
                                           int channels, const QuadValues<Q>& values) {
#pragma unroll
  for (int i = 0; i < Q; ++i, first += map.row_stride) {
    if (Q == 2 && access == MapAccess::column_pairs) {
#pragma unroll
      for (int c = 0; c < kCarafeChannels; ++c) {
        const Pack<float, 2> pair{{values[i * Q][c], values[i * Q + Q - 1][c]}};
        store(as_pack<2>(first + c * map.channel_stride), downcast<T>(pair), c < channels);
      }
      continue;
    }
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      const ChannelPack<T> pack = downcast<T>(values[i * Q + j]);
      if (access == MapAccess::channel_packs) {
        store(as_pack<kCarafeChannels>(first + j * map.col_stride), pack);
      } else {
        scatter(first + j * map.col_stride, map.channel_stride, channels, pack);
      }
    }
  }
}

template <int Q, class T>
__device__ __forceinline__ QuadValues<Q> load_quad(const Map<int>& map, MapAccess access,
                                                   const T* first, int channels) {
  constexpr int N = kCarafeChannels;
  auto pixel = [&](int i) { return first + map.offset(0, i / Q, i % Q); };
  if (Q == 2 && access == MapAccess::column_pairs) {
    const auto pairs = generate<Q * N>([&](int i) {
      return upcast(
          load(as_pack<2>(pixel(i / N * Q) + i % N * map.channel_stride), i % N < channels));
    });
    return generate<Q * Q>(
        [&](int i) { return generate<N>([&](int c) { return pairs[i / Q * N + c][i % Q]; }); });
  }
  if (access == MapAccess::channel_packs) {
    return generate<Q * Q>([&](int i) { return upcast(load(as_pack<N>(pixel(i)))); });
  }
  return generate<Q * Q>(
      [&](int i) { return upcast(gather<N>(pixel(i), map.channel_stride, channels)); });
}

template <class T, int K, int Q>
__global__ void __launch_bounds__(kCarafeThreads, 2)
    carafe_forward_kernel(const CarafeShapes<int> g, const CarafeTiling t, const T* x,
                          const T* all_masks, T* out) {
  const Quad<K, Q> quad(g, t);
  auto masks = generate<Q * Q>(
      [&](int pixel) { return load_masks<K * K>(g, all_masks + quad.mask_offset(g, pixel)); });
  if (g.from_logits) masks = generate<Q * Q>([&](int pixel) { return softmax(masks[pixel]); });
  out += g.out.offset(quad.image, quad.first_channel, quad.row, quad.col);
  quad.for_each_pack(g, t, x, [&](int channel, const ChannelPack<T>* window) {
    QuadValues<Q> sums{};
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const ChannelPack<float> values =
          upcast(load_shared(window + tap / K * t.shared.row_pitch + tap % K));
#pragma unroll
      for (int pixel = 0; pixel < Q * Q; ++pixel) sums[pixel] += values * masks[pixel][tap];
    }
    store_quad<Q>(g.out, t.access, out + channel * g.out.channel_stride, quad.channels - channel,
                  sums);
  });
}

template <class T, int K, int Q>
__global__ void __launch_bounds__(kCarafeThreads, K == 3 ? 3 : 2)
    carafe_mask_gradient_kernel(const CarafeShapes<int> g, const CarafeTiling t, const T* grad_out,
                                const T* x, const T* all_masks, T* grad_masks) {
  const Quad<K, Q> quad(g, t);
  Pack<float, K * K> sums[Q * Q] = {};
  grad_out += g.out.offset(quad.image, quad.first_channel, quad.row, quad.col);
  quad.for_each_pack(g, t, x, [&](int channel, const ChannelPack<T>* window) {
    const auto grads = load_quad<Q>(g.out, t.access, grad_out + channel * g.out.channel_stride,
                                    quad.channels - channel);
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const ChannelPack<float> values =
          upcast(load_shared(window + tap / K * t.shared.row_pitch + tap % K));
#pragma unroll
      for (int pixel = 0; pixel < Q * Q; ++pixel) {
#pragma unroll
        for (int c = 0; c < kCarafeChannels; ++c) sums[pixel][tap] += grads[pixel][c] * values[c];
      }
    }
  });

#pragma unroll
  for (int pixel = 0; pixel < Q * Q; ++pixel) sums[pixel] = warp_sum(sums[pixel], 1, t.lanes);
  // The lanes divide the pixels among them. Registers can be indexed only by constants, so a lane
  // first moves its pixel's sums to sums[0].
#pragma unroll 1
  for (int pixel = quad.lane; pixel < Q * Q && quad.active; pixel += t.lanes) {
#pragma unroll
    for (int other = 1; other < Q * Q; ++other) {
      sums[0] = generate<K * K>(
          [&](int tap) { return pixel == other ? sums[other][tap] : sums[0][tap]; });
    }
    const int64_t offset = quad.mask_offset(g, pixel);
    if (g.from_logits) {
      const auto masks = softmax(load_masks<K * K>(g, all_masks + offset));
      float mean = 0;
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) mean += masks[tap] * sums[0][tap];
      sums[0] = masks * (sums[0] - mean);
    }
#pragma unroll
    for (int tap = 0, step = 0; tap < K * K; ++tap, step = pinned(step + g.tap_stride)) {
      store(grad_masks + offset + step, downcast<T>(sums[0][tap]));
    }
  }
}

// Plans and launches either kernel. `big` is the output or its gradient. `arguments` are the maps.
template <bool kMaskGradient, class... Arguments>
bool run_tiled(const Carafe& p, const void* x, const void* big, Device& device,
               Arguments... arguments) {
  if (!suits_tiles(p)) return false;
  const int quad = p.scale % 2 == 0 ? 2 : 1, repeats = static_cast<int>(p.scale / quad);
  const int64_t height = p.height * repeats, width = p.width * repeats;
  const bool nchw = p.layout == Layout::nchw;

  // Blocks cannot share the mask gradient's sum over channels, so a small problem takes more lanes.
  const int64_t full_blocks = ceil_div(p.batch * p.groups * height * width, block_threads);
  const int busy_lanes =
      kMaskGradient ? power_of_two(gpu::multiprocessors() / full_blocks, 1, 8) : 1;
  const int lanes =
      power_of_two(group_packs(p), 1, std::max<int>(busy_lanes, nchw ? 1 : nhwc_lanes));

  CarafeTiling t;
  const int halo = static_cast<int>(p.kernel - 1);
  const int margin = nchw ? 8 : 0;  // a row of an NCHW tile starts and ends within a memory sector
  t.lanes = Divisor(lanes);
  t.plan_tiles(p, height, width, block_threads, 1, halo * repeats, 0.25 / (repeats * repeats),
               margin);
  t.plan_channels(p, !kMaskGradient, lanes, lanes);
  const bool has_pairs = nchw && reinterpret_cast<uintptr_t>(big) % (2 * bytes_of(p.dtype)) == 0;
  t.access = has_packed_channels(p, big) ? MapAccess::channel_packs
             : has_pairs                 ? MapAccess::column_pairs
                                         : MapAccess::elements;

  auto pixels_under = [&](int quads) { return (quads + repeats - 2) / repeats + 1 + halo; };
  // With this pitch, each row of quads starts in the bank after the one where the last row ended.
  const int x_cols = pixels_under(t.cols.size), own_cols = x_cols - halo;
  const int pitch = own_cols + static_cast<int>(round_up(halo, 32 / bytes_of(p.dtype) / lanes));
  const Grid grid = t.plan_shared(p, x, pixels_under(t.rows.size), x_cols, pitch, lanes);
  const auto run = [&](auto kernel) {
    launch(kernel, grid, device.stream(), CarafeShapes<int>(p), t, arguments...);
  };
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    visit_constant<3, 5>(p.kernel, [&]<int K>(Constant<K>) {
      if constexpr (kMaskGradient) {
        run(quad == 2 ? carafe_mask_gradient_kernel<T, K, 2>
                      : carafe_mask_gradient_kernel<T, K, 1>);
      } else {
        run(quad == 2 ? carafe_forward_kernel<T, K, 2> : carafe_forward_kernel<T, K, 1>);
      }
    });
  });
  return true;
}

}  // namespace

bool carafe_forward_tiled(const Carafe& p, const CarafeForward& data, Device& device) {
  return run_tiled<false>(p, data.x, data.out, device, data.x, data.masks, data.out);
}

bool carafe_mask_gradient_tiled(const Carafe& p, const CarafeBackward& data, Device& device) {
  return run_tiled<true>(p, data.x, data.grad_out, device, data.grad_out, data.x, data.masks,
                         data.grad_masks);
}

}  // namespace mbaops::cuda
