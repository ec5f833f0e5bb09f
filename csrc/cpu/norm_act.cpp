// out = act((x - mean) * weight / sqrt(variance + eps) + bias + residual), on (N, C, pixels) maps.
// With g the gradient before the activation and d = x - mean, batch statistics give
//   grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)).
//
// Each direction sums over a channel and then maps it. In a large NCHW map a task owns a channel,
// so the second pass finds it in the cache. In channels_last a task owns a run of pixels, and the
// sums of all runs meet between the passes. Memory bandwidth limits both.
#include "core/norm_act.h"

#include <array>
#include <bit>

#include "cpu/activation.h"
#include "cpu/parallel.h"
#include "cpu/parameter.h"
#include "cpu/streaming.h"

namespace mbaops {
namespace cpu {
namespace {

// Sums move from vectors to doubles after this many planar values.
constexpr int64_t kRun = 4096;
// With nothing to sum, threads share out a plane of at least kLeastSharedPlane values in runs.
constexpr int64_t kLeastSharedPlane = 2048, kLeastRun = 128;
// The largest map that is read whole twice, and how far ahead of a planar store its line is asked
// for.
constexpr int64_t kRereadBytes = 8 << 20, kStoreLead = 512;
// Interleaved pixels that share one load of the coefficients; each is a stream to prefetch.
constexpr int64_t kStripPixels = 8;
constexpr int64_t kMostChunks = 128, kLeastChunkPixels = 64;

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

  static ChannelTransform given(const NormAct& problem, ChannelTransform transform) {
    if (problem.batch_statistics) transform.mean = transform.variance = {};
    return transform;
  }

  // Squares are summed about a rough mean, so that a large mean cancels no digits of the variance.
  void estimate_means() {
    constexpr int L = kLanes<T>;
    A* means = coefficients.mean.data();
    if (p.layout == Layout::planar) {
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

template <class Pass>
void run_planar(const NormAct& p, Pass& pass, Device& device) {
  const int64_t stride = p.channels * p.pixels, out_stride = p.out_channels * p.pixels;
  auto strip = [&](int64_t c, int64_t image, int64_t images, int64_t pixel, int64_t length) {
    const int64_t start = c * p.pixels + pixel;
    return Strip{
        image * stride + start, image * out_stride + start, images, stride, out_stride, length};
  };
  const auto in_ranges = [&](int64_t items, const auto& body) {
    parallel(device, items, p.batch * stride, [&](int64_t begin, int64_t end) {
      body(begin, end);
      if (pass.streamed) end_streaming();
    });
  };
  if (!pass.reduces && p.pixels < kLeastSharedPlane) {
    return in_ranges(p.batch * p.channels, [&](int64_t begin, int64_t end) {
      for (int64_t left = end - begin, image = begin / p.channels, c = begin % p.channels; left > 0;
           --left) {
        pass.template map<Planar>(strip(c, image, 1, 0, p.pixels), c);
        if (++c == p.channels) c = 0, ++image;
      }
    });
  }
  if (!pass.reduces) {
    // A thread takes the same pixels of every channel, as it does in the convolutions around this
    // op.
    const int64_t runs = ceil_div(p.pixels, kLeastRun);
    return in_ranges(p.batch * runs, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin / runs; image * runs < end; ++image) {
        const int64_t first = std::max<int64_t>(begin - image * runs, 0) * kLeastRun;
        const int64_t length = std::min((end - image * runs) * kLeastRun, p.pixels) - first;
        for (int64_t c = 0; c < p.channels; ++c) {
          pass.template map<Planar>(strip(c, image, 1, first, length), c);
        }
      }
    });
  }
  if (p.pixels >= kLeastSharedPlane && p.batch * stride * bytes_of(p.dtype) <= kRereadBytes) {
    // The map stays in the shared cache between the passes, so threads can keep to their pixels.
    const int64_t runs = ceil_div(p.pixels, kRun), tasks = p.batch * runs * p.channels;
    const int64_t length = round_up(ceil_div(p.pixels, runs), kLanes<float>);
    const auto for_each_run = [&](const auto& f) {
      in_ranges(tasks, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t c = task % p.channels, run = task / p.channels, pixel = run % runs * length;
          f(task, strip(c, run / runs, 1, pixel, std::clamp<int64_t>(p.pixels - pixel, 0, length)),
            c);
        }
      });
    };
    Totals* partial = device.scratch_array<Totals>(tasks);
    for_each_run([&](int64_t task, const Strip& run, int64_t c) {
      const auto sums = pass.template reduce<Planar>(run, c);
      for (int i = 0; i < kSums; ++i) partial[task][i] = sum(sums[i]);
    });
    for (int64_t c = 0; c < p.channels; ++c) {
      Totals totals{};
      for (int64_t task = c; task < tasks; task += p.channels) {
        for (int i = 0; i < kSums; ++i) totals[i] += partial[task][i];
      }
      pass.finish(c, totals);
    }
    return for_each_run(
        [&](int64_t, const Strip& run, int64_t c) { pass.template map<Planar>(run, c); });
  }
  const int64_t group = std::max<int64_t>(kRun / p.pixels, 1);
  in_ranges(p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      Totals totals{};
      for (int64_t image = 0; image < p.batch; image += group) {
        for (int64_t pixel = 0; pixel < p.pixels; pixel += kRun) {
          const int64_t images = std::min(group, p.batch - image);
          const int64_t length = std::min(kRun, p.pixels - pixel);
          const auto sums = pass.template reduce<Planar>(strip(c, image, images, pixel, length), c);
          for (int i = 0; i < kSums; ++i) totals[i] += sum(sums[i]);
        }
      }
      pass.finish(c, totals);
      pass.template map<Planar>(strip(c, 0, p.batch, 0, p.pixels), c);
    }
  });
}

template <class Pass>
void run_interleaved(const NormAct& p, Pass& pass, Device& device) {
  using A = typename Pass::A;
  constexpr int64_t L = kLanes<A>;
  const int64_t pixels = p.batch * p.pixels, work = pixels * p.channels;
  auto for_each_strip = [&](int64_t begin, int64_t end, const auto& f) MBAOPS_LAMBDA {
    for (int64_t pixel = begin; pixel < end; pixel += kStripPixels) {
      for (int64_t c = 0; c < p.channels; c += L) {
        f(Strip{pixel * p.channels + c, pixel * p.out_channels + c,
                std::min(kStripPixels, end - pixel), p.channels, p.out_channels,
                std::min(L, p.channels - c)},
          c);
      }
    }
  };
  if (pass.reduces) {
    const int64_t most = std::clamp<int64_t>(pixels / kLeastChunkPixels, 1, kMostChunks);
    const int64_t chunks = std::bit_floor(static_cast<uint64_t>(most));
    const int64_t pitch = round_up(p.channels, L), size = kSums * pitch;
    A* partial = device.scratch_array<A>(chunks * size);
    parallel(device, chunks, work, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        A* own = partial + chunk * size;
        std::fill_n(own, size, A{});
        for_each_strip(pixels * chunk / chunks, pixels * (chunk + 1) / chunks,
                       [&](const Strip& strip, int64_t c) MBAOPS_LAMBDA {
                         const auto sums = pass.template reduce<Interleaved>(strip, c);
                         MBAOPS_UNROLL
                         for (int i = 0; i < kSums; ++i) {
                           store(own + i * pitch + c, load(own + i * pitch + c) + sums[i]);
                         }
                       });
      }
    });
    for (int64_t half = chunks / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half * size; i += L) {
        store(partial + i, load(partial + i) + load(partial + half * size + i));
      }
    }
    for (int64_t c = 0; c < p.channels; ++c) {
      pass.finish(c, {partial[c], partial[pitch + c], partial[2 * pitch + c]});
    }
  }
  parallel(device, pixels, work, [&](int64_t begin, int64_t end) {
    for_each_strip(begin, end, [&](const Strip& strip, int64_t c) MBAOPS_LAMBDA {
      pass.template map<Interleaved>(strip, c);
    });
  });
}

template <template <class> class Pass, class Data>
void run(NormAct problem, const Data& data, Device& device) {
  if (problem.pixels == 1) problem.layout = Layout::interleaved;  // the same memory, fuller vectors
  with_type(problem.dtype, [&]<class T>(T) {
    Pass<T> pass(problem, data);
    problem.layout == Layout::planar ? run_planar(problem, pass, device)
                                     : run_interleaved(problem, pass, device);
  });
}

}  // namespace
}  // namespace cpu

void norm_act_forward(const NormAct& problem, const NormActForward& data, Device& device) {
  cpu::run<cpu::Forward>(problem, data, device);
}

void norm_act_backward(const NormAct& problem, const NormActBackward& data, Device& device) {
  cpu::run<cpu::Backward>(problem, data, device);
}

}  // namespace mbaops
