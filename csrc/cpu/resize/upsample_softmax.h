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
        labels_(arena.take<Element<Mask<A>>>(plan.vectors * L)),
        weights_(arena.take<A>(plan.vectors * L)),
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
    int64_t addends = 0;
    auto flush = [&] {
      for (int64_t k = 0; k < term_.sums; ++k) totals[k] += sum(std::exchange(sums_[k], V{}));
      addends = 0;
    };
    lines_.sweep(
        task, data_.logits,
        [&](int64_t row, A share, const V* upper, const V* lower) {
          totals[term_.sums] += read_labels(row);
          resized ? add_row<true>(row, share, upper, lower)
                  : add_row<false>(row, share, upper, lower);
          if ((addends += plan_.vectors) >= kAddendsInLane) flush();
        },
        [&](int64_t n, int64_t y) {
          if (!grad) return;
          // The last row is its own lower neighbour.
          for (int64_t i = 0; y == plan_.p.rows.in - 1 && i < size; ++i)
            upper_grad_[i] += lower_grad_[i];
          lines_.resize_backward(upper_grad_, grad + plan_.row_offset(n, y), plan_.class_step,
                                 plan_.pixel_step);
          std::swap(upper_grad_, lower_grad_);
          std::fill_n(lower_grad_, size, V{});
        });
    flush();
    if (below) lines_.resize_backward(upper_grad_, below, plan_.p.cols.in, 1);
  }

 private:
  // After about this many addends, a sum moves on to double precision.
  static constexpr int kAddendsInLane = 64;

  // A pixel that does not count gets the label -1 and the weight 0. Returns the number of
  // labels that are out of range.
  int64_t read_labels(int64_t row) {
    using Labels = typename VectorOf<int64_t, 8 * L>::type;
    const int64_t width = plan_.p.cols.out, ignored = data_.ignore_index;
    const A* class_weights = static_cast<const A*>(data_.weight);
    const int64_t* target = data_.target + row * width;
    Mask<A> invalid{};
    for (int64_t x = 0; x < width; x += L) {
      Labels labels = Labels{} + ignored;
      x + L <= width ? std::memcpy(&labels, target + x, sizeof labels)
                     : std::memcpy(&labels, target + x, 8 * (width - x));
      // The labels are compared as two 32-bit halves, because few instruction sets compare 64-bit
      // lanes well.
      auto low = [](Labels v) { return __builtin_convertvector(v, Mask<A>); };
      const Mask<A> label = low(labels),
                    difference = low(labels ^ ignored) | low((labels ^ ignored) >> 32);
      const Mask<A> beyond =
          low(labels >> 32) | (label >> 31) | (label >= static_cast<int>(plan_.p.classes));
      const Mask<A> counted = difference == 0 ? Mask<A>{} - 1 : beyond == 0 ? label : Mask<A>{} - 1;
      invalid += difference == 0 ? Mask<A>{} : beyond == 0 ? Mask<A>{} : Mask<A>{} + 1;
      std::memcpy(labels_ + x, &counted, sizeof counted);
      store(weights_ + x, counted < 0 ? V{} : splat<A>(1));
    }
    for (int64_t x = 0; class_weights && x < width; ++x) {
      weights_[x] *= class_weights[std::max<int64_t>(labels_[x], 0)];
    }
    int64_t count = 0;
    for (int i = 0; i < L; ++i) count += invalid[i];
    return count;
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

  // Inlined into the sweep, its loops would run out of registers.
  template <bool Resized>
  [[gnu::noinline]] void add_row(int64_t row, A share, const V* upper, const V* lower) {
    const int64_t classes = plan_.p.classes, width = plan_.p.cols.out;
    const int64_t origin = plan_.row_offset(row / plan_.p.rows.in, row % plan_.p.rows.in);
    const Term term = term_;  // no store can change a copy, so it stays in registers
    V *scores = scores_, *sums = sums_, *upper_grad = data_.grad_sum ? upper_grad_ : nullptr,
      *lower_grad = lower_grad_;
    for (int64_t x = 0, first = 0; x < width; x += L, first += classes) {
      if constexpr (!Resized) prefetch(origin + x * plan_.pixel_step);
      Pixels<A, Resized> pixels{
          row * width + x,    width - x,     *reinterpret_cast<const Mask<A>*>(labels_ + x),
          load(weights_ + x), classes,       share,
          upper + first,      lower + first, upper_grad ? upper_grad + first : nullptr,
          lower_grad + first, scores};
      term(pixels, sums);
    }
  }

  const Plan<A>& plan_;
  const LabelledLogits& data_;
  const Term& term_;
  Lines<A> lines_;
  V *scores_, *sums_;
  Element<Mask<A>>* labels_;
  A* weights_;
  V *upper_grad_, *lower_grad_;
};

// Calls term(pixels, sums) for each vector of pixels, which adds to `term.sums` vectors and may add
// a gradient. Returns those sums, followed by the number of labels that are out of range.
template <class A, class Term>
std::vector<double> sum_term(const Upsample& p, const LabelledLogits& data, const Term& term,
                             Device& device) {
  const Plan<A> plan(p);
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
          A* row = grad + plan.row_offset(task / plan.bands, (task % plan.bands + 1) * plan.band);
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
