// The forward pass of the ESP pyramid: five dilated arms, running sums, concat, residual, norm,
// PReLU.
//
// The reduced map, a fifth of the output, is copied once with zero padding. A task then owns a tile
// of pixels in every output channel. Each arm adds its product to the last one's in cache, which
// makes the running sums free, and writes its slice through the tail: the output is written once,
// and the residual read once. The FMA rate limits dense arms. Separable arms spend about as long on
// the depthwise loads and on memory as on their 1x1.
#include "cpu/esp_pyramid.h"

namespace mbaops {
namespace cpu::narrow {
namespace {

constexpr int64_t kTilePixels = 256;

template <class A>
struct Arm {
  Arm(const EspPyramid& p, const Padding<A>& padding, int arm)
      : filter(widened<A>(p.weights[arm], p.arm_channels(arm) * p.channels * (p.separable ? 1 : 9))
                   .data(),
               p.separable ? WeightView{p.arm_channels(arm), p.channels, multiples(p.channels, 1)}
                           : dense_view(p.arm_channels(arm), p.channels, false)),
        offsets(p.separable ? multiples(p.channels, padding.stride)
                            : padding.tap_offsets(p.channels, rate_of(arm))),
        depthwise(widened<A>(p.depthwise[arm], 9 * p.channels)) {}

  Filter<A> filter;
  std::vector<int64_t> offsets;
  std::vector<A> depthwise;
};

template <class A>
void forward(const EspPyramid& p, const EspPyramidForward& data, Device& device) {
  const Padding<A> padding(p, kTilePixels);
  const int64_t n = p.channels, stride = padding.stride;
  const A* padded = padding.pad_reduced(p, data.reduced, device);
  const Coefficients<A> coefficients(data.transform, p.out_channels());
  const std::vector<int64_t> in_order = multiples(Tile::kCapacity, kLanes<A>);
  std::vector<Arm<A>> arms;
  for (int arm = 0; arm < kEspArms; ++arm) arms.emplace_back(p, padding, arm);

  const auto write = [&]<class T>(T, const RowTile& tile, int arm, const A* sums) {
    const auto* residual = static_cast<const T*>(data.residual);
    for (int64_t c = p.arm_start(arm), end = p.arm_start(arm + 1); c < end; ++c, sums += stride) {
      const int64_t plane = (tile.image * p.out_channels() + c) * padding.area();
      write_channel(tile, sums, residual ? residual + plane : nullptr, {coefficients, c},
                    static_cast<T*>(data.out) + plane);
    }
  };
  const int64_t work = p.batch * padding.area() * p.out_channels() * (p.separable ? 4 : n);
  const int64_t bytes = (n + std::max(n, p.first_channels)) * stride * sizeof(A);
  const auto run = [&](int64_t task, void* space, Prefetches& prefetches) {
    A *filtered = static_cast<A*>(space), *sums = filtered + n * stride;
    RowTile tile;
    padding.list(task, tile);
    const A* image = padded + tile.image * n * padding.plane;
    for (int a = 0; a < kEspArms; ++a) {
      const Arm<A>& arm = arms[a];
      prefetches.clear();
      if (data.residual) prefetch_arm(p, tile, a, data.residual, prefetches);
      prefetch_arm(p, tile, a, data.out, prefetches);
      if (p.separable) {
        depthwise_tile(padding, tile, rate_of(a), image, arm.depthwise.data(), n, filtered,
                       prefetches);
      }
      for (int v = 0; v < tile.count; v += kGroup) {
        const auto [first, end] = tile.tap_rows(v, rate_of(a), p.height);
        const int64_t* taps = arm.offsets.data();
        const Operand<A> pointwise{filtered, &in_order[v], taps, 0, n};
        const Operand<A> dense{image, tile.positions + v, taps, 3 * n * first, 3 * n * end};
        multiply(arm.filter, p.separable ? pointwise : dense, sums + v * kLanes<A>, stride, a > 1,
                 prefetches);
      }
      with_storage<A>(p.dtype, [&](auto type) { write(type, tile, a, sums); });
    }
  };
  touch_pages(device, data.out, p.batch * p.out_channels() * padding.area() * bytes_of(p.dtype));
  for_tasks(device, padding.tiles(), work, bytes, run);
}

}  // namespace
}  // namespace cpu::narrow

void esp_pyramid_forward(const EspPyramid& problem, const EspPyramidForward& data, Device& device) {
  cpu::with_accumulator(problem.dtype,
                        [&]<class A>(A) { cpu::narrow::forward<A>(problem, data, device); });
}

}  // namespace mbaops
