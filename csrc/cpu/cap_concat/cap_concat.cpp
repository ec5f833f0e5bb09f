// out = cat(scale[i] * branch[i]); grad_branch[i] = scale[i] * grad_out's slice, and
// grad_weights = softmax's backward of dot[i] = <grad_out's slice, branch[i]>.
//
// A task owns a run of output elements, in memory order. Both passes are bound by memory bandwidth.
#include "core/cap_concat.h"

#include <functional>
#include <numeric>

#include "cpu/common/parallel.h"
#include "cpu/common/streaming.h"

namespace mbaops {
namespace cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;

template <class A>
std::vector<A> scales_of(const A* weights, size_t n) {
  const A largest = *std::max_element(weights, weights + n);
  std::vector<A> scales(n);
  A total = 0;
  for (size_t i = 0; i < n; ++i) total += scales[i] = std::exp(weights[i] - largest);
  for (A& scale : scales) scale *= n / total;
  return scales;
}

struct Runs {
  Runs(const CapConcat& p, int lanes)
      : widths(p.widths),
        width(std::accumulate(widths.begin(), widths.end(), int64_t{0})),
        elements(p.rows * width),
        narrow(width > 0 && width < 64 * std::ssize(widths)),
        length(narrow ? ceil_div(kTaskElements / 4, width) * width : kTaskElements),
        tasks(ceil_div(elements, length)) {
    for (int64_t n : widths) guard = std::max(guard, n % lanes ? ceil_div(lanes, n) : 0);
  }

  // Partial vectors that overlap in memory wait for one another. So short pieces are moved in whole
  // vectors, whose excess the next piece overwrites: rows(first, last) gets the rows of a task for
  // which that excess stays within it. For the rest, calls piece(branch, offset in the branch,
  // offset in the output, length).
  template <class Rows, class Piece>
  void for_each(int64_t task, const Rows& rows, const Piece& piece) const {
    const int64_t begin = task * length, end = std::min(begin + length, elements);
    int64_t row = begin / width;
    if (const int64_t last = end / width - guard; narrow && row < last) {
      rows(row, last);
      row = last;
    }
    for (int64_t start = row * width; start < end; ++row) {
      for (size_t i = 0; i < widths.size(); start += widths[i++]) {
        const int64_t from = std::max(start, begin), to = std::min(start + widths[i], end);
        if (from < to) piece(i, row * widths[i] + from - start, from, to - from);
      }
    }
  }

  const std::vector<int64_t>& widths;
  int64_t width, elements;
  bool narrow;
  int64_t length, tasks, guard = 0;
};

// Writes value(k, count) to out + k, a vector at a time, for k < n.
template <class T, class F>
MBAOPS_INLINE void write(T* out, int64_t n, bool streamed, const F& value) {
  constexpr int L = kLanes<T>;
  int64_t k = 0;
  if (kStreams<T> && streamed && n >= 16 * L) {
    k = -reinterpret_cast<uintptr_t>(out) % 64 / sizeof(T);
    if (k) store(out, value(0, k), k);
    for (; k + L <= n; k += L) stream(out + k, value(k, L));
  }
  for (; k < n; k += L) store(out + k, value(k, n - k), n - k);
}

template <class T>
void forward(const CapConcat& p, const CapConcatForward& data, Device& device) {
  const auto scales = scales_of(static_cast<const Acc<T>*>(data.weights), p.widths.size());
  const Runs runs(p, kLanes<T>);
  const bool streamed = 2 * runs.elements * bytes_of(p.dtype) > last_level_budget();
  auto rows = [&](int64_t first, int64_t last) {
    T* out = static_cast<T*>(data.out) + first * runs.width;
    const int64_t *widths = p.widths.data(), count = std::ssize(p.widths);
    const auto [branches, factors] = std::pair{&data.branches[0], scales.data()};
    for (int64_t row = first; row < last; ++row) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t n = widths[i];
        const T* branch = static_cast<const T*>(branches[i]) + row * n;
        const Acc<T> scale = factors[i];
        for (int64_t k = 0; k < n; k += kLanes<T>) store(out + k, load(branch + k) * scale);
        out += n;
      }
    }
  };
  auto piece = [&](size_t i, int64_t from, int64_t to, int64_t n) {
    const T* branch = static_cast<const T*>(data.branches[i]) + from;
    const Acc<T> scale = scales[i];
    write(static_cast<T*>(data.out) + to, n, streamed,
          [&](int64_t k, int64_t count) MBAOPS_LAMBDA { return load(branch + k, count) * scale; });
  };
  parallel(device, runs.tasks, runs.elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) runs.for_each(task, rows, piece);
    end_streaming();
  });
}

template <class T>
void backward(const CapConcat& p, const CapConcatBackward& data, Device& device) {
  using A = Acc<T>;
  const size_t count = p.widths.size();
  const auto scales = scales_of(static_cast<const A*>(data.weights), count);
  const Runs runs(p, kLanes<T>);
  const bool streamed = 3 * runs.elements * bytes_of(p.dtype) > last_level_budget();
  std::vector<double> partial(runs.tasks * count);
  auto rows = [&](double* dots, int64_t first, int64_t last) {
    for (int64_t i = 0, start = first * runs.width; i < std::ssize(scales);
         start += p.widths[i++]) {
      const int64_t n = p.widths[i], width = runs.width;
      const T* branch = static_cast<const T*>(data.branches[i]) + first * n;
      const T* grad = static_cast<const T*>(data.grad_out) + start;
      T* grad_branch = static_cast<T*>(data.grad_branches[i]) + first * n;
      const A scale = scales[i];
      Vec<A> dot{};
      for (int64_t row = first; row < last; ++row, branch += n, grad_branch += n, grad += width) {
        for (int64_t k = 0; k < n; k += kLanes<T>) {
          const Vec<A> g = load(grad + k);
          dot += keep_first(g * load(branch + k), std::min<int64_t>(n - k, kLanes<T>));
          store(grad_branch + k, g * scale);
        }
      }
      dots[i] += sum(dot);
    }
  };
  auto piece = [&](double* dots, size_t i, int64_t from, int64_t to, int64_t n) {
    const T* branch = static_cast<const T*>(data.branches[i]) + from;
    const T* grad = static_cast<const T*>(data.grad_out) + to;
    const A scale = scales[i];
    Vec<A> dot{};
    write(static_cast<T*>(data.grad_branches[i]) + from, n, streamed,
          [&](int64_t k, int64_t count) MBAOPS_LAMBDA {
            const Vec<A> g = load(grad + k, count);
            dot += g * load(branch + k, count);
            return g * scale;
          });
    dots[i] += sum(dot);
  };
  parallel(device, runs.tasks, runs.elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      double* dots = &partial[task * count];
      runs.for_each(task, std::bind_front(rows, dots), std::bind_front(piece, dots));
    }
    end_streaming();
  });
  std::vector<double> dots(count);
  for (size_t k = 0; k < partial.size(); ++k) dots[k % count] += partial[k];
  const double mean = std::inner_product(dots.begin(), dots.end(), scales.begin(), 0.0) / count;
  for (size_t i = 0; i < count; ++i) {
    static_cast<A*>(data.grad_weights)[i] = scales[i] * (dots[i] - mean);
  }
}

}  // namespace
}  // namespace cpu

void cap_concat_forward(const CapConcat& problem, const CapConcatForward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::forward<T>(problem, data, device); });
}

void cap_concat_backward(const CapConcat& problem, const CapConcatBackward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(problem, data, device); });
}

}  // namespace mbaops
