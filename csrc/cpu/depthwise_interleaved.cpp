// Depthwise convolution on NHWC, vectorised over channels, straight from the tensors.
//
// A task owns output rows; in the backward pass it also owns one partial sum of the weight
// gradient. A run of P pixels, one dilation apart, loads P + K - 1 pixels of each live row for
// P * K FMAs, and skips those in the padding. Rows are taken one dilation apart too, so that each
// input row is reused from cache. Memory bandwidth bounds 3x3 kernels, and the FMA rate larger
// ones.
#include "cpu/activation.h"
#include "cpu/depthwise.h"
#include "cpu/parallel.h"

namespace mbaops::cpu {
namespace {

constexpr int P = 8;

// Channels are cut into slots of one vector. The last overlaps the one before it, so only maps
// narrower than a vector need partial accesses. Weights and sums are stored as [slot][tap], with
// the bias as the last tap.
template <class A>
struct Slots {
  explicit Slots(const Depthwise& p)
      : channels(p.channels),
        count(ceil_div(channels, kLanes<A>)),
        taps(p.rows.kernel * p.cols.kernel + 1),
        last(std::max<int64_t>(channels - kLanes<A>, 0)) {}

  int64_t first_channel(int64_t slot) const { return std::min(slot * kLanes<A>, last); }

  Vec<A>* pack(DType dtype, const void* weight, const void* bias, bool flip, Device& device) const {
    constexpr int L = kLanes<A>;
    Vec<A>* packed = device.scratch_array<Vec<A>>(count * taps);
    const int64_t n = taps - 1;
    with_storage<A>(dtype, [&]<class T>(T) {
      for (int64_t slot = 0; slot < count; ++slot) {
        const int64_t c = first_channel(slot);
        for (int64_t t = 0; t < n; t += L) {
          Vec<A> square[L] = {};
          for (int i = 0; i < std::min<int64_t>(L, channels); ++i) {
            square[i] = load(static_cast<const T*>(weight) + (c + i) * n + t, n - t);
          }
          transpose(square);
          for (int64_t k = t; k < std::min(t + L, n); ++k) {
            packed[slot * taps + (flip ? n - 1 - k : k)] = square[k - t];
          }
        }
        packed[slot * taps + n] = bias ? load(static_cast<const T*>(bias) + c, channels) : Vec<A>{};
      }
    });
    return packed;
  }

  int64_t channels, count, taps, last;
};

// One correlation: its columns' runs, and its rows in the order that they are taken.
struct Sweep {
  Sweep(const Depthwise& p, const Stencil& rows, const Stencil& cols)
      : rows(rows), runs(cols, cols.chain(p.dtype), P), channels(p.channels) {
    runs.add(0, cols.out, [&](int64_t x) { return x < 0 ? -1 : x * channels; });
    const int64_t step = rows.stride == 1 && rows.spread == 1 ? rows.dilation : 1;
    for (int64_t first = 0; first < std::min(step, rows.out); ++first) {
      for (int64_t y = first; y < rows.out; y += step) order.push_back(y);
    }
  }

  Stencil rows;
  Runs runs;
  int64_t channels;
  std::vector<int64_t> order;
};

// An input row that an output row reads, and the first of its weights.
struct LiveRow {
  int64_t offset, tap;
};

// One output row of a sweep.
struct Row {
  // `index` counts the rows of the whole batch in the sweep's order.
  Row(const Sweep& sweep, int64_t index, LiveRow* live) : runs(sweep.runs), live(live) {
    const int64_t n = index / sweep.rows.out, y = sweep.order[index % sweep.rows.out];
    for (int64_t i = 0; i < sweep.rows.kernel; ++i) {
      const int64_t source = sweep.rows.sample(y, i);
      if (source < 0) continue;
      live[count++] = {(n * sweep.rows.in + source) * runs.axis.in * sweep.channels,
                       i * runs.axis.kernel};
    }
    offset = (n * sweep.rows.out + y) * runs.axis.out * sweep.channels;
  }

  const Runs& runs;
  const LiveRow* live;
  int64_t count = 0, offset;
};

// Calls f(p, j, vector) for each tap j that pixel p of a chain has in one row.
template <int K, class T, class F>
MBAOPS_INLINE void visit_chain(const T* row, const int64_t* table, int64_t lanes, const F& f) {
  MBAOPS_UNROLL
  for (int k = 0; k < P + K - 1; ++k) {
    if (__builtin_expect(table[k] < 0, 0)) continue;
    const Vec<Acc<T>> v = in_register(load(row + table[k], lanes));
    MBAOPS_UNROLL
    for (int j = 0; j < K; ++j) {
      if (k - j >= 0 && k - j < P) f(k - j, j, v);
    }
  }
}

// Calls f(p, vector) for each pixel p that one table entry of another run has a sample for.
template <class T, class F>
MBAOPS_INLINE void visit_entry(const T* row, const int64_t* entry, int64_t lanes, const F& f) {
  MBAOPS_UNROLL
  for (int p = 0; p < P; ++p) {
    if (__builtin_expect(entry[1 + p] >= 0, 1)) f(p, load(row + entry[1 + p], lanes));
  }
}

template <class V>
__attribute__((noinline)) void activate_all(Activation activation, V* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] = activate(activation, values[i]);
}

template <int K, bool Narrow, class T, class A = Acc<T>>
void correlate(const Row row, const Slots<A> slots, const T* in, const Vec<A>* weights,
               Activation activation, T* out, Prefetcher ahead) {
  const int64_t lanes = Narrow ? slots.channels : kLanes<A>;
  const int64_t step = row.runs.step * slots.channels;
  for (const Run run : row.runs.list) {
    const int64_t* table = row.runs.table.data() + run.table;
    for (int64_t slot = 0; slot < slots.count; ++slot) {
      ahead.advance(ceil_div(P * kLanes<T> * sizeof(T), 64));
      const int64_t c = slots.first_channel(slot);
      const Vec<A>* weight = weights + slot * slots.taps;
      Vec<A> acc[P];
      MBAOPS_UNROLL
      for (int p = 0; p < P; ++p) acc[p] = weight[slots.taps - 1];
      for (const LiveRow* live = row.live; live < row.live + row.count; ++live) {
        const T* source = in + live->offset + c;
        if constexpr (K) {
          Vec<A> w[K];
          MBAOPS_UNROLL
          for (int j = 0; j < K; ++j) w[j] = weight[live->tap + j];
          visit_chain<K>(source, table, lanes, [&](int p, int j, Vec<A> v) { acc[p] += v * w[j]; });
        } else {
          for (const int64_t* e = table; e < table + run.entries * (P + 1); e += P + 1) {
            const Vec<A> w = weight[live->tap + e[0]];
            visit_entry(source, e, lanes, [&](int p, Vec<A> v) { acc[p] += v * w; });
          }
        }
      }
      if (activation != Activation::none) {
        Vec<A> values[P];
        MBAOPS_UNROLL
        for (int p = 0; p < P; ++p) values[p] = acc[p];
        activate_all(activation, values, run.count);
        MBAOPS_UNROLL
        for (int p = 0; p < P; ++p) acc[p] = values[p];
      }
      T* target = out + row.offset + run.first * slots.channels + c;
      MBAOPS_UNROLL
      for (int p = 0; p < P; ++p) {
        if (p < run.count) store(target + p * step, acc[p], lanes);
      }
    }
  }
}

// all_sums[slot][tap] += grad * the tap's samples.
template <int K, bool Narrow, class T, class A = Acc<T>>
void accumulate(const Row row, const Slots<A> slots, const T* in, const T* grad, Vec<A>* all_sums,
                Prefetcher ahead) {
  const int64_t lanes = Narrow ? slots.channels : kLanes<A>;
  const int64_t step = row.runs.step * slots.channels;
  for (const Run run : row.runs.list) {
    const int64_t* table = row.runs.table.data() + run.table;
    const int64_t count = run.count;
    for (int64_t slot = 0; slot < slots.count; ++slot) {
      ahead.advance(ceil_div(P * kLanes<T> * sizeof(T), 64));
      const int64_t c = slots.first_channel(slot);
      Vec<A>* sums = all_sums + slot * slots.taps;
      const T* first = grad + row.offset + run.first * slots.channels + c;
      Vec<A> g[P], total{};
      MBAOPS_UNROLL
      for (int p = 0; p < P; ++p)
        total += g[p] = p < count ? load(first + p * step, lanes) : Vec<A>{};
      sums[slots.taps - 1] += total;
      for (const LiveRow* live = row.live; live < row.live + row.count; ++live) {
        const T* source = in + live->offset + c;
        if constexpr (K) {
          Vec<A> acc[K] = {};
          // An absent pixel's zero must not meet a sample, which may be infinite.
          visit_chain<K>(source, table, lanes, [&](int p, int j, Vec<A> v) {
            if (__builtin_expect(p < count, 1)) acc[j] += v * g[p];
          });
          MBAOPS_UNROLL
          for (int j = 0; j < K; ++j) sums[live->tap + j] += acc[j];
        } else {
          for (const int64_t* e = table; e < table + run.entries * (P + 1); e += P + 1) {
            Vec<A> acc[2] = {};
            visit_entry(source, e, lanes, [&](int p, Vec<A> v) { acc[p % 2] += v * g[p]; });
            sums[live->tap + e[0]] += acc[0] + acc[1];
          }
        }
      }
    }
  }
}

// Calls f(K, Narrow, input, prefetcher). The input row after the last one read is the next needed.
template <class T, class F>
void with_kernel(const Sweep& sweep, const Row& row, const void* in, const F& f) {
  const T* data = static_cast<const T*>(in);
  Prefetcher ahead;
  if (row.count) {
    const int64_t length = sweep.runs.axis.in * sweep.channels;
    const int64_t skip = sweep.rows.stride * sweep.rows.spread == 1 ? sweep.rows.dilation : 1;
    const T* next = data + row.live[row.count - 1].offset + skip * length;
    ahead = {reinterpret_cast<const char*>(next), reinterpret_cast<const char*>(next + length)};
  }
  with_chain<Acc<T>>(sweep.runs.chain, [&](auto k) {
    sweep.channels < kLanes<T> ? f(k, std::true_type{}, data, ahead)
                               : f(k, std::false_type{}, data, ahead);
  });
}

template <class T, class A = Acc<T>>
void correlate_row(const Sweep& sweep, const Row& row, const Slots<A>& slots, const void* in,
                   const Vec<A>* weights, Activation activation, void* out) {
  with_kernel<T>(sweep, row, in, [&](auto k, auto narrow, const T* data, Prefetcher ahead) {
    correlate<k, narrow>(row, slots, data, weights, activation, static_cast<T*>(out), ahead);
  });
}

template <class T, class A = Acc<T>>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const Sweep sweep(p, {p.rows}, {p.cols});
  const Slots<A> slots(p);
  const Vec<A>* weights = slots.pack(p.dtype, data.weight, data.bias, false, device);
  const int64_t rows = p.batch * p.rows.out;
  parallel(
      device, rows, rows * p.cols.out * slots.count * slots.taps * kLanes<A> / 4,
      [&](Arena& arena) { return arena.take<LiveRow>(p.rows.kernel); },
      [&](int64_t begin, int64_t end, LiveRow* live) {
        for (int64_t i = begin; i < end; ++i) {
          correlate_row<T>(sweep, Row(sweep, i, live), slots, data.x, weights, data.activation,
                           data.out);
        }
      });
}

template <class T, class A = Acc<T>>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const Sweep of_x(p, {p.rows}, {p.cols});
  const Sweep of_grad(p, Stencil::transposed(p.rows), Stencil::transposed(p.cols));
  const Slots<A> slots(p);
  const Vec<A>* flipped = slots.pack(p.dtype, data.weight, nullptr, true, device);

  // The rows are cut into slices: enough to occupy many threads and for float sums to stay
  // accurate, while their partial sums remain a small part of the work.
  const int64_t rows = p.batch * p.rows.in, pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t affordable =
      std::bit_floor<uint64_t>(std::max<int64_t>(pixels / (16 * slots.taps), 2));
  const int64_t slices = std::min(rows, std::max(std::min<int64_t>(affordable, 64), pixels >> 15));
  const int64_t slice_size = slots.count * slots.taps;
  Vec<A>* partial = data.grad_weight ? device.scratch_array<Vec<A>>(slices * slice_size) : nullptr;

  parallel(
      device, slices, pixels * slice_size * kLanes<A> / 2,
      [&](Arena& arena) { return arena.take<LiveRow>(p.rows.kernel); },
      [&](int64_t begin, int64_t end, LiveRow* live) {
        for (int64_t slice = begin; slice < end; ++slice) {
          Vec<A>* sums = partial ? partial + slice * slice_size : nullptr;
          if (sums) std::fill_n(sums, slice_size, Vec<A>{});
          for (int64_t i = rows * slice / slices; i < rows * (slice + 1) / slices; ++i) {
            // Both gradients walk the batch together, so the second finds grad_out in cache.
            if (data.grad_x) {
              correlate_row<T>(of_grad, Row(of_grad, i, live), slots, data.grad_out, flipped,
                               Activation::none, data.grad_x);
            }
            const int64_t last = sums ? (i + 1) * p.rows.out / p.rows.in : 0;
            for (int64_t y = i * p.rows.out / p.rows.in; y < last; ++y) {
              const Row row(of_x, y, live);
              with_kernel<T>(
                  of_x, row, data.x, [&](auto k, auto narrow, const T* x, Prefetcher ahead) {
                    accumulate<k, narrow>(row, slots, x, static_cast<const T*>(data.grad_out), sums,
                                          ahead);
                  });
            }
          }
        }
      });
  if (!partial) return;
  for (int64_t i = 0; i < slice_size; ++i) {
    Vec<A> total = partial[i];
    for (int64_t slice = 1; slice < slices; ++slice) total += partial[slice * slice_size + i];
    partial[i] = total;
  }
  store_parameter_gradients<A>(p, data, 1, [&](int64_t, int64_t c, int64_t tap) {
    const int64_t slot = c / kLanes<A>;
    return partial[slot * slots.taps + tap][c - slots.first_channel(slot)];
  });
}

}  // namespace

void depthwise_interleaved_forward(const Depthwise& p, const DepthwiseForward& data,
                                   Device& device) {
  with_type(p.dtype, [&]<class T>(T) { forward<T>(p, data, device); });
}

void depthwise_interleaved_backward(const Depthwise& p, const DepthwiseBackward& data,
                                    Device& device) {
  with_type(p.dtype, [&]<class T>(T) { backward<T>(p, data, device); });
}

}  // namespace mbaops::cpu
