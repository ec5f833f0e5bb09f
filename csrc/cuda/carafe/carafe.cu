// CARAFE: the choice of kernel, the planning of tiles, and the plain kernels for any problem.
//   out[n,c,Y,X] = sum_ij masks[n, g*k*k + i*k + j, Y, X] * x[n, c, Y/s + i - r, X/s + j - r]
//
// In the plain kernels a thread computes one element of the output or of grad_x, and a warp the
// mask gradients of one output pixel. The L1 cache serves repeated loads, which limit the speed.
#include <algorithm>

#include "cuda/carafe/carafe.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 256;

// The masks of one group at one output pixel.
template <class T>
struct PixelMasks {
  __device__ __forceinline__ PixelMasks(const CarafeShapes<int64_t>& g, const T* masks,
                                        const Softmax<Acc<T>>* softmaxes, int64_t image, int group,
                                        int row, int col)
      : first(masks + g.mask_offset(image, group, row, col)),
        stride(g.tap_stride),
        from_logits(g.from_logits),
        softmax(load(softmaxes + (from_logits ? g.mask_pixels.offset(image, group, row, col) : 0),
                     from_logits)) {}

  __device__ __forceinline__ Acc<T> operator[](int tap) const {
    const Acc<T> value = upcast(load(first + tap * stride));
    return from_logits ? softmax(value) : value;
  }

  const T* first;
  int64_t stride;
  bool from_logits;
  Softmax<Acc<T>> softmax;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_softmax_kernel(const CarafeShapes<int64_t> g, const T* logits, Softmax<Acc<T>>* out) {
  const int64_t index = global_thread();
  if (index >= g.mask_pixels.size) return;
  const Position at = g.mask_pixels.position(index);
  logits += g.mask_offset(at.image, at.channel, at.row, at.col);
  Acc<T> largest = -INFINITY, sum = 0;
#pragma unroll 5
  for (int tap = 0; tap < g.taps; ++tap) {
    largest = max(largest, upcast(load(logits + tap * g.tap_stride)));
  }
#pragma unroll 5
  for (int tap = 0; tap < g.taps; ++tap) {
    sum += fast_exp(upcast(load(logits + tap * g.tap_stride)) - largest);
  }
  store(out + index, Softmax<Acc<T>>{largest, 1 / sum});
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_plain_kernel(const CarafeShapes<int64_t> g, const T* x, const T* all_masks,
                        const Softmax<Acc<T>>* softmaxes, T* out) {
  const int64_t index = global_thread();
  if (index >= g.out.size) return;
  const Position at = g.out.position(index);
  const PixelMasks<T> masks(g, all_masks, softmaxes, at.image,
                            g.group_channels.quotient(at.channel), at.row, at.col);
  const int top = g.scale.quotient(at.row) - g.window / 2;
  const int left = g.scale.quotient(at.col) - g.window / 2;
  x += g.in.offset(at.image, at.channel, top, left);
  Acc<T> sum = 0;
#pragma unroll 2
  for (int tap = 0; tap < g.taps; ++tap) {
    int i = tap;
    const int j = g.window.peel(i);
    sum += masks[tap] * upcast(load(x + g.in.offset(0, i, j), g.in.contains(top + i, left + j)));
  }
  store(out + index, downcast<T>(sum));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_plain_input_gradient_kernel(const CarafeShapes<int64_t> g, const T* grad_out,
                                       const T* all_masks, const Softmax<Acc<T>>* softmaxes,
                                       T* grad_x) {
  const int64_t index = global_thread();
  if (index >= g.in.size) return;
  const Position at = g.in.position(index);
  const int group = g.group_channels.quotient(at.channel);
  Acc<T> sum = 0;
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
      sum += PixelMasks<T>(g, all_masks, softmaxes, at.image, group, row, col)[tap] *
             upcast(load(grad_out + g.out.offset(at.image, at.channel, row, col)));
    }
  }
  store(grad_x + index, downcast<T>(sum));
}

// Each lane takes a tap. The softmax's gradient needs the weighted mean of the masks' gradients, so
// for more than 32 taps those are computed twice.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    carafe_plain_mask_gradient_kernel(const CarafeShapes<int64_t> g, const T* grad_out, const T* x,
                                      const T* all_masks, const Softmax<Acc<T>>* softmaxes,
                                      T* grad_masks) {
  const int64_t index = global_thread() / kWarpSize;
  if (index >= g.mask_pixels.size) return;
  const Position at = g.mask_pixels.position(index);
  const int lane = threadIdx.x % kWarpSize, first_channel = at.channel * g.group_channels;
  const PixelMasks<T> masks(g, all_masks, softmaxes, at.image, at.channel, at.row, at.col);
  grad_out += g.out.offset(at.image, first_channel, at.row, at.col);
  auto mask_gradient = [&](int tap) {
    const int col = g.scale.quotient(at.col) + g.window.peel(tap) - g.window / 2;
    const int row = g.scale.quotient(at.row) + tap - g.window / 2;
    const T* source = x + g.in.offset(at.image, first_channel, row, col);
    Acc<T> sum = 0;
#pragma unroll 4
    for (int channel = 0; channel < g.group_channels; ++channel) {
      sum += upcast(load(grad_out + channel * g.out.channel_stride)) *
             upcast(load(source + channel * g.in.channel_stride, g.in.contains(row, col)));
    }
    return sum;
  };

  Acc<T> gradient = 0, mean = 0;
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
          downcast<T>(g.from_logits ? masks[tap] * (gradient - mean) : gradient));
  }
}

// Launches a plain kernel with one thread for each of `count` items.
template <class Kernel, class... Arguments>
void launch_plain(Kernel kernel, int64_t count, Device& device, const Arguments&... arguments) {
  launch(kernel, Grid::covering(count, kThreads), device.stream(), arguments...);
}

// Returns null unless the masks are logits.
template <class T>
const void* find_softmaxes(const CarafeShapes<int64_t>& g, const void* logits, Device& device) {
  if (!g.from_logits) return nullptr;
  auto* softmaxes = device.scratch_array<Softmax<Acc<T>>>(g.mask_pixels.size);
  launch_plain(carafe_softmax_kernel<T>, g.mask_pixels.size, device, g, logits, softmaxes);
  return softmaxes;
}

}  // namespace

void CarafeTiling::plan_tiles(const Carafe& p, int64_t height, int64_t width, int threads,
                              int col_step, int halo, double halo_cost, int margin, int widest) {
  const int units = threads / lanes;
  double least = INFINITY;
  for (int down = 1; down <= std::min<int64_t>(units / col_step, height); ++down) {
    const int64_t across =
        even_split(width, std::min(units / down, widest) / col_step * col_step, col_step);
    const double cost = ceil_div(height, down) * ceil_div(width, across) *
                        (units + halo_cost * (down + halo) * (across + halo + margin));
    if (cost < least) least = cost, rows = Split(height, down), cols = Split(width, across);
  }
  groups = Divisor(p.groups);
  tiles = p.batch * p.groups * rows.count * cols.count;
}

}  // namespace mbaops::cuda

void mbaops::carafe_forward(const Carafe& p, const CarafeForward& data, Device& device) {
  using namespace cuda;
  if (carafe_forward_tiled(p, data, device)) return;
  const CarafeShapes<int64_t> g(p);
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch_plain(carafe_plain_kernel<T>, g.out.size, device, g, data.x, data.masks,
                 find_softmaxes<T>(g, data.masks, device), data.out);
  });
}

void mbaops::carafe_backward(const Carafe& p, const CarafeBackward& data, Device& device) {
  using namespace cuda;
  if (!data.grad_masks && !data.grad_x) return;
  const CarafeShapes<int64_t> g(p);
  visit_dtype(p.dtype, [&]<class T>(T) {
    const void* softmaxes = find_softmaxes<T>(g, data.masks, device);
    if (carafe_backward_tiled(p, data, softmaxes, device)) return;
    if (data.grad_masks) {
      launch_plain(carafe_plain_mask_gradient_kernel<T>, g.mask_pixels.size * kWarpSize, device, g,
                   data.grad_out, data.x, data.masks, softmaxes, data.grad_masks);
    }
    if (data.grad_x) {
      launch_plain(carafe_plain_input_gradient_kernel<T>, g.in.size, device, g, data.grad_out,
                   data.masks, softmaxes, data.grad_x);
    }
  });
}
