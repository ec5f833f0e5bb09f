// The backward pass of the ESP pyramid. The running sums make G[a], the gradient of arm a >= 1, the
// sum of the output gradient's slices a to 4.
//
// Dense: G is written with zero padding. A task then owns a tile of the reduced map, and both
//   grad_reduced[c] = sum_a,o,tap weight[a][o,c,tap] * G[a][o, pixel - tap]
//   grad_weight[a][o,c,tap] = sum_pixel reduced[c] * G[a][o, pixel - tap]
// read the same windows of G, at the FMA rate.
// Separable: one sweep recomputes the depthwise maps for the 1x1's gradient, and writes
// T[a] = weight[a]' G[a] with zero padding; a second does the above, depthwise, on the windows of
// T.
#include "cpu/esp_pyramid.h"

namespace mbaops {
namespace cpu::narrow {
namespace {

constexpr int64_t kTilePixels = 1024, kLeastTiles = 6;

template <class A>
class Backward {
 public:
  Backward(const EspPyramid& problem, const EspPyramidBackward& data, Device& device)
      : p_(problem),
        data_(data),
        device_(device),
        padding_(problem, kTilePixels, kLeastTiles),
        n_(problem.channels),
        stride_(padding_.stride),
        pixels_(problem.batch * padding_.area()),
        work_(pixels_ * problem.out_channels() * (problem.separable ? 4 : n_)) {}

  void dense() {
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

  void separable() {
    std::vector<std::vector<A>> depthwise;
    for (int a = 0; a < kEspArms; ++a) depthwise.push_back(widened<A>(p_.depthwise[a], 9 * n_));
    A* padded = padding_.allocate(device_, p_.batch * kEspArms * n_);
    through_pointwise(depthwise, padded);

    // The nine sums of a channel stay whole vectors until the end.
    const A* total = sweep_reduced(kEspArms * n_ * 9 * L, [&](const RowTile& tile, const A* reduced,
                                                              A* grad, A* sums, Prefetches& ahead) {
      std::fill_n(grad, n_ * stride_, A{});
      const A* channel = padded + tile.image * kEspArms * n_ * padding_.plane;
      for (int a = 0; a < kEspArms; ++a) {
        const Windows<A> windows(padding_, tile, rate_of(a));
        for (int64_t c = 0; c < n_; ++c, channel += padding_.plane, sums += 9 * L) {
          through_depthwise(windows, tile.count, channel, &depthwise[a][9 * c],
                            reduced + c * stride_, grad + c * stride_, sums);
        }
      }
    });
    for (int a = 0; a < kEspArms; ++a) {
      A* grad = static_cast<A*>(data_.grad_depthwise[a]);
      for (int64_t i = 0; i < 9 * n_; ++i, total += L) grad[i] = sum(load(total));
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

  // Writes the 1x1 weights' gradients, and T to `padded`.
  void through_pointwise(const std::vector<std::vector<A>>& depthwise, A* padded) {
    const A* reduced = padding_.pad_reduced(p_, data_.reduced, device_);
    const int64_t widest = std::max(n_, p_.first_channels), plane = padding_.plane;
    const auto in_order = multiples(Tile::kCapacity, L), offsets = multiples(widest, stride_);
    std::vector<Filter<A>> filters;
    std::vector<int64_t> starts{0};
    for (int a = 0; a < kEspArms; ++a) {
      const int64_t rows = p_.arm_channels(a);
      filters.emplace_back(widened<A>(p_.weights[a], rows * n_).data(),
                           WeightView{n_, 1, multiples(rows, n_)});
      starts.push_back(starts.back() + correlation_size<A>(rows, n_));
    }
    SlicedSums<A> slices(device_, padding_.tiles(), pixels_, starts.back());
    const int64_t bytes = (widest + n_) * stride_ * sizeof(A);
    const A* total = slices.run(
        device_, work_, bytes, [&](int64_t task, A* sums, void* space, Prefetches& ahead) {
          A *grad = static_cast<A*>(space), *narrow = grad + widest * stride_;
          RowTile tile;
          padding_.list(task, tile);
          for (int a = kEspArms - 1; a >= 0; --a) {
            const int64_t rows = p_.arm_channels(a);
            read_arm_gradient(tile, a, grad);
            ahead.clear();
            if (a > 0) prefetch_arm(p_, tile, a - 1, data_.grad_out, ahead);
            A* channels = padded + (tile.image * kEspArms + a) * n_ * plane;
            padding_.prefetch(tile, channels, n_, ahead);
            depthwise_tile(padding_, tile, rate_of(a), reduced + tile.image * n_ * plane,
                           depthwise[a].data(), n_, narrow, ahead);
            correlate<A>(grad, rows, stride_, tile.count,
                         {narrow, in_order.data(), offsets.data(), 0, n_}, sums + starts[a], ahead);
            for (int v = 0; v < tile.count; v += kGroup) {
              multiply(filters[a], {grad, &in_order[v], offsets.data(), 0, rows}, narrow + v * L,
                       stride_, false, ahead);
            }
            for (int64_t c = 0; c < n_; ++c) {
              padding_.put(tile, narrow + c * stride_, channels + c * plane);
            }
          }
        });
    for (int a = 0; a < kEspArms; ++a) {
      unpack_correlation(total + starts[a], {p_.arm_channels(a), n_, multiples(n_, 1)},
                         static_cast<A*>(data_.grad_weights[a]));
    }
  }

  // Turns `grad` from a tile of G[arm + 1] into that of G[arm].
  void read_arm_gradient(const RowTile& tile, int arm, A* grad) const {
    const bool fresh = arm == 0 || arm == kEspArms - 1;
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      for (int64_t c = p_.arm_start(arm), end = p_.arm_start(arm + 1); c < end;
           ++c, grad += stride_) {
        const T* plane = grad_plane<T>(tile.image, c);
        fresh ? read_channel<false>(tile, plane, grad) : read_channel<true>(tile, plane, grad);
        for (int v = tile.count; v % kGroup; ++v) store(grad + v * L, Vec<A>{});
      }
    });
  }

  // For one channel of T: adds its share to `grad`, and the nine weights' gradients to `sums`.
  static void through_depthwise(const Windows<A>& windows, int count, const A* channel,
                                const A* weights, const A* reduced, A* grad, A* sums) {
    Vec<A> mirrored[9], totals[9];
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) {
      mirrored[tap] = splat(weights[8 - tap]);
      totals[tap] = load(sums + (8 - tap) * L);
    }
    windows.for_each(channel, count, [&](int v, const auto& window) MBAOPS_LAMBDA {
      const Vec<A> x = load(reduced + v * L);
      Vec<A> halves[2] = {load(grad + v * L), Vec<A>{}};
      MBAOPS_UNROLL
      for (int tap = 0; tap < 9; ++tap) {
        const Vec<A> t = window(tap);
        halves[tap % 2] += mirrored[tap] * t;
        totals[tap] += x * t;
      }
      store(grad + v * L, halves[0] + halves[1]);
    });
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) store(sums + (8 - tap) * L, totals[tap]);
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
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::Backward<A> backward(problem, data, device);
    problem.separable ? backward.separable() : backward.dense();
  });
}

}  // namespace mbaops
