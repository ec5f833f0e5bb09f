// The class sums of core/upsample.h and their gradient, which computes the softmax again. The
// exponentials bound both.
#include "cpu/resize/upsample_softmax.h"

namespace mbaops::cpu {
namespace {

template <class A>
struct ClassSumsTerm {
  using V = Vec<A>;

  MBAOPS_INLINE void operator()(auto& pixels, V* totals) const {
    pixels.softmax([](int64_t, Mask<A>, V, V) {});
    const V inverse = 1 / pixels.total;
    pixels.for_classes([&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      const V probability = pixels.counted(pixels.scores[c] * inverse);
      totals[c] += probability;
      totals[pixels.classes + c] += distance == 0 ? probability : V{};
      totals[2 * pixels.classes + c] += distance == 0 ? pixels.weight : V{};
    });
  }

  int64_t sums;
};

// With u[c] the gradient of a pixel's probability p[c], that of z[c] is p[c] * (u[c] - dot(p, u)).
template <class A>
struct ClassSumsGradientTerm {
  using V = Vec<A>;
  static constexpr int64_t sums = 0;

  MBAOPS_INLINE void operator()(auto& pixels, V*) const {
    auto u = [&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      return grad[c] + (distance == 0 ? splat(grad[pixels.classes + c]) : V{});
    };
    V dot{};
    pixels.softmax([&](int64_t c, Mask<A> distance, V, V power)
                       MBAOPS_LAMBDA { dot += power * u(c, distance); });
    const V inverse = 1 / pixels.total, mean = dot * inverse;
    pixels.add_gradient([&](int64_t c, Mask<A> distance) MBAOPS_LAMBDA {
      return pixels.scores[c] * inverse * (u(c, distance) - mean);
    });
  }

  const A* grad;
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::upsample_class_sums(const Upsample& problem, const LabelledLogits& data, void* sums,
                                 void* totals, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    const cpu::ClassSumsTerm<A> term{3 * problem.classes};
    const auto found = cpu::upsample::sum_term<A>(problem, data, term, device);
    const double factor = loss_factor(Reduction::sum, 0, found.back());
    for (int64_t k = 0; k < term.sums; ++k) static_cast<A*>(sums)[k] = found[k] * factor;
    static_cast<A*>(totals)[0] = factor, static_cast<A*>(totals)[1] = found.back();
  });
}

void mbaops::upsample_class_sums_backward(const Upsample& problem, const LabelledLogits& data,
                                          const void* grad, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    const cpu::ClassSumsGradientTerm<A> term{static_cast<const A*>(grad)};
    cpu::upsample::sum_term<A>(problem, data, term, device);
  });
}
