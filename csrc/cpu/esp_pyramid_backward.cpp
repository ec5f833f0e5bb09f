// The backward pass of the dense ESP pyramid. The running sums make G[a], the gradient of arm
// a >= 1, the sum of the output gradient's slices a to 4.
//
// G is written with zero padding. A task then owns a tile of the reduced map, and both
//   grad_reduced[c] = sum_a,o,tap weight[a][o,c,tap] * G[a][o, pixel - tap]
//   grad_weight[a][o,c,tap] = sum_pixel reduced[c] * G[a][o, pixel - tap]
// read the same windows of G, at the FMA rate.
#include "cpu/esp_pyramid.h"

namespace mbaops {
namespace cpu::narrow {
namespace {

constexpr int64_t kLeastTiles = 6;

template <class A>
class DenseBackward {
 public:
  DenseBackward(const EspPyramid& problem, const EspPyramidBackward& data, Device& device)
      : p_(problem),
        data_(data),
        device_(device),
        padding_(problem, 0, kLeastTiles),
        n_(problem.channels),
        stride_(padding_.stride),
        pixels_(problem.batch * padding_.area()),
        work_(pixels_ * problem.out_channels() * n_) {}

  void run() {
    const A* padded = pad_arm_gradients();
    const DenseArms<A> arms(p_, padding_, true);
    const auto part_size = [&](int a) { return correlation_size<A>(n_, 3 * p_.arm_channels(a)); };
    std::vector<int64_t> starts{0};  // of the sums of each arm's four parts or three tap rows
    for (int a = 0; a < kEspArms; ++a) {
      starts.push_back(starts.back() + (a < kPairedArms ? kParts : 3) * part_size(a));
    }
    const A* total = sweep_reduced(starts.back(), [&](const RowTile& tile, const A* reduced,
                                                      A* grad, A* sums, Prefetches& ahead) {
      A* scratch = grad + n_ * stride_;
      for (int a = 0; a < kEspArms; ++a) {
        const A* source =
            padded + (tile.image * p_.out_channels() + p_.arm_start(a)) * padding_.plane;
        arms.apply(a, tile, source, grad, a > 0, scratch, ahead);
        if (a < kPairedArms) {
          correlate_pairs(reduced, n_, stride_, source, arms.offsets[a],
                          Pairs(tile.band, rate_of(a), L), sums + starts[a], scratch, ahead);
          continue;
        }
        const int64_t depth = 3 * p_.arm_channels(a), *taps = arms.offsets[a].data();
        for (int i = 0; i < 3; ++i) {
          // The vectors for which this tap row is inside the map.
          const int64_t down = (i - 1) * rate_of(a), *end = tile.rows + tile.count;
          const int64_t first = std::lower_bound(tile.rows + 0, end, -down) - tile.rows;
          const int64_t last = std::lower_bound(tile.rows + 0, end, p_.height - down) - tile.rows;
          if (first == last) continue;
          correlate<A>(reduced + first * L, n_, stride_, last - first,
                       {source, tile.positions + first, taps, i * depth, (i + 1) * depth},
                       sums + starts[a] + i * part_size(a), ahead);
        }
      }
    });
    for (int a = 0; a < kEspArms; ++a) {
      A* grad = static_cast<A*>(data_.grad_weights[a]);
      if (a < kPairedArms) {
        unpack_pairs(total + starts[a], paired_view(p_.arm_channels(a), n_, true), grad);
        continue;
      }
      for (int i = 0; i < 3; ++i) {
        unpack_correlation(total + starts[a] + i * part_size(a),
                           dense_view(p_.arm_channels(a), n_, true, i, i + 1), grad);
      }
    }
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  template <class T>
  const T* grad_plane(int64_t image, int64_t c) const {
    return static_cast<const T*>(data_.grad_out) +
           (image * p_.out_channels() + c) * padding_.area();
  }

  // G, padded.
  const A* pad_arm_gradients() {
    const int64_t channels = p_.out_channels(), plane = padding_.plane;
    A* padded = padding_.allocate(device_, p_.batch * channels);
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      padding_.for_rows(device_, channels, [&](int64_t image, int64_t top, int64_t bottom) {
        // Each channel of arm 0 stands alone; each of arm 1 ends a chain that starts in arm 4.
        for (int64_t first = 0; first < p_.arm_start(2); ++first) {
          const int64_t last = first < p_.first_channels ? first : first + 3 * n_;
          for (int64_t c = last; c >= first; c -= n_) {
            A* channel = padded + (image * channels + c) * plane;
            const A* later = c < last ? channel + n_ * plane : nullptr;
            padding_.pad(grad_plane<T>(image, c), later, top, bottom, channel);
          }
        }
      });
    });
    return padded;
  }

  // Calls body(tile, its reduced channels, their gradient to fill, `size` sums, prefetches) on
  // every tile, writes grad_reduced, and returns the total of the sums. A pair_scratch follows the
  // gradient.
  template <class Body>
  const A* sweep_reduced(int64_t size, const Body& body) {
    SlicedSums<A> slices(device_, padding_.tiles(), pixels_, size);
    const Coefficients<A> identity(ChannelTransform{}, 1);
    const int64_t bytes = (2 * n_ * stride_ + pair_scratch<A>(n_, stride_)) * sizeof(A),
                  area = padding_.area();
    return slices.run(device_, work_, bytes,
                      [&](int64_t task, A* sums, void* space, Prefetches& ahead) {
                        A *reduced = static_cast<A*>(space), *grad = reduced + n_ * stride_;
                        RowTile tile;
                        padding_.list(task, tile);
                        const int64_t image = tile.image * n_ * area;
                        with_storage<A>(p_.dtype, [&]<class T>(T) {
                          const T* planes = static_cast<const T*>(data_.reduced) + image;
                          for (int64_t c = 0; c < n_; ++c)
                            read_channel<false>(tile, planes + c * area, reduced + c * stride_);
                        });
                        body(tile, reduced, grad, sums, ahead);
                        with_storage<A>(p_.dtype, [&]<class T>(T) {
                          T* planes = static_cast<T*>(data_.grad_reduced) + image;
                          for (int64_t c = 0; c < n_; ++c) {
                            write_channel<T>(tile, grad + c * stride_, nullptr, {identity, 0},
                                             planes + c * area, area);
                          }
                        });
                      });
  }

  const EspPyramid& p_;
  const EspPyramidBackward& data_;
  Device& device_;
  const Padding<A> padding_;
  const int64_t n_, stride_, pixels_, work_;
};

}  // namespace
}  // namespace cpu::narrow

void esp_pyramid_backward(const EspPyramid& problem, const EspPyramidBackward& data,
                          Device& device) {
  if (problem.separable) return cpu::narrow::separable_backward(problem, data, device);
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::DenseBackward<A>(problem, data, device).run();
  });
}

}  // namespace mbaops
