// Depthwise convolution on NCHW, vectorised along rows.
//
// A task owns bands of output rows; in the backward pass it also owns one partial sum of a
// channel's weight gradient. With a window of K taps, a run of R rows that lie one dilation apart
// loads R + K - 1 rows for R * K FMAs. K is 0 where no window slides. Memory bandwidth bounds 3x3
// kernels, and the FMA rate larger ones.
#include "cpu/depthwise/nchw_bands.h"

namespace mbaops::cpu {
namespace {

// The memory of the next band, which is prefetched while the FMAs of this one run.
struct NextBand {
  PrefetchRange input, output;
};

// One run of rows over a staged band.
template <class A>
struct StagedRun {
  const A* buffer;
  const int64_t *table, *shifts;
  int64_t entries, kernel_width, width;
};

// The addresses of the staged rows that a run reads, held in registers.
template <int K, int R, class A>
struct SlidingRows {
  static constexpr int kRows = R - 1 + K;

  MBAOPS_INLINE explicit SlidingRows(const StagedRun<A>& s) : shifts(s.shifts) {
    MBAOPS_UNROLL
    for (int k = 0; K && k < kRows; ++k) rows[k] = s.buffer + s.table[k];
  }

  // Calls f(r, i, c, sample) for each row r of the outputs at x, and each tap (i, j + c), c < J.
  template <int J, class F>
  MBAOPS_INLINE void visit(int64_t x, int64_t j, const F& f) const {
    MBAOPS_UNROLL
    for (int c = 0; c < J; ++c) {
      const int64_t column = x + shifts[j + c];
      MBAOPS_UNROLL
      for (int k = 0; k < kRows; ++k) {
        const Vec<A> v = in_register(load(rows[k] + column));
        MBAOPS_UNROLL
        for (int i = 0; i < K; ++i) {
          if (k >= i && k - i < R) f(k - i, i, c, v);
        }
      }
    }
  }

  const A* rows[kRows];
  const int64_t* shifts;
};

// The columns of a filter that are in registers at once: all of a 3x3, and otherwise one.
template <int K>
constexpr int kColumns = K == 3 ? 3 : 1;
// The size of a tap's entry in the table of a run that has no sliding window.
constexpr int kEntry = 1 + Bands<float>::run_length(0);

template <int K, int R, class A>
void correlate(const StagedRun<A> s, const A* weight, A bias, A* out, int64_t out_step,
               bool streamed, NextBand& ahead) {
  constexpr int L = kLanes<A>, J = kColumns<K>;
  const int64_t kw = K == 3 ? 3 : s.kernel_width, last = std::max<int64_t>(s.width - L, 0);
  const SlidingRows<K, R, A> rows(s);
  Vec<A> w[K ? K : 1][J];
  auto load_weights = [&](int64_t j) {
    MBAOPS_UNROLL
    for (int t = 0; t < K * J; ++t) w[t / J][t % J] = splat(weight[t / J * kw + j + t % J]);
  };
  if (K == 3) load_weights(0);
  NextBand next_band = ahead;
  for (int64_t next = 0; next < s.width; next += L) {
    const int64_t x = std::min(next, last);  // The last vector overlaps the one before it.
    constexpr int kLines = ceil_div((K ? R : 4 * R) * kVectorBytes, kCacheLineBytes);
    next_band.input.advance(kLines), next_band.output.advance(kLines);
    Vec<A> acc[R];
    MBAOPS_UNROLL
    for (int r = 0; r < R; ++r) acc[r] = splat(bias);
    if constexpr (K) {
      for (int64_t j = 0; j < kw; j += J) {
        if (K != 3) load_weights(j);
        rows.template visit<J>(x, j, [&](int r, int i, int c, Vec<A> v) { acc[r] += v * w[i][c]; });
      }
    } else {
      for (const int64_t* entry = s.table; entry < s.table + s.entries * kEntry; entry += kEntry) {
        for (int64_t j = 0; j < kw; ++j) {
          const A* column = s.buffer + x + s.shifts[j];
          MBAOPS_UNROLL
          for (int r = 0; r < R; ++r)
            acc[r] += load(column + entry[1 + r]) * weight[entry[0] * kw + j];
        }
      }
    }
    MBAOPS_UNROLL
    for (int r = 0; r < R; ++r) {
      A* target = out + r * out_step + x;
      (kStreams<A> && streamed) ? stream(target, acc[r]) : store(target, acc[r], s.width);
    }
  }
  ahead = next_band;
}

// Calls f(x, g, keep) along R rows of a gradient. keep(v) zeroes the lanes past the row's end,
// where a staged infinity would otherwise turn the gradient's zeros into NaN.
template <int R, class A, class F>
MBAOPS_INLINE void visit_gradient(const A* grad, int64_t step, int64_t width, const F& f) {
  auto visit = [&](int64_t x, int64_t n, const auto& keep) MBAOPS_LAMBDA {
    Vec<A> g[R];
    MBAOPS_UNROLL
    for (int r = 0; r < R; ++r) g[r] = load(grad + r * step + x, n);
    f(x, g, keep);
  };
  int64_t x = 0;
  for (; x + kLanes<A> <= width; x += kLanes<A>) visit(x, kLanes<A>, [](Vec<A> v) { return v; });
  if (x < width) visit(x, width - x, [&](Vec<A> v) { return keep_first(v, width - x); });
}

// Computes sums[tap] += grad * the tap's samples, and bias_sum += grad.
template <int K, int R, class A>
void accumulate(const StagedRun<A> s, const A* grad, int64_t step, Vec<A>* sums, Vec<A>& bias_sum) {
  constexpr int J = kColumns<K>;
  const int64_t kw = K == 3 ? 3 : s.kernel_width;
  const SlidingRows<K, R, A> rows(s);
  Vec<A> total{};
  visit_gradient<R>(grad, step, s.width, [&](int64_t, const Vec<A>* g, auto) {
    Vec<A> column = g[0];
    MBAOPS_UNROLL
    for (int r = 1; r < R; ++r) column += g[r];
    total += column;
  });
  bias_sum += total;
  for (int64_t j = 0; j < kw; j += J) {
    if constexpr (K) {
      Vec<A> acc[K * J] = {};
      visit_gradient<R>(
          grad, step, s.width, [&](int64_t x, const Vec<A>* g, auto keep) MBAOPS_LAMBDA {
            rows.template visit<J>(
                x, j, [&](int r, int i, int c, Vec<A> v) { acc[i * J + c] += keep(v) * g[r]; });
          });
      MBAOPS_UNROLL
      for (int t = 0; t < K * J; ++t) sums[t / J * kw + j + t % J] += acc[t];
    } else {
      for (const int64_t* entry = s.table; entry < s.table + s.entries * kEntry; entry += kEntry) {
        Vec<A> acc[R] = {};
        const A* column = s.buffer + s.shifts[j];
        visit_gradient<R>(grad, step, s.width, [&](int64_t x, const Vec<A>* g, auto keep) {
          MBAOPS_UNROLL
          for (int r = 0; r < R; ++r) acc[r] += keep(load(column + x + entry[1 + r])) * g[r];
        });
        MBAOPS_UNROLL
        for (int r = 1; r < R; ++r) acc[0] += acc[r];
        sums[entry[0] * kw + j] += acc[0];
      }
    }
  }
}

// One thread's buffers for the bands of one correlation.
template <class A>
class BandWorker {
 public:
  BandWorker(const Bands<A>& bands, Arena& arena)
      : bands_(bands),
        element_(bytes_of(bands.dtype)),
        width_(bands.cols.out),
        buffer_(arena.take<A>(bands.buffer_size())),
        spare_rows_(arena.take<A>(bands.runs.length * width_)) {}

  void prepare() { std::fill_n(buffer_, bands_.buffer_size(), A{0}); }

  // Writes one band of a plane of `out`. Sums that still have to be activated or rounded pass
  // through the spare rows.
  void correlate_band(int64_t plane, const Band& band, const void* in, const A* weight,
                      const VectorEpilogue<A>& epilogue, int64_t traffic, void* out) {
    const bool direct = element_ == sizeof(A) && epilogue.activation == Activation::none;
    const A bias = epilogue.normalise(Vec<A>{})[0];
    const bool streamed = direct && should_stream(traffic, static_cast<A*>(out), width_);
    NextBand ahead{stage(plane, band, in)};
    const int64_t row_bytes = width_ * element_;
    if (!streamed && bands_.runs.step > 1 && row_bytes < 256) {
      // Short rows that are written out of order defeat the hardware's prefetcher.
      const char* next =
          static_cast<char*>(out) + (plane * bands_.runs.axis.out + band.end_row) * row_bytes;
      ahead.output = {next, next + (ahead.input.end - ahead.input.next)};
    }
    for_each_run(band, [&](auto k, auto count, const StagedRun<A>& staged, const Run& run) {
      const int64_t start = output_row(plane, run), step = bands_.runs.step * width_;
      correlate<k, count>(staged, weight, bias, direct ? static_cast<A*>(out) + start : spare_rows_,
                          direct ? step : width_, streamed, ahead);
      if (!direct) finish(epilogue, out, start, run.count);
    });
  }

  // Adds one band of a plane to the sums of the weights' gradient and, after them, the bias's.
  void accumulate_band(int64_t plane, const Band& band, const void* in, const void* grad,
                       Vec<A>* sums) {
    stage(plane, band, in);
    Vec<A>& bias_sum = sums[bands_.runs.axis.kernel * bands_.cols.kernel];
    const bool direct = element_ == sizeof(A);
    for_each_run(band, [&](auto k, auto count, const StagedRun<A>& staged, const Run& run) {
      const int64_t start = output_row(plane, run), step = bands_.runs.step * width_;
      if (!direct) upcast_rows(grad, start, run.count);
      accumulate<k, count>(staged, direct ? static_cast<const A*>(grad) + start : spare_rows_,
                           direct ? step : width_, sums, bias_sum);
    });
  }

 private:
  // Returns the memory that follows the band, which is usually the next to be staged.
  PrefetchRange stage(int64_t plane, const Band& band, const void* in) {
    const int64_t row = bands_.cols.in * element_;
    const char* start = static_cast<const char*>(in) + plane * bands_.runs.axis.in * row;
    bands_.stage(band, start, buffer_);
    const char* end = start + (band.first_source + band.sources) * row;
    return {end, end + bands_.most_sources * row};
  }

  int64_t output_row(int64_t plane, const Run& run) const {
    return (plane * bands_.runs.axis.out + run.first) * width_;
  }

  template <class F>
  MBAOPS_INLINE void for_each_run(const Band& band, const F& f) const {
    bands_.with_window([&](auto k) {
      for (int64_t i = band.first_run; i < band.end_run; ++i) {
        const Run& run = bands_.runs.list[i];
        const StagedRun<A> staged{buffer_,
                                  bands_.runs.table.data() + run.table,
                                  bands_.shifts.data(),
                                  run.entries,
                                  bands_.cols.kernel,
                                  width_};
        with_count<Bands<A>::run_length(k)>(run.count,
                                            [&](auto count) { f(k, count, staged, run); });
      }
    });
  }

  __attribute__((noinline)) void finish(const VectorEpilogue<A> epilogue, void* out, int64_t start,
                                        int64_t rows) const {
    with_storage<A>(bands_.dtype, [&]<class T>(T) {
      const int64_t n = width_;
      for (int64_t r = 0; r < rows; ++r) {
        const A* from = spare_rows_ + r * n;
        T* to = static_cast<T*>(out) + start + r * bands_.runs.step * n;
        for (int64_t x = 0; x < n; x += kLanes<A>) {
          store(to + x, epilogue.activate(load(from + x, n - x)), n - x);
        }
      }
    });
  }

  __attribute__((noinline)) void upcast_rows(const void* grad, int64_t start, int64_t rows) {
    with_storage<A>(bands_.dtype, [&]<class T>(T) {
      for (int64_t r = 0; r < rows; ++r) {
        const T* from = static_cast<const T*>(grad) + start + r * bands_.runs.step * width_;
        convert(from, spare_rows_ + r * width_, width_);
      }
    });
  }

  const Bands<A>& bands_;
  int64_t element_, width_;
  A *buffer_, *spare_rows_;
};

template <class A>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const int64_t taps = p.rows.kernel * p.cols.kernel, planes = p.batch * p.channels;
  const int64_t traffic = traffic_bytes(p, 1);
  const Bands<A> bands({p.rows}, {p.cols}, p.dtype);
  const PreparedEpilogue<A> epilogue(data.epilogue, p.channels);
  const auto weight = scaled_weights(p, data.weight, epilogue.scale);
  const int64_t count = std::ssize(bands.list);
  parallel(
      device, planes * count, planes * p.rows.out * round_up(p.cols.out, kLanes<A>) * taps / 4,
      [&](Arena& arena) { return BandWorker<A>(bands, arena); },
      [&](int64_t begin, int64_t end, BandWorker<A>& stage) {
        stage.prepare();
        int64_t plane = begin / count, c = plane % p.channels;
        for (int64_t task = begin, b = begin % count; task < end; ++task) {
          stage.correlate_band(plane, bands.list[b], data.x, &weight[c * taps],
                               epilogue.broadcast(c), traffic, data.out);
          if (++b == count) b = 0, ++plane, c = c + 1 == p.channels ? 0 : c + 1;
        }
        end_streaming();
      });
}

template <class A>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  const int64_t traffic = traffic_bytes(p, !!data.grad_x + !!data.grad_weight);
  const Bands<A> of_x({p.rows}, {p.cols}, p.dtype);
  const Bands<A> of_grad(CorrelationAxis::transposed(p.rows), CorrelationAxis::transposed(p.cols),
                         p.dtype);
  auto flipped = upcast<A>({data.weight, p.dtype}, p.channels * taps);
  for (int64_t c = 0; c < p.channels; ++c)
    std::reverse(&flipped[c * taps], &flipped[(c + 1) * taps]);

  // The bands of a channel in all images are cut into slices. There are enough slices to occupy
  // many threads, and each is short enough for float sums to stay accurate.
  const int64_t x_bands = std::ssize(of_x.list), grad_bands = std::ssize(of_grad.list);
  const int64_t units = p.batch * x_bands, pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t slices = std::min(units, std::max(ceil_div(128, p.channels), pixels >> 18));
  std::vector<A> partial(data.grad_weight ? p.channels * slices * (taps + 1) : 0);

  struct Workspace {
    BandWorker<A> x, grad;
    Vec<A>* sums;
  };
  parallel(
      device, p.channels * slices, pixels * p.channels * taps / 2,
      [&](Arena& arena) {
        return Workspace{{of_x, arena}, {of_grad, arena}, arena.take<Vec<A>>(taps + 1)};
      },
      [&](int64_t begin, int64_t end, Workspace& w) {
        w.x.prepare();
        w.grad.prepare();
        for (int64_t task = begin; task < end; ++task) {
          const int64_t slice = task / p.channels, c = task % p.channels;
          std::fill_n(w.sums, taps + 1, Vec<A>{});
          for (int64_t u = units * slice / slices; u < units * (slice + 1) / slices; ++u) {
            // Both gradients walk the plane together, so the second finds grad_out in cache.
            const int64_t plane = u / x_bands * p.channels + c, b = u % x_bands;
            const int64_t last = data.grad_x ? (b + 1) * grad_bands / x_bands : 0;
            for (int64_t g = b * grad_bands / x_bands; g < last; ++g) {
              w.grad.correlate_band(plane, of_grad.list[g], data.grad_out, &flipped[c * taps],
                                    EpilogueView<A>{}.broadcast(0), traffic, data.grad_x);
            }
            if (data.grad_weight)
              w.x.accumulate_band(plane, of_x.list[b], data.x, data.grad_out, w.sums);
          }
          for (int64_t t = 0; data.grad_weight && t <= taps; ++t) {
            partial[task * (taps + 1) + t] = sum(w.sums[t]);
          }
        }
        end_streaming();
      });
  if (data.grad_weight) store_parameter_gradients(p, data, partial.data(), slices, device);
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::depthwise_nchw_forward(const Depthwise& p, const DepthwiseForward& data,
                                    Device& device) {
  cpu::require_layout(p, Layout::nchw);
  cpu::with_accumulator(p.dtype, [&]<class A>(A) { cpu::forward<A>(p, data, device); });
}

void mbaops::depthwise_nchw_backward(const Depthwise& p, const DepthwiseBackward& data,
                                     Device& device) {
  cpu::require_layout(p, Layout::nchw);
  cpu::with_accumulator(p.dtype, [&]<class A>(A) { cpu::backward<A>(p, data, device); });
}
