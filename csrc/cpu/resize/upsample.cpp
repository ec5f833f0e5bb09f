// Cross-entropy and argmax over bilinearly resized logits, vectorised along output rows.
//
// An output row's gradient is added to two gradient lines, which are resized back when they are
// complete. A task owns a band of source rows of one image; the gradient of the row below the band
// is added afterwards, in order. The exponentials bound the loss, and writing the labels bounds
// argmax.
#include "core/upsample.h"

#include <vector>

#include "cpu/resize/upsample_lines.h"

namespace mbaops::cpu {
namespace {

using namespace upsample;

template <class A>
void argmax(const Upsample& p, const void* logits, int64_t* out, Device& device) {
  constexpr int L = kLanes<A>;
  const Plan<A> plan(p);
  auto output_row = [&](int64_t row, A share, const Vec<A>* upper, const Vec<A>* lower) {
    const int64_t classes = p.classes, width = p.cols.out;
    for (int64_t x = 0; x < width; x += L, upper += classes, lower += classes) {
      Vec<A> best = mix(upper[0], lower[0], share), probe = best;
      Mask<A> index{}, number{};
      for (int64_t c = 1; c < classes; ++c) {
        const Vec<A> z = mix(upper[c], lower[c], share);
        number += 1;
        index = z > best ? number : index;
        best = max(z, best);
        probe += z;
      }
      // A sum is NaN only where a logit is not finite. There the first NaN wins, as in torch.
      for (int64_t c = classes - 1, any = std::isnan(sum(probe)); any && c >= 0; --c, number -= 1) {
        const Vec<A> z = mix(upper[c], lower[c], share);
        index = z == z ? index : number;
      }
      const auto labels = __builtin_convertvector(index, typename VectorOf<int64_t, 8 * L>::type);
      int64_t* target = out + row * width + x;
      x + L <= width ? std::memcpy(target, &labels, sizeof labels)
                     : std::memcpy(target, &labels, 8 * (width - x));
    }
  };
  parallel(
      device, plan.tasks(), plan.work(), [&](Arena& arena) { return Lines<A>(plan, arena); },
      [&](int64_t begin, int64_t end, Lines<A>& lines) {
        for (int64_t t = begin; t < end; ++t)
          lines.sweep(t, logits, output_row, [](int64_t, int64_t) {});
      });
}

struct LossTotals {
  double loss = 0, weight = 0;
  int64_t invalid = 0;  // the number of labels that are out of range
};

template <class A>
class Loss {
 public:
  static constexpr int L = kLanes<A>;
  using V = Vec<A>;

  Loss(const Plan<A>& plan, const UpsampleCrossEntropy& data, Arena& arena)
      : plan_(plan),
        data_(data),
        lines_(plan, arena),
        scores_(arena.take<V>(plan.p.classes)),
        labels_(arena.take<Element<Mask<A>>>(plan.vectors * L)),
        weights_(arena.take<A>(plan.vectors * L)),
        upper_grad_(arena.take<V>(plan.line_size())),
        lower_grad_(arena.take<V>(plan.line_size())) {}

  // `below` receives the band's share of the gradient of the next band's first row, as a matrix of
  // classes by columns.
  LossTotals run(int64_t task, A* below) {
    LossTotals totals;
    A* grad = static_cast<A*>(data_.grad_sum);
    const int64_t size = grad ? plan_.line_size() : 0;
    std::fill_n(upper_grad_, size, V{});
    std::fill_n(lower_grad_, size, V{});
    lines_.sweep(
        task, data_.logits,
        [&](int64_t row, A share, const V* upper, const V* lower) {
          read_labels(row, totals);
          grad ? add_row<true>(share, upper, lower, totals)
               : add_row<false>(share, upper, lower, totals);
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
    if (below) lines_.resize_backward(upper_grad_, below, plan_.p.cols.in, 1);
    return totals;
  }

 private:
  // A pixel that does not count gets the label -1 and the weight 0.
  void read_labels(int64_t row, LossTotals& totals) {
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
    for (int i = 0; i < L; ++i) totals.invalid += invalid[i];
    for (int64_t x = 0; class_weights && x < width; ++x) {
      weights_[x] *= class_weights[std::max<int64_t>(labels_[x], 0)];
    }
  }

  template <bool Gradient>
  void add_row(A share, const V* upper, const V* lower, LossTotals& totals) {
    const int64_t classes = plan_.p.classes, vectors = plan_.vectors;
    V *scores = scores_, *upper_grad = upper_grad_, *lower_grad = lower_grad_;
    V loss{}, weight_sum{};
    for (int64_t v = 0, first = 0; v < vectors; ++v, first += classes) {
      const Mask<A> label = reinterpret_cast<const Mask<A>*>(labels_)[v];
      const V weight = load(weights_ + v * L);
      V largest = splat(-std::numeric_limits<A>::infinity()), chosen{}, total{};
      Mask<A> distance = label;
      for (int64_t c = 0; c < classes; ++c, distance -= 1) {
        const V z = scores[c] = mix(upper[first + c], lower[first + c], share);
        largest = max(largest, z);
        chosen = distance == 0 ? z : chosen;
      }
      for (int64_t c = 0; c < classes; ++c) total += scores[c] = exp(scores[c] - largest);
      loss += label < 0 ? V{} : weight * (log(total) + (largest - chosen));
      weight_sum += weight;
      if (!Gradient) continue;
      const V scale = weight / total;
      distance = label;
      for (int64_t c = 0; c < classes; ++c, distance -= 1) {
        const V g = label < 0 ? V{} : scores[c] * scale - (distance == 0 ? weight : V{});
        upper_grad[first + c] += g * (1 - share);
        lower_grad[first + c] += g * share;
      }
    }
    totals.loss += sum(loss);
    totals.weight += sum(weight_sum);
  }

  const Plan<A>& plan_;
  const UpsampleCrossEntropy& data_;
  Lines<A> lines_;
  V* scores_;
  Element<Mask<A>>* labels_;
  A* weights_;
  V *upper_grad_, *lower_grad_;
};

template <class A>
void cross_entropy(const Upsample& p, const UpsampleCrossEntropy& data, Device& device) {
  const Plan<A> plan(p);
  const int64_t row_size = p.classes * p.cols.in;
  A* grad = static_cast<A*>(data.grad_sum);
  A* seams = grad ? device.scratch_array<A>(plan.tasks() * row_size) : nullptr;
  auto seam = [&](int64_t task) {
    return seams && (task + 1) % plan.bands ? seams + task * row_size : nullptr;
  };
  std::vector<LossTotals> partial(plan.tasks());
  parallel(
      device, plan.tasks(), 4 * plan.work(),
      [&](Arena& arena) { return Loss<A>(plan, data, arena); },
      [&](int64_t begin, int64_t end, Loss<A>& loss) {
        for (int64_t task = begin; task < end; ++task) partial[task] = loss.run(task, seam(task));
      });
  parallel(
      device, grad ? plan.tasks() : 0, plan.tasks() * row_size, [&](int64_t begin, int64_t end) {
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

  LossTotals all;
  for (const LossTotals& t : partial)
    all.loss += t.loss, all.weight += t.weight, all.invalid += t.invalid;
  const double inverse = all.weight == 0 ? 0 : 1 / all.weight;
  A* totals = static_cast<A*>(data.totals);
  totals[0] = all.invalid ? std::numeric_limits<A>::quiet_NaN() : all.loss * inverse;
  totals[1] = all.invalid ? totals[0] : inverse;
  totals[2] = all.invalid;
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::upsample_cross_entropy(const Upsample& problem, const UpsampleCrossEntropy& data,
                                    Device& device) {
  cpu::with_accumulator(problem.dtype,
                        [&]<class A>(A) { cpu::cross_entropy<A>(problem, data, device); });
}

void mbaops::upsample_argmax(const Upsample& problem, const void* logits, int64_t* out,
                             Device& device) {
  cpu::with_accumulator(problem.dtype,
                        [&]<class A>(A) { cpu::argmax<A>(problem, logits, out, device); });
}
