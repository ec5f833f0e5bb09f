// CARAFE. With p a source pixel, b one of its sub-pixels, c a channel of a group, t a tap and d(t)
// the tap's offset:
//   out[p,b,c]           = sum_t mask[t,b,p] * x[p + d(t), c]
//   grad_mask[t,b,p]     = sum_c grad[p,b,c] * x[p + d(t), c]
//   grad_x[p + d(t), c] += sum_b mask[t,b,p] * grad[p,b,c]
//
// A task owns one row of a strip of columns of one group, in all of its results. A thread moves
// down its rows, and keeps the window's rows of x and of grad_x in rings. The FMA rate bounds it.
#include "core/carafe.h"

#include "cpu/carafe/sums.h"

namespace mbaops::cpu::carafe {
namespace {

template <class A, bool Planar>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : p_(plan),
        x_(arena.take<A>(p_.kernel * p_.ring_row)),
        grad_x_(arena.take<A>(p_.backward * p_.kernel * p_.ring_row)),
        upsampled_(arena.take<A>(p_.upsampled_size)),
        masks_(arena.take<A>(p_.taps * p_.subpixels * p_.plane)),
        grad_masks_(arena.take<A>(p_.backward * p_.taps * p_.subpixels * p_.plane)),
        sums_{plan, arena.take<const A*>(p_.taps), masks_, grad_masks_} {}

  // The lanes past the last channel stay zero, and so does a row of grad_x between its uses. The
  // lanes past the last pixel are never read back, but subnormal values there would be slow.
  void prepare() { std::fill(grad_x_, grad_masks_, A{0}); }

  void run(const Tile& tile, const CarafeForward& data) {
    const Strip x = start_window(tile, data.x), masks = tile.masks(p_, data.masks);
    const Strip out = tile.features(p_, data.out, p_.scale);
    for (int64_t y = tile.top; y < tile.bottom; ++y) {
      move_window(tile, x, y);
      stage_masks(masks, y);
      A* row = p_.in_place ? out.row<A>(y) : upsampled_;
      sweep(out.columns,
            [&]<int M>(int64_t q, int64_t b) { sums_.template reassemble<M>(q, b, row); });
      if (!p_.in_place) move_features<false>(out, y, row);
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
        if (!p_.in_place) move_features<true>(grad, y, upsampled_);
      }
      if (data.grad_masks && y >= tile.top && y < tile.bottom) {
        move_window(tile, x, y);
        const A* own = row + first * p_.source_step;
        sweep(columns,
              [&]<int M>(int64_t q, int64_t b) { sums_.template correlate<M>(q, b, own); });
        if (p_.from_logits) softmax_backward(first, columns);
        move_planes<false>(tile.masks(p_, data.grad_masks), y, grad_masks_, p_.plane);
      }
      if (!data.grad_x) continue;
      if (y < p_.height) scatter_row(tile, y, row, first, grad.columns);
      if (y - r < tile.top) continue;
      A* complete = ring(grad_x_, y - r);
      move_features<false>(tile.features(p_, data.grad_x, 1), y - r, complete + 2 * r * p_.pitch);
      std::fill_n(complete, p_.ring_row, A{0});
    }
  }

 private:
  using V = Vec<A>;
  static constexpr int L = kLanes<A>;
  using S = Sums<A, Planar>;

  template <bool In>
  void move_features(const Strip& map, int64_t y, A* buffer) const {
    Planar ? move_planes<In>(map, y, buffer, p_.plane)
           : move_pixels<In>(map, y, buffer, p_.pitch, p_.row_step);
  }

  // A ring's row starts 2r pixels before the tile.
  A* ring(A* rows, int64_t y) const { return rows + (y + p_.r) % p_.kernel * p_.ring_row; }

  void stage_x(const Tile& tile, const Strip& x, int64_t y) {
    A* row = ring(x_, y);
    if (y < 0 || y >= p_.height) return void(std::fill_n(row, p_.ring_row, A{0}));
    move_features<true>(x, y, row + (2 * p_.r - std::min(tile.left, p_.r)) * p_.pitch);
  }

  // Stages all but the last row of the first window, and returns the strip of x that they are from.
  Strip start_window(const Tile& tile, const void* data) {
    const Strip x = tile.widened(p_, p_.r).features(p_, data, 1);
    std::fill_n(x_, p_.kernel * p_.ring_row, A{0});
    for (int64_t y = tile.top - p_.r; y < tile.top + p_.r; ++y) stage_x(tile, x, y);
    return x;
  }

  // Moves the window down to row y.
  void move_window(const Tile& tile, const Strip& x, int64_t y) {
    stage_x(tile, x, y + p_.r);
    for (int64_t i = 0; i < p_.kernel; ++i) {
      const A* row = ring(x_, y + i - p_.r) + p_.r * p_.pitch;
      for (int64_t j = 0; j < p_.kernel; ++j) sums_.window[i * p_.kernel + j] = row + j * p_.pitch;
    }
  }

  // Stages a row of masks. Of logits, it takes the softmax over the taps of each sub-pixel.
  void stage_masks(const Strip& masks, int64_t y) {
    move_planes<true>(masks, y, masks_, p_.plane);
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

  // Calls f<M>(q, b) for the blocks of sub-pixels in a row.
  template <class F>
  void sweep(int64_t columns, const F& f) const {
    count_work(p_.taps * p_.work(columns));
    for (int64_t q = 0; q < columns; q += S::kPixels) {
      for_blocks<S::kSubpixels>(p_.subpixels,
                                [&]<int M>(int64_t b) { f.template operator()<M>(q, b); });
    }
  }

  // Adds what the source row y gives to the tile's rows of grad_x. `row` holds `columns` pixels of
  // the gradient, and the tile starts at its pixel `first`.
  void scatter_row(const Tile& tile, int64_t y, const A* row, int64_t first, int64_t columns) {
    const int64_t r = p_.r, top = std::max(y - r, tile.top), end = std::min(y + r + 1, tile.bottom);
    count_work((end - top) * p_.kernel * p_.work(columns));
    for_blocks<Planar ? 4 : kRegisters / 8>(p_.vectors, [&]<int N>(int64_t v) {
      const A* grad = row + v * sums_.upsampled_step();
      for (int64_t to = top; to < end; ++to) {
        A* target = ring(grad_x_, to) + (r - first) * p_.pitch + v * sums_.ring_step();
        for_blocks<Planar ? 1 : 5>(p_.kernel, [&]<int M>(int64_t j) {
          sums_.template scatter<M, N>((to - y + r) * p_.kernel + j, grad, target + j * p_.pitch,
                                       columns);
        });
      }
    });
  }

  const Plan<A>& p_;
  A *x_, *grad_x_;  // the rings
  A* upsampled_;    // a source row of the output or of its gradient, where those are staged
  A *masks_, *grad_masks_;
  S sums_;
};

template <class A, bool Planar, class Data>
void run_tiles(const Plan<A>& p, const Data& data, Device& device) {
  parallel(
      device, p.tasks(), p.batch * p.groups * p.height * p.taps * p.work(p.width),
      [&](Arena& arena) { return Worker<A, Planar>(p, arena); },
      [&](int64_t begin, int64_t end, Worker<A, Planar>& worker) {
        worker.prepare();
        while (begin < end) {
          const int64_t top = begin % p.height, rows = std::min(p.height - top, end - begin);
          const int64_t strip = begin / p.height % p.strips, map = begin / p.height / p.strips;
          const int64_t left = p.width * strip / p.strips, right = p.width * (strip + 1) / p.strips;
          worker.run({map / p.groups, map % p.groups, top, top + rows, left, right}, data);
          begin += rows;
        }
      });
}

template <class Data>
void run(const Carafe& problem, const Data& data, Device& device) {
  with_accumulator(problem.dtype, [&]<class A>(A) {
    const Plan<A> plan(problem, std::is_same_v<Data, CarafeBackward>, device.threads());
    plan.planar ? run_tiles<A, true>(plan, data, device) : run_tiles<A, false>(plan, data, device);
  });
}

}  // namespace
}  // namespace mbaops::cpu::carafe

void mbaops::carafe_forward(const Carafe& problem, const CarafeForward& data, Device& device) {
  cpu::carafe::run(problem, data, device);
}

void mbaops::carafe_backward(const Carafe& problem, const CarafeBackward& data, Device& device) {
  cpu::carafe::run(problem, data, device);
}
