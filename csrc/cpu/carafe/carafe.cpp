// CARAFE on staged tiles, vectorised over pixels. With b a sub-pixel, t = (i, j) a tap, p a pixel
// of the tile and d(t) the tap's offset from it:
//   out[c,b,p]        = sum_t mask[t,b,p] * x[c, p + d(t)]
//   grad_mask[t,b,p]  = sum_c grad[c,b,p] * x[c, p + d(t)]
//   part[c,j,p]       = sum_ib (mask[t,b] * grad[c,b])[p - (i - r) rows]
//   grad_x[c,p]       = sum_j part[c,j, p - (j - r)]
// Each is a sum of outer products, so one register-tiled kernel serves all three.
//
// A task owns one tile of one group of one image, in all of its results. The FMA rate bounds it.
#include "core/carafe.h"

#include <vector>

#include "core/hardware.h"
#include "cpu/carafe/tiles.h"
#include "cpu/common/parallel.h"

namespace mbaops::cpu {
namespace {

// The offsets of one term of a sum, in its two operands.
struct TermOffsets {
  int64_t a, b;
};

// Describes out[m,n] = the sum over the terms of a[m] * b[n], which is added to `out` if `add`.
// Each element is one vector, and a step leads from one element to the next.
template <class A>
struct OuterProducts {
  const A* a;
  int64_t a_step;
  const A* b;
  int64_t b_step;
  A* out;
  int64_t out_a_step, out_b_step;
  const TermOffsets *terms, *end;
  bool add;
};

template <int M, int N, class A>
__attribute__((noinline)) void multiply_tile(const OuterProducts<A>& given, int64_t m0,
                                             int64_t n0) {
  const OuterProducts<A> p = given;
  const A *a = p.a + m0 * p.a_step, *b = p.b + n0 * p.b_step;
  A* out = p.out + m0 * p.out_a_step + n0 * p.out_b_step;
  Vec<A> acc[M][N] = {};
  for (const TermOffsets* term = p.terms; term < p.end; ++term) {
    const A *from_a = stepped(a + term->a), *from_b = stepped(b + term->b);
    Vec<A> right[N];
    MBAOPS_UNROLL
    for (int n = 0; n < N; ++n) right[n] = in_register(load(from_b + n * p.b_step));
    MBAOPS_UNROLL
    for (int m = 0; m < M; ++m) {
      const Vec<A> left = in_register(load(from_a + m * p.a_step));
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n) acc[m][n] += left * right[n];
    }
  }
  auto each_result = [&](const auto& f) MBAOPS_LAMBDA {
    MBAOPS_UNROLL
    for (int i = 0; i < M * N; ++i)
      f(out + i / N * p.out_a_step + i % N * p.out_b_step, acc[i / N][i % N]);
  };
  if (p.add) each_result([](A* target, Vec<A>& sum) MBAOPS_LAMBDA { sum += load(target); });
  each_result([](A* target, Vec<A> sum) MBAOPS_LAMBDA { store(target, sum); });
}

template <class A>
void multiply(const OuterProducts<A>& p, int64_t rows, int64_t columns) {
  constexpr int M = 6, N = kRegisters == 32 ? 4 : 2;
  for (int64_t m = 0; m < rows; m += M) {
    for (int64_t n = 0; n < columns; n += N) {
      with_count<M>(rows - m, [&](auto tall) {
        with_count<N>(columns - n, [&](auto wide) { multiply_tile<tall, wide>(p, m, n); });
      });
    }
  }
}

// How the maps are cut into tiles, and the terms of the three sums.
template <class A>
struct Plan {
  static constexpr int L = kLanes<A>;

  Plan(const Carafe& p, bool backward, int threads)
      : p(p),
        backward(backward),
        r(p.kernel / 2),
        taps(p.kernel * p.kernel),
        subpixels(p.scale * p.scale),
        group_channels(p.channels / p.groups),
        chunk(std::min<int64_t>(group_channels, p.layout == Layout::nchw ? 24 : 48)) {
    // The planes of one tile fill half of the L2 cache, or all of it in the backward pass.
    const int64_t planes = (taps * (1 + backward) + chunk) * subpixels + chunk * (1 + backward);
    const int64_t pixels =
        std::clamp<int64_t>((cache_sizes().l2 / 2 << backward) / sizeof(A) / planes, 4 * L, 2048);
    width = even_split(p.width, std::max<int64_t>(pixels / (backward ? 2 * p.kernel : 2), 2 * L));
    pitch = width + 2 * r;
    const int64_t rows_a_thread = ceil_div(p.batch * p.groups * p.height, threads);
    height =
        even_split(p.height, std::clamp(pixels / pitch - 2 * r * backward,
                                        std::min(backward * r + 1, rows_a_thread), rows_a_thread));
    across = ceil_div(p.width, width), down = ceil_div(p.height, height);

    // The first row of the tile itself starts on a vector. An odd number of vectors in a plane
    // spreads the planes over the cache's sets.
    start = round_up(r * pitch + r, L);
    span = round_up(height * pitch, L);
    halo_size = (ceil_div(start + span + r * pitch + 2 * r + L, L) | 1) * L;
    tile_size = ((span / L + 1) | 1) * L;
    mask_size = backward ? halo_size : tile_size;
    for (int64_t t = 0; !backward && t < taps; ++t) {
      over_taps.push_back(
          {(t / p.kernel - r) * pitch + t % p.kernel - r, t * subpixels * mask_size});
    }
    for (int64_t c = 0; backward && c < chunk; ++c) {
      over_channels.push_back({c * halo_size, c * subpixels * halo_size});
    }
    for (int64_t i = 0; backward && i < p.kernel; ++i) {
      for (int64_t b = 0; b < subpixels; ++b) {
        const int64_t row = b * halo_size - (i - r) * pitch;
        over_rows.push_back({i * p.kernel * subpixels * halo_size + row, row});
      }
    }
  }

  int64_t tasks() const { return p.batch * p.groups * down * across; }
  int64_t work() const { return p.batch * p.channels * p.height * p.width * taps * subpixels / 4; }

  MapSlice features(const void* data, int64_t scale) const {
    return {const_cast<void*>(data), p.dtype, p.layout, p.channels, p.height, p.width, scale};
  }
  // Logits hold their sub-pixels as channels, in the order that staging gives to masks.
  MapSlice masks(const void* data, int64_t n, int64_t group) const {
    const int64_t count = p.from_logits ? taps * subpixels : taps;
    return MapSlice{const_cast<void*>(data),    p.dtype,  p.mask_layout,
                    p.groups * count,           p.height, p.width,
                    p.from_logits ? 1 : p.scale}
        .select(n, group * count, count);
  }

  Carafe p;
  bool backward;
  int64_t r, taps, subpixels, group_channels, chunk;
  int64_t width, height, pitch, across, down;  // of tiles
  int64_t start, span, halo_size, tile_size, mask_size;
  std::vector<TermOffsets> over_taps, over_channels, over_rows;
};

template <class A>
struct SourceTile {
  SourceTile(const Plan<A>& plan, int64_t task) : plan(plan) {
    const int64_t left = task % plan.across * plan.width;
    const int64_t top = (task /= plan.across) % plan.down * plan.height;
    group = (task /= plan.down) % plan.p.groups, image = task / plan.p.groups;
    own = {top, std::min(top + plan.height, plan.p.height), left,
           std::min(left + plan.width, plan.p.width)};
    halo = {own.top - plan.r, own.bottom + plan.r, own.left - plan.r, own.right + plan.r};
    span = (own.bottom - own.top) * plan.pitch;
  }

  // `data` is where index 0, the first row's left halo, lies in the first plane.
  StagedPlanes<A> planes(A* data, int64_t size) const {
    return {data, size, plan.pitch, plan.r - own.left - own.top * plan.pitch};
  }

  // Zeroes the part of the halo that lies outside the map. Staging never writes there.
  void clear_outside(const StagedPlanes<A>& planes, int64_t count) const {
    for (int64_t y = halo.top; y < halo.bottom; ++y) {
      auto clear = [&](int64_t from, int64_t to) {
        A* row = planes.data + planes.index(y, 0);
        for (int64_t x = from; x < to; x += kLanes<A>) {
          for (int64_t i = 0; i < count; ++i) store(row + i * planes.size + x, Vec<A>{}, to - x);
        }
      };
      const bool outside = y < 0 || y >= plan.p.height;
      clear(halo.left, outside ? halo.right : 0);
      if (!outside) clear(plan.p.width, halo.right);
    }
  }

  int64_t vectors() const { return ceil_div(span, kLanes<A>); }

  // Returns a prefetcher for the chunk after the one that starts at `first`, if the group has one.
  BoxPrefetcher next_chunk(const MapSlice& map, int64_t first) const {
    const int64_t next = first + plan.chunk, end = (group + 1) * plan.group_channels;
    return {map.select(image, next, std::min(plan.chunk, end - next)), halo, vectors()};
  }

  // Calls f(first channel, count) for each chunk of the group's channels.
  template <class F>
  void for_each_chunk(const F& f) const {
    for (int64_t c = 0; c < plan.group_channels; c += plan.chunk) {
      f(group * plan.group_channels + c, std::min(plan.chunk, plan.group_channels - c));
    }
  }

  const Plan<A>& plan;
  int64_t image, group, span;
  Box own, halo;
};

// Takes the softmax over the taps of each sub-pixel, in place, for the indices [begin, end).
template <class A>
void softmax(const Plan<A>& plan, A* masks, int64_t begin, int64_t end) {
  const int64_t step = plan.subpixels * plan.mask_size, stop = plan.taps * step;
  for (int64_t b = 0; b < plan.subpixels; ++b) {
    for (A* m = masks + b * plan.mask_size + begin; m < masks + b * plan.mask_size + end;
         m += kLanes<A>) {
      Vec<A> largest = load(m), total{};
      for (int64_t t = step; t < stop; t += step) largest = max(largest, load(m + t));
      for (int64_t t = 0; t < stop; t += step) {
        const Vec<A> e = exp(load(m + t) - largest);
        store(m + t, e);
        total += e;
      }
      const Vec<A> scale = 1 / total;
      for (int64_t t = 0; t < stop; t += step) store(m + t, load(m + t) * scale);
    }
  }
}

// Turns the masks' gradient into that of their logits.
template <class A>
void softmax_backward(const Plan<A>& plan, const A* masks, A* grads, int64_t span) {
  const int64_t mask_step = plan.subpixels * plan.mask_size, step = plan.subpixels * plan.tile_size;
  for (int64_t b = 0; b < plan.subpixels; ++b) {
    for (int64_t p = 0; p < span; p += kLanes<A>) {
      const A* m = masks + b * plan.mask_size + p;
      A* g = grads + b * plan.tile_size + p;
      Vec<A> mean{};
      for (int64_t t = 0; t < plan.taps; ++t) mean += load(m + t * mask_step) * load(g + t * step);
      for (int64_t t = 0; t < plan.taps; ++t) {
        store(g + t * step, load(m + t * mask_step) * (load(g + t * step) - mean));
      }
    }
  }
}

// One thread's planes. The lanes between a tile's rows compute on leftover values, and are never
// read back. The planes start as zeros only because subnormal leftovers would slow the FMAs.
template <class A>
struct Workspace {
  Workspace(const Plan<A>& plan, Arena& arena) : plan(plan) {
    const int64_t masks = plan.taps * plan.subpixels, maps = plan.chunk * plan.subpixels;
    const int64_t start = plan.backward ? plan.start : 0;
    const int64_t sizes[] = {plan.chunk * plan.halo_size,
                             masks * plan.mask_size,
                             maps * plan.mask_size,
                             plan.backward * masks * plan.tile_size,
                             plan.backward * kPartChannels * plan.p.kernel * plan.tile_size,
                             plan.backward * plan.chunk * plan.tile_size};
    for (int64_t size : sizes) total += size;
    if (!(memory = arena.take<A>(total))) return;
    A* next = memory;
    auto take = [&, i = 0]() mutable { return std::exchange(next, next + sizes[i++]); };
    x = take() + plan.start, mask = take() + start, upsampled = take() + start;
    grad_mask = take(), part = take(), grad_x = take();
  }

  void prepare() { std::fill_n(memory, total, A{0}); }

  void forward(const SourceTile<A>& tile, const CarafeForward& data) {
    const int64_t size = plan.tile_size;
    stage(plan.masks(data.masks, tile.image, tile.group), tile.own, tile.planes(mask, size));
    if (plan.p.from_logits) softmax(plan, mask, 0, tile.span);
    tile.clear_outside(tile.planes(x, plan.halo_size), plan.chunk);
    tile.for_each_chunk([&](int64_t first, int64_t count) {
      stage_x(tile, data.x, first, count);
      const TermOffsets* terms = plan.over_taps.data();
      const MapSlice out = plan.features(data.out, plan.p.scale).select(tile.image, first, count);
      BoxPrefetcher outputs(out, tile.own, tile.vectors());
      BoxPrefetcher inputs = tile.next_chunk(plan.features(data.x, 1), first);
      for (int64_t p = 0; p < tile.span; p += kLanes<A>) {
        outputs.advance(), inputs.advance();
        multiply<A>({x + p, plan.halo_size, mask + p, size, upsampled + p, plan.subpixels * size,
                     size, terms, terms + plan.taps, false},
                    count, plan.subpixels);
      }
      unstage(out, tile.own, tile.planes(upsampled, size));
    });
  }

  void backward(const SourceTile<A>& tile, const CarafeBackward& data) {
    const StagedPlanes<A> masks = tile.planes(mask, plan.halo_size),
                          grads = tile.planes(upsampled, plan.halo_size);
    stage(plan.masks(data.masks, tile.image, tile.group), tile.halo, masks);
    if (plan.p.from_logits) softmax(plan, mask, -plan.start, tile.span + plan.r * plan.pitch);
    tile.clear_outside(masks, plan.taps * plan.subpixels);
    tile.clear_outside(grads, plan.chunk * plan.subpixels);
    tile.clear_outside(tile.planes(x, plan.halo_size), plan.chunk);
    bool add = false;
    tile.for_each_chunk([&](int64_t first, int64_t count) {
      stage(plan.features(data.grad_out, plan.p.scale).select(tile.image, first, count),
            data.grad_x ? tile.halo : tile.own, grads);
      if (data.grad_masks) {
        stage_x(tile, data.x, first, count);
        add_to_grad_mask(tile, count, std::exchange(add, true),
                         tile.next_chunk(plan.features(data.grad_out, plan.p.scale), first),
                         tile.next_chunk(plan.features(data.x, 1), first));
      }
      if (data.grad_x) {
        for (int64_t c = 0; c < count; c += kPartChannels)
          gather_grad_x(tile, c, std::min(kPartChannels, count - c));
        unstage(plan.features(data.grad_x, 1).select(tile.image, first, count), tile.own,
                tile.planes(grad_x, plan.tile_size));
      }
    });
    if (!data.grad_masks) return;
    if (plan.p.from_logits) softmax_backward(plan, mask, grad_mask, tile.span);
    unstage(plan.masks(data.grad_masks, tile.image, tile.group), tile.own,
            tile.planes(grad_mask, plan.tile_size));
  }

 private:
  static constexpr int64_t kPartChannels = 12;

  void stage_x(const SourceTile<A>& tile, const void* data, int64_t first, int64_t count) {
    stage(plan.features(data, 1).select(tile.image, first, count), tile.halo,
          tile.planes(x, plan.halo_size));
  }

  void add_to_grad_mask(const SourceTile<A>& tile, int64_t count, bool add, BoxPrefetcher grads,
                        BoxPrefetcher inputs) {
    const int64_t k = plan.p.kernel, size = plan.tile_size;
    const TermOffsets* terms = plan.over_channels.data();
    for (int64_t p = 0; p < tile.span; p += kLanes<A>) {
      grads.advance(), inputs.advance();
      for (int64_t i = 0; i < k; ++i) {
        multiply<A>({x + p + (i - plan.r) * plan.pitch - plan.r, 1, upsampled + p, plan.halo_size,
                     grad_mask + i * k * plan.subpixels * size + p, plan.subpixels * size, size,
                     terms, terms + count, add},
                    k, plan.subpixels);
      }
    }
  }

  void gather_grad_x(const SourceTile<A>& tile, int64_t first, int64_t count) {
    const int64_t k = plan.p.kernel, size = plan.tile_size, step = plan.subpixels * plan.halo_size;
    const TermOffsets* terms = plan.over_rows.data();
    for (int64_t p = 0; p < tile.span; p += kLanes<A>) {
      multiply<A>({mask + p, step, upsampled + first * step + p, step, part + p, size, k * size,
                   terms, terms + k * plan.subpixels, false},
                  k, count);
    }
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t p = plan.r; p < tile.span - plan.r; p += kLanes<A>) {
        Vec<A> total{};
        for (int64_t j = 0; j < k; ++j) total += load(part + (c * k + j) * size + p + plan.r - j);
        store(grad_x + (first + c) * size + p, total);
      }
    }
  }

  const Plan<A>& plan;
  int64_t total = 0;
  A *memory, *x, *mask, *grad_mask, *part, *grad_x;
  A* upsampled;  // out, or its gradient
};

// Calls f(workspace, tile) for every tile.
template <class F>
void for_each_tile(const Carafe& problem, bool backward, Device& device, const F& f) {
  with_accumulator(problem.dtype, [&]<class A>(A) {
    const Plan<A> plan(problem, backward, device.threads());
    parallel(
        device, plan.tasks(), plan.work(), [&](Arena& arena) { return Workspace<A>(plan, arena); },
        [&](int64_t begin, int64_t end, Workspace<A>& workspace) {
          workspace.prepare();
          for (int64_t task = begin; task < end; ++task) f(workspace, SourceTile<A>(plan, task));
        });
  });
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::carafe_forward(const Carafe& problem, const CarafeForward& data, Device& device) {
  cpu::for_each_tile(problem, false, device,
                     [&](auto& w, const auto& tile) { w.forward(tile, data); });
}

void mbaops::carafe_backward(const Carafe& problem, const CarafeBackward& data, Device& device) {
  cpu::for_each_tile(problem, true, device,
                     [&](auto& w, const auto& tile) { w.backward(tile, data); });
}
