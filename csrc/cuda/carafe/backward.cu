// Both of CARAFE's gradients, for 3x3 and 5x5 windows and scales up to 5. With p an input pixel, t
// a tap, q one of the s*s output pixels of an input pixel, and g = grad_out[c, p - t, q]:
//   grad_x[c,p] = sum_q sum_t mask[t, p - t, q] * g,    grad_mask[t, p - t, q] = sum_c x[c,p] * g
//
// Both sums take the same g, so one load feeds both. A thread owns one q for two pixels, one above
// the other. It keeps their 2*k*k masks and as many gradients in registers while it walks the
// channels. Adjacent lanes add up their q by shuffles, and leave grad_x in the place of x.
//
// The block's tiles of grad_out and x stream through two buffers in shared memory: it fetches the
// next few channels while it works on the last. Instruction issue and the bandwidth of shared
// memory limit the speed about equally.
//
// The gradients of one output pixel's masks end up in many threads, and blocks may share out the
// channels. A second, small kernel therefore collects them, and applies the softmax's gradient.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

constexpr int kMaxThreads = 384;  // with 168 registers each, these fill a multiprocessor
constexpr int kCollectThreads = 128;

Tunable block_threads("carafe.backward_threads", {kMaxThreads, kMaxThreads / 2});
Tunable pixel_bytes("carafe.backward_pixel_bytes", {64, 32});  // of one pixel in a buffer

// The distances within a tile in shared memory, in elements. Rows and columns are those of x, and
// `channel` is the distance within a pack.
struct Pitches {
  int row, sub_row, col, sub_col, channel;
};

// At scale 2, NCHW rows keep their order, so that they can be copied in wide pieces. A tile is then
// 16 pixels wide, with two more on each side, and the gaps keep a warp's lanes in different banks.
// In all other cases, a pixel's four channels are adjacent.
constexpr int kPlanarCols = 16, kPlanarHalo = 2;
__host__ __device__ constexpr Pitches planar_grad_pitches() { return {336, 176, 2, 1, 40}; }
__host__ __device__ constexpr Pitches planar_x_pitches() { return {72, 0, 1, 0, kPlanarCols}; }

// A tile of a map in shared memory, as [pack of channels][Pitches].
struct Tile {
  // `tensors` are those that the tile moves from and to. `threads` is the size of the block.
  template <class... Tensors>
  void plan_copies(const Carafe& p, bool planar, int cols, int packs, int threads,
                   Tensors*... tensors) {
    const bool nhwc = p.layout == Layout::nhwc;
    const int64_t addresses = (reinterpret_cast<uintptr_t>(tensors) | ...) / bytes_of(p.dtype);
    const int64_t run = nhwc ? p.channels / p.groups : planar ? p.width * scale : 1;
    const int64_t multiples = addresses | run | kCarafeChannels;
    width = static_cast<int>(multiples & -multiples);
    const int channels = packs * kCarafeChannels;
    inner = Divisor((nhwc ? channels : cols * scale) / width);
    outer = Divisor(nhwc ? cols * scale : channels);
    const int row_pieces = inner * outer * scale;
    row_step = std::clamp(threads / row_pieces, 1, rows);
    items = row_pieces * row_step;
  }

  // Calls visit(offset in the map, offset in the tile, channel, whether the map has the pixel,
  // Constant<width>) for each piece that this thread moves. A thread keeps its column and channel.
  template <class Visitor>
  __device__ __forceinline__ void for_each_piece(const Map<int>& map, int top, int left,
                                                 Visitor visit) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += blockDim.x) {
      int row = item;
      const int along = inner.peel(row) * width, across = outer.peel(row);
      const int sub_row = scale.peel(row), channel = map.nhwc ? along : across;
      int col = map.nhwc ? across : along;
      const int map_col = left * scale + col, sub_col = scale.peel(col);
      const int height = within(map_col, map.width) ? int{map.height} : 0;
      int map_row = (top + row) * scale + sub_row, offset = map.offset(channel, map_row, map_col);
      int slot = (channel >> 2) * pack_pitch + (channel & 3) * pitch.channel + row * pitch.row +
                 sub_row * pitch.sub_row + col * pitch.col + sub_col * pitch.sub_col;
      auto walk = [&](auto piece) {
#pragma unroll 1
        for (const int end = (top + rows) * scale; map_row < end; map_row += row_step * scale) {
          visit(offset, slot, channel, within(map_row, height), piece);
          offset += row_step * scale * map.row_stride, slot += row_step * pitch.row;
        }
      };
      width == 4 ? walk(Constant<4>{}) : width == 2 ? walk(Constant<2>{}) : walk(Constant<1>{});
    }
  }

  Pitches pitch;
  int rows, pack_pitch;
  Divisor scale;
  int width;             // of a piece that moves in one instruction
  Divisor inner, outer;  // the pieces along the map's contiguous axis; the length of the other axis
  int row_step, items;
};

struct BackwardTiling : CarafeTiling {
  Tile grads, x;
  int buffer_channels, x_start, buffer_size;  // a buffer has the tile of grad_out, and then x's
};

template <int N, class T>
__device__ __forceinline__ void fetch_piece(T* shared, const T* global, bool exists) {
  if constexpr (N * sizeof(T) >= 4) {
    copy_async<N * sizeof(T)>(shared, global, exists);
  } else {
    store_shared(shared, load(global, exists));
  }
}

// Of two lanes that differ in `bit`, the lower gets their sum of `first`, and the upper of
// `second`.
__device__ __forceinline__ float trade(float first, float second, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, bit);
}

// A pixel whose gradients reach a thread, as its distance from the thread's upper pixel.
struct Source {
  int down, right;
};

// Calls visit(prepare(source), pixel, tap) for each source of the (K + 1) x K around a
// thread's two pixels, and each of the two that it reaches.
template <int K, class Prepare, class Visitor>
__device__ __forceinline__ void for_each_source(Prepare prepare, Visitor visit) {
#pragma unroll
  for (int index = 0; index < (K + 1) * K; ++index) {
    const auto prepared = prepare(Source{index / K - K / 2, index % K - K / 2});
#pragma unroll
    for (int pixel = 0; pixel < 2; ++pixel) {
      const int tap = K * K - 1 - (index - pixel * K);
      if (within(tap, K * K)) visit(prepared, pixel, tap);
    }
  }
}

// A thread's two pixels and its q. A pixel has s * s lanes, rounded up to a power of two.
template <int K>
struct PixelPair : ThreadUnit {
  using Taps = Pack<Pack<float, K * K>, 2>;  // a number for each tap of each pixel

  __device__ __forceinline__ PixelPair(const CarafeShapes<int>& g, const CarafeTiling& t)
      : ThreadUnit(g, t, 2, 1), sub_row(lane) {
    sub_col = g.scale.peel(sub_row);
    is_spare = sub_row >= g.scale;
    if (is_spare) sub_row = 0;
    in_map = row < g.in.height && col < g.in.width && !is_spare;
    out_row = row * g.scale + sub_row, out_col = col * g.scale + sub_col;
  }

  __device__ __forceinline__ bool has(const CarafeShapes<int>& g, Source source) const {
    return in_map && within(row + source.down, g.in.height) &&
           within(col + source.right, g.in.width);
  }

  // Returns the index of a source's output pixel in its plane.
  __device__ __forceinline__ int out_pixel(const CarafeShapes<int>& g, Source source) const {
    return out_row * g.out.width + out_col + (source.down * g.out.width + source.right) * g.scale;
  }

  template <class T>
  __device__ __forceinline__ Taps load_masks(const CarafeShapes<int>& g, const T* all_masks,
                                             const Softmax<float>* softmaxes) const {
    Taps masks;
    all_masks += g.mask_offset(image, group, out_row, out_col);
    const int step = g.from_logits ? 1 : int{g.scale};
    auto load_mask = [&](Source source, int pixel, int tap) {
      const int offset =
          (source.down * g.masks.row_stride + source.right * g.masks.col_stride) * step;
      masks[pixel][tap] =
          upcast(load(all_masks + pinned(offset + tap * g.tap_stride), has(g, source)));
    };
    for_each_source<K>([](Source source) { return source; }, load_mask);
    if (!g.from_logits) return masks;
    softmaxes += g.mask_pixels.offset(image, group, 0, 0);
    for_each_source<K>(
        [&](Source source) { return load(softmaxes + out_pixel(g, source), has(g, source)); },
        [&](const Softmax<float>& softmax, int pixel, int tap) {
          masks[pixel][tap] = softmax(masks[pixel][tap]);
        });
    return masks;
  }

  __device__ __forceinline__ void store_sums(const CarafeShapes<int>& g, const Taps& sums,
                                             float* mask_sums) const {
    mask_sums += (share * g.mask_pixels.size + g.mask_pixels.offset(image, group, 0, 0)) * (K * K);
    auto store_sum = [&](Source source, int pixel, int tap) {
      store(mask_sums + pinned(tap * g.mask_pixels.channel_stride + out_pixel(g, source)),
            sums[pixel][tap], has(g, source) && row + pixel < g.in.height);
    };
    for_each_source<K>([](Source source) { return source; }, store_sum);
  }

  int sub_row, sub_col, out_row, out_col;
  bool is_spare, in_map;
};

// `mask_sums` is (shares of the channels, N, G*k*k, sH, sW). Either gradient may be null.
template <class T, int K, bool kPlanar>
__global__ void __launch_bounds__(kMaxThreads, 1)
    carafe_backward_kernel(const CarafeShapes<int> g, const BackwardTiling t, const T* grad_out,
                           const T* x, const T* all_masks, const Softmax<float>* softmaxes,
                           T* grad_x, float* mask_sums) {
  constexpr int R = K / 2, kColHalo = kPlanar ? kPlanarHalo : R;
  const PixelPair<K> own(g, t);
  T* const shared = shared_memory<T>();
  grad_out += g.out.offset(own.image, own.first_channel, 0, 0);
  const int64_t first_x = g.in.offset(own.image, own.first_channel, 0, 0);

  // Writes out the grad_x that a buffer holds, and fills the buffer from channel `next` on.
  auto refill = [&](T* buffer, int next) {
    const int last = next - 2 * t.buffer_channels;
    const int to_write = last >= 0 && grad_x ? own.channels - last : 0, left = own.channels - next;
    auto fetch_grad = [&](int offset, int slot, int channel, bool exists, auto width) {
      const T* piece = grad_out + next * g.out.channel_stride + offset;
      fetch_piece<width()>(buffer + slot, piece, exists && channel < left);
    };
    // One thread does both for a piece, so no barrier is needed in between.
    auto swap_x = [&](int offset, int slot, int channel, bool exists, auto width) {
      auto in_map = [&](int first) { return first_x + (first * g.in.channel_stride + offset); };
      T* piece = buffer + t.x_start + slot;
      const bool writes = exists && channel < to_write;
      store(as_pack<width()>(grad_x + in_map(max(last, 0))),
            load_shared(as_pack<width()>(piece), writes), writes);
      if (left > 0) fetch_piece<width()>(piece, x + in_map(next), exists && channel < left);
    };
    if (left > 0) t.grads.for_each_piece(g.out, own.top - R, own.left - kColHalo, fetch_grad);
    t.x.for_each_piece(g.in, own.top, own.left, swap_x);
    commit_copies();
  };
  refill(shared, 0);
  const auto masks = own.load_masks(g, all_masks, softmaxes);
  typename PixelPair<K>::Taps sums{};

  const Pitches grad_pitch = kPlanar ? planar_grad_pitches() : t.grads.pitch;
  const Pitches x_pitch = kPlanar ? planar_x_pitches() : t.x.pitch;
  const int row = own.row - own.top, col = own.col - own.left;
  const int window =
      pinned(row * grad_pitch.row + own.sub_row * grad_pitch.sub_row +
             (col + kColHalo - R) * grad_pitch.col + own.sub_col * grad_pitch.sub_col);
  const int centre = pinned(t.x_start + row * x_pitch.row + col * x_pitch.col);
  auto load_pack = [](const T* first, int channel_pitch) {
    if constexpr (!kPlanar) return upcast(load_shared(as_pack<kCarafeChannels>(first)));
    return generate<kCarafeChannels>(
        [&](int c) { return upcast(load_shared(first + c * channel_pitch)); });
  };
  const bool warp_has_work = __ballot_sync(kWholeWarp, own.in_map),
             is_spare = !kPlanar && own.is_spare;

  // The last turn only writes out what the other buffer holds.
#pragma unroll 1
  for (int done = 0, at = 0; done < own.channels + t.buffer_channels;
       done += t.buffer_channels, at = t.buffer_size - at) {
    wait_copies();
    __syncthreads();
    refill(shared + (t.buffer_size - at), done + t.buffer_channels);
    const T* grads = shared + at + window;
    T* pixels = shared + at + centre;
#pragma unroll 1
    for (int left = warp_has_work ? min(t.buffer_channels, own.channels - done) : 0; left > 0;
         left -= kCarafeChannels, grads += t.grads.pack_pitch, pixels += t.x.pack_pitch) {
      const auto inputs = generate<2>(
          [&](int pixel) { return load_pack(pixels + pixel * x_pitch.row, x_pitch.channel); });
      ChannelPack<float> results[2] = {};
      for_each_source<K>(
          [&](Source source) {
            const int col_pitch = kPlanar ? grad_pitch.col : kCarafeChannels;  // a constant
            return load_pack(
                grads + (source.down + R) * grad_pitch.row + (source.right + R) * col_pitch,
                grad_pitch.channel);
          },
          [&](const ChannelPack<float>& grad, int pixel, int tap) {
            results[pixel] += grad * masks[pixel][tap];
#pragma unroll
            for (int c = 0; c < kCarafeChannels; ++c)
              sums[pixel][tap] += grad[c] * inputs[pixel][c];
          });
      if (!kPlanar && t.lanes == 1) {
#pragma unroll
        for (int pixel = 0; pixel < 2; ++pixel) {
          store_shared(as_pack<kCarafeChannels>(pixels + pixel * x_pitch.row),
                       downcast<T>(results[pixel]));
        }
        continue;
      }
      // After two trades, lane l holds channels l / 2 and l / 2 + 2 of pixel l % 2.
      const auto of_pixel = generate<kCarafeChannels>([&](int c) {
        return trade(is_spare ? 0 : results[0][c], is_spare ? 0 : results[1][c], 1);
      });
      auto totals =
          generate<2>([&](int i) { return trade(of_pixel[2 * i], of_pixel[2 * i + 1], 2); });
      if constexpr (!kPlanar) totals = warp_sum(totals, 4, t.lanes);
      __syncwarp();
      T* result =
          pixels + (threadIdx.x & 1) * x_pitch.row + (threadIdx.x >> 1 & 1) * x_pitch.channel;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        store_shared(result + 2 * i * x_pitch.channel, downcast<T>(totals[i]),
                     kPlanar || (threadIdx.x & (t.lanes - 1)) < 4);
      }
    }
  }
  if (mask_sums) PixelPair<K>(g, t).store_sums(g, sums, mask_sums);
}

// A thread takes the masks of one output pixel. A tap outside x has no sum, and counts as zero.
template <class T, int K>
__global__ void __launch_bounds__(kCollectThreads, 4)
    carafe_collect_kernel(const CarafeShapes<int> g, int shares, const float* mask_sums,
                          const T* logits, const Softmax<float>* softmaxes, T* grad_masks) {
  constexpr int kTaps = K * K;
  const int64_t index = global_thread();
  if (index >= g.mask_pixels.size) return;
  const Position at = g.mask_pixels.position(index);
  const int top = g.scale.quotient(at.row) - K / 2, left = g.scale.quotient(at.col) - K / 2;
  const int64_t first = g.mask_offset(at.image, at.channel, at.row, at.col);
  const auto values = generate<kTaps>(
      [&](int tap) { return load(logits + first + tap * g.tap_stride, g.from_logits); });
  mask_sums +=
      g.mask_pixels.offset(at.image, at.channel, 0, 0) * kTaps + at.row * g.out.width + at.col;
  Pack<float, kTaps> grads{};
#pragma unroll 1
  for (int share = 0; share < shares; ++share, mask_sums += g.mask_pixels.size * kTaps) {
    grads += generate<kTaps>([&](int tap) {
      const bool inside = within(top + tap / K, g.in.height) && within(left + tap % K, g.in.width);
      return load(mask_sums + tap * g.mask_pixels.channel_stride, inside);
    });
  }
  if (g.from_logits) {
    const Softmax<float> softmax = load(softmaxes + index);
    const auto masks = generate<kTaps>([&](int tap) { return softmax(upcast(values[tap])); });
    float mean = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) mean += masks[tap] * grads[tap];
    grads = masks * (grads - mean);
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    store(grad_masks + first + tap * g.tap_stride, downcast<T>(grads[tap]));
}

// Plans the tiles for blocks of at most `threads`, and returns the bytes that a pack of channels
// takes in both buffers.
int plan_pack(BackwardTiling& t, const Carafe& p, bool planar, int threads) {
  const int scale = static_cast<int>(p.scale), radius = static_cast<int>(p.kernel / 2);
  const int element = static_cast<int>(bytes_of(p.dtype));
  // A row of the tile is a whole number of warps.
  const int col_step = planar ? kPlanarCols : std::max(kWarpSize / t.lanes, 2);
  t.plan_tiles(p, ceil_div(p.height, 2), p.width, threads, col_step, radius, 0.25, radius,
               planar ? kPlanarCols : threads);
  t.x.rows = 2 * t.rows.size, t.grads.rows = t.x.rows + 2 * radius;
  t.grads.scale = Divisor(scale);
  if (planar) {
    t.grads.pitch = planar_grad_pitches(), t.x.pitch = planar_x_pitches();
    t.grads.pack_pitch = t.grads.rows * t.grads.pitch.row;
  } else {
    // Each q has a plane, and the planes that a wavefront reads start in different banks.
    constexpr int N = kCarafeChannels;
    const int row = (t.cols.size + 2 * radius) * N, wavefront = 128 / element;
    const int plane = round_up(t.grads.rows * row, wavefront) + std::max(wavefront / t.lanes, N);
    t.grads.pitch = {row, scale * plane, N, plane, 1};
    t.x.pitch = {t.cols.size * N, 0, N, 0, 1};
    t.grads.pack_pitch = scale * scale * plane + N;
  }
  t.x.pack_pitch = t.x.rows * t.x.pitch.row + (planar ? 0 : 2 * kCarafeChannels);
  return 2 * (t.grads.pack_pitch + t.x.pack_pitch) * element;
}

// Shares out a group's packs, in multiples of `step`, so that a GPU that runs `places` blocks at a
// time finishes soonest.
Split share_channels(const Carafe& p, int64_t tiles, int64_t places, int step) {
  constexpr int kOverhead = 10;  // loading the masks and storing their gradients, counted in packs
  const int64_t packs = group_packs(p);
  auto cost = [&](int64_t size) {
    return ceil_div(tiles * ceil_div(packs, size), places) * (size + kOverhead);
  };
  int64_t best = round_up(packs, step);
  for (int shares = 2; shares <= std::min<int64_t>(packs / 8, 8); ++shares) {
    const int64_t size = round_up(ceil_div(packs, shares), step);
    if (cost(size) < cost(best)) best = size;
  }
  return {p.channels / p.groups, best * kCarafeChannels};
}

}  // namespace

bool carafe_backward_tiled(const Carafe& p, const CarafeBackward& data, const void* softmaxes,
                           Device& device) {
  if (!suits_tiles(p) || p.scale > 5) return false;
  const bool planar = p.layout == Layout::nchw && p.scale == 2;
  BackwardTiling t;
  t.lanes = Divisor(power_of_two(p.scale * p.scale, 1, kWarpSize));
  int pack_bytes = plan_pack(t, p, planar, block_threads);
  if (pack_bytes > gpu::max_shared_bytes()) pack_bytes = plan_pack(t, p, planar, kMaxThreads / 2);
  const int threads = t.rows.size * t.cols.size * t.lanes, resident = kMaxThreads / threads;

  // A buffer leaves room for the other blocks, but not by holding less than a sector of a pixel.
  const int sector_packs = 32 / (kCarafeChannels * static_cast<int>(bytes_of(p.dtype)));
  int packs = power_of_two(group_packs(p), 1, sector_packs * pixel_bytes / 32);
  while (packs * pack_bytes > gpu::max_shared_bytes() / (packs > sector_packs ? resident : 1))
    packs /= 2;
  t.channels = share_channels(p, t.tiles, int64_t{resident} * gpu::multiprocessors(), packs);
  t.buffer_channels = packs * kCarafeChannels;
  t.x_start = packs * t.grads.pack_pitch;
  t.buffer_size = t.x_start + packs * t.x.pack_pitch;
  const int halo = planar ? 2 * kPlanarHalo : static_cast<int>(p.kernel - 1);
  t.grads.plan_copies(p, planar, t.cols.size + halo, packs, threads, data.grad_out);
  t.x.plan_copies(p, planar, t.cols.size, packs, threads, data.x, data.grad_x);

  const CarafeShapes<int> g(p);
  const int shares = t.channels.count;
  float* mask_sums =
      data.grad_masks ? device.scratch_array<float>(shares * g.mask_pixels.size * g.taps) : nullptr;
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    visit_constant<3, 5>(p.kernel, [&]<int K>(Constant<K>) {
      launch(planar ? carafe_backward_kernel<T, K, true> : carafe_backward_kernel<T, K, false>,
             {t.tiles * shares, threads, packs * pack_bytes}, device.stream(), g, t, data.grad_out,
             data.x, data.masks, softmaxes, data.grad_x, mask_sums);
      launch(carafe_collect_kernel<T, K>,
             Grid::covering(mask_sums ? g.mask_pixels.size : 0, kCollectThreads), device.stream(),
             g, shares, mask_sums, data.masks, softmaxes, data.grad_masks);
    });
  });
  return true;
}

}  // namespace mbaops::cuda
