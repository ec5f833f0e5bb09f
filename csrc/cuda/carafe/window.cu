// CARAFE's forward pass and mask gradient for 3x3 and 5x5 windows, with t a tap and P an output
// pixel:
//   out[c,P] = sum_t mask[t,P] * x[c, P/s + t]
//   grad_mask[t,P] = sum_c grad_out[c,P] * x[c, P/s + t]
//
// A thread owns a quad: 2x2 output pixels that share one window of x, or a single pixel at an odd
// scale. Their masks, or the masks' gradients, stay in its registers while it walks the channels;
// pixel shuffle and softmax happen there too. A block keeps its tile of x in shared memory, so that
// one load of four channels feeds sixteen multiply-adds. With 25 of those for each output element,
// arithmetic limits the speed about as much as memory does.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_threads("carafe.window_threads", {kCarafeThreads, 128, 96});
Tunable interleaved_lanes("carafe.interleaved_lanes", {4, 2, 8});

// How a thread reaches four channels of its quad in the output or in its gradient.
enum class Reach { channel_packs, column_pairs, elements };

struct Tiling {
  Divisor splits, tiles_across, tiles_down, groups;
  int split_channels;
  int rows;  // a tile's size in quads
  Divisor cols;
  Divisor lanes;  // adjacent threads that share a quad, and take its packs of channels in turn
  Reach reach;
  SharedTile x;
};

// A thread's place in its block's tile.
template <int K, int Q>
struct Quad {
  __device__ __forceinline__ Quad(const Reassembly<int>& g, const Tiling& t) {
    int block = blockIdx.x, quad = threadIdx.x;
    const int skipped = t.splits.peel(block) * t.split_channels;
    const int left = t.tiles_across.peel(block) * t.cols * Q;
    const int top = t.tiles_down.peel(block) * t.rows * Q;
    group = t.groups.peel(block);
    image = block;
    first_channel = group * g.group_channels + skipped;
    channels = min(t.split_channels, g.group_channels - skipped);
    lane = t.lanes.peel(quad);
    col = left + t.cols.peel(quad) * Q;
    row = top + quad * Q;
    active = quad < t.rows && row < g.out.height && col < g.out.width;
    if (!active) row = top, col = left;
    x_top = g.scale.quotient(top) - K / 2;
    x_left = g.scale.quotient(left) - K / 2;
    window = (g.scale.quotient(row) - K / 2 - x_top) * t.x.row_pitch + g.scale.quotient(col) -
             K / 2 - x_left;
  }

  // Calls visit(channel, window) for each of this thread's packs, with the channel counted from
  // `first_channel` and the window's first pixel in shared memory.
  template <class T, class Visitor>
  __device__ __forceinline__ void for_each_pack(const Reassembly<int>& g, const Tiling& t,
                                                const T* x, Visitor visit) const {
    Channels<T>* shared = shared_memory<Channels<T>>();
#pragma unroll 1
    for (int done = 0; done < channels; done += t.x.packs * kCarafeChannels) {
      if (done > 0) __syncthreads();
      t.x.fetch(g.in, x + g.in.offset(image, first_channel + done, 0, 0), channels - done, x_top,
                x_left, shared);
      __syncthreads();
      const int end = active ? min(t.x.packs * kCarafeChannels, channels - done) : 0;
#pragma unroll 1
      for (int pack = lane; pack * kCarafeChannels < end; pack += t.lanes) {
        visit(done + pack * kCarafeChannels, shared + pack * t.x.pack_pitch + window);
      }
    }
  }

  __device__ __forceinline__ int64_t mask_offset(const Reassembly<int>& g, int pixel) const {
    return g.mask_offset(image, group, row, col) +
           (pixel / Q * g.sub_row_stride + pixel % Q * g.sub_col_stride);
  }

  int image, group, first_channel, channels, lane, row, col, x_top, x_left, window;
  bool active;
};

template <class T, int kTaps>
__device__ __forceinline__ void load_masks(const Reassembly<int>& g, const T* first,
                                           float (&masks)[kTaps]) {
#pragma unroll
  for (int tap = 0, offset = 0; tap < kTaps; ++tap, offset = pinned(offset + g.tap_stride)) {
    masks[tap] = widen(load(first + offset));
  }
}

template <int kTaps>
__device__ __forceinline__ void softmax(float (&values)[kTaps]) {
  float largest = values[0], sum = 0;
#pragma unroll
  for (int tap = 1; tap < kTaps; ++tap) largest = fmaxf(largest, values[tap]);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) sum += values[tap] = fast_exp(values[tap] - largest);
  const float inverse = __fdividef(1.0f, sum);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) values[tap] *= inverse;
}

template <int Q, class T>
__device__ __forceinline__ void store_quad(const Map<int>& map, Reach reach, T* first, int channels,
                                           const Channels<float> (&values)[Q * Q]) {
#pragma unroll
  for (int i = 0; i < Q; ++i, first += map.row_stride) {
    if (Q == 2 && reach == Reach::column_pairs) {
#pragma unroll
      for (int c = 0; c < kCarafeChannels; ++c) {
        const Pack<float, 2> pair{{values[i * Q][c], values[i * Q + Q - 1][c]}};
        store(as_pack<2>(first + c * map.channel_stride), narrow<T>(pair), c < channels);
      }
      continue;
    }
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      const Channels<T> pack = narrow<T>(values[i * Q + j]);
      if (reach == Reach::channel_packs) {
        store(as_pack<kCarafeChannels>(first + j * map.col_stride), pack);
      } else {
        scatter(first + j * map.col_stride, map.channel_stride, channels, pack);
      }
    }
  }
}

template <int Q, class T>
__device__ __forceinline__ void load_quad(const Map<int>& map, Reach reach, const T* first,
                                          int channels, Channels<float> (&values)[Q * Q]) {
  auto pixel = [&](int index) { return first + map.offset(0, index / Q, index % Q); };
  if (Q == 2 && reach == Reach::column_pairs) {
#pragma unroll
    for (int index = 0; index < Q * Q; index += Q) {
#pragma unroll
      for (int c = 0; c < kCarafeChannels; ++c) {
        const auto pair =
            widen(load(as_pack<2>(pixel(index) + c * map.channel_stride), c < channels));
        values[index][c] = pair[0];
        values[index + Q - 1][c] = pair[1];
      }
    }
  } else if (reach == Reach::channel_packs) {
#pragma unroll
    for (int index = 0; index < Q * Q; ++index) {
      values[index] = widen(load(as_pack<kCarafeChannels>(pixel(index))));
    }
  } else {
#pragma unroll
    for (int index = 0; index < Q * Q; ++index) {
      values[index] = widen(gather<kCarafeChannels>(pixel(index), map.channel_stride, channels));
    }
  }
}

template <class T, int K, int Q>
__global__ void __launch_bounds__(kCarafeThreads, 2)
    carafe_forward_kernel(const Reassembly<int> g, const Tiling t, const T* x, const T* all_masks,
                          T* out) {
  const Quad<K, Q> quad(g, t);
  float masks[Q * Q][K * K];
#pragma unroll
  for (int pixel = 0; pixel < Q * Q; ++pixel) {
    load_masks(g, all_masks + quad.mask_offset(g, pixel), masks[pixel]);
  }
  if (g.from_logits) {
#pragma unroll
    for (int pixel = 0; pixel < Q * Q; ++pixel) softmax(masks[pixel]);
  }
  out += g.out.offset(quad.image, quad.first_channel, quad.row, quad.col);
  quad.for_each_pack(g, t, x, [&](int channel, const Channels<T>* window) {
    Channels<float> sums[Q * Q] = {};
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const Channels<float> values = widen(load_shared(window + tap / K * t.x.row_pitch + tap % K));
#pragma unroll
      for (int pixel = 0; pixel < Q * Q; ++pixel) {
#pragma unroll
        for (int c = 0; c < kCarafeChannels; ++c) sums[pixel][c] += masks[pixel][tap] * values[c];
      }
    }
    store_quad<Q>(g.out, t.reach, out + channel * g.out.channel_stride, quad.channels - channel,
                  sums);
  });
}

template <class T, int K, int Q>
__global__ void __launch_bounds__(kCarafeThreads, 2)
    carafe_mask_gradient_kernel(const Reassembly<int> g, const Tiling t, const T* grad_out,
                                const T* x, const T* all_masks, T* grad_masks) {
  const Quad<K, Q> quad(g, t);
  float sums[Q * Q][K * K] = {};
  grad_out += g.out.offset(quad.image, quad.first_channel, quad.row, quad.col);
  quad.for_each_pack(g, t, x, [&](int channel, const Channels<T>* window) {
    Channels<float> grads[Q * Q];
    load_quad<Q>(g.out, t.reach, grad_out + channel * g.out.channel_stride, quad.channels - channel,
                 grads);
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const Channels<float> values = widen(load_shared(window + tap / K * t.x.row_pitch + tap % K));
#pragma unroll
      for (int pixel = 0; pixel < Q * Q; ++pixel) {
#pragma unroll
        for (int c = 0; c < kCarafeChannels; ++c) sums[pixel][tap] += grads[pixel][c] * values[c];
      }
    }
  });

#pragma unroll 1
  for (int bit = 1; bit < t.lanes; bit *= 2) {
#pragma unroll
    for (int i = 0; i < Q * Q * K * K; ++i) {
      float& sum = sums[i / (K * K)][i % (K * K)];
      sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    }
  }
  // The lanes share out the pixels. Each finishes sums[0], into which it first moves its pixel's.
#pragma unroll 1
  for (int pixel = quad.lane; pixel < Q * Q && quad.active; pixel += t.lanes) {
#pragma unroll
    for (int other = 1; other < Q * Q; ++other) {
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) {
        sums[0][tap] = pixel == other ? sums[other][tap] : sums[0][tap];
      }
    }
    const int64_t offset = quad.mask_offset(g, pixel);
    if (g.from_logits) {
      float masks[K * K], mean = 0;
      load_masks(g, all_masks + offset, masks);
      softmax(masks);
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) mean += masks[tap] * sums[0][tap];
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap) sums[0][tap] = masks[tap] * (sums[0][tap] - mean);
    }
#pragma unroll
    for (int tap = 0, step = 0; tap < K * K; ++tap, step = pinned(step + g.tap_stride)) {
      store(grad_masks + offset + step, narrow<T>(sums[0][tap]));
    }
  }
}

// Plans either kernel, and calls run(T{}, K, Q, grid, tiling). `big` is the output or its gradient.
template <class Run>
bool run_tiled(const Carafe& p, const void* x, const void* big, bool sums_channels, Run run) {
  if (!suits_tiles(p)) return false;
  const int quad = p.scale % 2 == 0 ? 2 : 1, repeats = static_cast<int>(p.scale / quad);
  const int64_t height = p.height * repeats, width = p.width * repeats;
  const int64_t packs = ceil_div(p.channels / p.groups, kCarafeChannels);
  const bool planar = p.layout == Layout::nchw;

  // Blocks cannot share a sum over channels, so for that a small problem takes more lanes instead.
  const int64_t full_blocks = ceil_div(p.batch * p.groups * height * width, block_threads);
  const int busy_lanes =
      sums_channels ? power_of_two(gpu::multiprocessors() / full_blocks, 1, 8) : 1;
  const int lanes =
      power_of_two(packs, 1, std::max<int>(busy_lanes, planar ? 1 : interleaved_lanes));

  Tiling t;
  const int halo = static_cast<int>(p.kernel - 1);
  const TileShape shape = best_tile(height, width, block_threads / lanes, 1, halo * repeats,
                                    0.25 / (repeats * repeats), p.layout);
  t.rows = shape.rows;
  t.cols = Divisor(shape.cols);
  t.lanes = Divisor(lanes);
  t.groups = Divisor(p.groups);
  t.tiles_across = Divisor(ceil_div(width, t.cols));
  t.tiles_down = Divisor(ceil_div(height, t.rows));
  const int64_t tiles = p.batch * p.groups * t.tiles_down * t.tiles_across;
  const int64_t split_packs =
      round_up(ceil_div(packs, sums_channels ? 1 : channel_splits(tiles, packs, lanes)), lanes);
  t.splits = Divisor(ceil_div(packs, split_packs));
  t.split_channels = Divisor(split_packs * kCarafeChannels);
  const bool has_pairs = planar && reinterpret_cast<uintptr_t>(big) % (2 * bytes_of(p.dtype)) == 0;
  t.reach = has_packed_channels(p, big) ? Reach::channel_packs
            : has_pairs                 ? Reach::column_pairs
                                        : Reach::elements;

  auto pixels_under = [&](int quads) { return (quads + repeats - 2) / repeats + 1 + halo; };
  // With this pitch, each row of quads goes on in the banks where the one above it ended.
  const int x_cols = pixels_under(t.cols), own_cols = x_cols - halo;
  const int pitch = own_cols + static_cast<int>(round_up(halo, 32 / bytes_of(p.dtype) / lanes));
  const Grid grid{
      tiles * t.splits, static_cast<unsigned>(round_up(t.rows * t.cols * lanes, kWarpSize)),
      plan_shared_tile(p, x, pixels_under(t.rows), x_cols, pitch, split_packs, lanes, t.x)};
  visit_narrow_dtype(p.dtype, [&](auto element) {
    auto with_window = [&](auto window) {
      quad == 2 ? run(element, window, Constant<2>{}, grid, t)
                : run(element, window, Constant<1>{}, grid, t);
    };
    p.kernel == 3 ? with_window(Constant<3>{}) : with_window(Constant<5>{});
  });
  return true;
}

}  // namespace

bool carafe_forward_tiled(const Carafe& p, const CarafeForward& data, Device& device) {
  return run_tiled(p, data.x, data.out, false,
                   [&]<class T>(T, auto window, auto quad, const Grid& grid, const Tiling& t) {
                     launch(carafe_forward_kernel<T, window(), quad()>, grid, device.stream(),
                            Reassembly<int>(p), t, static_cast<const T*>(data.x),
                            static_cast<const T*>(data.masks), static_cast<T*>(data.out));
                   });
}

bool carafe_mask_gradient_tiled(const Carafe& p, const CarafeBackward& data, Device& device) {
  return run_tiled(p, data.x, data.grad_out, true,
                   [&]<class T>(T, auto window, auto quad, const Grid& grid, const Tiling& t) {
                     launch(carafe_mask_gradient_kernel<T, window(), quad()>, grid, device.stream(),
                            Reassembly<int>(p), t, static_cast<const T*>(data.grad_out),
                            static_cast<const T*>(data.x), static_cast<const T*>(data.masks),
                            static_cast<T*>(data.grad_masks));
                   });
}

}  // namespace mbaops::cuda
