// Bilinear resizing of several coarse grids into one NHWC map, and its gradient, in one launch
// each. Along each axis, a pixel lies at a position between two cells, and takes 1 - distance of
// each. cells.h says who owns which output.
#include "core/resize_concat.h"

#include "cuda/pool/cells.h"

namespace mbaops::cuda {
namespace {

struct Stretch {
  Stretch() = default;
  Stretch(int64_t size, int64_t cells)
      : size(size),
        cells(checked_int(cells)),
        narrow_scale(float(cells) / float(size)),
        wide_scale(double(cells) / double(size)) {}

  template <class A>
  __device__ __forceinline__ A position(int pixel) const {
    const A scale = sizeof(A) == 4 ? A(narrow_scale) : A(wide_scale);
    return fmin(fmax(scale * (pixel + A(0.5)) - A(0.5), A(0)), A(cells - 1));
  }

  int64_t longest() const { return ceil_div(2 * int64_t{size}, cells); }
  // These two are generous, and the pixels too many have no share.
  __device__ __forceinline__ int first(int cell) const {
    return max(static_cast<int>((cell - 0.5f) / narrow_scale) - 1, 0);
  }
  __device__ __forceinline__ int end(int cell) const {
    return min(static_cast<int>((cell + 1.5f) / narrow_scale) + 1, size);
  }
  template <class A>
  __device__ __forceinline__ A share(int cell, int pixel) const {
    return fmax(1 - fabs(position<A>(pixel) - cell), A(0));
  }

  int size, cells;
  float narrow_scale;
  double wide_scale;
};

template <class T>
__global__ void __launch_bounds__(kCellThreads, 2)
    resize_concat_kernel(const __grid_constant__ Pyramid<Stretch> p, const Divisor levels,
                         int64_t batch, T* out) {
  using A = Acc<T>;
  int64_t image = global_thread();
  const int channel = p.packs.peel(image) * kPackSize<T>;
  T* target = out + image * p.channels + channel;
  const auto& level = p.levels[levels.peel(image)];
  const A across = level.across.template position<A>(p.width.peel(image));
  const A down = level.down.template position<A>(p.height.peel(image));
  const int count = image < batch ? p.channels - channel : 0;
  const int top = static_cast<int>(down), left = static_cast<int>(across);
  const auto corners = generate<4>([&](int i) {
    const int row = min(top + i / 2, level.down.cells - 1);
    const int col = min(left + i % 2, level.across.cells - 1);
    const T* cell = static_cast<const T*>(level.data) + p.offset(level, image, row, col);
    return load_words(cell + channel, count, p.packed);
  });
  const auto blend = [](const auto& a, const auto& b, A share) {
    return a * (1 - share) + b * share;
  };
  const auto upper = blend(unpack<T>(corners[0]), unpack<T>(corners[1]), across - left);
  const auto lower = blend(unpack<T>(corners[2]), unpack<T>(corners[3]), across - left);
  store_run(target, count, p.packed, downcast<T>(blend(upper, lower, down - top)));
}

Pyramid<Stretch> pyramid_of(const ResizeConcat& p, const void* map) {
  Pyramid<Stretch> pyramid(p.dtype, map, p.channels, p.channels * std::ssize(p.grids), p.height,
                           p.width);
  for (const auto& [height, width, data] : p.grids) {
    pyramid.add({p.height, height}, {p.width, width}, data, pyramid.count * p.channels);
  }
  return pyramid;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::resize_concat_forward(const ResizeConcat& p, void* out, Device& device) {
  using namespace cuda;
  const auto pyramid = pyramid_of(p, out);
  const int64_t packs = p.batch * p.height * p.width * pyramid.count * pyramid.packs;
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(resize_concat_kernel<T>, Grid::covering(packs, kCellThreads), device.stream(), pyramid,
           Divisor(pyramid.count), p.batch, out);
  });
}

void mbaops::resize_concat_backward(const ResizeConcat& p, const void* grad_out, Device& device) {
  cuda::sum_cells(cuda::pyramid_of(p, grad_out), p.dtype, p.batch, grad_out, device);
}
