// The three sums of CARAFE (see carafe.cpp) on one row. Each is a sum of outer products, of which a
// block stays in registers.
#pragma once

#include "cpu/carafe/plan.h"

namespace mbaops::cpu::carafe {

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

template <class A, bool Planar>
struct Sums {
  using V = Vec<A>;
  static constexpr int L = kLanes<A>;
  // The source pixels in a vector, and the sizes of a block whose sums fill most of the registers.
  static constexpr int kPixels = Planar ? L : 1, kSubpixels = 4, kOthers = kRegisters == 32 ? 4 : 3;

  // The steps from one vector of a pixel to its next, in a ring and in the upsampled map.
  int64_t ring_step() const { return Planar ? p.plane : L; }
  int64_t upsampled_step() const { return Planar ? p.subpixels * p.plane : L; }

  static MBAOPS_INLINE V load_mask(const A* mask) { return Planar ? load(mask) : splat(*mask); }

  // Writes M sub-pixels of pixel q, from b on, to a row of the output.
  template <int M>
  __attribute__((noinline)) void reassemble(int64_t q, int64_t b, A* row) const {
    const int64_t plane = p.plane, step = p.subpixels * plane, pixel = q * p.pitch;
    const int64_t x_step = ring_step(), out_step = upsampled_step();
    const A *const *taps = window, *const *end = taps + p.taps;
    const A* first_mask = masks + b * plane + q;
    A* out[M];
    for (int m = 0; m < M; ++m) out[m] = row + q * p.source_step + p.subpixel_offsets[b + m];
    for_blocks<kOthers>(p.vectors, [&]<int N>(int64_t v) MBAOPS_LAMBDA {
      V sums[M][N] = {};
      const A* mask = first_mask;
      for (const A* const* tap = taps; tap < end; ++tap, mask = stepped(mask + step)) {
        const A* x = stepped(*tap + pixel + v * x_step);
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return load_mask(mask + m * plane); },
            [&](int n) MBAOPS_LAMBDA { return load(x + n * x_step); });
      }
      MBAOPS_UNROLL
      for (int i = 0; i < M * N; ++i)
        store(out[i / N] + (v + i % N) * out_step, sums[i / N][i % N]);
    });
  }

  // Computes the gradient of the masks of M sub-pixels of pixel q, from b on.
  template <int M>
  __attribute__((noinline)) void correlate(int64_t q, int64_t b, const A* row) const {
    const int64_t plane = p.plane, step = p.subpixels * plane, vectors = p.vectors;
    const int64_t x_step = ring_step(), grad_step = upsampled_step();
    const A* grad[M];
    for (int m = 0; m < M; ++m) grad[m] = row + q * p.source_step + p.subpixel_offsets[b + m];
    for_blocks<kOthers>(p.taps, [&]<int N>(int64_t t) MBAOPS_LAMBDA {
      V sums[M][N] = {};
      const A* x[N];
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n) x[n] = window[t + n] + q * p.pitch;
      for (int64_t v = 0; v < vectors; ++v) {
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return load(grad[m] + v * grad_step); },
            [&](int n) MBAOPS_LAMBDA { return load(x[n] + v * x_step); });
      }
      A totals[round_up(M * N, L)];
      if constexpr (!Planar) store_lane_sums<M * N>(sums[0], totals);
      A* target = grad_masks + t * step + b * plane + q;
      const A* from = Planar ? nullptr : stepped(totals);
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n, target = stepped(target + step)) {
        MBAOPS_UNROLL
        for (int m = 0; m < M; ++m) {
          Planar ? store(target + m * plane, sums[m][n])
                 : void(target[m * plane] = from[m * N + n]);
        }
      }
    });
  }

  template <int Count, int First = 0>
  static MBAOPS_INLINE void store_lane_sums(const V* vectors, A* totals) {
    store(totals + First, lane_sums<First, L, Count>(vectors));
    if constexpr (First + L < Count) store_lane_sums<Count, First + L>(vectors, totals);
  }

  // Adds what `columns` pixels of the gradient give to a row of grad_x, through M adjacent taps
  // from t on and in N vectors. The sums of M adjacent pixels slide along the row in registers.
  // Planar sums cannot slide, so there M is 1.
  template <int M, int N>
  __attribute__((noinline)) void scatter(int64_t t, const A* grad, A* target,
                                         int64_t columns) const {
    const int64_t plane = p.plane, step = p.subpixels * plane, pitch = p.pitch;
    const int64_t source_step = p.source_step, x_step = ring_step(), grad_step = upsampled_step();
    const int64_t *offsets = p.subpixel_offsets.data(), *end = offsets + p.subpixels;
    auto at = [&](int m, int n) MBAOPS_LAMBDA { return target + m * pitch + n * x_step; };
    V sums[M][N];
    MBAOPS_UNROLL
    for (int i = N; i < M * N; ++i) sums[i / N][i % N] = load(at(i / N - 1, i % N));
    for (const A *pixel = masks + t * step, *stop = pixel + columns; pixel < stop;
         pixel += kPixels, grad += kPixels * source_step, target += kPixels * pitch) {
      MBAOPS_UNROLL
      for (int i = 0; i < M * N; ++i) {
        sums[i / N][i % N] = i / N + 1 < M ? sums[i / N + 1][i % N] : load(at(M - 1, i % N));
      }
      const A* mask = pixel;
      const int64_t* b = offsets;
      do {
        const A* from = stepped(grad + *b);
        add_products(
            sums, [&](int m) MBAOPS_LAMBDA { return load_mask(mask + m * step); },
            [&](int n) MBAOPS_LAMBDA { return load(from + n * grad_step); });
        mask = stepped(mask + plane);
      } while (++b < end);
      MBAOPS_UNROLL
      for (int n = 0; n < N; ++n) store(at(0, n), sums[0][n], Planar ? stop - pixel : L);
    }
    MBAOPS_UNROLL
    for (int i = N; i < M * N; ++i) store(at(i / N - 1, i % N), sums[i / N][i % N]);
  }

  const Plan<A>& p;
  const A** window;  // where each tap of the row's first pixel lies in the ring of x
  A *masks, *grad_masks;
};

}  // namespace mbaops::cpu::carafe
