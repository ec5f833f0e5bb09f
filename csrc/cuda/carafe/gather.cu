// CARAFE's input gradient for 3x3 and 5x5 windows and scales up to 5, as a gather. With t a tap and
// q one of the s*s output pixels of an input pixel:
//   grad_x[c,p] = sum_q sum_t mask[t, p - t, q] * grad_out[c, p - t, q]
//
// A thread owns one q for a patch of 2x2 input pixels, and keeps their 4*k*k masks in registers
// while it walks the channels. The four windows overlap, so (k + 1)^2 loads from the block's tile
// of grad_out feed 4*k*k multiply-adds. Adjacent lanes then add up their q by shuffles. The
// bandwidth of shared memory limits fp32, and the rate at which instructions issue limits the half
// types.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_threads("carafe.gather_threads", {kCarafeThreads, 128});

constexpr int kPatch = 2, kPatchPixels = kPatch * kPatch;
constexpr int kRun = 4;

struct Tiling {
  Divisor splits, tiles_across, tiles_down, groups;
  int split_channels;
  int rows;  // a tile's size in patches
  Divisor cols;
  Divisor lanes;  // s*s, rounded up to a power of two
  bool packed;    // of grad_x
  SharedTile grad;
};

// Of two lanes that differ in `bit`, the lower gets the sum of their `first`, the upper of
// `second`.
__device__ __forceinline__ float trade(float first, float second, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, bit);
}

// SharedTile::fetch for an NCHW tile of two phases, whole packs, and aligned runs of kRun pixels. A
// thread loads a run of each of four channels, and turns that square in its registers. Adjacent
// threads take adjacent packs, which start in different banks.
template <class T>
__device__ __forceinline__ void fetch_runs(const SharedTile& tile, const Map<int>& map,
                                           const T* first, int channels, int top, int left,
                                           Channels<T>* shared) {
  constexpr int kLanes = 2, kInFlight = 4 / sizeof(T);  // the masks leave no registers for more
  const int packs = min(tile.packs, channels / kCarafeChannels);
#pragma unroll 1
  for (int item = threadIdx.x; item < tile.rows * tile.cols / kRun * kLanes; item += blockDim.x) {
    int row = item / kLanes * kRun;
    const int col = tile.cols.peel(row);
    const bool inside = within(top + row, map.height) && within(left + col, map.width);
    const int run = (top + row) * map.row_stride + left + col;
    const int slot = row * tile.row_pitch + col / 2;
#pragma unroll 1
    for (int start = item % kLanes; start < packs; start += kInFlight * kLanes) {
      auto pack = [&](int k) { return k == 0 ? start : min(start + k * kLanes, packs - 1); };
      Bits<Pack<T, kRun>> runs[kInFlight][kCarafeChannels] = {};  // two halves to a register
      if (inside) {
#pragma unroll
        for (int i = 0; i < kInFlight * kCarafeChannels; ++i) {
          const int k = i / kCarafeChannels, c = i % kCarafeChannels;
          const int offset = pinned(run + (pack(k) * kCarafeChannels + c) * map.channel_stride);
          runs[k][c] = load(reinterpret_cast<const Bits<Pack<T, kRun>>*>(first + offset));
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kRun; ++i) {
        const int k = i / kRun, j = i % kRun;
        auto value = [&](int c) { return bit_cast<Pack<T, kRun>>(runs[k][c])[j]; };
        store_shared(shared + (slot + pack(k) * tile.pack_pitch + j % 2 * tile.phase_pitch) + j / 2,
                     Channels<T>{{value(0), value(1), value(2), value(3)}},
                     start + k * kLanes < packs);
      }
    }
  }
}

// kInRuns promises what fetch_runs() needs: NCHW at scale 2, where every lane of a patch has work.
template <class T, int K, bool kInRuns>
__global__ void __launch_bounds__(kCarafeThreads, 2)
    carafe_input_gradient_kernel(const Reassembly<int> g, const Tiling t, const T* grad_out,
                                 const T* all_masks, const Normaliser<float>* normalisers,
                                 T* grad_x) {
  constexpr int R = K / 2, kSpan = K + kPatch - 1;
  int image = blockIdx.x, patch = threadIdx.x;
  const int skipped = t.splits.peel(image) * t.split_channels;
  const int left = t.tiles_across.peel(image) * t.cols * kPatch;
  const int top = t.tiles_down.peel(image) * t.rows * kPatch;
  const int group = t.groups.peel(image), first_channel = group * g.group_channels + skipped;
  const int channels = min(t.split_channels, g.group_channels - skipped);
  const int lane = t.lanes.peel(patch);
  const int col = left + t.cols.peel(patch) * kPatch, row = top + patch * kPatch;
  int sub_row = lane;
  const int sub_col = g.scale.peel(sub_row);
  const bool in_tile = patch < t.rows, active = in_tile && sub_row < g.scale;

  // The strides between the masks of successive input pixels are the same for every q. The loop
  // stays rolled, and shifts the masks along, so that few addresses are alive at a time.
  const int out_row = row * g.scale + sub_row, out_col = col * g.scale + sub_col;
  const int row_step = g.masks.row_stride * (g.from_logits ? 1 : g.scale);
  const int col_step = g.masks.col_stride * (g.from_logits ? 1 : g.scale);
  all_masks += g.mask_offset(image, group, out_row, out_col);
  if (g.from_logits) normalisers += g.mask_pixels.offset(image, group, out_row, out_col);
  float masks[kPatchPixels][K * K] = {};
#pragma unroll 1
  for (int pixel = 0; pixel < kPatchPixels; ++pixel) {
    float (&newest)[K * K] = masks[kPatchPixels - 1];
#pragma unroll
    for (int i = 0; i < (kPatchPixels - 1) * K * K; ++i) {
      masks[i / (K * K)][i % (K * K)] = masks[i / (K * K) + 1][i % (K * K)];
    }
    // Tap (i, j) of the source pixel (down - i, right - j), counted from the patch, reaches here.
    const int down = pixel / kPatch + R, right = pixel % kPatch + R;
    auto has_row = [&](int i) { return active && within(row + down - i, g.in.height); };
    auto has_col = [&](int j) { return within(col + right - j, g.in.width); };
    int offset = down * row_step + right * col_step;
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      newest[tap] = widen(load(all_masks + offset, has_row(tap / K) && has_col(tap % K)));
      const int step = tap % K < K - 1 ? -col_step : (K - 1) * col_step - row_step;
      offset = pinned(offset + (step + g.tap_stride));
    }
#pragma unroll
    for (int i = 0; i < K; ++i) {
      if (!g.from_logits || !has_row(i)) continue;
      const auto* first = normalisers + ((down - i) * g.mask_pixels.row_stride + right) * g.scale;
#pragma unroll
      for (int j = 0; j < K; ++j) {
        newest[i * K + j] = load(first - j * g.scale, has_col(j)).mask(newest[i * K + j]);
      }
    }
  }

  Channels<T>* shared = shared_memory<Channels<T>>();
  // Lanes with nothing to do read the tile's corner, and drop their sums.
  const int span = active ? ((row - top) * g.scale + sub_row) * t.grad.row_pitch +
                                sub_col * t.grad.phase_pitch + col - left
                          : 0;
  const int span_pitch = g.scale * t.grad.row_pitch;
  grad_out += g.out.offset(image, first_channel, 0, 0);
  grad_x += g.in.offset(image, first_channel, row, col);
  auto write = [&](int channel, int pixel, const Channels<float>& sums, bool wanted) {
    const int i = pixel / kPatch, j = pixel % kPatch;
    wanted = wanted && in_tile && row + i < g.in.height && col + j < g.in.width;
    T* target = grad_x + g.in.offset(channel, i, j);
    if (!kInRuns && t.packed) {
      store(as_pack<kCarafeChannels>(target), narrow<T>(sums), wanted);
    } else {
      scatter(target, g.in.channel_stride, wanted ? channels - channel : 0, narrow<T>(sums));
    }
  };

#pragma unroll 1
  for (int done = 0; done < channels; done += t.grad.packs * kCarafeChannels) {
    if (done > 0) __syncthreads();
    const T* first = grad_out + done * g.out.channel_stride;
    const int out_top = (top - R) * g.scale, out_left = (left - R) * g.scale;
    if constexpr (kInRuns) {
      fetch_runs(t.grad, g.out, first, channels - done, out_top, out_left, shared);
    } else {
      t.grad.fetch(g.out, first, channels - done, out_top, out_left, shared);
    }
    __syncthreads();
    const int end = min(channels, done + t.grad.packs * kCarafeChannels);
    const Channels<T>* window = shared + span;
#pragma unroll 1
    for (int channel = done; channel < end;
         channel += kCarafeChannels, window += t.grad.pack_pitch) {
      Channels<float> sums[kPatchPixels] = {};
#pragma unroll
      for (int source = 0; source < kSpan * kSpan; ++source) {
        const int a = source / kSpan, b = source % kSpan;
        const Channels<float> grads = widen(load_shared(window + a * span_pitch + b));
#pragma unroll
        for (int pixel = 0; pixel < kPatchPixels; ++pixel) {
          const int i = pixel / kPatch + 2 * R - a, j = pixel % kPatch + 2 * R - b;
          if (!within(i, K) || !within(j, K)) continue;
#pragma unroll
          for (int c = 0; c < kCarafeChannels; ++c)
            sums[pixel][c] += masks[pixel][i * K + j] * grads[c];
        }
      }
      if (!kInRuns && t.lanes == 1) {
#pragma unroll
        for (int pixel = 0; pixel < kPatchPixels; ++pixel) write(channel, pixel, sums[pixel], true);
        continue;
      }
      // After two trades, lane l holds pixel l % 4, summed over its four lanes.
      Channels<float> total;
#pragma unroll
      for (int c = 0; c < kCarafeChannels; ++c) {
        auto own = [&](int pixel) { return kInRuns || active ? sums[pixel][c] : 0.0f; };
        const float upper = trade(own(0), own(1), 1), lower = trade(own(2), own(3), 1);
        total[c] = trade(upper, lower, 2);
      }
#pragma unroll 1
      for (int bit = kPatchPixels; !kInRuns && bit < t.lanes; bit *= 2) {
#pragma unroll
        for (int c = 0; c < kCarafeChannels; ++c) {
          total[c] += __shfl_xor_sync(kWholeWarp, total[c], bit);
        }
      }
      write(channel, threadIdx.x % kPatchPixels, total, kInRuns || lane < kPatchPixels);
    }
  }
}

}  // namespace

bool carafe_input_gradient_tiled(const Carafe& p, const CarafeBackward& data,
                                 const void* normalisers, Device& device) {
  if (!suits_tiles(p) || p.scale > 5) return false;
  const int scale = static_cast<int>(p.scale), halo = static_cast<int>(p.kernel - 1);
  const int64_t height = ceil_div(p.height, kPatch), width = ceil_div(p.width, kPatch);
  const int64_t packs = ceil_div(p.channels / p.groups, kCarafeChannels);

  Tiling t;
  t.lanes = Divisor(power_of_two(scale * scale, 1, kWarpSize));
  const TileShape shape =
      best_tile(height, width, block_threads / t.lanes, 2, halo / kPatch, 0.5, Layout::nhwc);
  t.rows = shape.rows;
  t.cols = Divisor(shape.cols);
  t.groups = Divisor(p.groups);
  t.tiles_across = Divisor(ceil_div(width, t.cols));
  t.tiles_down = Divisor(ceil_div(height, t.rows));
  const int64_t tiles = p.batch * p.groups * t.tiles_down * t.tiles_across;
  const int64_t split_packs = round_up(ceil_div(packs, channel_splits(tiles, packs, 1)), 4);
  t.splits = Divisor(ceil_div(packs, split_packs));
  t.split_channels = Divisor(split_packs * kCarafeChannels);
  t.packed = has_packed_channels(p, data.grad_x);
  const bool in_runs = p.layout == Layout::nchw && p.kernel == 5 && scale == 2 &&
                       p.width % 2 == 0 && p.channels / p.groups % kCarafeChannels == 0 &&
                       are_aligned(data.grad_out);

  // The columns of one phase lie side by side, where patches take every other slot. An odd pitch
  // between rows, and half a wavefront between phases, put a patch's lanes in the gaps;
  // with an even number of patches across, that holds from one row of them to the next.
  const int cols = t.cols * kPatch + halo,
            half_wavefront = 16 / static_cast<int>(bytes_of(p.dtype));
  t.grad.phases = Divisor(scale);
  t.grad.phase_pitch = static_cast<int>(round_up(cols, half_wavefront)) | half_wavefront;
  const Grid grid{tiles * t.splits,
                  static_cast<unsigned>(round_up(t.rows * t.cols * t.lanes, kWarpSize)),
                  plan_shared_tile(p, data.grad_out, (t.rows * kPatch + halo) * scale, cols * scale,
                                   ((scale - 1) * t.grad.phase_pitch + cols) | 1,
                                   std::min(packs, split_packs), 1, t.grad)};
  if (grid.shared_bytes > gpu::max_shared_bytes()) return false;
  visit_narrow_dtype(p.dtype, [&]<class T>(T) {
    launch(in_runs         ? carafe_input_gradient_kernel<T, 5, true>
           : p.kernel == 5 ? carafe_input_gradient_kernel<T, 5, false>
                           : carafe_input_gradient_kernel<T, 3, false>,
           grid, device.stream(), Reassembly<int>(p), t, static_cast<const T*>(data.grad_out),
           static_cast<const T*>(data.masks), static_cast<const Normaliser<float>*>(normalisers),
           static_cast<T*>(data.grad_x));
  });
  return true;
}

}  // namespace mbaops::cuda
