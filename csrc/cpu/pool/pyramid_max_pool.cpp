// Several adaptive max poolings of (planes, H, W), and their gradient.
//
// A task owns a plane, which is read from DRAM once and from the cache for the other grids. For a
// band of rows, vectors find each column's largest value and its row; a scan of the columns then
// finishes the band's windows. The latency of compare and select limits it.
#include "core/pyramid_max_pool.h"

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {
namespace {

// This many vectors of columns are in flight, to hide that latency.
constexpr int kInFlight = 4;

template <class T>
void column_maxima(const T* band, int64_t rows, int64_t width, Acc<T>* values,
                   Element<Mask<Acc<T>>>* found_in) {
  using A = Acc<T>;
  constexpr int64_t L = kLanes<T>;
  for (int64_t x = 0; x < width; x += kInFlight * L) {
    Vec<A> best[kInFlight];
    Mask<A> best_row[kInFlight] = {}, row{};
    int64_t columns[kInFlight];
    MBAOPS_UNROLL
    for (int v = 0; v < kInFlight; ++v) {
      columns[v] = std::min(x + v * L, width);
      best[v] = splat(-std::numeric_limits<A>::infinity());
    }
    for (int64_t y = 0; y < rows; ++y, row += 1) {
      MBAOPS_UNROLL
      for (int v = 0; v < kInFlight; ++v) {
        const Vec<A> value = load(band + y * width + columns[v], width - columns[v]);
        // A NaN wins, and then loses only to another NaN.
        best_row[v] = value != value ? row : value > best[v] ? row : best_row[v];
        best[v] = value != value ? value : max(value, best[v]);
      }
    }
    MBAOPS_UNROLL
    for (int v = 0; v < kInFlight; ++v) {
      store(values + x + v * L, best[v]);
      std::memcpy(found_in + x + v * L, &best_row[v], sizeof row);
    }
  }
}

// Returns the column of [left, right) that has a NaN, or else the largest value. The earliest row
// wins a tie, and then the earliest column. A whole vector can be read at each column.
template <class A, class Row>
MBAOPS_INLINE int64_t best_column(const A* values, const Row* rows, Row left, Row right) {
  constexpr auto higher = [](Vec<A> a, Vec<A> b) MBAOPS_LAMBDA { return a != a ? a : max(a, b); };
  constexpr auto lower = [](Mask<A> a, Mask<A> b) MBAOPS_LAMBDA { return a < b ? a : b; };
  Vec<A> largest = splat(values[left]);
  for (Row x = left; x < right; x += kLanes<A>) {
    largest = lane_numbers<A>() < right - x ? higher(largest, load(values + x)) : largest;
  }
  largest = reduce_lanes(largest, higher);
  const Mask<A> none = Mask<A>{} + std::numeric_limits<Row>::max();
  Mask<A> best_row = none, best = none;
  for (Row x = left; x < right; x += kLanes<A>) {
    const Vec<A> value = load(values + x);
    Mask<A> row;
    std::memcpy(&row, rows + x, sizeof row);
    row = lane_numbers<A>() < right - x ? row : none;
    row = value != value ? row : value == largest ? row : none;
    best = row < best_row ? lane_numbers<A>() + x : best;
    best_row = lower(row, best_row);
  }
  return reduce_lanes(best_row == reduce_lanes(best_row, lower) ? best : none, lower)[0];
}

template <class T>
void forward(const PyramidMaxPool& p, const T* x, int64_t* indices, Device& device) {
  using A = Acc<T>;
  using Row = Element<Mask<A>>;
  const int64_t area = p.height * p.width, pitch = round_up(p.width, kInFlight * kLanes<T>);
  const int64_t work = p.planes * area * std::ssize(p.bins),
                bytes = (2 * pitch + kLanes<A>)*sizeof(A);
  parallel(device, p.planes, work, bytes, [&](int64_t begin, int64_t end, void* space) {
    A* values = static_cast<A*>(space);
    Row* rows = reinterpret_cast<Row*>(values + pitch);
    int64_t* index = indices + begin * p.cells;
    for (int64_t plane = begin; plane < end; ++plane) {
      for (size_t grid = 0; grid < p.bins.size(); ++grid) {
        const int64_t bins = p.bins[grid];
        T* out = static_cast<T*>(p.grids[grid]) + plane * bins * bins;
        for (int64_t i = 0; i < bins; ++i) {
          const int64_t top = i * p.height / bins, bottom = ceil_div((i + 1) * p.height, bins);
          column_maxima(x + plane * area + top * p.width, bottom - top, p.width, values, rows);
          for (int64_t j = 0; j < bins; ++j) {
            const int64_t left = j * p.width / bins, right = ceil_div((j + 1) * p.width, bins);
            const int64_t column = best_column<A, Row>(values, rows, left, right);
            *index = (top + rows[column]) * p.width + column;
            *out++ = x[plane * area + *index++];
          }
        }
      }
    }
  });
}

// Several windows may have the same maximum, so its gradient is summed in a plane of the
// accumulator type, of which only those entries are touched.
template <class T>
void backward(const PyramidMaxPool& p, const int64_t* indices, T* grad_x, Device& device) {
  const int64_t area = p.height * p.width, bytes = area * sizeof(Acc<T>);
  parallel(device, p.planes, p.planes * area, bytes, [&](int64_t begin, int64_t end, void* space) {
    Acc<T>* sums = static_cast<Acc<T>*>(space);
    for (int64_t plane = begin; plane < end; ++plane) {
      const auto for_each_window = [&](auto visit) {
        const int64_t* index = indices + plane * p.cells;
        for (size_t grid = 0; grid < p.bins.size(); ++grid) {
          const int64_t cells = p.bins[grid] * p.bins[grid];
          const T* grads = static_cast<const T*>(p.grids[grid]) + plane * cells;
          for (int64_t cell = 0; cell < cells; ++cell, ++index) {
            if (*index >= 0 && *index < area) visit(*index, grads + cell);
          }
        }
      };
      T* out = grad_x + plane * area;
      std::memset(static_cast<void*>(out), 0, area * sizeof(T));
      for_each_window([&](int64_t at, const T*) { sums[at] = 0; });
      for_each_window([&](int64_t at, const T* grad) { sums[at] += load_scalar(grad); });
      for_each_window([&](int64_t at, const T*) { store_scalar(out + at, sums[at]); });
    }
  });
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::pyramid_max_pool_forward(const PyramidMaxPool& problem, const void* x,
                                      int64_t* indices, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) {
    cpu::forward(problem, static_cast<const T*>(x), indices, device);
  });
}

void mbaops::pyramid_max_pool_backward(const PyramidMaxPool& problem, const int64_t* indices,
                                       void* grad_x, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) {
    cpu::backward(problem, indices, static_cast<T*>(grad_x), device);
  });
}
