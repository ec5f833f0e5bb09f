// Bilinear resizing of logits, a row at a time: each source row is resized horizontally once, for
// all classes, into a line that stays in cache. An output row is a blend of two lines.
#pragma once

#include <numeric>
#include <vector>

#include "core/upsample.h"
#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu::upsample {

template <class V>
MBAOPS_INLINE V mix(V low, V high, Element<V> share) {
  const V shares = splat(share);
  return low * (1 - shares) + high * shares;
}

template <class A>
struct Plan {
  static constexpr int L = kLanes<A>;

  Plan(const Upsample& p, int threads)
      : p(p),
        nchw(p.layout == Layout::nchw),
        class_step(nchw ? p.rows.in * p.cols.in : 1),
        pixel_step(nchw ? 1 : p.classes),
        vectors(ceil_div(p.cols.out, L)),
        bands(count_bands(p, threads)),
        first_output(p.rows.in + 1, p.rows.out) {
    for (int64_t x = 0; x < vectors * L; ++x) {
      columns.push_back(p.cols.blend<A>(std::min(x, p.cols.out - 1)));
    }
    for (int64_t y = 0; y < p.rows.out; ++y) shares.push_back(p.rows.blend<A>(y).share);
    for (int64_t y = p.rows.out; y-- > 0;) first_output[p.rows.blend<A>(y).low] = y;
    for (int64_t y = p.rows.in; y-- > 0;)
      first_output[y] = std::min(first_output[y], first_output[y + 1]);
  }

  // The threads get equal numbers of bands, or else many each. A band resizes one row more than it
  // owns, so it owns about two or more.
  static int64_t count_bands(const Upsample& p, int64_t threads) {
    const int64_t equal = threads / std::gcd(p.batch, threads);
    return std::min({equal, ceil_div(8 * threads, p.batch), ceil_div(p.rows.in, 2)});
  }

  bool resizes() const { return p.rows.in != p.rows.out || p.cols.in != p.cols.out; }
  int64_t tasks() const { return p.batch * bands; }
  int64_t first_row(int64_t band) const { return p.rows.in * band / bands; }
  // A pixel's label and logarithm count as four more classes.
  int64_t work() const {
    return p.batch * (p.classes + 4) * p.rows.out * p.cols.out * sizeof(A) / 4;
  }
  // A line holds, for each vector of columns, one vector for each class.
  int64_t line_size() const { return vectors * p.classes; }
  int64_t row_offset(int64_t n, int64_t y) const {
    return n * p.classes * p.rows.in * p.cols.in + y * p.cols.in * pixel_step;
  }

  Upsample p;
  bool nchw;
  int64_t class_step, pixel_step, vectors, bands;
  // For each source row, the first output row whose upper source is that row or a later one.
  std::vector<int64_t> first_output;
  std::vector<A> shares;  // of each output row's lower source
  std::vector<Blend<A>> columns;
};

// One thread's two lines. Resizing is vectorised over classes, and transposed in registers.
template <class A>
class Lines {
 public:
  static constexpr int L = kLanes<A>;
  using V = Vec<A>;

  Lines(const Plan<A>& plan, Arena& arena)
      : plan_(plan),
        row_(arena.take<V>(round_up(plan.p.cols.in, L))),
        upper_(arena.take<V>(plan.line_size())),
        lower_(arena.take<V>(plan.line_size())) {}

  // Calls f(image, y, upper, lower) for each source row y of a task. The lines are the sources of
  // the output rows from first_output[y] to first_output[y + 1].
  template <class F>
  void sweep(int64_t task, const void* logits, const F& f) {
    const int64_t n = task / plan_.bands, band = task % plan_.bands;
    const ResizeAxis rows = plan_.p.rows;
    int64_t lower_holds = -1;
    for (int64_t y = plan_.first_row(band); y < plan_.first_row(band + 1); ++y) {
      const int64_t first = plan_.first_output[y], end = plan_.first_output[y + 1];
      if (first < end && rows.in == rows.out) {
        resize(logits, n, y, upper_);
      } else if (first < end) {
        lower_holds == y ? std::swap(upper_, lower_) : resize(logits, n, y, upper_);
        resize(logits, n, lower_holds = std::min(y + 1, rows.in - 1), lower_);
      }
      count_work((end - first) * plan_.line_size() * kStepsOfClass);
      f(n, y, upper_, rows.in == rows.out ? upper_ : lower_);
    }
  }

  // This is the transpose of `resize`. It writes a row of the gradient, with these steps between
  // its values.
  void resize_backward(const V* line, A* row, int64_t class_step, int64_t pixel_step) {
    const int64_t classes = plan_.p.classes, width = plan_.p.cols.in;
    if (keeps_width() && pixel_step == 1) {
      for (int64_t c = 0; c < classes; ++c) {
        for (int64_t x = 0; x < width; x += L)
          store(row + c * class_step + x, line[x / L * classes + c], width - x);
      }
      return;
    }
    for (int64_t c = 0; c < classes; c += L) {
      std::fill_n(row_, round_up(width, L), V{});
      if (keeps_width()) {
        for (int64_t v = 0; v < plan_.vectors; ++v)
          read_square(line + v * classes + c, classes - c, row_ + v * L);
      }
      if (!keeps_width()) add_to_sources(line + c, classes - c);
      for (int64_t x = 0; x < width; x += L) {
        if (pixel_step == 1) transpose(row_ + x);
        for (int64_t i = 0; i < std::min<int64_t>(L, pixel_step == 1 ? classes - c : width - x);
             ++i) {
          pixel_step == 1 ? store(row + (c + i) * class_step + x, row_[x + i], width - x)
                          : store(row + (x + i) * pixel_step + c, row_[x + i], classes - c);
        }
      }
    }
  }

 private:
  // About this many vector operations resize one class, or take it through an output row.
  static constexpr int kStepsOfClass = 16;

  bool keeps_width() const { return plan_.p.cols.in == plan_.p.cols.out; }

  static MBAOPS_INLINE void read_square(const V* from, int64_t count, V* square) {
    V block[L];
    MBAOPS_UNROLL
    for (int i = 0; i < L; ++i) block[i] = i < count ? from[i] : V{};
    transpose(block);
    MBAOPS_UNROLL
    for (int i = 0; i < L; ++i) square[i] = block[i];
  }

  // Adds the gradient of `count` classes, or of a vector of them, to row_. The sums for a pair of
  // sources stay in registers while the columns share that pair.
  void add_to_sources(const V* line, int64_t count) {
    const Blend<A>* blend = plan_.columns.data();
    const Blend<A>* pair = blend;
    V* const row = row_;
    V low{}, high{};
    auto flush = [&]() MBAOPS_LAMBDA {
      row[pair->low] += std::exchange(low, V{});
      row[pair->high] += std::exchange(high, V{});
    };
    for (int64_t v = 0; v < plan_.vectors; ++v, line += plan_.p.classes) {
      V square[L];
      read_square(line, count, square);
      MBAOPS_UNROLL
      for (int i = 0; i < L; ++i, ++blend) {
        if (blend->low != pair->low) flush(), pair = blend;
        const V share = splat(blend->share);
        low += square[i] * (1 - share), high += square[i] * share;
      }
    }
    flush();
  }

  void resize(const void* logits, int64_t n, int64_t y, V* line) {
    const int64_t classes = plan_.p.classes, width = plan_.p.cols.in;
    count_work(plan_.line_size() * kStepsOfClass);
    const bool direct = plan_.nchw && keeps_width();
    for (int64_t c = 0; c < classes; c += L) {
      const int64_t count = std::min<int64_t>(L, classes - c);
      with_storage<A>(plan_.p.dtype, [&]<class T>(T) {
        const T* source =
            static_cast<const T*>(logits) + plan_.row_offset(n, y) + c * plan_.class_step;
        for (int64_t x = 0; !plan_.nchw && x < width; ++x)
          row_[x] = load(source + x * classes, count);
        for (int64_t x = 0; plan_.nchw && x < width; x += L) {
          V* square = direct ? line + x / L * classes + c : row_ + x;
          for (int64_t i = 0; i < count; ++i)
            square[i] = load(source + i * plan_.class_step + x, width - x);
          if (!direct) read_square(square, count, square);
        }
      });
      const V* row = row_;
      const Blend<A>* blend = plan_.columns.data();
      for (int64_t v = 0; !direct && v < plan_.vectors; ++v) {
        V square[L];
        MBAOPS_UNROLL
        for (int i = 0; i < L; ++i, ++blend) {
          square[i] = keeps_width() ? row[blend->low]
                                    : mix(row[blend->low], row[blend->high], blend->share);
        }
        transpose(square);
        MBAOPS_UNROLL
        for (int i = 0; i < L; ++i) {
          if (i < count) line[v * classes + c + i] = square[i];
        }
      }
    }
  }

  const Plan<A>& plan_;
  V *row_, *upper_, *lower_;
};

}  // namespace mbaops::cpu::upsample
