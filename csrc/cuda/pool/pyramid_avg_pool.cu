// Average pooling of an NHWC map with several windows, and its gradient, in one launch each. A cell
// is the mean of its window's pixels, and a pixel's gradient is the sum over the grids of its
// cell's gradient divided by that cell's area. cells.h says who owns which output.
#include "core/pyramid_avg_pool.h"

#include "cuda/common/ptx.h"
#include "cuda/pool/cells.h"

namespace mbaops::cuda {
namespace {

struct Windows {
  Windows() = default;
  Windows(int64_t size, int64_t window)
      : window(std::min(window, size)), size(size), cells(ceil_div(size, window)) {}

  int64_t longest() const { return window; }
  __device__ __forceinline__ int first(int cell) const { return cell * window; }
  __device__ __forceinline__ int length(int cell) const {
    return min(int(window), size - first(cell));
  }
  __device__ __forceinline__ int end(int cell) const { return first(cell) + length(cell); }
  template <class A>
  __device__ __forceinline__ A share(int cell, int) const {
    return fast_divide(A(1), A(length(cell)));
  }

  Divisor window;
  int size, cells;
};

// A thread writes this many packs of one pixel, `slots` apart, and so finds its cells only once.
constexpr int kPacks = 4;

template <class T>
__global__ void __launch_bounds__(kCellThreads, 2)
    pyramid_avg_pool_backward_kernel(const __grid_constant__ Pyramid<Windows> p,
                                     const Divisor slots, int64_t batch, T* grad_x) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>;
  int64_t image = global_thread();
  const int channel = slots.peel(image) * N, step = slots * N;
  T* target = grad_x + image * p.channels + channel;
  const int x = p.width.peel(image), y = p.height.peel(image);
  const int count = image < batch ? p.channels - channel : 0;
  Pack<Pack<A, N>, kPacks> sums{};
#pragma unroll 1
  for (int i = 0; i < p.count; ++i) {
    const auto& level = p.levels[i];
    const int row = level.down.window.quotient(y), col = level.across.window.quotient(x);
    const T* cell = static_cast<const T*>(level.data) + p.offset(level, image, row, col) + channel;
    const A share = fast_divide(A(1), A(level.down.length(row) * level.across.length(col)));
    const auto words = generate<kPacks>(
        [&](int j) { return load_words(cell + j * step, count - j * step, p.packed); });
#pragma unroll
    for (int j = 0; j < kPacks; ++j) sums[j] += unpack<T>(words[j]) * share;
  }
#pragma unroll
  for (int j = 0; j < kPacks; ++j) {
    store_run(target + j * step, count - j * step, p.packed, downcast<T>(sums[j]));
  }
}

template <class Pointer>
Pyramid<Windows> pyramid_of(const PyramidAvgPool& p, const void* map,
                            const std::vector<Pointer>& grids) {
  Pyramid<Windows> pyramid(p.dtype, map, p.channels, p.channels, p.height, p.width);
  for (size_t i = 0; i < grids.size(); ++i) {
    pyramid.add({p.height, p.windows[i]}, {p.width, p.windows[i]}, grids[i], 0);
  }
  return pyramid;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::pyramid_avg_pool_forward(const PyramidAvgPool& p, const void* x,
                                      const std::vector<void*>& grids, Device& device) {
  cuda::sum_cells(cuda::pyramid_of(p, x, grids), p.dtype, p.batch, x, device);
}

void mbaops::pyramid_avg_pool_backward(const PyramidAvgPool& p,
                                       const std::vector<const void*>& grad_grids, void* grad_x,
                                       Device& device) {
  using namespace cuda;
  const auto pyramid = pyramid_of(p, grad_x, grad_grids);
  const Divisor slots(ceil_div(pyramid.packs, kPacks));
  const auto grid = Grid::covering(p.batch * p.height * p.width * slots, kCellThreads);
  visit_dtype(p.dtype, [&]<class T>(T) {
    launch(pyramid_avg_pool_backward_kernel<T>, grid, device.stream(), pyramid, slots, p.batch,
           grad_x);
  });
}
