// The concatenation of core/cap_concat.h and its gradients:
//   grad_branch[i] = scale[i] * (slice i of grad_out)
//   grad_weights   = scale * (dot - mean(scale * dot)),  dot[i] = <slice i of grad_out, branch[i]>
//
// A task owns a run of output elements, in memory order. Memory bandwidth bounds both passes.
#include "core/cap_concat.h"

#include <numeric>

#include "cpu/common/partial_sums.h"
#include "cpu/common/streaming.h"

namespace mbaops::cpu {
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

int64_t elements_of(const CapConcat& p) {
  return p.rows * std::reduce(p.widths.begin(), p.widths.end());
}

// Calls piece(branch, offset in the branch, offset in the output, length) over a task's elements.
template <class Piece>
void for_each_piece(const CapConcat& p, int64_t task, const Piece& piece) {
  const int64_t elements = elements_of(p), width = elements / p.rows;
  const int64_t begin = task * kTaskElements, end = std::min(begin + kTaskElements, elements);
  for (int64_t row = begin / width, start = row * width; start < end; ++row) {
    for (size_t i = 0; i < p.widths.size(); start += p.widths[i++]) {
      const int64_t from = std::max(start, begin), to = std::min(start + p.widths[i], end);
      if (from < to) piece(i, row * p.widths[i] + from - start, from, to - from);
    }
  }
}

// Writes value(k, count) to out + k, a vector at a time, for k < n.
template <class T, class F>
MBAOPS_INLINE void write(T* out, int64_t n, bool streamed, const F& value) {
  constexpr int L = kLanes<T>;
  int64_t k = 0;
  if (kStreams<T> && streamed && n >= 16 * L) {
    k = -reinterpret_cast<uintptr_t>(out) % kCacheLineBytes / sizeof(T);
    if (k) store(out, value(0, k), k);
    for (; k + L <= n; k += L) stream(out + k, value(k, L));
  }
  for (; k < n; k += L) store(out + k, value(k, n - k), n - k);
}

template <class T>
void forward(const CapConcat& p, const CapConcatForward& data, Device& device) {
  const auto scales = scales_of(static_cast<const Acc<T>*>(data.weights), p.widths.size());
  const int64_t elements = elements_of(p), tasks = ceil_div(elements, kTaskElements);
  const bool streamed = 2 * elements * bytes_of(p.dtype) > last_level_budget();
  auto piece = [&](size_t i, int64_t from, int64_t to, int64_t n) {
    const T* branch = static_cast<const T*>(data.branches[i]) + from;
    const Acc<T> scale = scales[i];
    write(static_cast<T*>(data.out) + to, n, streamed,
          [&](int64_t k, int64_t count) MBAOPS_LAMBDA { return load(branch + k, count) * scale; });
  };
  parallel(device, tasks, elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) for_each_piece(p, task, piece);
    end_streaming();
  });
}

template <class T>
void backward(const CapConcat& p, const CapConcatBackward& data, Device& device) {
  using A = Acc<T>;
  const size_t count = p.widths.size();
  const auto scales = scales_of(static_cast<const A*>(data.weights), count);
  const int64_t elements = elements_of(p), tasks = ceil_div(elements, kTaskElements);
  const bool streamed = 3 * elements * bytes_of(p.dtype) > last_level_budget();
  std::vector<double> dots(std::max<int64_t>(tasks, 1) * count);
  auto piece = [&](int64_t task, size_t i, int64_t from, int64_t to, int64_t n) {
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
    dots[task * count + i] += sum(dot);
  };
  parallel(device, tasks, elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      for_each_piece(p, task, [&](auto... place) { piece(task, place...); });
    }
    end_streaming();
  });
  add_slices(device, dots.data(), tasks, count);
  const double mean = std::inner_product(scales.begin(), scales.end(), dots.begin(), 0.0) / count;
  for (size_t i = 0; i < count; ++i) {
    static_cast<A*>(data.grad_weights)[i] = scales[i] * (dots[i] - mean);
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::cap_concat_forward(const CapConcat& problem, const CapConcatForward& data,
                                Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::forward<T>(problem, data, device); });
}

void mbaops::cap_concat_backward(const CapConcat& problem, const CapConcatBackward& data,
                                 Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(problem, data, device); });
}
