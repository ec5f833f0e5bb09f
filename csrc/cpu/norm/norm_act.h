// What the two passes of norm_act do to a span of values. The forward pass is
//   out = act((x - mean) * scale + bias + residual),  scale = weight / sqrt(variance + eps).
// With g the gradient before the activation and d = x - mean, batch statistics give
//   grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)).
// For each channel, norm_act.cpp calls a pass's `start`, sums the spans with `reduce`, hands the
// totals to `finish`, and then calls `write` on the spans.
#pragma once

#include <algorithm>
#include <array>

#include "core/norm_act.h"
#include "cpu/common/epilogue.h"
#include "cpu/common/streaming.h"

namespace mbaops::cpu::norm {

// Values that share a vector of coefficients: `rows` runs of `length`. In NCHW they belong to one
// channel, and in NHWC each run is one vector of channels.
struct Span {
  int64_t start, out_start, rows, stride, out_stride, length;
};

// Each layout says how it reads coefficients, how it loads and stores a vector of a map whose rows
// lie `stride` apart, and how it calls f(offset in x, offset in out, lanes) on a span.
struct Nchw {
  template <class A>
  static MBAOPS_INLINE VectorEpilogue<A> at(const EpilogueView<A>& all, const Span&, int64_t c) {
    return all.broadcast(c);
  }
  template <class T>
  static MBAOPS_INLINE Vec<Acc<T>> get(const T* source, int64_t, int lanes) {
    return load(source, lanes);
  }
  template <class T>
  static MBAOPS_INLINE void put(T* target, int64_t, Vec<Acc<T>> value, int lanes, bool streams) {
    constexpr int64_t kValuesAhead = 512;
    if (kStreams<T> && streams) return stream(target, value);
    __builtin_prefetch(target + kValuesAhead, 1);
    store(target, value, lanes);
  }
  template <int Lanes, class F>
  static MBAOPS_INLINE void for_each(Span span, const F& f) {
    for (int64_t row = 0; row < span.rows; ++row) {
      const int64_t in = span.start + row * span.stride;
      const int64_t out = span.out_start + row * span.out_stride;
      int64_t i = 0;
      for (; i + Lanes <= span.length; i += Lanes) f(in + i, out + i, Lanes);
      if (i < span.length) f(in + i, out + i, static_cast<int>(span.length - i));
    }
  }
};

struct Nhwc {
  // The pixels of a span share one load of the coefficients. Their runs are too short for a
  // hardware prefetcher, so each access fetches its place in a later span.
  static constexpr int64_t kSpanPixels = 8;
  static MBAOPS_INLINE int64_t ahead(int64_t stride) { return kSpanPixels * stride + 512; }

  template <class A>
  static MBAOPS_INLINE VectorEpilogue<A> at(const EpilogueView<A>& all, const Span& span,
                                            int64_t c) {
    return all.lanes(c, span.length);
  }
  template <class T>
  static MBAOPS_INLINE Vec<Acc<T>> get(const T* source, int64_t stride, int lanes) {
    __builtin_prefetch(source + ahead(stride), 0, 2);
    return load(source, lanes);
  }
  template <class T>
  static MBAOPS_INLINE void put(T* target, int64_t stride, Vec<Acc<T>> value, int lanes, bool) {
    __builtin_prefetch(target + ahead(stride), 1, 2);
    store(target, value, lanes);
  }
  template <int Lanes, class F>
  static MBAOPS_INLINE void for_each(Span span, const F& f) {
    for (int64_t row = 0; row < span.rows; ++row) {
      f(span.start + row * span.stride, span.out_start + row * span.out_stride,
        static_cast<int>(span.length));
    }
  }
};

// Calls f(epilogue, offset in x, offset in out, lanes) on a span of channel c. Each activation has
// its own loop.
template <class Order, class A, class F>
MBAOPS_INLINE void for_each_vector(const EpilogueView<A>& all, const Span& span, int64_t c,
                                   const F& f) {
  VectorEpilogue<A> epilogue = Order::at(all, span, c);
  with_activation(all.activation, [&](Activation activation) MBAOPS_LAMBDA {
    epilogue.activation = activation;
    Order::template for_each<kLanes<A>>(
        span, [&](int64_t in, int64_t out, int n) MBAOPS_LAMBDA { f(epilogue, in, out, n); });
  });
}

// Either pass, together with the op before or after it, touches three maps of the output's size.
template <class T>
bool streams_to(const NormAct& p, void* target) {
  const int64_t bytes = p.batch * p.out_channels * p.pixels * bytes_of(p.dtype);
  return should_stream(3 * bytes, static_cast<T*>(target), p.pixels);
}

// `finish` returns false if the channel has to be summed again. The last attempt counts in any
// case.
constexpr int kTotals = 3, kAttempts = 2;
using ChannelSums = std::array<double, kTotals>;

// The variance is mean(d * d) - mean(d)^2 with d = x - centre, which takes one reading of x. The
// subtraction cancels digits unless the centre is within a few standard deviations of the mean. The
// first centre is the mean of a few pixels. Where the sums show that it was too far off, as with an
// outlier among those pixels, the channel is summed again about the mean that they give.
template <class T>
struct Forward {
  using A = Acc<T>;
  using V = Vec<A>;

  Forward(const NormAct& problem, const NormActForward& data)
      : p(problem),
        data(data),
        x(static_cast<const T*>(data.x)),
        reduces(p.batch_statistics),
        writes(data.out),
        streamed(streams_to<T>(p, data.out)),
        given(data.epilogue, p.channels),
        epilogue(given),
        means(static_cast<A*>(data.batch_mean)),
        scales(reduces ? p.channels : 0) {
    if (!reduces) return;
    epilogue.mean = means, epilogue.scale = scales.data();
    // Steps of the golden ratio spread the samples over the images, and over rows and columns.
    for (size_t i = 0; i < samples.size(); ++i) {
      const auto pixel =
          static_cast<int64_t>(std::fmod(0.5 + 0.618034 * i, 1) * p.batch * p.pixels);
      const int64_t within = p.layout == Layout::nchw ? pixel % p.pixels : 0;
      samples[i] = (pixel - within) * p.channels + within;
    }
  }

  // Sets the first centre of `count` channels from c on: one in NCHW, and up to a vector in NHWC.
  void start(int64_t c, int64_t count) {
    const T* channel = x + c * (p.layout == Layout::nchw ? p.pixels : 1);
    V total{};
    for (int64_t offset : samples) total += load(channel + offset, count);
    store(means + c, total / static_cast<A>(samples.size()), count);
  }

  template <class Order>
  MBAOPS_INLINE std::array<V, kTotals> reduce(const Span& span, int64_t c) const {
    const V centre = Order::at(EpilogueView<A>{.mean = means}, span, c).mean;
    V total{}, squares{}, other_squares{};
    Order::template for_each<kLanes<T>>(span, [&](int64_t in, int64_t, int n) MBAOPS_LAMBDA {
      V deviation = Order::get(x + in, span.stride, n) - centre;
      if (n < kLanes<T>) deviation = keep_first(deviation, n);
      total += deviation;
      // Two sums take turns, to hide the latency of the FMA.
      squares = std::exchange(other_squares, squares + deviation * deviation);
    });
    return {total, squares + other_squares, V{}};
  }

  bool finish(int64_t c, const ChannelSums& totals) {
    const double count = static_cast<double>(p.batch * p.pixels);
    const double offset = totals[0] / count, square = totals[1] / count;
    const A variance = static_cast<A>(std::max(square - offset * offset, 0.0));
    means[c] = static_cast<A>(means[c] + offset);
    static_cast<A*>(data.batch_variance)[c] = variance;
    scales[c] = (given.scale ? given.scale[c] : 1) *
                (1 / std::sqrt(variance + static_cast<A>(data.epilogue.eps)));
    // The sums count if they did not overflow, and the subtraction cancelled at most two bits.
    return std::isfinite(square) && 4 * variance >= square;
  }

  template <class Order>
  MBAOPS_INLINE void write(const Span& span, int64_t c) const {
    const T *source = x, *residual = static_cast<const T*>(data.residual);
    T* target = static_cast<T*>(data.out);
    const bool streams = streamed;
    for_each_vector<Order>(epilogue, span, c,
                           [&](const auto& own, int64_t in, int64_t out, int n) MBAOPS_LAMBDA {
                             V y = own.normalise(Order::get(source + in, span.stride, n));
                             if (residual) y += Order::get(residual + in, span.stride, n);
                             Order::put(target + out, span.out_stride, own.activate(y), n, streams);
                           });
  }

  const NormAct& p;
  const NormActForward& data;
  const T* x;
  const bool reduces, writes, streamed;
  const PreparedEpilogue<A> given;
  EpilogueView<A> epilogue;  // `given`, with the batch's statistics if there are any
  A* means;                  // each holds the channel's centre until `finish`
  std::vector<A> scales;
  std::array<int64_t, 7> samples;  // offsets in x of the pixels that give the first centre
};

template <class T>
struct Backward {
  using A = Acc<T>;
  using V = Vec<A>;

  Backward(const NormAct& problem, const NormActBackward& data)
      : p(problem),
        data(data),
        reduces(p.batch_statistics || data.grad_weight),
        streamed(data.grad_x != data.grad_out && streams_to<T>(p, data.grad_x)),
        epilogue(data.epilogue, p.channels),
        variances(upcast<A>(data.epilogue.variance, p.channels)),
        mean_grads(p.channels),
        projections(p.channels) {}

  void start(int64_t, int64_t) {}

  // The values at one vector of a span.
  struct Values {
    V deviation, y;  // x - mean, and the activation's input
    V grad_out, grad_y, scale;
  };

  // Calls f(offset in x, lanes, values).
  template <class Order, class F>
  MBAOPS_INLINE void for_each(const Span& span, int64_t c, const F& f) const {
    const T *x = static_cast<const T*>(data.x), *residual = static_cast<const T*>(data.residual);
    const T* grad_out = static_cast<const T*>(data.grad_out);
    for_each_vector<Order>(
        epilogue, span, c, [&](const auto& own, int64_t in, int64_t out, int n) MBAOPS_LAMBDA {
          const V deviation = Order::get(x + in, span.stride, n) - own.mean;
          const V grad = Order::get(grad_out + out, span.out_stride, n);
          V y = deviation * own.scale + own.bias;
          if (residual) y += Order::get(residual + in, span.stride, n);
          f(in, n,
            Values{deviation, y, grad, activate_backward(own.activation, y, grad, own.slope),
                   own.scale});
        });
  }

  template <class Order>
  MBAOPS_INLINE std::array<V, kTotals> reduce(const Span& span, int64_t c) const {
    V total{}, moment{}, slope{};
    for_each<Order>(span, c, [&](int64_t, int, const Values& v) MBAOPS_LAMBDA {
      total += v.grad_y;
      moment += v.grad_y * v.deviation;
      slope += min(V{}, v.y) * v.grad_out;
    });
    return {total, moment, slope};
  }

  bool finish(int64_t c, const ChannelSums& totals) {
    const Epilogue& given = data.epilogue;
    const double inverse =
        given.variance.data ? 1 / std::sqrt(variances[c] + static_cast<A>(given.eps)) : 1;
    if (data.grad_weight) {
      static_cast<A*>(data.grad_bias)[c] = static_cast<A>(totals[0]);
      static_cast<A*>(data.grad_weight)[c] = static_cast<A>(totals[1] * inverse);
      static_cast<A*>(data.grad_slope)[c] = given.slope.data ? static_cast<A>(totals[2]) : 0;
    }
    const double count = static_cast<double>(p.batch * p.pixels);
    mean_grads[c] = static_cast<A>(totals[0] / count);
    projections[c] = static_cast<A>(totals[1] / count * inverse * inverse);
    return true;
  }

  template <class Order>
  MBAOPS_INLINE void write(const Span& span, int64_t c) const {
    auto read = [&](const std::vector<A>& array) MBAOPS_LAMBDA {
      return std::is_same_v<Order, Nchw> ? splat(array[c]) : load(&array[c], span.length);
    };
    const V mean_grad = read(mean_grads), projection = read(projections);
    T *grad_x = static_cast<T*>(data.grad_x), *grad_residual = static_cast<T*>(data.grad_residual);
    const bool centred = p.batch_statistics, streams = streamed;
    for_each<Order>(span, c, [&](int64_t in, int n, const Values& v) MBAOPS_LAMBDA {
      if (grad_residual) store(grad_residual + in, v.grad_y, n);
      const V grad = centred ? v.grad_y - mean_grad - v.deviation * projection : v.grad_y;
      Order::put(grad_x + in, span.stride, grad * v.scale, n, streams);
    });
  }

  const NormAct& p;
  const NormActBackward& data;
  const bool reduces, writes = true, streamed;
  const PreparedEpilogue<A> epilogue;
  const std::vector<A> variances;
  std::vector<A> mean_grads, projections;  // mean(g), and mean(g * d) / (variance + eps)
};

}  // namespace mbaops::cpu::norm
