// CARAFE's forward pass for 3x3 and 5x5 windows, with t a tap and P an output pixel:
//   out[c,P] = sum_t mask[t,P] * x[c, P/s + t]
//
// A thread owns a quad: 2x2 output pixels that share one window of x, or a single pixel at an odd
// scale. Their masks stay in its registers while it walks the channels.
// Pixel shuffle and softmax happen there too. A block keeps its tile of x in shared memory, so that
// one load of four channels feeds sixteen multiply-adds. With 25 multiply-adds for each output
// element, arithmetic limits the speed about as much as memory bandwidth does.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

constexpr int kMaxThreads = 192;  // two blocks of 168 registers a thread fill a multiprocessor

Tunable block_threads("carafe.forward_threads", {kMaxThreads, 128, 96});
Tunable nhwc_lanes("carafe.nhwc_lanes", {4, 2, 8});

// Tests whether each group of each pixel of a map is aligned for ChannelPack<T>.
bool has_packed_channels(const Carafe& p, const void* tensor) {
  return p.layout == Layout::nhwc && p.channels / p.groups % kCarafeChannels == 0 &&
         reinterpret_cast<uintptr_t>(tensor) % (kCarafeChannels * bytes_of(p.dtype)) == 0;
}

// A rectangle of a map in shared memory, as [pack of channels][row][col], zero outside the map.
struct SharedTile {
  int rows;
  Divisor cols;
  int row_pitch, pack_pitch;
  int packs;
  Divisor fetch_lanes;  // adjacent threads that fetch the packs of one pixel
  bool packed;

  // `first` points at the tile's first channel in its image. Up to `channels` channels are fetched.
  template <class T>
  __device__ __forceinline__ void fetch(const Map<int>& map, const T* first, int channels, int top,
                                        int left, ChannelPack<T>* shared) const {
    constexpr int kInFlight = 4;
    const int count = min(packs, (channels + kCarafeChannels - 1) / kCarafeChannels);
    const int pack_stride = kCarafeChannels * map.channel_stride;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * cols * fetch_lanes; item += blockDim.x) {
      int row = item;
      const int lane = fetch_lanes.peel(row), col = cols.peel(row);
      const bool inside = within(top + row, map.height) && within(left + col, map.width);
      const T* pixel = first + map.offset(0, top + row, left + col);
      ChannelPack<T>* slot = shared + (row * row_pitch + col);
      if (packed) {
#pragma unroll 1
        for (int pack = lane; pack < count; pack += fetch_lanes) {
          copy_async<sizeof(ChannelPack<T>)>(slot + pack * pack_pitch,
                                             pixel + pack * kCarafeChannels, inside);
        }
        continue;
      }
      // Whole packs are loaded four at a time. Repeating the last one avoids a test for each load.
      const int whole = min(packs, channels / kCarafeChannels);
#pragma unroll 1
      for (int start = lane; start < whole; start += kInFlight * fetch_lanes) {
        ChannelPack<T> values[kInFlight] = {};
        auto pack = [&](int k) { return min(start + k * fetch_lanes, whole - 1); };
        if (inside) {
#pragma unroll
          for (int k = 0; k < kInFlight; ++k) {
            values[k] = gather<kCarafeChannels>(pixel + pack(k) * pack_stride, map.channel_stride,
                                                kCarafeChannels);
          }
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          store_shared(slot + pack(k) * pack_pitch, values[k], start + k * fetch_lanes < whole);
        }
      }
      if (whole < count && lane == 0) {
        store_shared(slot + whole * pack_pitch,
                     gather<kCarafeChannels>(pixel + whole * pack_stride, map.channel_stride,
                                             inside ? channels % kCarafeChannels : 0));
      }
    }
    commit_copies();
    wait_copies();
  }
};

// How a thread accesses four channels of its pixels in the output.
enum class MapAccess { channel_packs, column_pairs, elements };

struct ForwardTiling : CarafeTiling {
  MapAccess access;
  SharedTile shared;
};

// A thread's quad. The lanes that share a quad take its packs of channels in turn.
template <int K, int Q>
struct Quad : ThreadUnit {
  __device__ __forceinline__ Quad(const CarafeShapes<int>& g, const ForwardTiling& t)
      : ThreadUnit(g, t, Q, Q) {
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
  __device__ __forceinline__ void for_each_pack(const CarafeShapes<int>& g, const ForwardTiling& t,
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

template <class T, int K, int Q>
__global__ void __launch_bounds__(kMaxThreads, 2)
    carafe_forward_kernel(const CarafeShapes<int> g, const ForwardTiling t, const T* x,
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

// Shares a group's channels among blocks if the tiles alone leave multiprocessors idle.
Split share_channels(const Carafe& p, const CarafeTiling& t) {
  constexpr int kFewestSteps = 8;  // with fewer, loading the masks costs more than using them
  const int64_t packs = group_packs(p);
  const int64_t blocks =
      std::min(2 * gpu::multiprocessors() / t.tiles, packs / (kFewestSteps * t.lanes));
  const int64_t block_packs = round_up(ceil_div(packs, std::max<int64_t>(blocks, 1)), t.lanes);
  return {p.channels / p.groups, block_packs * kCarafeChannels};
}

// Plans a tile of x with as many packs as leave room for two blocks on a multiprocessor. A quad's
// lanes read adjacent packs.
SharedTile plan_shared(const Carafe& p, const CarafeTiling& t, const void* x, int height, int width,
                       int row_pitch) {
  const int pack_bytes = kCarafeChannels * static_cast<int>(bytes_of(p.dtype));
  const int per_wavefront = 128 / pack_bytes, readers = t.lanes;
  SharedTile shared;
  shared.rows = height;
  shared.cols = Divisor(width);
  shared.row_pitch = row_pitch;
  // Adjacent threads that take different packs start in different banks.
  const int bank_step = per_wavefront / (readers > 1 ? readers : 8);
  shared.pack_pitch = static_cast<int>(round_up(height * row_pitch, per_wavefront) + bank_step);
  const int fitting = gpu::shared_bytes_for_two_blocks() / (shared.pack_pitch * pack_bytes);
  const int64_t packs = std::min<int64_t>(group_packs(p), t.channels.size / kCarafeChannels);
  shared.packs =
      std::max(readers, std::min(power_of_two(packs, 1, 16), power_of_two(fitting + 1, 2, 32) / 2));
  shared.fetch_lanes =
      Divisor(p.layout == Layout::nhwc ? std::min(shared.packs, readers > 1 ? readers : 4) : 1);
  shared.packed = has_packed_channels(p, x);
  return shared;
}

}  // namespace

bool carafe_forward_tiled(const Carafe& p, const CarafeForward& data, Device& device) {
  if (!suits_tiles(p)) return false;
  const int quad = p.scale % 2 == 0 ? 2 : 1, repeats = static_cast<int>(p.scale / quad);
  const int element = static_cast<int>(bytes_of(p.dtype)), halo = static_cast<int>(p.kernel - 1);
  const bool nchw = p.layout == Layout::nchw;

  ForwardTiling t;
  const int margin = nchw ? 8 : 0;  // a row of an NCHW tile starts and ends within a memory sector
  t.lanes = Divisor(power_of_two(group_packs(p), 1, nchw ? 1 : int{nhwc_lanes}));
  t.plan_tiles(p, p.height * repeats, p.width * repeats, block_threads, 1, halo * repeats,
               0.25 / (repeats * repeats), margin, block_threads);
  t.channels = share_channels(p, t);
  const bool has_pairs = nchw && reinterpret_cast<uintptr_t>(data.out) % (2 * element) == 0;
  t.access = has_packed_channels(p, data.out) ? MapAccess::channel_packs
             : has_pairs                      ? MapAccess::column_pairs
                                              : MapAccess::elements;

  auto pixels_under = [&](int quads) { return (quads + repeats - 2) / repeats + 1 + halo; };
  // With this pitch, each row of quads starts in the bank after the one where the last row ended.
  const int x_cols = pixels_under(t.cols.size), own_cols = x_cols - halo;
  const int pitch = own_cols + static_cast<int>(round_up(halo, 32 / element / t.lanes));
  t.shared = plan_shared(p, t, data.x, pixels_under(t.rows.size), x_cols, pitch);
  const Grid grid{t.tiles * t.channels.count,
                  round_up(t.rows.size * t.cols.size * t.lanes, kWarpSize),
                  int64_t{t.shared.packs} * t.shared.pack_pitch * kCarafeChannels * element};
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    visit_constant<3, 5>(p.kernel, [&]<int K>(Constant<K>) {
      launch(quad == 2 ? carafe_forward_kernel<T, K, 2> : carafe_forward_kernel<T, K, 1>, grid,
             device.stream(), CarafeShapes<int>(p), t, data.x, data.masks, data.out);
    });
  });
  return true;
}

}  // namespace mbaops::cuda
