// Depthwise convolution on NHWC, vectorised over channels, straight from the tensors.
//
// A task owns runs of output rows; in the backward pass it also owns one partial sum of the weight
// gradient. A tile's pixels lie one dilation apart, so they share their samples, and samples in the
// padding are skipped. Rows are taken one dilation apart too, so that each input row is reused from
// cache. Cache and memory bandwidth bound 3x3 kernels, and the FMA rate larger ones.
#include "cpu/activation.h"
#include "cpu/depthwise.h"
#include "cpu/parallel.h"

namespace mbaops::cpu {
namespace {

// A 3x3 kernel stays in registers whole, beside a tile that is tall, because every further column
// is one more stream for the hardware to prefetch. Other kernels take one row at a time.
constexpr int tile_rows(int chain) { return chain != 3 ? 1 : kRegisters == 32 ? 4 : 2; }
constexpr int tile_columns(int chain) { return chain == 3 ? 2 : 8; }

// Larger maps come from memory, where the hardware loses track of a tile's many short streams.
constexpr int64_t kCachedBytes = 24 << 20;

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

// One correlation. The tables of its runs hold offsets in an input image, or -1.
struct Sweep {
  Sweep(const Depthwise& p, const Stencil& vertical, const Stencil& horizontal)
      : chain(chain_of(horizontal, vertical, p.dtype)),
        rows(vertical, chain == 3 ? 3 : 0, tile_rows(chain)),
        cols(horizontal, chain, tile_columns(chain)),
        prefetch(horizontal.dilation * horizontal.spread == 1 &&
                 p.batch * p.channels * bytes_of(p.dtype) *
                         (vertical.in * horizontal.in + vertical.out * horizontal.out) >
                     kCachedBytes) {
    const int64_t row = horizontal.in * p.channels;
    rows.add(0, vertical.out, [&](int64_t y) { return y < 0 ? -1 : y * row; });
    cols.add(0, horizontal.out, [&](int64_t x) { return x < 0 ? -1 : x * p.channels; });
    std::ranges::stable_sort(rows.list, {}, [&](Run run) { return run.first % vertical.dilation; });
  }

  int64_t runs() const { return std::ssize(rows.list); }

  int chain;
  Runs rows, cols;
  bool prefetch;
};

// The pixels of one run of rows and one run of columns. `Whole` promises that none is absent and,
// for 3x3, that no sample is padding.
template <int K, class T, bool Narrow, bool Whole>
struct Tile {
  static constexpr int R = tile_rows(K), P = tile_columns(K);
  using V = Vec<Acc<T>>;

  MBAOPS_INLINE bool has(int pixel) const {
    return Whole || (pixel / P < row_run.count && pixel % P < column_run.count);
  }
  // Calls f(pixel, its address) for each pixel of the tile in a map of the output's shape.
  template <class U, class F>
  MBAOPS_INLINE void for_each_pixel(U* map, const F& f) const {
    U* row = stepped(map + first);
    MBAOPS_UNROLL
    for (int y = 0; y < R; ++y, row = stepped(row + row_step)) {
      U* pixel = row;
      MBAOPS_UNROLL
      for (int x = 0; x < P; ++x, pixel += column_step) {
        if (has(y * P + x)) f(y * P + x, pixel);
      }
    }
  }
  MBAOPS_INLINE int64_t lanes() const { return Narrow ? channels : kLanes<T>; }

  // Calls group(N, first tap, visit) for each group of N consecutive taps. visit(f) then calls
  // f(pixel, tap within the group, sample) for each sample that the group reads.
  template <class Group>
  MBAOPS_INLINE void for_each_group(const T* image, const Group& group) const {
    if constexpr (K == 3) {
      return group(std::integral_constant<int, 9>{}, 0, [&](const auto& f) MBAOPS_LAMBDA {
        MBAOPS_UNROLL
        for (int q = 0; q < P + 2; ++q) {
          if (!Whole && columns[q] < 0) continue;
          const T* column = stepped(image + (Whole ? first_sample + q * column_step : columns[q]));
          MBAOPS_UNROLL
          for (int r = 0; r < R + 2; ++r) {
            if (!Whole && rows[r] < 0) continue;
            if (Whole && r) column = stepped(column + sample_step);
            const V v = in_register(load(column + (Whole ? 0 : rows[r]), lanes()));
            MBAOPS_UNROLL
            for (int tap = 0; tap < 9; ++tap) {
              const int y = r - tap / 3, x = q - tap % 3;
              if (y >= 0 && y < R && x >= 0 && x < P) f(y * P + x, tap, v);
            }
          }
        }
      });
    }
    for (const int64_t* live = rows; live < rows + 2 * row_run.entries; live += 2) {
      const T* row = image + live[1];
      const int64_t tap = live[0] * kernel_width;
      if constexpr (K) {
        group(std::integral_constant<int, K>{}, tap, [&](const auto& f) MBAOPS_LAMBDA {
          MBAOPS_UNROLL
          for (int q = 0; q < P + K - 1; ++q) {
            if (__builtin_expect(columns[q] < 0, 0)) continue;
            const V v = in_register(load(row + columns[q], lanes()));
            MBAOPS_UNROLL
            for (int j = 0; j < K; ++j) {
              if (q - j >= 0 && q - j < P) f(q - j, j, v);
            }
          }
        });
      } else {
        for (const int64_t* e = columns; e < columns + column_run.entries * (P + 1); e += P + 1) {
          group(std::integral_constant<int, 1>{}, tap + e[0], [&](const auto& f) MBAOPS_LAMBDA {
            MBAOPS_UNROLL
            for (int x = 0; x < P; ++x) {
              if (__builtin_expect(e[1 + x] >= 0, 1)) f(x, 0, load(row + e[1 + x], lanes()));
            }
          });
        }
      }
    }
  }

  // Asks for what the tile after the next one adds to this row's samples and outputs.
  MBAOPS_INLINE void prefetch(const T* image, const T* outputs) const {
    if (!ahead || (K == 3 && !Whole)) return;
    for_each_pixel(outputs + 2 * P * channels,
                   [](int, const T* pixel) MBAOPS_LAMBDA { __builtin_prefetch(pixel, 0, 2); });
    const T* first_new = image + (column_run.first + 2 * P) * ahead * channels;
    for (int64_t r = 0; r < (K == 3 ? R : std::min(ahead, row_run.entries)); ++r) {
      const T* sample = first_new + (K == 3 ? rows[2 + r] : rows[2 * (row_run.entries - r) - 1]);
      for (int64_t x = 0; x < (K == 3 ? P : P * ahead); ++x, sample += channels)
        __builtin_prefetch(sample, 0, 2);
    }
  }

  Run row_run, column_run;
  const int64_t *rows, *columns;
  int64_t first, row_step, column_step;  // of the outputs
  int64_t first_sample, sample_step;     // of a whole 3x3 tile's samples
  int64_t channels, kernel_width;
  int64_t ahead;  // the stride, where prefetching pays, and otherwise 0
};

// Calls f(tile, image) along one run of rows. `index` counts the runs of the whole batch.
template <class T, class F>
void for_each_tile(const Sweep& sweep, int64_t index, int64_t channels, const void* in,
                   const F& given) {
  const Stencil &vertical = sweep.rows.axis, &horizontal = sweep.cols.axis;
  const int64_t n = index / sweep.runs(), out_row = horizontal.out * channels;
  const Run row_run = sweep.rows.list[index % sweep.runs()];
  const int64_t* rows = sweep.rows.table.data() + row_run.table;
  const T* image = static_cast<const T*>(in) + n * vertical.in * horizontal.in * channels;
  with_chain<Acc<T>>(sweep.chain, [&](auto k) {
    const F f = given;  // a local copy, which no store can alias
    for (const Run& run : sweep.cols.list) {
      const int64_t* columns = sweep.cols.table.data() + run.table;
      auto visit = [&]<bool Narrow, bool Whole>() MBAOPS_LAMBDA {
        f(
            Tile<k, T, Narrow, Whole>{
                row_run, run, rows, columns,
                (n * vertical.out + row_run.first) * out_row + run.first * channels,
                sweep.rows.step * out_row, sweep.cols.step * channels,
                Whole ? rows[0] + columns[0] : 0, Whole ? rows[1] - rows[0] : 0, channels,
                horizontal.kernel, sweep.prefetch && horizontal.stride < 3 ? horizontal.stride : 0},
            image);
      };
      if (channels < kLanes<T>) {
        visit.template operator()<true, false>();
      } else if (k == 3 && (rows[0] | rows[tile_rows(k) + 1] | columns[0] | columns[3]) >= 0) {
        visit.template operator()<false, k == 3>();
      } else {
        visit.template operator()<false, false>();
      }
    }
  });
}

template <class T, class A = Acc<T>>
void correlate(const Sweep& sweep, int64_t index, const Slots<A> slots, const void* in,
               const Vec<A>* weights, Activation activation, void* out) {
  for_each_tile<T>(
      sweep, index, slots.channels, in, [=](const auto tile, const T* image) MBAOPS_LAMBDA {
        constexpr int N = tile.R * tile.P;
        for (int64_t slot = 0; slot < slots.count; ++slot) {
          const int64_t c = slots.first_channel(slot);
          const Vec<A>* weight = weights + slot * slots.taps;
          tile.prefetch(image + c, static_cast<const T*>(out) + c);
          Vec<A> acc[N];
          MBAOPS_UNROLL
          for (int p = 0; p < N; ++p) acc[p] = weight[slots.taps - 1];
          tile.for_each_group(image + c, [&](auto n, int64_t tap, const auto& visit) MBAOPS_LAMBDA {
            Vec<A> w[n];
            MBAOPS_UNROLL
            for (int j = 0; j < n.value; ++j) w[j] = weight[tap + j];
            visit([&](int p, int j, Vec<A> v) MBAOPS_LAMBDA { acc[p] += v * w[j]; });
          });
          activate_all(activation, acc);
          tile.for_each_pixel(static_cast<T*>(out) + c, [&](int p, T* pixel) MBAOPS_LAMBDA {
            store(pixel, acc[p], tile.lanes());
          });
        }
      });
}

// all_sums[slot][tap] += grad * the tap's samples.
template <class T, class A = Acc<T>>
void accumulate(const Sweep& sweep, int64_t index, const Slots<A> slots, const void* in,
                const void* grad, Vec<A>* all_sums) {
  for_each_tile<T>(
      sweep, index, slots.channels, in, [=](const auto tile, const T* image) MBAOPS_LAMBDA {
        constexpr int N = tile.R * tile.P;
        for (int64_t slot = 0; slot < slots.count; ++slot) {
          const int64_t c = slots.first_channel(slot);
          Vec<A>* sums = all_sums + slot * slots.taps;
          tile.prefetch(image + c, static_cast<const T*>(grad) + c);
          Vec<A> g[N] = {}, total{};
          tile.for_each_pixel(static_cast<const T*>(grad) + c,
                              [&](int p, const T* pixel)
                                  MBAOPS_LAMBDA { total += g[p] = load(pixel, tile.lanes()); });
          sums[slots.taps - 1] += total;
          tile.for_each_group(image + c, [&](auto n, int64_t tap, const auto& visit) MBAOPS_LAMBDA {
            Vec<A> acc[n] = {};
            // An absent pixel's zero must not meet a sample, which may be infinite.
            visit([&](int p, int j, Vec<A> v) MBAOPS_LAMBDA {
              if (n == 1 || tile.has(p)) acc[j] += v * g[p];
            });
            MBAOPS_UNROLL
            for (int j = 0; j < n.value; ++j) sums[tap + j] += acc[j];
          });
        }
      });
}

template <class T, class A = Acc<T>>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const Sweep sweep(p, {p.rows}, {p.cols});
  const Slots<A> slots(p);
  const Vec<A>* weights = slots.pack(p.dtype, data.weight, data.bias, false, device);
  const int64_t vectors = p.batch * p.rows.out * p.cols.out * slots.count;
  parallel(device, p.batch * sweep.runs(), vectors * slots.taps * kLanes<A> / 4,
           [&](int64_t begin, int64_t end) {
             for (int64_t i = begin; i < end; ++i) {
               correlate<T>(sweep, i, slots, data.x, weights, data.activation, data.out);
             }
           });
}

template <class T, class A = Acc<T>>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const Sweep of_x(p, {p.rows}, {p.cols});
  const Sweep of_grad(p, Stencil::transposed(p.rows), Stencil::transposed(p.cols));
  const Slots<A> slots(p);
  const Vec<A>* flipped = slots.pack(p.dtype, data.weight, nullptr, true, device);

  // The runs are cut into slices: enough to occupy many threads and for float sums to stay
  // accurate, while their partial sums remain a small part of the work.
  const int64_t runs = p.batch * of_grad.runs(), pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t affordable =
      std::bit_floor<uint64_t>(std::max<int64_t>(pixels / (32 * slots.taps), 2));
  const int64_t slices = std::min(runs, std::max(std::min<int64_t>(affordable, 64), pixels >> 15));
  const int64_t slice_size = slots.count * slots.taps;
  Vec<A>* partial = data.grad_weight ? device.scratch_array<Vec<A>>(slices * slice_size) : nullptr;

  parallel(device, slices, pixels * slice_size * kLanes<A> / 2, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      Vec<A>* sums = partial ? partial + slice * slice_size : nullptr;
      if (sums) std::fill_n(sums, slice_size, Vec<A>{});
      for (int64_t i = runs * slice / slices; i < runs * (slice + 1) / slices; ++i) {
        // Both gradients walk the batch together, so the second finds grad_out in cache.
        if (data.grad_x)
          correlate<T>(of_grad, i, slots, data.grad_out, flipped, Activation::none, data.grad_x);
        const int64_t last = sums ? (i + 1) * of_x.runs() / of_grad.runs() : 0;
        for (int64_t y = i * of_x.runs() / of_grad.runs(); y < last; ++y) {
          accumulate<T>(of_x, y, slots, data.x, data.grad_out, sums);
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
