// CARAFE, vectorised over the channels c of a group. With p a source pixel, b one of its
// sub-pixels, t a tap and d(t) the tap's offset:
//   out[p,b,c]           = sum_t mask[t,b,p] * x[p + d(t), c]
//   grad_mask[t,b,p]     = sum_c grad[p,b,c] * x[p + d(t), c]
//   grad_x[p + d(t), c] += sum_b mask[t,b,p] * grad[p,b,c]
//
// A task owns one row of a strip of columns of one group, in all of its results. A thread moves
// down its rows, and keeps the window's rows of x and of grad_x in rings. The FMA rate bounds it.
#include "core/carafe.h"

#include <vector>

#include "core/hardware.h"
#include "cpu/carafe/staging.h"
#include "cpu/common/parallel.h"

namespace mbaops::cpu {
namespace {

// Calls f<Count>(first) for consecutive blocks of `total` items, each of at most Max.
// A last block of one item would be slow, so it shares those of the block before.
template <int Max, class F>
MBAOPS_INLINE void for_blocks(int64_t total, const F& f) {
  for (int64_t first = 0, count; first < total; first += count) {
    count = total - first == Max + 1 ? Max / 2 + 1 : std::min<int64_t>(total - first, Max);
    with_count<Max>(count,
                    [&](auto known) MBAOPS_LAMBDA { f.template operator()<known()>(first); });
  }
}

// Adds left(m) * right(n) to each sum, loading every operand once.
template <class V, int M, int N>
MBAOPS_INLINE void add_products(V (&sums)[M][N], const auto& left, const auto& right) {
  V held[N];
  MBAOPS_UNROLL
  for (int n = 0; n < N; ++n) held[n] = in_register(right(n));
  MBAOPS_UNROLL
  for (int m = 0; m < M; ++m) {
    const V value = in_register(left(m));
    MBAOPS_UNROLL
    for (int n = 0; n < N; ++n) sums[m][n] += value * held[n];
  }
}

// How the maps are cut into strips, and the sizes of a thread's buffers.
template <class A>
struct Plan : Carafe {
  static constexpr int L = kLanes<A>;

  Plan(const Carafe& problem, bool backward, int threads)
      : Carafe(problem),
        backward(backward),
        r(kernel / 2),
        taps(kernel * kernel),
        subpixels(scale * scale),
        group_channels(channels / groups),
        vectors(ceil_div(group_channels, L)),
        in_place(layout == Layout::nhwc && dtype == accumulator(dtype) && group_channels % L == 0) {
    // An odd number of cache lines spreads the pixels over the cache's sets.
    constexpr int64_t kLine = kCacheLineBytes / sizeof(A);
    pitch = round_up(group_channels, kLine) | kLine;
    // The buffers, and the next row of each operand, should fit the L2 cache. Strips are narrower
    // where the threads would otherwise have too few rows to share evenly.
    const int64_t column =
        (kernel * pitch + taps * subpixels) * (1 + backward) + (subpixels + 1) * pitch * 2;
    const int64_t fitting = std::max<int64_t>(cache_sizes().l2 / sizeof(A) / column, 48);
    const int64_t shared = std::min(ceil_div(8 * threads, batch * groups * height), width / 24);
    strips = std::max(ceil_div(width, fitting), shared);

    const int64_t columns = ceil_div(width, strips), read = std::min(columns + 2 * r, width);
    ring_row = (columns + 4 * r) * pitch;
    plane = ((ceil_div(read, L) + 1) | 1) * L;
    pixel_step = in_place ? channels : pitch;
    row_step = (in_place ? width : read) * scale * pixel_step;
    for (int64_t b = 0; b < subpixels; ++b) {
      subpixel_offsets.push_back(b / scale * row_step + b % scale * pixel_step);
    }
  }

  int64_t tasks() const { return batch * groups * strips * height; }
  int64_t work() const { return batch * groups * height * width * vectors * taps * subpixels; }

  bool backward;
  int64_t r, taps, subpixels, group_channels, vectors;
  bool in_place;  // whether the upsampled map is used without staging
  int64_t pitch, strips, ring_row, plane;
  int64_t pixel_step, row_step;  // of the upsampled map, staged or not
  std::vector<int64_t> subpixel_offsets;
};

// The rows [top, bottom) and the columns [left, right) of one group of one image.
struct Tile {
  int64_t image, group, top, bottom, left, right;

  // The tile's strip of a tensor that has `count` channels in each group.
  Strip of(const Carafe& p, const void* data, Layout layout, int64_t count, int64_t scale) const {
    const int64_t channels = p.groups * count, width = p.width * scale;
    const int64_t area = p.height * scale * width;
    const int64_t channel_step = layout == Layout::nchw ? area : 1;
    const int64_t pixel_step = layout == Layout::nchw ? 1 : channels;
    const int64_t first =
        image * channels * area + group * count * channel_step + left * scale * pixel_step;
    char* start = static_cast<char*>(const_cast<void*>(data)) + first * bytes_of(p.dtype);
    return {start,     p.dtype,      layout,
            count,     p.height,     right - left,
            scale,     channel_step, width * pixel_step,
            pixel_step};
  }
  Strip features(const Carafe& p, const void* data, int64_t scale) const {
    return of(p, data, p.layout, p.channels / p.groups, scale);
  }
  // Logits hold their sub-pixels as channels, in the order that staging gives to masks.
  Strip masks(const Carafe& p, const void* data) const {
    const int64_t inner = p.from_logits ? p.scale : 1;
    return of(p, data, p.mask_layout, p.kernel * p.kernel * inner * inner, p.scale / inner);
  }

  Tile widened(const Carafe& p, int64_t by) const {
    return {
        image, group, top, bottom, std::max<int64_t>(left - by, 0), std::min(right + by, p.width)};
  }
};

template <class A>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : p_(plan),
        window_(arena.take<const A*>(p_.taps)),
        x_(arena.take<A>(p_.kernel * p_.ring_row)),
        grad_x_(arena.take<A>(p_.backward * p_.kernel * p_.ring_row)),
        masks_(arena.take<A>(p_.taps * p_.subpixels * p_.plane)),
        grad_masks_(arena.take<A>(p_.backward * p_.taps * p_.subpixels * p_.plane)),
        upsampled_(arena.take<A>(!p_.in_place * p_.scale * p_.row_step)),
        end_(arena.take<A>(0)) {}

  // The lanes past the last channel stay zero, and so does a row of grad_x between its uses.
  void prepare() { std::fill(x_, end_, A{0}); }

  void run(const Tile& tile, const CarafeForward& data) {
    const Strip x = start_window(tile, data.x), masks = tile.masks(p_, data.masks);
    const Strip out = tile.features(p_, data.out, p_.scale);
    for (int64_t y = tile.top; y < tile.bottom; ++y) {
      move_window(tile, x, y);
      stage_masks(masks, y);
      A* row = p_.in_place ? out.row<A>(y) : upsampled_;
      RowPrefetcher ahead[] = {{x, y + p_.r + 1, out.columns},
                               {masks, y + 1, out.columns},
                               {out, y + p_.in_place, out.columns}};
      for (int64_t q = 0; q < out.columns; ++q) {
        for (RowPrefetcher& operand : ahead) operand.advance();
        for_blocks<kSubpixels>(p_.subpixels, [&]<int M>(int64_t b) { reassemble<M>(q, b, row); });
      }
      if (!p_.in_place) move_features<false>(out, y, row, p_.pitch, p_.row_step);
    }
  }

  void run(const Tile& tile, const CarafeBackward& data) {
    // The gradient of x also comes from the pixels around the tile.
    const int64_t r = p_.r, reach = data.grad_x ? r : 0, columns = tile.right - tile.left;
    const Tile around = tile.widened(p_, reach);
    const int64_t first = tile.left - around.left;
    const Strip x = start_window(tile, data.x), masks = around.masks(p_, data.masks);
    const Strip grad = around.features(p_, data.grad_out, p_.scale);
    for (int64_t y = std::max<int64_t>(tile.top - reach, 0); y < tile.bottom + reach; ++y) {
      const A* row = p_.in_place ? grad.row<A>(y) : upsampled_;
      if (y < p_.height) {
        stage_masks(masks, y);
        if (!p_.in_place) move_features<true>(grad, y, upsampled_, p_.pitch, p_.row_step);
      }
      if (data.grad_masks && y >= tile.top && y < tile.bottom) {
        move_window(tile, x, y);
        RowPrefetcher ahead[] = {
            {x, y + r + 1, columns}, {masks, y + 1, columns}, {grad, y + 1, columns}};
        const A* own = row + first * p_.scale * p_.pixel_step;
        for (int64_t q = 0; q < columns; ++q) {
          for (RowPrefetcher& operand : ahead) operand.advance();
          for_blocks<kSubpixels>(p_.subpixels, [&]<int M>(int64_t b) { correlate<M>(q, b, own); });
        }
        if (p_.from_logits) softmax_backward(first, columns);
        move_masks<false>(tile.masks(p_, data.grad_masks), y, grad_masks_, p_.plane);
      }
      if (!data.grad_x) continue;
      if (y < p_.height) scatter_row(tile, y, row, first, grad.columns);
      if (y - r < tile.top) continue;
      A* complete = ring(grad_x_, y - r);
      move_features<false>(tile.features(p_, data.grad_x, 1), y - r, complete + 2 * r * p_.pitch,
                           p_.pitch, 0);
      std::fill_n(complete, p_.ring_row, A{0});
    }
  }

 private:
  using V = Vec<A>;
  static constexpr int L = kLanes<A>;
  // The sums of a block fill most of the registers.
  static constexpr int kSubpixels = 4, kOthers = kRegisters == 32 ? 4 : 3;

  // A ring's row starts 2r pixels before the tile.
  A* ring(A* rows, int64_t y) const { return rows + (y + p_.r) % p_.kernel * p_.ring_row; }

  void stage_x(const Tile& tile, const Strip& x, int64_t y) {
    A* row = ring(x_, y);
    if (y < 0 || y >= p_.height) return void(std::fill_n(row, p_.ring_row, A{0}));
    A* inside = row + (2 * p_.r - std::min(tile.left, p_.r)) * p_.pitch;
    std::fill(row + p_.r * p_.pitch, inside, A{0});
    move_features<true>(x, y, inside, p_.pitch, 0);
    std::fill_n(inside + x.columns * p_.pitch, p_.r * p_.pitch, A{0});
  }

  // Stages all but the last row of the first window, and returns the strip of x that they are from.
  Strip start_window(const Tile& tile, const void* data) {
    const Strip x = tile.widened(p_, p_.r).features(p_, data, 1);
    for (int64_t y = tile.top - p_.r; y < tile.top + p_.r; ++y) stage_x(tile, x, y);
    return x;
  }

  // Points window_ to the taps of the tile's first pixel in row y, and counts that row's work.
  void move_window(const Tile& tile, const Strip& x, int64_t y) {
    stage_x(tile, x, y + p_.r);
    count_work((tile.right - tile.left) * p_.taps * p_.subpixels * p_.vectors);
    for (int64_t i = 0; i < p_.kernel; ++i) {
      const A* row = ring(x_, y + i - p_.r) + p_.r * p_.pitch;
      for (int64_t j = 0; j < p_.kernel; ++j) window_[i * p_.kernel + j] = row + j * p_.pitch;
    }
  }

  // Stages a row of masks. Of logits, it takes the softmax over the taps of each sub-pixel.
  void stage_masks(const Strip& masks, int64_t y) {
    move_masks<true>(masks, y, masks_, p_.plane);
    const int64_t step = p_.subpixels * p_.plane, stop = p_.taps * step;
    for (int64_t b = 0; p_.from_logits && b < step; b += p_.plane) {
      for (A* m = masks_ + b; m < masks_ + b + masks.columns; m += L) {
        V largest = load(m), total{};
        for (int64_t t = step; t < stop; t += step) largest = max(largest, load(m + t));
        for (int64_t t = 0; t < stop; t += step) {
          const V e = exp<true>(load(m + t) - largest);
          store(m + t, e);
          total += e;
        }
        const V scale = 1 / total;
        for (int64_t t = 0; t < stop; t += step) store(m + t, load(m + t) * scale);
      }
    }
  }

  // Turns the gradient of the masks from pixel `first` on into that of their logits.
  void softmax_backward(int64_t first, int64_t columns) {
    const int64_t step = p_.subpixels * p_.plane, stop = p_.taps * step;
    for (int64_t b = 0; b < step; b += p_.plane) {
      for (int64_t q = b; q < b + columns; q += L) {
        const A* m = masks_ + first + q;
        A* g = grad_masks_ + q;
        V mean{};
        for (int64_t t = 0; t < stop; t += step) mean += load(m + t) * load(g + t);
        for (int64_t t = 0; t < stop; t += step) store(g + t, load(m + t) * (load(g + t) - mean));
      }
    }
  }

  // Writes M sub-pixels of pixel q, from b on, to a row of the output.
  template <int M>
  __attribute__((noinline)) void reassemble(int64_t q, int64_t b, A* row) const {
    const int64_t plane = p_.plane, step = p_.subpixels * plane, pixel = q * p_.pitch;
    const A *const *window = window_, *const *end = window + p_.taps;
    const A* masks = masks_ + b * plane + q;
    A* out[M];
    for (int m = 0; m < M; ++m)
      out[m] = row + q * p_.scale * p_.pixel_step + p_.subpixel_offsets[b + m];
    for_blocks<kOthers>(p_.vectors, [&]<int N>(int64_t v) MBAOPS_LAMBDA {
      V sums[M][N] = {};
      const A* mask = masks;
      for (const A* const* tap = window; tap < end; ++tap, mask = stepped(mask + step)) {
        const A* x = stepped(*tap + pixel + v * L);
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return splat(mask[m * plane]); },
            [&](int n) MBAOPS_LAMBDA { return load(x + n * L); });
      }
      MBAOPS_UNROLL
      for (int i = 0; i < M * N; ++i) store(out[i / N] + (v + i % N) * L, sums[i / N][i % N]);
    });
  }

  // Computes the gradient of the masks of M sub-pixels of pixel q, from b on.
  template <int M>
  __attribute__((noinline)) void correlate(int64_t q, int64_t b, const A* row) const {
    const int64_t plane = p_.plane, step = p_.subpixels * plane, count = p_.vectors * L;
    const A* grad[M];
    for (int m = 0; m < M; ++m)
      grad[m] = row + q * p_.scale * p_.pixel_step + p_.subpixel_offsets[b + m];
    for_blocks<kOthers>(p_.taps, [&]<int N>(int64_t t) MBAOPS_LAMBDA {
      V sums[M][N] = {};
      const A* x[N];
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n) x[n] = window_[t + n] + q * p_.pitch;
      for (int64_t c = 0; c < count; c += L) {
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return load(grad[m] + c); },
            [&](int n) MBAOPS_LAMBDA { return load(x[n] + c); });
      }
      A totals[round_up(M * N, L)];
      store_lane_sums<M * N>(sums[0], totals);
      A* target = grad_masks_ + t * step + b * plane + q;
      const A* from = stepped(totals);
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n, target = stepped(target + step)) {
        MBAOPS_UNROLL
        for (int m = 0; m < M; ++m) target[m * plane] = from[m * N + n];
      }
    });
  }

  template <int Count, int First = 0>
  static MBAOPS_INLINE void store_lane_sums(const V* vectors, A* totals) {
    store(totals + First, lane_sums<First, L, Count>(vectors));
    if constexpr (First + L < Count) store_lane_sums<Count, First + L>(vectors, totals);
  }

  // Adds what the source row y gives to the tile's rows of grad_x. `row` holds `columns` pixels of
  // the gradient, and the tile starts at its pixel `first`.
  void scatter_row(const Tile& tile, int64_t y, const A* row, int64_t first, int64_t columns) {
    const int64_t r = p_.r, top = std::max(y - r, tile.top),
                  bottom = std::min(y + r + 1, tile.bottom);
    count_work((bottom - top) * columns * p_.kernel * p_.subpixels * p_.vectors);
    for_blocks<kRegisters / 8>(p_.vectors, [&]<int N>(int64_t v) {
      for (int64_t to = top; to < bottom; ++to) {
        A* target = ring(grad_x_, to) + (r - first) * p_.pitch + v * L;
        for_blocks<5>(p_.kernel, [&]<int M>(int64_t j) {
          scatter<M, N>((to - y + r) * p_.kernel + j, row + v * L, target + j * p_.pitch, columns);
        });
      }
    });
  }

  // Does so for N vectors of channels and M adjacent taps from t on. The sums of M adjacent pixels
  // slide along the row in registers.
  template <int M, int N>
  __attribute__((noinline)) void scatter(int64_t t, const A* grad, A* target,
                                         int64_t columns) const {
    const int64_t plane = p_.plane, step = p_.subpixels * plane, pitch = p_.pitch;
    const int64_t *offsets = p_.subpixel_offsets.data(), *end = offsets + p_.subpixels;
    const int64_t grad_step = p_.scale * p_.pixel_step;
    V sums[M][N];
    MBAOPS_UNROLL
    for (int i = N; i < M * N; ++i)
      sums[i / N][i % N] = load(target + (i / N - 1) * pitch + i % N * L);
    for (const A *masks = masks_ + t * step, *stop = masks + columns; masks < stop;
         ++masks, grad += grad_step, target += pitch) {
      MBAOPS_UNROLL
      for (int i = 0; i < M * N; ++i) {
        sums[i / N][i % N] =
            i / N + 1 < M ? sums[i / N + 1][i % N] : load(target + (M - 1) * pitch + i % N * L);
      }
      const A* mask = masks;
      const int64_t* b = offsets;
      do {
        const A* from = stepped(grad + *b);
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return splat(mask[m * step]); },
            [&](int n) MBAOPS_LAMBDA { return load(from + n * L); });
        mask = stepped(mask + plane);
      } while (++b < end);
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n) store(target + n * L, sums[0][n]);
    }
    MBAOPS_UNROLL
    for (int i = N; i < M * N; ++i)
      store(target + (i / N - 1) * pitch + i % N * L, sums[i / N][i % N]);
  }

  const Plan<A>& p_;
  const A** window_;
  A *x_, *grad_x_, *masks_, *grad_masks_;
  A* upsampled_;  // a source row of the output or of its gradient, where those are staged
  A* end_;
};

template <class Data>
void run(const Carafe& problem, const Data& data, Device& device) {
  with_accumulator(problem.dtype, [&]<class A>(A) {
    const Plan<A> p(problem, std::is_same_v<Data, CarafeBackward>, device.threads());
    parallel(
        device, p.tasks(), p.work(), [&](Arena& arena) { return Worker<A>(p, arena); },
        [&](int64_t begin, int64_t end, Worker<A>& worker) {
          worker.prepare();
          while (begin < end) {
            const int64_t top = begin % p.height, rows = std::min(p.height - top, end - begin);
            const int64_t strip = begin / p.height % p.strips, map = begin / p.height / p.strips;
            worker.run({map / p.groups, map % p.groups, top, top + rows, p.width * strip / p.strips,
                        p.width * (strip + 1) / p.strips},
                       data);
            begin += rows;
          }
        });
  });
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::carafe_forward(const Carafe& problem, const CarafeForward& data, Device& device) {
  cpu::run(problem, data, device);
}

void mbaops::carafe_backward(const Carafe& problem, const CarafeBackward& data, Device& device) {
  cpu::run(problem, data, device);
}
