// CARAFE: the choice of kernel, the planning of tiles, and the kernels for any window and for fp64.
//   out[n,c,Y,X] = sum_ij masks[n, g*k*k + i*k + j, Y, X] * x[n, c, Y/s + i - r, X/s + j - r]
//
// Here a thread owns one element of the output or of grad_x, and a warp the mask gradients of one
// output pixel. Reuse is left to the L1 cache, so load instructions limit the speed.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;

// The masks of one group at one output pixel.
template <class T>
struct PixelMasks {
  __device__ __forceinline__ PixelMasks(const Reassembly<int64_t>& g, const T* masks,
                                        const Normaliser<Wide<T>>* normalisers, int64_t image,
                                        int group, int row, int col)
      : first(masks + g.mask_offset(image, group, row, col)),
        stride(g.tap_stride),
        from_logits(g.from_logits),
        normaliser(
            load(normalisers + (from_logits ? g.mask_pixels.offset(image, group, row, col) : 0),
                 from_logits)) {}

  __device__ __forceinline__ Wide<T> operator[](int tap) const {
    const Wide<T> value = widen(load(first + tap * stride));
    return from_logits ? normaliser.mask(value) : value;
  }

  const T* first;
  int64_t stride;
  bool from_logits;
  Normaliser<Wide<T>> normaliser;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_normaliser_kernel(const Reassembly<int64_t> g, const T* logits,
                             Normaliser<Wide<T>>* out) {
  const int64_t index = global_thread();
  if (index >= g.mask_pixels.size) return;
  const Position at = g.mask_pixels.position(index);
  logits += g.mask_offset(at.image, at.channel, at.row, at.col);
  Wide<T> largest = -INFINITY, sum = 0;
#pragma unroll 5
  for (int tap = 0; tap < g.taps; ++tap) {
    largest = max(largest, widen(load(logits + tap * g.tap_stride)));
  }
#pragma unroll 5
  for (int tap = 0; tap < g.taps; ++tap) {
    sum += fast_exp(widen(load(logits + tap * g.tap_stride)) - largest);
  }
  store(out + index, Normaliser<Wide<T>>{largest, 1 / sum});
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_any_kernel(const Reassembly<int64_t> g, const T* x, const T* all_masks,
                      const Normaliser<Wide<T>>* normalisers, T* out) {
  const int64_t index = global_thread();
  if (index >= g.out.size) return;
  const Position at = g.out.position(index);
  const PixelMasks<T> masks(g, all_masks, normalisers, at.image,
                            g.group_channels.quotient(at.channel), at.row, at.col);
  const int top = g.scale.quotient(at.row) - g.window / 2;
  const int left = g.scale.quotient(at.col) - g.window / 2;
  x += g.in.offset(at.image, at.channel, top, left);
  Wide<T> sum = 0;
#pragma unroll 2
  for (int tap = 0; tap < g.taps; ++tap) {
    int i = tap;
    const int j = g.window.peel(i);
    sum += masks[tap] * widen(load(x + g.in.offset(0, i, j), g.in.contains(top + i, left + j)));
  }
  store(out + index, narrow<T>(sum));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_any_input_gradient_kernel(const Reassembly<int64_t> g, const T* grad_out,
                                     const T* all_masks, const Normaliser<Wide<T>>* normalisers,
                                     T* grad_x) {
  const int64_t index = global_thread();
  if (index >= g.in.size) return;
  const Position at = g.in.position(index);
  const int group = g.group_channels.quotient(at.channel);
  Wide<T> sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < g.taps; ++tap) {
    int i = tap;
    const int j = g.window.peel(i);
    const int y = at.row - i + g.window / 2, x = at.col - j + g.window / 2;
    if (!g.in.contains(y, x)) continue;
#pragma unroll 1
    for (int sub_pixel = 0; sub_pixel < g.scale * g.scale; ++sub_pixel) {
      int row = sub_pixel;
      const int col = x * g.scale + g.scale.peel(row);
      row += y * g.scale;
      sum += PixelMasks<T>(g, all_masks, normalisers, at.image, group, row, col)[tap] *
             widen(load(grad_out + g.out.offset(at.image, at.channel, row, col)));
    }
  }
  store(grad_x + index, narrow<T>(sum));
}

// Lanes take taps. The softmax's gradient needs the mean of the masks' gradients, so a window of
// more than 32 taps computes those twice.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_any_mask_gradient_kernel(const Reassembly<int64_t> g, const T* grad_out, const T* x,
                                    const T* all_masks, const Normaliser<Wide<T>>* normalisers,
                                    T* grad_masks) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= g.mask_pixels.size) return;
  const Position at = g.mask_pixels.position(index);
  const int lane = threadIdx.x % kWarpSize, first_channel = at.channel * g.group_channels;
  const PixelMasks<T> masks(g, all_masks, normalisers, at.image, at.channel, at.row, at.col);
  grad_out += g.out.offset(at.image, first_channel, at.row, at.col);
  auto mask_gradient = [&](int tap) {
    const int col = g.scale.quotient(at.col) + g.window.peel(tap) - g.window / 2;
    const int row = g.scale.quotient(at.row) + tap - g.window / 2;
    const T* source = x + g.in.offset(at.image, first_channel, row, col);
    Wide<T> sum = 0;
#pragma unroll 4
    for (int channel = 0; channel < g.group_channels; ++channel) {
      sum += widen(load(grad_out + channel * g.out.channel_stride)) *
             widen(load(source + channel * g.in.channel_stride, g.in.contains(row, col)));
    }
    return sum;
  };

  Wide<T> gradient = 0, mean = 0;
  if (g.from_logits) {
#pragma unroll 1
    for (int tap = lane; tap < g.taps; tap += kWarpSize) {
      gradient = mask_gradient(tap);
      mean += masks[tap] * gradient;
    }
    mean = warp_sum(mean);
  }
  grad_masks += masks.first - all_masks;
#pragma unroll 1
  for (int tap = lane; tap < g.taps; tap += kWarpSize) {
    if (!g.from_logits || g.taps > kWarpSize) gradient = mask_gradient(tap);
    store(grad_masks + tap * g.tap_stride,
          narrow<T>(g.from_logits ? masks[tap] * (gradient - mean) : gradient));
  }
}

Grid one_thread_each(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

// Null unless the masks are logits.
template <class T>
const Normaliser<Wide<T>>* find_normalisers(const Reassembly<int64_t>& g, const T* logits,
                                            Device& device) {
  if (!g.from_logits) return nullptr;
  auto* normalisers = device.scratch_array<Normaliser<Wide<T>>>(g.mask_pixels.size);
  launch(carafe_normaliser_kernel<T>, one_thread_each(g.mask_pixels.size), device.stream(), g,
         logits, normalisers);
  return normalisers;
}

template <class T>
void run_forward(const Carafe& p, const CarafeForward& data, Device& device) {
  if (carafe_forward_tiled(p, data, device)) return;
  const Reassembly<int64_t> g(p);
  const T* masks = static_cast<const T*>(data.masks);
  launch(carafe_any_kernel<T>, one_thread_each(g.out.size), device.stream(), g,
         static_cast<const T*>(data.x), masks, find_normalisers(g, masks, device),
         static_cast<T*>(data.out));
}

template <class T>
void run_backward(const Carafe& p, const CarafeBackward& data, Device& device) {
  const Reassembly<int64_t> g(p);
  const T* masks = static_cast<const T*>(data.masks);
  const T* grad_out = static_cast<const T*>(data.grad_out);
  const bool masks_remain = data.grad_masks && !carafe_mask_gradient_tiled(p, data, device);
  if (!masks_remain && !data.grad_x) return;
  const auto* normalisers = find_normalisers(g, masks, device);
  if (masks_remain) {
    launch(carafe_any_mask_gradient_kernel<T>, one_thread_each(g.mask_pixels.size * kWarpSize),
           device.stream(), g, grad_out, static_cast<const T*>(data.x), masks, normalisers,
           static_cast<T*>(data.grad_masks));
  }
  if (data.grad_x && !carafe_input_gradient_tiled(p, data, normalisers, device)) {
    launch(carafe_any_input_gradient_kernel<T>, one_thread_each(g.in.size), device.stream(), g,
           grad_out, masks, normalisers, static_cast<T*>(data.grad_x));
  }
}

}  // namespace

int64_t plan_shared_tile(const Carafe& p, const void* tensor, int rows, int cols, int row_pitch,
                         int64_t packs, int lanes, SharedTile& tile) {
  const int pack_bytes = kCarafeChannels * static_cast<int>(bytes_of(p.dtype));
  const int per_wavefront = 128 / pack_bytes;
  const bool interleaved = p.layout == Layout::nhwc;
  tile.rows = rows;
  tile.cols = Divisor(cols);
  tile.row_pitch = row_pitch;
  // Adjacent threads that take different packs start in different banks.
  const int bank_step = per_wavefront / (lanes > 1 ? lanes : 8);
  tile.pack_pitch = static_cast<int>(round_up(rows * row_pitch, per_wavefront) + bank_step);
  const int budget = std::max(gpu::max_shared_bytes() * 7 / 16, kDefaultSharedBytes);
  const int fitting = budget / (tile.pack_pitch * pack_bytes);
  tile.packs =
      std::max(lanes, std::min(power_of_two(packs, 1, 16), power_of_two(fitting + 1, 2, 32) / 2));
  tile.fetch_lanes = Divisor(interleaved ? std::min(tile.packs, lanes > 1 ? lanes : 4) : 1);
  tile.packed = has_packed_channels(p, tensor);
  return int64_t{tile.packs} * tile.pack_pitch * pack_bytes;
}

TileShape best_tile(int64_t height, int64_t width, int units, int col_step, int halo,
                    double halo_cost, Layout layout) {
  // Each row of a planar tile also starts and ends in the middle of a sector.
  const int margin = layout == Layout::nchw ? 8 : 0;
  TileShape best{};
  double least = INFINITY;
  for (int rows = 1; rows <= std::min<int64_t>(units / col_step, height); ++rows) {
    const int cols = col_step * even_piece(ceil_div(width, col_step), units / rows / col_step);
    const double cost = ceil_div(height, rows) * ceil_div(width, cols) *
                        (units + halo_cost * (rows + halo) * (cols + halo + margin));
    if (cost < least) least = cost, best = {rows, cols};
  }
  return best;
}

int channel_splits(int64_t tiles, int64_t packs, int lanes) {
  constexpr int kFewestSteps = 8;  // with fewer, loading the masks outweighs using them
  return static_cast<int>(std::max<int64_t>(
      1, std::min(2 * gpu::multiprocessors() / tiles, packs / (kFewestSteps * lanes))));
}

}  // namespace mbaops::cuda

namespace mbaops {

void carafe_forward(const Carafe& problem, const CarafeForward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_forward<T>(problem, data, device); });
}

void carafe_backward(const Carafe& problem, const CarafeBackward& data, Device& device) {
  cuda::visit_dtype(problem.dtype,
                    [&]<class T>(T) { cuda::run_backward<T>(problem, data, device); });
}

}  // namespace mbaops
