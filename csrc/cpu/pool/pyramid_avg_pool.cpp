// Average pooling of an NHWC map with several windows, and its gradient. Each cell of a grid is the
// mean of its window's pixels.
//
// A task owns a slice of an image's channels, and walks its pixels once with one row of cells of
// each grid in the cache. The map is read or written once for all grids, so memory bandwidth is the
// limit.
#include "core/pyramid_avg_pool.h"

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {
namespace {

constexpr int64_t kLeastTaskChannels = 16, kMostTaskChannels = 256;

// Calls pixel(offset in the map, channels, cells, the offset in `cells` of its cell in each grid)
// for each pixel, in row order. Each cell of a row is passed to open(grid, offset in the grid,
// channels, cell, 1 / its area) before the row's first pixel, and to close(...) after its last.
template <class A, class Open, class Pixel, class Close>
void walk(const PyramidAvgPool& p, Device& device, const Open& open, const Pixel& pixel,
          const Close& close) {
  const int64_t even =
      p.batch * p.channels / device.threads() / kLeastTaskChannels * kLeastTaskChannels;
  const int64_t task_channels = std::clamp(even, kLeastTaskChannels, kMostTaskChannels);
  const int64_t grids = std::ssize(p.windows), slices = ceil_div(p.channels, task_channels);
  std::vector<int64_t> starts{0}, cell_of(p.width * grids);
  for (int64_t i = 0; i < grids; ++i) {
    for (int64_t x = 0; x < p.width; ++x) {
      cell_of[x * grids + i] = starts[i] + x / p.windows[i] * task_channels;
    }
    starts.push_back(starts[i] + ceil_div(p.width, p.windows[i]) * task_channels);
  }
  const auto run = [&](int64_t image, int64_t first, A* cells) {
    const int64_t count = std::min(task_channels, p.channels - first);
    const auto for_cells = [&](int64_t i, int64_t y, const auto& f) {
      const int64_t window = p.windows[i], row = y / window, columns = ceil_div(p.width, window);
      const int64_t rows = std::min(window, p.height - row * window);
      const int64_t start = (image * ceil_div(p.height, window) + row) * columns;
      for (int64_t j = 0; j < columns; ++j) {
        const A share = A(1) / static_cast<A>(rows * std::min(window, p.width - j * window));
        f(i, (start + j) * p.channels + first, count, cells + starts[i] + j * task_channels, share);
      }
    };
    for (int64_t y = 0; y < p.height; ++y) {
      for (int64_t i = 0; i < grids; ++i) {
        if (y % p.windows[i] == 0) for_cells(i, y, open);
      }
      int64_t offset = (image * p.height + y) * p.width * p.channels + first;
      for (int64_t x = 0; x < p.width; ++x, offset += p.channels) {
        pixel(offset, count, cells, &cell_of[x * grids]);
      }
      for (int64_t i = 0; i < grids; ++i) {
        if ((y + 1) % p.windows[i] == 0 || y + 1 == p.height) for_cells(i, y, close);
      }
    }
  };
  parallel(device, p.batch * slices, p.batch * p.height * p.width * p.channels,
           starts.back() * sizeof(A), [&](int64_t begin, int64_t end, void* space) {
             for (int64_t task = begin; task < end; ++task) {
               run(task / slices, task % slices * task_channels, static_cast<A*>(space));
             }
           });
}

template <class T>
void forward(const PyramidAvgPool& p, const T* x, const std::vector<void*>& grids, Device& device) {
  using A = Acc<T>;
  const int64_t count = std::ssize(grids), ahead = 2 * p.channels;
  walk<A>(
      p, device,
      [](int64_t, int64_t, int64_t n, A* cell, A) {
        std::fill_n(cell, round_up(n, kLanes<T>), A{});
      },
      [=](int64_t offset, int64_t n, A* cells, const int64_t* own) {
        const T* from = x + offset;
        for (int64_t i = 0; i < count; ++i) {
          A* cell = cells + own[i];
          for (int64_t c = 0; c < n; c += kLanes<T>) {
            if (i == 0) __builtin_prefetch(from + ahead + c);
            store(cell + c, load(cell + c) + load(from + c, n - c));
          }
        }
      },
      [&](int64_t i, int64_t offset, int64_t n, A* cell, A share) {
        T* to = static_cast<T*>(grids[i]) + offset;
        for (int64_t c = 0; c < n; c += kLanes<T>) store(to + c, load(cell + c) * share, n - c);
      });
}

template <class T>
void backward(const PyramidAvgPool& p, const std::vector<const void*>& grads, T* grad_x,
              Device& device) {
  using A = Acc<T>;
  const int64_t count = std::ssize(grads);
  walk<A>(
      p, device,
      [&](int64_t i, int64_t offset, int64_t n, A* cell, A share) {
        const T* from = static_cast<const T*>(grads[i]) + offset;
        for (int64_t c = 0; c < n; c += kLanes<T>) store(cell + c, load(from + c, n - c) * share);
      },
      [=](int64_t offset, int64_t n, A* cells, const int64_t* own) {
        for (int64_t c = 0; c < n; c += kLanes<T>) {
          Vec<A> total{};
          for (int64_t i = 0; i < count; ++i) total += load(cells + own[i] + c);
          store(grad_x + offset + c, total, n - c);
        }
      },
      [](int64_t, int64_t, int64_t, A*, A) {});
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::pyramid_avg_pool_forward(const PyramidAvgPool& problem, const void* x,
                                      const std::vector<void*>& grids, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) {
    cpu::forward(problem, static_cast<const T*>(x), grids, device);
  });
}

void mbaops::pyramid_avg_pool_backward(const PyramidAvgPool& problem,
                                       const std::vector<const void*>& grad_grids, void* grad_x,
                                       Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) {
    cpu::backward(problem, grad_grids, static_cast<T*>(grad_x), device);
  });
}
