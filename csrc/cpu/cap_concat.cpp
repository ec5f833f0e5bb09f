// out = cat(scale[i] * branch[i]); grad_branch[i] = scale[i] * grad_out's slice, and
// grad_weights = softmax's backward of dot[i] = <grad_out's slice, branch[i]>.
//
// A task owns a run of output elements, in memory order. Both passes are bound by memory bandwidth.
#include "core/cap_concat.h"

#include <numeric>

#include "cpu/parallel.h"
#include "cpu/streaming.h"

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
  explicit Runs(const CapConcat& p)
      : widths(p.widths),
        width(std::accumulate(widths.begin(), widths.end(), int64_t{0})),
        elements(p.rows * width),
        narrow(width > 0 && width < 64 * std::ssize(widths)),
        length(narrow ? ceil_div(kTaskElements / 8, width) * width : kTaskElements),
        tasks(ceil_div(elements, length)) {}

  // Calls f(branch, offset in the branch, offset in the output, length, rows) on each piece of a
  // task.
  template <class F>
  void for_each(int64_t task, const F& f) const {
    const int64_t begin = task * length, end = std::min(begin + length, elements);
    if (narrow) {  // whole rows, a branch at a time, to keep the bookkeeping out of the short
                   // pieces
      for (int64_t i = 0, start = begin; i < std::ssize(widths); start += widths[i++]) {
        f(i, begin / width * widths[i], start, widths[i], (end - begin) / width);
      }
      return;
    }
    for (int64_t row = begin / width, start = row * width; start < end; ++row) {
      for (size_t i = 0; i < widths.size(); start += widths[i++]) {
        const int64_t from = std::max(start, begin), to = std::min(start + widths[i], end);
        if (from < to) f(i, row * widths[i] + from - start, from, to - from, 1);
      }
    }
  }

  const std::vector<int64_t>& widths;
  int64_t width, elements;
  bool narrow;
  int64_t length, tasks;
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
  const Runs runs(p);
  const bool streamed = 2 * runs.elements * bytes_of(p.dtype) > kCachedBytes;
  parallel(device, runs.tasks, runs.elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      runs.for_each(task, [&](size_t i, int64_t from, int64_t to, int64_t n, int64_t rows) {
        const T* branch = static_cast<const T*>(data.branches[i]) + from;
        T* out = static_cast<T*>(data.out) + to;
        const Acc<T> scale = scales[i];
        // Partial vectors that overlap in memory wait for one another.
        for (; sizeof(T) > 2 && n <= 4 && rows > 0; --rows, branch += n, out += runs.width) {
          for (int64_t k = 0; k < n; ++k) store_scalar(out + k, load_scalar(branch + k) * scale);
        }
        for (const int64_t width = runs.width; rows > 0; --rows, branch += n, out += width) {
          write(out, n, streamed, [&](int64_t k, int64_t count) MBAOPS_LAMBDA {
            return load(branch + k, count) * scale;
          });
        }
      });
    }
    end_streaming();
  });
}

template <class T>
void backward(const CapConcat& p, const CapConcatBackward& data, Device& device) {
  using A = Acc<T>;
  const size_t count = p.widths.size();
  const auto scales = scales_of(static_cast<const A*>(data.weights), count);
  const Runs runs(p);
  const bool streamed = 3 * runs.elements * bytes_of(p.dtype) > kCachedBytes;
  std::vector<double> partial(runs.tasks * count);
  parallel(device, runs.tasks, runs.elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      runs.for_each(task, [&](size_t i, int64_t from, int64_t to, int64_t n, int64_t rows) {
        const T* branch = static_cast<const T*>(data.branches[i]) + from;
        const T* grad = static_cast<const T*>(data.grad_out) + to;
        T* grad_branch = static_cast<T*>(data.grad_branches[i]) + from;
        const A scale = scales[i];
        Vec<A> dot{};
        for (const int64_t width = runs.width; rows > 0;
             --rows, branch += n, grad_branch += n, grad += width) {
          write(grad_branch, n, streamed, [&](int64_t k, int64_t count) MBAOPS_LAMBDA {
            const Vec<A> g = load(grad + k, count);
            dot += g * load(branch + k, count);
            return g * scale;
          });
        }
        partial[task * count + i] += sum(dot);
      });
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
