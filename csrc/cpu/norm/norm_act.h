// What the two passes of norm_act do to a strip of values:
//   out = act((x - mean) * weight / sqrt(variance + eps) + bias + residual).
// With g the gradient before the activation and d = x - mean, batch statistics give
//   grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)).
// A pass sums a channel's strips with `reduce`, takes the totals in `finish`, and writes with
// `map`.
#pragma once

#include <algorithm>
#include <array>

#include "core/norm_act.h"
#include "cpu/common/activation.h"
#include "cpu/common/streaming.h"
#include "cpu/norm/coefficients.h"

namespace mbaops::cpu::norm {

// How far ahead of a planar store its line is asked for.
constexpr int64_t kStoreLead = 512;

// Values that share a vector of coefficients: `rows` runs of `length`. In NCHW they belong to one
// channel, and in channels_last each run is one vector of channels.
struct Strip {
  int64_t start, out_start, rows, stride, out_stride, length;
};

// How each layout reads a per-channel array, stores a vector, and calls f(offset in x, offset in
// out, lanes).
struct Planar {
  template <class A>
  static MBAOPS_INLINE Vec<A> at(const std::vector<A>& values, int64_t c) {
    return splat(values[c]);
  }
  template <class T>
  static MBAOPS_INLINE void put(T* target, Vec<Acc<T>> value, int lanes, bool streams) {
    if (kStreams<T> && streams) return stream(target, value);
    __builtin_prefetch(target + kStoreLead, 1);
    store(target, value, lanes);
  }
  template <int Lanes, class F>
  static MBAOPS_INLINE void for_each(Strip strip, const F& f) {
    for (int64_t row = 0; row < strip.rows; ++row) {
      const int64_t in = strip.start + row * strip.stride;
      const int64_t out = strip.out_start + row * strip.out_stride;
      int64_t i = 0;
      for (; i + Lanes <= strip.length; i += Lanes) f(in + i, out + i, Lanes);
      if (i < strip.length) f(in + i, out + i, static_cast<int>(strip.length - i));
    }
  }
};

struct Interleaved {
  template <class A>
  static MBAOPS_INLINE Vec<A> at(const std::vector<A>& values, int64_t c) {
    return load(values.data() + c);
  }
  template <class T>
  static MBAOPS_INLINE void put(T* target, Vec<Acc<T>> value, int lanes, bool) {
    store(target, value, lanes);
  }
  template <int Lanes, class F>
  static MBAOPS_INLINE void for_each(Strip strip, const F& f) {
    for (int64_t row = 0; row < strip.rows; ++row) {
      f(strip.start + row * strip.stride, strip.out_start + row * strip.out_stride,
        static_cast<int>(strip.length));
    }
  }
};

// Calls f(activation). For PReLU in NCHW, the ESPNets' case, f is compiled without the choice.
template <class Order, class F>
MBAOPS_INLINE void with_known(Activation activation, const F& f) {
  std::is_same_v<Order, Planar>&& activation == Activation::prelu ? f(Activation::prelu)
                                                                  : f(activation);
}

// Both passes, with the op before or after them, touch three maps of the output's size.
template <class T>
bool streams_to(const NormAct& p, void* target) {
  const int64_t bytes = p.batch * p.out_channels * p.pixels * bytes_of(p.dtype);
  return should_stream(3 * bytes, static_cast<T*>(target), p.pixels);
}

constexpr int kSums = 3;
using Totals = std::array<double, kSums>;

// What the forward pass does to a strip, and to a channel's totals.
template <class T>
struct Forward {
  using A = Acc<T>;
  using V = Vec<A>;

  Forward(const NormAct& problem, const NormActForward& data)
      : p(problem),
        data(data),
        x(static_cast<const T*>(data.x)),
        coefficients(given(problem, data.transform), problem.channels),
        reduces(problem.batch_statistics),
        streamed(streams_to<T>(problem, data.out)) {
    if (reduces) estimate_means();
  }

  static Epilogue given(const NormAct& problem, Epilogue transform) {
    if (problem.batch_statistics) transform.mean = transform.variance = {};
    return transform;
  }

  // Squares are summed about a rough mean, so that a large mean cancels no digits of the variance.
  void estimate_means() {
    constexpr int L = kLanes<T>;
    A* means = coefficients.mean.data();
    if (p.layout == Layout::nchw) {
      const int64_t count = std::min<int64_t>(p.pixels, 32), first = (p.pixels - count) / 2;
      for (int64_t c = 0; c < p.channels; ++c) {
        V total{};
        for (int64_t i = 0; i < count; i += L)
          total += load(x + c * p.pixels + first + i, count - i);
        means[c] = sum(total) / count;
      }
      return;
    }
    const int64_t pixels = p.batch * p.pixels, count = std::min<int64_t>(pixels, 7);
    for (int64_t c = 0; c < p.channels; c += L) {
      V total{};
      for (int64_t i = 0; i < count; ++i) {
        total += load(x + (2 * i + 1) * pixels / (2 * count) * p.channels + c, p.channels - c);
      }
      store(means + c, total / static_cast<A>(count));
    }
  }

  template <class Order>
  MBAOPS_INLINE std::array<V, kSums> reduce(const Strip& strip, int64_t c) const {
    const V mean = Order::at(coefficients.mean, c);
    V total{}, squares{}, other_squares{};
    Order::template for_each<kLanes<T>>(strip, [&](int64_t in, int64_t, int n) MBAOPS_LAMBDA {
      V deviation = load(x + in, n) - mean;
      if (n < kLanes<T>) deviation = keep_first(deviation, n);
      total += deviation;
      // Two sums take turns, to hide the latency of the FMA.
      squares = std::exchange(other_squares, squares + deviation * deviation);
    });
    return {total, squares + other_squares, V{}};
  }

  void finish(int64_t c, const Totals& totals) {
    const double count = static_cast<double>(p.batch * p.pixels), offset = totals[0] / count;
    const A mean = static_cast<A>(coefficients.mean[c] + offset);
    const A variance = static_cast<A>(std::max(totals[1] / count - offset * offset, 0.0));
    static_cast<A*>(data.batch_mean)[c] = mean;
    static_cast<A*>(data.batch_variance)[c] = variance;
    coefficients.normalise(c, mean, variance);
  }

  template <class Order>
  MBAOPS_INLINE void map(const Strip& strip, int64_t c) const {
    const V mean = Order::at(coefficients.mean, c), scale = Order::at(coefficients.scale, c);
    const V bias = Order::at(coefficients.bias, c), slope = Order::at(coefficients.slope, c);
    const T *source = x, *residual = static_cast<const T*>(data.residual);
    T* target = static_cast<T*>(data.out);
    const bool streams = streamed;
    with_known<Order>(data.transform.activation, [&](Activation activation) MBAOPS_LAMBDA {
      Order::template for_each<kLanes<T>>(strip, [&](int64_t in, int64_t out, int n) MBAOPS_LAMBDA {
        V y = (load(source + in, n) - mean) * scale + bias;
        if (residual) y += load(residual + in, n);
        Order::put(target + out, activate(activation, y, slope), n, streams);
      });
    });
  }

  const NormAct& p;
  const NormActForward& data;
  const T* x;
  Coefficients<A> coefficients;
  bool reduces, streamed;
};

template <class T>
struct Backward {
  using A = Acc<T>;
  using V = Vec<A>;

  Backward(const NormAct& problem, const NormActBackward& data)
      : p(problem),
        data(data),
        coefficients(data.transform, problem.channels),
        mean_grad(problem.channels + kLanes<T>),
        projection(mean_grad),
        reduces(problem.batch_statistics || data.grad_weight),
        streamed(data.grad_x != data.grad_out && streams_to<T>(problem, data.grad_x)) {}

  // Calls f(offset in x, lanes, x - mean, the activation's input, and the gradients after and
  // before it).
  template <class Order, class F>
  MBAOPS_INLINE void for_each(const Strip& strip, int64_t c, const F& f) const {
    const V mean = Order::at(coefficients.mean, c), scale = Order::at(coefficients.scale, c);
    const V bias = Order::at(coefficients.bias, c), slope = Order::at(coefficients.slope, c);
    const T *x = static_cast<const T*>(data.x), *residual = static_cast<const T*>(data.residual);
    const T* grad_out = static_cast<const T*>(data.grad_out);
    with_known<Order>(data.transform.activation, [&](Activation activation) MBAOPS_LAMBDA {
      Order::template for_each<kLanes<T>>(strip, [&](int64_t in, int64_t out, int n) MBAOPS_LAMBDA {
        const V deviation = load(x + in, n) - mean, after = load(grad_out + out, n);
        V y = deviation * scale + bias;
        if (residual) y += load(residual + in, n);
        f(in, n, deviation, y, after, activate_backward(activation, y, after, slope));
      });
    });
  }

  template <class Order>
  MBAOPS_INLINE std::array<V, kSums> reduce(const Strip& strip, int64_t c) const {
    V total{}, moment{}, slope{};
    for_each<Order>(strip, c, [&](int64_t, int, V deviation, V y, V after, V before) MBAOPS_LAMBDA {
      total += before;
      moment += before * deviation;
      slope += min(V{}, y) * after;
    });
    return {total, moment, slope};
  }

  void finish(int64_t c, const Totals& totals) {
    const double inverse = coefficients.inverse_deviation[c];
    if (data.grad_weight) {
      static_cast<A*>(data.grad_bias)[c] = static_cast<A>(totals[0]);
      static_cast<A*>(data.grad_weight)[c] = static_cast<A>(totals[1] * inverse);
      static_cast<A*>(data.grad_slope)[c] =
          data.transform.slope.data ? static_cast<A>(totals[2]) : 0;
    }
    const double count = static_cast<double>(p.batch * p.pixels);
    mean_grad[c] = static_cast<A>(totals[0] / count);
    projection[c] = static_cast<A>(totals[1] / count * inverse * inverse);
  }

  template <class Order>
  MBAOPS_INLINE void map(const Strip& strip, int64_t c) const {
    const V scale = Order::at(coefficients.scale, c);
    const V offset = Order::at(mean_grad, c), along = Order::at(projection, c);
    T *grad_x = static_cast<T*>(data.grad_x), *grad_residual = static_cast<T*>(data.grad_residual);
    const bool centred = p.batch_statistics, streams = streamed;
    for_each<Order>(strip, c, [&](int64_t in, int n, V deviation, V, V, V before) MBAOPS_LAMBDA {
      if (grad_residual) store(grad_residual + in, before, n);
      Order::put(grad_x + in, (centred ? before - offset - deviation * along : before) * scale, n,
                 streams);
    });
  }

  const NormAct& p;
  const NormActBackward& data;
  Coefficients<A> coefficients;
  std::vector<A> mean_grad, projection;
  bool reduces, streamed;
};

}  // namespace mbaops::cpu::norm
