// CARAFE's input gradient for 3x3 and 5x5 windows and scales up to 5, as a gather. With t a tap and
// q one of the s*s output pixels of an input pixel:
//   grad_x[c,p] = sum_q sum_t mask[t, p - t, q] * grad_out[c, p - t, q]
//
// A thread owns one q for a patch of 2x2 input pixels, and keeps their 4*k*k masks in registers
// while it walks the channels. The four windows overlap, so (k + 1)^2 loads from the block's tile
// of grad_out feed 4*k*k multiply-adds. Adjacent lanes then add up their q by shuffles. The
// bandwidth of shared memory limits fp32, and the rate at which instructions issue limits the half
// types.
#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_threads("carafe.gather_threads", {kCarafeThreads, 128});

constexpr int kPatchSide = 2, kPatchPixels = kPatchSide * kPatchSide;
constexpr int kRun = 4;

// Of two lanes that differ in `bit`, the lower gets their sum of `first`, and the upper of
// `second`.
__device__ __forceinline__ float trade(float first, float second, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, bit);
}

// This is SharedTile::fetch for an NCHW tile of two phases, whole packs, and aligned runs of kRun
// pixels. A thread loads a run from each of four channels, and transposes that square in its
// registers. Adjacent threads take adjacent packs, which start in different banks.
template <class T>
__device__ __forceinline__ void fetch_runs(const SharedTile& tile, const Map<int>& map,
                                           const T* first, int channels, int top, int left,
                                           ChannelPack<T>* shared) {
  constexpr int kPackLanes = 2, kInFlight = 4 / sizeof(T);  // the masks leave no registers for more
  const int packs = min(tile.packs, channels / kCarafeChannels);
#pragma unroll 1
  for (int item = threadIdx.x; item < tile.rows * tile.cols / kRun * kPackLanes;
       item += blockDim.x) {
    int row = item / kPackLanes * kRun;
    const int col = tile.cols.peel(row);
    const bool inside = within(top + row, map.height) && within(left + col, map.width);
    const int run = (top + row) * map.row_stride + left + col;
    const int slot = row * tile.row_pitch + col / 2;
#pragma unroll 1
    for (int start = item % kPackLanes; start < packs; start += kInFlight * kPackLanes) {
      auto pack = [&](int k) { return k == 0 ? start : min(start + k * kPackLanes, packs - 1); };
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
                     ChannelPack<T>{{value(0), value(1), value(2), value(3)}},
                     start + k * kPackLanes < packs);
      }
    }
  }
}

// kInRuns promises what fetch_runs() needs: NCHW at scale 2, where every lane of a patch has work.
// A patch has s * s lanes, rounded up to a power of two.
template <class T, int K, bool kInRuns>
__global__ void __launch_bounds__(kCarafeThreads, 2)
    carafe_input_gradient_kernel(const CarafeShapes<int> g, const CarafeTiling t, const T* grad_out,
                                 const T* all_masks, const Softmax<float>* softmaxes, T* grad_x) {
  constexpr int R = K / 2, kSpan = K + kPatchSide - 1;
  const ThreadUnit patch(g, t, kPatchSide);
  const int image = patch.image, group = patch.group, channels = patch.channels, row = patch.row,
            col = patch.col;
  int sub_row = patch.lane;
  const int sub_col = g.scale.peel(sub_row);
  const bool active = patch.in_tile && sub_row < g.scale;

  // The strides between the masks of successive input pixels are the same for every q. The loop
  // stays rolled, and shifts the masks along, so that few addresses are alive at a time.
  const int out_row = row * g.scale + sub_row, out_col = col * g.scale + sub_col;
  const int row_step = g.masks.row_stride * (g.from_logits ? 1 : g.scale);
  const int col_step = g.masks.col_stride * (g.from_logits ? 1 : g.scale);
  all_masks += g.mask_offset(image, group, out_row, out_col);
  if (g.from_logits) softmaxes += g.mask_pixels.offset(image, group, out_row, out_col);
  Pack<float, K * K> masks[kPatchPixels] = {};
#pragma unroll 1
  for (int pixel = 0; pixel < kPatchPixels; ++pixel) {
    Pack<float, K * K>& newest = masks[kPatchPixels - 1];
#pragma unroll
    for (int i = 1; i < kPatchPixels; ++i) masks[i - 1] = masks[i];
    // Tap (i, j) of the source pixel (down - i, right - j), counted from the patch, reaches here.
    const int down = pixel / kPatchSide + R, right = pixel % kPatchSide + R;
    auto has_row = [&](int i) { return active && within(row + down - i, g.in.height); };
    auto has_col = [&](int j) { return within(col + right - j, g.in.width); };
    int offset = down * row_step + right * col_step;
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      newest[tap] = upcast(load(all_masks + offset, has_row(tap / K) && has_col(tap % K)));
      const int step = tap % K < K - 1 ? -col_step : (K - 1) * col_step - row_step;
      offset = pinned(offset + (step + g.tap_stride));
    }
#pragma unroll
    for (int i = 0; i < K; ++i) {
      if (!g.from_logits || !has_row(i)) continue;
      const auto* first = softmaxes + ((down - i) * g.mask_pixels.row_stride + right) * g.scale;
#pragma unroll
      for (int j = 0; j < K; ++j) {
        newest[i * K + j] = load(first - j * g.scale, has_col(j))(newest[i * K + j]);
      }
    }
  }

  ChannelPack<T>* shared = shared_memory<ChannelPack<T>>();
  // Lanes with nothing to do read the tile's corner, and drop their sums.
  const int span = active ? ((row - patch.top) * g.scale + sub_row) * t.shared.row_pitch +
                                sub_col * t.shared.phase_pitch + col - patch.left
                          : 0;
  const int span_pitch = g.scale * t.shared.row_pitch;
  grad_out += g.out.offset(image, patch.first_channel, 0, 0);
  grad_x += g.in.offset(image, patch.first_channel, row, col);
  auto write = [&](int channel, int pixel, const ChannelPack<float>& sums, bool wanted) {
    const int i = pixel / kPatchSide, j = pixel % kPatchSide;
    wanted = wanted && patch.in_tile && row + i < g.in.height && col + j < g.in.width;
    T* target = grad_x + g.in.offset(channel, i, j);
    if (!kInRuns && t.access == MapAccess::channel_packs) {
      store(as_pack<kCarafeChannels>(target), downcast<T>(sums), wanted);
    } else {
      scatter(target, g.in.channel_stride, wanted ? channels - channel : 0, downcast<T>(sums));
    }
  };

#pragma unroll 1
  for (int done = 0; done < channels; done += t.shared.packs * kCarafeChannels) {
    if (done > 0) __syncthreads();
    const T* first = grad_out + done * g.out.channel_stride;
    const int out_top = (patch.top - R) * g.scale, out_left = (patch.left - R) * g.scale;
    if constexpr (kInRuns) {
      fetch_runs(t.shared, g.out, first, channels - done, out_top, out_left, shared);
    } else {
      t.shared.fetch(g.out, first, channels - done, out_top, out_left, shared);
    }
    __syncthreads();
    const int end = min(channels, done + t.shared.packs * kCarafeChannels);
    const ChannelPack<T>* window = shared + span;
#pragma unroll 1
    for (int channel = done; channel < end;
         channel += kCarafeChannels, window += t.shared.pack_pitch) {
      ChannelPack<float> sums[kPatchPixels] = {};
#pragma unroll
      for (int source = 0; source < kSpan * kSpan; ++source) {
        const int a = source / kSpan, b = source % kSpan;
        const ChannelPack<float> grads = upcast(load_shared(window + a * span_pitch + b));
#pragma unroll
        for (int pixel = 0; pixel < kPatchPixels; ++pixel) {
          const int i = pixel / kPatchSide + 2 * R - a, j = pixel % kPatchSide + 2 * R - b;
          if (within(i, K) && within(j, K)) sums[pixel] += grads * masks[pixel][i * K + j];
        }
      }
      if (!kInRuns && t.lanes == 1) {
#pragma unroll
        for (int pixel = 0; pixel < kPatchPixels; ++pixel) write(channel, pixel, sums[pixel], true);
        continue;
      }
      // After two trades, lane l holds pixel l % 4, summed over its four lanes.
      auto total = generate<kCarafeChannels>([&](int c) {
        auto own = [&](int pixel) { return kInRuns || active ? sums[pixel][c] : 0.0f; };
        const float upper = trade(own(0), own(1), 1), lower = trade(own(2), own(3), 1);
        return trade(upper, lower, 2);
      });
      if constexpr (!kInRuns) total = warp_sum(total, kPatchPixels, t.lanes);
      // The lane is computed again, because there is no register to keep patch.lane in.
      write(channel, threadIdx.x % kPatchPixels, total,
            kInRuns || (threadIdx.x & (t.lanes - 1)) < kPatchPixels);
    }
  }
}

}  // namespace

bool carafe_input_gradient_tiled(const Carafe& p, const CarafeBackward& data, const void* softmaxes,
                                 Device& device) {
  if (!suits_tiles(p) || p.scale > 5) return false;
  const int scale = static_cast<int>(p.scale), halo = static_cast<int>(p.kernel - 1);
  CarafeTiling t;
  t.lanes = Divisor(power_of_two(scale * scale, 1, kWarpSize));
  t.plan_tiles(p, ceil_div(p.height, kPatchSide), ceil_div(p.width, kPatchSide), block_threads, 2,
               halo / kPatchSide, 0.5, 0);
  t.plan_channels(p, true, 1, 4);
  t.access = has_packed_channels(p, data.grad_x) ? MapAccess::channel_packs : MapAccess::elements;
  const bool in_runs = p.layout == Layout::nchw && p.kernel == 5 && scale == 2 &&
                       p.width % 2 == 0 && p.channels / p.groups % kCarafeChannels == 0 &&
                       are_aligned(data.grad_out);

  // The columns of one phase are adjacent, and adjacent patches start two slots apart. An odd pitch
  // between rows, and half a wavefront between phases, put a patch's other lanes in the banks
  // between. A tile is an even number of patches wide, so that this also holds across rows of
  // patches.
  const int cols = t.cols.size * kPatchSide + halo, half_wavefront = 16 / bytes_of(p.dtype);
  t.shared.phases = Divisor(scale);
  t.shared.phase_pitch = static_cast<int>(round_up(cols, half_wavefront)) | half_wavefront;
  const Grid grid = t.plan_shared(p, data.grad_out, (t.rows.size * kPatchSide + halo) * scale,
                                  cols * scale, ((scale - 1) * t.shared.phase_pitch + cols) | 1, 1);
  if (grid.shared_bytes > gpu::max_shared_bytes()) return false;
  visit_dtype<float>(p.dtype, [&]<class T>(T) {
    launch(in_runs         ? carafe_input_gradient_kernel<T, 5, true>
           : p.kernel == 5 ? carafe_input_gradient_kernel<T, 5, false>
                           : carafe_input_gradient_kernel<T, 3, false>,
           grid, device.stream(), CarafeShapes<int>(p), t, data.grad_out, data.masks, softmaxes,
           data.grad_x);
  });
  return true;
}

}  // namespace mbaops::cuda
