// Cross-entropy and argmax over bilinearly resized logits, vectorised along output rows. The
// exponentials bound the loss, and writing the labels bounds argmax.
#include "core/upsample.h"

#include <numeric>
#include <vector>

#include "cpu/resize/upsample_softmax.h"

namespace mbaops::cpu {
namespace {

using namespace upsample;

template <class A>
void argmax(const Upsample& p, const void* logits, int64_t* out, Device& device) {
  constexpr int L = kLanes<A>;
  const Plan<A> plan(p, device.threads());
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
        for (int64_t t = begin; t < end; ++t) {
          lines.sweep(
              t, logits, [&](int64_t n, int64_t y, const Vec<A>* upper, const Vec<A>* lower) {
                for (int64_t row = plan.first_output[y]; row < plan.first_output[y + 1]; ++row)
                  output_row(n * p.rows.out + row, plan.shares[row], upper, lower);
              });
        }
      });
}

// The sums of the pixels' losses and of their labels' weights, unless the pass is `Backward`.
template <class A, bool Smoothed, bool Backward>
struct CrossEntropyTerm {
  using V = Vec<A>;
  static constexpr int64_t sums = 2;

  MBAOPS_INLINE void operator()(auto& pixels, V* totals) const {
    V others{};
    pixels.softmax([&](int64_t c, Mask<A>, V shifted, V) MBAOPS_LAMBDA {
      if constexpr (Smoothed) others -= spread[c] * shifted;
    });
    // Of q, `own` is the part on the label alone, and `mass` is the sum over all classes.
    const V own = Smoothed ? pixels.weight * kept : pixels.weight;
    const V mass = Smoothed ? own + spread_sum : own;
    const V factor = Backward ? load(factors + pixels.index, pixels.count) : splat<A>(1);
    const V scale = factor * mass / pixels.total, on_label = factor * own;
    pixels.add_gradient([&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      const V g = pixels.scores[c] * scale - (distance == 0 ? on_label : V{});
      return Smoothed ? g - factor * spread[c] : g;
    });
    if constexpr (!Backward) {
      const V loss = pixels.counted(mass * log(pixels.total) +
                                    own * (pixels.largest - pixels.chosen) + others);
      if (losses) store(losses + pixels.index, loss, pixels.count);
      totals[0] += loss, totals[1] += pixels.weight;
    }
  }

  A kept, spread_sum;
  const A *spread, *factors;  // smoothing * weight[c] / C for each class; see pixel_factors
  A* losses;
};

template <class A>
void cross_entropy(const Upsample& p, const UpsampleCrossEntropy& data, Device& device) {
  const A* weight = static_cast<const A*>(data.weight);
  std::vector<A> spread(p.classes, data.smoothing / p.classes);
  for (int64_t c = 0; weight && c < p.classes; ++c) spread[c] *= weight[c];
  A *loss = static_cast<A*>(data.loss), *totals = static_cast<A*>(data.totals);
  const bool per_pixel = data.reduction == Reduction::none;
  const A spread_sum = std::accumulate(spread.begin(), spread.end(), 0.);
  const A* factors = static_cast<const A*>(data.pixel_factors);
  auto run = [&](auto smoothed, auto backward) {
    const CrossEntropyTerm<A, smoothed(), backward()> term{
        A(1 - data.smoothing), spread_sum, spread.data(), factors, per_pixel ? loss : nullptr};
    return sum_term<A>(p, data, term, device);
  };
  constexpr std::true_type yes;
  constexpr std::false_type no;
  auto pass = [&](auto smoothed) { return factors ? run(smoothed, yes) : run(smoothed, no); };
  const auto sums = data.smoothing ? pass(yes) : pass(no);
  const double factor = loss_factor(data.reduction, sums[1], sums[2]);
  if (!per_pixel) *loss = sums[0] * factor;
  totals[0] = factor, totals[1] = sums[2];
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
