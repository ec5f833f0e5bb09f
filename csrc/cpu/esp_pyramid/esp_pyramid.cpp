// The forward pass of the ESP pyramid: five dilated arms, running sums, concat, residual, epilogue.
//
// The reduced map, a fifth of the output, is copied once with zero padding. A task then owns a tile
// of pixels in every output channel. Each arm adds its product to the last one's in cache, which
// makes the running sums free, and writes its slice through the epilogue: the output is written
// once, and the residual read once. The FMA rate limits dense arms. Separable arms spend about as
// long on the depthwise loads and on memory as on their 1x1.
#include "cpu/esp_pyramid/esp_pyramid.h"

namespace mbaops::cpu::narrow {
namespace {

constexpr int64_t kTilesPerThread = 2;

template <class A>
class SeparableArms {
 public:
  SeparableArms(const EspPyramid& p, const Padding<A>& padding) : padding_(padding) {
    for (int a = 0; a < kEspArms; ++a) {
      const int64_t rows = p.arm_channels(a), n = p.channels;
      filters_.emplace_back(Weights<A>(p.weights[a], rows * n).data(),
                            WeightView{rows, n, multiples(n, 1)});
      depthwise_.push_back(upcast<A>(p.depthwise[a], 9 * n));
    }
  }

  // Works as DenseArms::apply does. `filtered` has room for a tile of the depthwise maps.
  void apply(int arm, const RowTile& tile, const A* source, A* out, bool accumulate, A* filtered,
             PrefetchQueue& prefetches) const {
    const int64_t n = filters_[arm].depth;
    depthwise_tile(padding_, tile, rate_of(arm), source, depthwise_[arm].data(), n, filtered,
                   prefetches);
    for (int v = 0; v < tile.count; v += kGroup) {
      multiply_rows<kGroup>(filters_[arm].packed.data(), filters_[arm].rows, n,
                            filtered + v * kLanes<A>, out + v * kLanes<A>, padding_.stride,
                            accumulate, prefetches);
    }
  }

 private:
  const Padding<A>& padding_;
  std::vector<PackedWeights<A>> filters_;
  std::vector<std::vector<A>> depthwise_;
};

template <class A, class Arms>
void forward(const EspPyramid& p, const EspPyramidForward& data, const Padding<A>& padding,
             const Arms& arms, Device& device) {
  const int64_t n = p.channels, stride = padding.stride;
  const A* padded = padding.pad_reduced(p, data.reduced, device);
  const PreparedEpilogue<A> epilogue(data.epilogue, p.out_channels());

  const auto write = [&]<class T>(T, const RowTile& tile, int arm, const A* sums) {
    const auto* residual = static_cast<const T*>(data.residual);
    for (int64_t c = p.arm_start(arm), end = p.arm_start(arm + 1); c < end; ++c, sums += stride) {
      const int64_t plane = (tile.image * p.out_channels() + c) * padding.area();
      write_channel(tile, sums, residual ? residual + plane : nullptr, epilogue.broadcast(c),
                    static_cast<T*>(data.out) + plane, padding.area());
    }
  };
  const int64_t work = p.batch * padding.area() * p.out_channels() * (p.separable ? 4 : n);
  const int64_t widest = std::max(n, p.first_channels);
  const int64_t values = (widest + (p.separable ? n : 0)) * stride;
  const auto run = [&](int64_t task, A* sums, PrefetchQueue& prefetches) {
    A* scratch = sums + widest * stride;
    RowTile tile;
    padding.list(task, tile);
    const A* image = padded + tile.image * n * padding.plane;
    for (int a = 0; a < kEspArms; ++a) {
      prefetches.clear();
      if (data.residual) prefetch_arm<A>(p, tile, a, 0, data.residual, prefetches);
      arms.apply(a, tile, image, sums, a > 1, scratch, prefetches);
      with_storage<A>(p.dtype, [&](auto type) { write(type, tile, a, sums); });
    }
  };
  for_tasks<A>(device, padding.tiles(), work, values, run);
}

}  // namespace
}  // namespace mbaops::cpu::narrow

void mbaops::esp_pyramid_forward(const EspPyramid& problem, const EspPyramidForward& data,
                                 Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    using namespace cpu::narrow;
    const Padding<A> padding(problem, cache_sizes().l2 * 3 / 4, kTilesPerThread * device.threads());
    problem.separable
        ? forward(problem, data, padding, SeparableArms<A>(problem, padding), device)
        : forward(problem, data, padding, DenseArms<A>(problem, padding, false), device);
  });
}
