// The backward pass of the dense ESP pyramid. The running sums make G[a], the gradient of arm a >=
// 1, the sum of the output gradient's slices a to 4.
//
// A task owns a band of the reduced map. From the last arm to the first, it adds a slice to the
// part of G around the band, which stays zero-padded in its cache. Then both
//   grad_reduced[c] = sum_a,o,tap weight[a][o,c,tap] * G[a][o, pixel - tap]
//   grad_weight[a][o,c,tap] = sum_pixel reduced[c] * G[a][o, pixel - tap]
// read the same windows of G, at the FMA rate.
#include <functional>

#include "cpu/esp_pyramid/esp_pyramid.h"

namespace mbaops::cpu::narrow {
namespace {

constexpr int64_t kLeastTiles = 6;

template <class A>
class DenseBackward {
 public:
  DenseBackward(const EspPyramid& problem, const EspPyramidBackward& data, int64_t slices)
      : p_(problem),
        data_(data),
        padding_(around_band(problem, slices)),
        arms_(problem, padding_, true),
        n_(problem.channels),
        stride_(padding_.stride) {
    for (int a = 0; a < kEspArms; ++a) {
      starts_.push_back(starts_.back() + 3 * part_size(a));
    }
  }

  void run(Device& device) const {
    const int64_t pixels = p_.batch * padding_.area();
    const int64_t values = 2 * n_ * stride_ + std::max(n_, p_.first_channels) * padding_.plane;
    const A* total = sum_over_tiles<A>(device, padding_.tiles(), pixels, starts_.back(),
                                       pixels * p_.out_channels() * n_, values,
                                       std::bind_front(&DenseBackward::run_band, this));
    for (int a = 0; a < kEspArms; ++a) {
      A* grad = static_cast<A*>(data_.grad_weights[a]);
      for (int i = 0; i < 3; ++i) {
        unpack_correlation(total + starts_[a] + i * part_size(a),
                           dense_view(p_.arm_channels(a), n_, true, i, i + 1), grad);
      }
    }
  }

 private:
  static constexpr int64_t L = kLanes<A>, kHalo = Padding<A>::kHalo;
  // Of the rows outside the map, only those that other vectors of a group reach into are read.
  static constexpr int64_t kZeroRows = kGroup - 1;

  // The rows [top, bottom) and columns [left, right) that an arm reads for a band.
  struct Reach {
    int64_t top, bottom, left, right;
  };

  // Returns the bands, and the layout of a staged channel, which is the last arm's reach.
  static Padding<A> around_band(const EspPyramid& p, int64_t slices) {
    Padding<A> padding(p, 0, std::max(kLeastTiles, slices));
    padding.pitch = ceil_div(padding.row_vectors, padding.across) * L + 2 * kHalo;
    const int64_t rows = std::min(kBandRows + 2 * kHalo, p.height + 2 * kZeroRows);
    padding.plane = odd_lines<A>(rows * padding.pitch);
    return padding;
  }

  Reach reach_of(const RowTile& tile, int arm) const {
    const int64_t top = tile.top, left = tile.left, rate = rate_of(arm);
    return {std::max(top - rate, -kZeroRows),
            std::min(top + tile.band.rows + rate, p_.height + kZeroRows), left - round_up(rate, L),
            left + tile.band.columns * L + round_up(rate, L)};
  }

  // Returns the number of sums for one of an arm's three tap rows.
  int64_t part_size(int arm) const { return correlation_size<A>(n_, 3 * p_.arm_channels(arm)); }

  void run_band(int64_t task, A* sums, A* reduced, PrefetchQueue& ahead) const {
    A *grad = reduced + n_ * stride_, *staged = grad + n_ * stride_;
    RowTile tile, next;
    padding_.list(task, tile);
    padding_.list(std::min(task + 1, padding_.tiles() - 1), next);
    // `shift` leads from a position in the map to the same one in a staged channel.
    const Reach widest = reach_of(tile, kEspArms - 1);
    const int64_t shift = -widest.top * padding_.pitch - widest.left;
    for (int v = 0; v < round_up(tile.count, kGroup); ++v) tile.positions[v] += shift;

    const int64_t area = padding_.area(), image = tile.image * n_ * area;
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      const T* planes = static_cast<const T*>(data_.reduced) + image;
      for (int64_t c = 0; c < n_; ++c)
        read_channel<false>(tile, planes + c * area, reduced + c * stride_);
    });
    for (int a = kEspArms - 1; a >= 0; --a) {
      with_storage<A>(p_.dtype, [&]<class T>(T) {
        a == 0 || a == kEspArms - 1 ? stage<T, false>(tile, a, shift, staged)
                                    : stage<T, true>(tile, a, shift, staged);
      });
      ahead.clear();
      const int later = (a > 0 ? a : kEspArms) - 1;
      prefetch_arm<A>(p_, a > 0 ? tile : next, later, rate_of(later), data_.grad_out, ahead);
      arms_.apply(a, tile, staged, grad, a < kEspArms - 1, nullptr, ahead);
      correlate_arm(tile, a, reduced, staged, sums + starts_[a], ahead);
    }
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      T* planes = static_cast<T*>(data_.grad_reduced) + image;
      for (int64_t c = 0; c < n_; ++c) {
        write_channel<T>(tile, grad + c * stride_, nullptr, EpilogueView<A>{}.broadcast(0),
                         planes + c * area, area);
      }
    });
  }

  // Copies or adds the arm's slice of the output's gradient to `staged`, as far as the arm reaches.
  template <class T, bool Add>
  void stage(const RowTile& tile, int arm, int64_t shift, A* staged) const {
    const auto [top, bottom, left, right] = reach_of(tile, arm);
    const int64_t height = p_.height, width = p_.width, pitch = padding_.pitch;
    const int64_t first = std::max<int64_t>(left, 0), end = std::min(right, round_up(width, L));
    const T* plane = static_cast<const T*>(data_.grad_out) +
                     (tile.image * p_.out_channels() + p_.arm_start(arm)) * padding_.area();
    for (int64_t c = p_.arm_channels(arm); c > 0;
         --c, plane += height * width, staged += padding_.plane) {
      for (int64_t y = top; y < bottom; ++y) {
        const int64_t row = y * pitch + shift;
        const bool inside = y >= 0 && y < height;
        if (!Add) {
          Padding<A>::clear(staged + (row + left), (inside ? first : end) - left);
          Padding<A>::clear(staged + (row + end), right - end);
        }
        for (int64_t x = first; inside && x < end; x += L) {
          const Vec<A> value = load(plane + y * width + x, width - x);
          store(staged + (row + x), Add ? value + load(staged + (row + x)) : value);
        }
      }
    }
  }

  void correlate_arm(const RowTile& tile, int arm, const A* reduced, const A* staged, A* sums,
                     PrefetchQueue& ahead) const {
    const int64_t depth = 3 * p_.arm_channels(arm), *taps = arms_.offsets[arm].data();
    for (int i = 0; i < 3; ++i) {
      // This tap row is inside the map for the vectors [first, last).
      const int64_t down = (i - 1) * rate_of(arm), *end = tile.rows + tile.count;
      const int64_t first = std::lower_bound(tile.rows + 0, end, -down) - tile.rows;
      const int64_t last = std::lower_bound(tile.rows + 0, end, p_.height - down) - tile.rows;
      if (first == last) continue;
      correlate<A>(reduced + first * L, n_, stride_, last - first,
                   {staged, tile.positions + first, taps, i * depth, (i + 1) * depth},
                   sums + i * part_size(arm), ahead);
    }
  }

  const EspPyramid& p_;
  const EspPyramidBackward& data_;
  const Padding<A> padding_;
  const DenseArms<A> arms_;
  const int64_t n_, stride_;
  std::vector<int64_t> starts_{0};  // of each arm's sums
};

}  // namespace
}  // namespace mbaops::cpu::narrow

void mbaops::esp_pyramid_backward(const EspPyramid& problem, const EspPyramidBackward& data,
                                  Device& device) {
  if (problem.separable) return cpu::narrow::separable_backward(problem, data, device);
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::DenseBackward<A>(problem, data, cpu::narrow::least_slices(device)).run(device);
  });
}
