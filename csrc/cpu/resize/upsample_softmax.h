// A pass over the softmax of resized logits at their labelled pixels, and over its gradient. What
// is summed, and what the gradient is, comes from a term: see `sum_term`.
//
// An output row's gradient is added to two gradient lines, which are resized back when they are
// complete. A task owns a band of source rows of one image; the gradient of the row below the band
// is added afterwards, in order.
#pragma once

#include <vector>

#include "cpu/resize/upsample_lines.h"

namespace mbaops::cpu::upsample {

// One vector of pixels in an output row. Its methods call back for each class c in turn, with
// `distance` zero at the pixels whose label is c. Where the logits are not `Resized`, the row has
// one source row, and that has no other output row.
template <class A, bool Resized>
struct Pixels {
  using V = Vec<A>;

  // Sets `largest`, `chosen` and `total`. Calls visit(c, distance, z - largest, exp(z - largest)).
  template <class Visit>
  MBAOPS_INLINE void softmax(Visit visit) {
    largest = splat(-std::numeric_limits<A>::infinity()), chosen = total = V{};
    Mask<A> distance = label;
    for (int64_t c = 0; c < classes; ++c, distance -= 1) {
      const V z = scores[c] = Resized ? mix(upper[c], lower[c], share) : upper[c];
      largest = max(largest, z);
      chosen = distance == 0 ? z : chosen;
    }
    for_classes([&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      const V shifted = scores[c] - largest, power = scores[c] = exp<true>(shifted);
      total += power;
      visit(c, distance, shifted, power);
    });
  }

  template <class Visit>
  MBAOPS_INLINE void for_classes(Visit visit) const {
    Mask<A> distance = label;
    for (int64_t c = 0; c < classes; ++c, distance -= 1) visit(c, distance);
  }

  // Adds gradient(c, distance), the gradient of z, unless no gradient is wanted.
  template <class Gradient>
  MBAOPS_INLINE void add_gradient(Gradient gradient) const {
    if (!upper_grad) return;
    for_classes([&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      const V g = counted(gradient(c, distance));
      if constexpr (Resized) {
        upper_grad[c] += g * (1 - share);
        lower_grad[c] += g * share;
      } else {
        upper_grad[c] = g;
      }
    });
  }

  // Zeroes the pixels that do not count, even where they are NaN.
  MBAOPS_INLINE V counted(V values) const { return label < 0 ? V{} : values; }

  int64_t index, count;  // the first pixel's place in (N, H, W), and the pixels left in its row
  Mask<A> label;         // -1 where a pixel does not count
  V weight;              // the label's, or 0
  int64_t classes;
  A share;
  const V *upper, *lower;
  V *upper_grad, *lower_grad;
  V* scores;                 // exp(z - largest) for each class
  V largest, chosen, total;  // the largest z; the label's z; the sum of `scores`
};

template <class A, class Term>
class Band {
 public:
  static constexpr int L = kLanes<A>;
  using V = Vec<A>;

  Band(const Plan<A>& plan, const LabelledLogits& data, const Term& term, Arena& arena)
      : plan_(plan),
        data_(data),
        term_(term),
        lines_(plan, arena),
        scores_(arena.take<V>(plan.p.classes)),
        sums_(arena.take<V>(term.sums)),
        upper_grad_(arena.take<V>(plan.line_size())),
        lower_grad_(arena.take<V>(plan.line_size())) {}

  // Adds the term's sums, and then the number of labels out of range, to `totals`. `below` receives
  // the band's share of the gradient of the next band's first row, as a matrix of classes by
  // columns.
  void run(int64_t task, double* totals, A* below) {
    A* grad = static_cast<A*>(data_.grad_sum);
    const bool resized = plan_.resizes();
    const int64_t size = grad && resized ? plan_.line_size() : 0;
    std::fill_n(upper_grad_, size, V{});
    std::fill_n(lower_grad_, size, V{});
    std::fill_n(sums_, term_.sums, V{});
    lines_.sweep(task, data_.logits, [&](int64_t n, int64_t y, const V* upper, const V* lower) {
      resized ? add_rows<true>(n, y, upper, lower, totals)
              : add_rows<false>(n, y, upper, lower, totals);
      if (!grad) return;
      // The last row is its own lower neighbour.
      for (int64_t i = 0; y == plan_.p.rows.in - 1 && i < size; ++i)
        upper_grad_[i] += lower_grad_[i];
      lines_.resize_backward(upper_grad_, grad + plan_.row_offset(n, y), plan_.class_step,
                             plan_.pixel_step);
      std::swap(upper_grad_, lower_grad_);
      std::fill_n(lower_grad_, size, V{});
    });
    flush(totals);
    if (below) lines_.resize_backward(upper_grad_, below, plan_.p.cols.in, 1);
  }

 private:
  // After this many addends, a sum moves on to double precision.
  static constexpr int kAddendsInLane = 64;

  void flush(double* totals) {
    for (int64_t k = 0; k < term_.sums; ++k) totals[k] += sum(std::exchange(sums_[k], V{}));
    addends_ = 0;
  }

  // Reads up to a vector of labels. A pixel that does not count gets the label -1, and its lane of
  // `strays` is raised if its label is out of range.
  MBAOPS_INLINE Mask<A> read_labels(const int64_t* target, int64_t count, Mask<A>& strays) const {
    const int64_t ignored = data_.ignore_index;
    int64_t padded[L];
    if (count < L) {
      std::fill(std::copy_n(target, count, padded), padded + L, ignored);
      target = padded;
    }
    Mask<A> label, high{}, difference;
    std::memcpy(&label, target, sizeof label);
    if constexpr (sizeof(A) == 4) {
      // The labels fill two vectors, and are compared as two 32-bit halves.
      Mask<A> second;
      std::memcpy(&second, target + L / 2, sizeof second);
      high = unzip<1>(label, second), label = unzip<0>(label, second);
      difference = (label ^ static_cast<int>(ignored)) | (high ^ static_cast<int>(ignored >> 32));
    } else {
      difference = label ^ ignored;
    }
    const Mask<A> none = Mask<A>{} - 1;
    label = high == 0 ? max(label, none) : none;
    label = label < static_cast<int>(plan_.p.classes) ? label : none;
    strays -= difference == 0 ? Mask<A>{} : Mask<A>(label < 0);
    return difference == 0 ? none : label;
  }

  MBAOPS_INLINE V weights_of(Mask<A> label) const {
    V weight = splat<A>(1);
    if (const A* weights = static_cast<const A*>(data_.weight)) {
      const Mask<A> index = max(label, Mask<A>{});
      MBAOPS_UNROLL
      for (int i = 0; i < L; ++i) weight[i] = weights[index[i]];
    }
    return label < 0 ? V{} : weight;
  }

  // Logits at full size are bound by memory, and are read in runs too short for the hardware to
  // follow. This fetches the gradient of the pixels at offset `first`, and the logits below them.
  MBAOPS_INLINE void prefetch(int64_t first) const {
    const Upsample& p = plan_.p;
    const int64_t step = plan_.nchw ? plan_.class_step : L, bytes = bytes_of(p.dtype);
    const char* logits =
        static_cast<const char*>(data_.logits) + (first + p.cols.in * plan_.pixel_step) * bytes;
    const A* grad = static_cast<const A*>(data_.grad_sum);
    for (int64_t c = 0; c < p.classes; ++c) {
      __builtin_prefetch(logits + c * step * bytes, 0, 2);
      if (grad) __builtin_prefetch(grad + first + c * step, 1, 2);
    }
  }

  // Adds the output rows below the source row y. They take turns at each vector of columns, so that
  // its part of the lines stays in the L1 cache. Inlined, the loops would run out of registers.
  template <bool Resized>
  [[gnu::noinline]] void add_rows(int64_t n, int64_t y, const V* upper, const V* lower,
                                  double* totals) {
    const int64_t classes = plan_.p.classes, width = plan_.p.cols.out;
    const int64_t top = plan_.first_output[y], bottom = plan_.first_output[y + 1];
    const Term term = term_;  // no store can change a copy, so it stays in registers
    V *scores = scores_, *sums = sums_, *upper_grad = data_.grad_sum ? upper_grad_ : nullptr,
      *lower_grad = lower_grad_;
    Mask<A> strays{};
    for (int64_t x = 0, first = 0; x < width; x += L, first += classes) {
      if constexpr (!Resized) prefetch(plan_.row_offset(n, y) + x * plan_.pixel_step);
      for (int64_t row = top; row < bottom; ++row) {
        const int64_t index = (n * plan_.p.rows.out + row) * width + x;
        __builtin_prefetch(data_.target + index + (bottom - top) * width, 0, 2);
        const Mask<A> label = read_labels(data_.target + index, width - x, strays);
        Pixels<A, Resized> pixels{index,
                                  width - x,
                                  label,
                                  weights_of(label),
                                  classes,
                                  plan_.shares[row],
                                  upper + first,
                                  lower + first,
                                  upper_grad ? upper_grad + first : nullptr,
                                  lower_grad + first,
                                  scores};
        term(pixels, sums);
        if (++addends_ == kAddendsInLane) flush(totals);
      }
    }
    totals[term.sums] += sum(strays);
  }

  const Plan<A>& plan_;
  const LabelledLogits& data_;
  const Term& term_;
  Lines<A> lines_;
  V *scores_, *sums_;
  V *upper_grad_, *lower_grad_;
  int addends_ = 0;
};

// Calls term(pixels, sums) for each vector of pixels, which adds to `term.sums` vectors and may add
// a gradient. Returns those sums, followed by the number of labels that are out of range.
template <class A, class Term>
std::vector<double> sum_term(const Upsample& p, const LabelledLogits& data, const Term& term,
                             Device& device) {
  const Plan<A> plan(p, device.threads());
  const int64_t row_size = p.classes * p.cols.in, count = term.sums + 1;
  A* grad = static_cast<A*>(data.grad_sum);
  A* seams = grad && plan.resizes() ? device.scratch_array<A>(plan.tasks() * row_size) : nullptr;
  auto seam = [&](int64_t task) {
    return seams && (task + 1) % plan.bands ? seams + task * row_size : nullptr;
  };
  std::vector<double> partial(plan.tasks() * count), totals(count);
  parallel(
      device, plan.tasks(), 4 * plan.work(),
      [&](Arena& arena) { return Band<A, Term>(plan, data, term, arena); },
      [&](int64_t begin, int64_t end, Band<A, Term>& band) {
        for (int64_t task = begin; task < end; ++task)
          band.run(task, &partial[task * count], seam(task));
      });
  parallel(
      device, seams ? plan.tasks() : 0, plan.tasks() * row_size, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const A* below = seam(task);
          if (!below) continue;
          A* row = grad + plan.row_offset(task / plan.bands, plan.first_row(task % plan.bands + 1));
          for (int64_t c = 0; c < p.classes; ++c) {
            for (int64_t x = 0; x < p.cols.in; ++x)
              row[c * plan.class_step + x * plan.pixel_step] += *below++;
          }
        }
      });
  for (size_t i = 0; i < partial.size(); ++i) totals[i % count] += partial[i];
  return totals;
}

}  // namespace mbaops::cpu::upsample
