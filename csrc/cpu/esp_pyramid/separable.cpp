// The backward pass of the separable ESP pyramid. With G[a] the gradient of arm a, and R the
// reduced map:
//   grad_weight[a] = G[a] depthwise(R)'        T[a] = weight[a]' G[a]
//   grad_depthwise[a][c,tap] = sum_pixel T[a][c,pixel] * R[c, pixel + tap]
//   grad_reduced[c, pixel + tap] += depthwise[a][c,tap] * T[a][c,pixel]
//
// T is five times the size of R, and memory would limit a pass that stored it. So a task owns a
// stripe of rows, makes T a tile at a time in its cache, and adds it to its own copy of the rows of
// grad_reduced that the stripe reaches. The copies are then added up in order.
#include <functional>

#include "cpu/esp_pyramid/esp_pyramid.h"

namespace mbaops::cpu::narrow {
namespace {

// A tile of T fills 3/8 of the L2 cache, and is at most this many vectors wide.
constexpr int64_t kMostTileColumns = 16;
// Fewer stripes share fewer rows, and more keep more threads busy.
constexpr int64_t kLeastStripes = 8, kLeastStripeRows = 4, kMostStripeRows = 48;

// Returns the number of stripes in each image. They are at their lowest only for many threads.
int64_t stripes_of(const EspPyramid& p, Device& device) {
  const auto stripes = [&](int64_t wanted, int64_t least_rows) {
    return std::min(ceil_div(wanted, p.batch), p.height / least_rows);
  };
  return std::max({ceil_div(p.height, kMostStripeRows),
                   stripes(kLeastStripes, 2 * kLeastStripeRows),
                   stripes(least_slices(device), kLeastStripeRows)});
}

template <class A>
class SeparableBackward {
 public:
  SeparableBackward(const EspPyramid& problem, const EspPyramidBackward& data, Device& device)
      : p_(problem),
        data_(data),
        device_(device),
        padding_(problem, cache_sizes().l2 * 3 / 8, 1),
        n_(problem.channels),
        widest_(std::max(n_, problem.first_channels)),
        stride_(padding_.stride),
        stripes_(stripes_of(problem, device)),
        pitch_(padding_.row_vectors * L),
        plane_(odd_lines<A>(
            (std::min(ceil_div(problem.height, stripes_) + 2 * kHalo, problem.height) + 1) *
            pitch_)),
        in_order_(multiples(PixelTile::kCapacity, L)),
        offsets_(multiples(widest_, stride_)),
        reduced_(padding_.pad_reduced(problem, data.reduced, device)),
        copies_(device.scratch_array<A>(problem.batch * stripes_ * n_ * plane_)) {
    // The nine sums of each depthwise filter stay whole vectors until the end.
    starts_.push_back(kEspArms * n_ * 9 * L);
    for (int a = 0; a < kEspArms; ++a) {
      const int64_t rows = p_.arm_channels(a);
      depthwise_.push_back(upcast<A>(p_.depthwise[a], 9 * n_));
      filters_.emplace_back(Weights<A>(p_.weights[a], rows * n_).data(),
                            WeightView{n_, 1, multiples(rows, n_)});
      starts_.push_back(starts_.back() + correlation_size<A>(rows, n_));
    }
  }

  void run() {
    const int64_t pixels = p_.batch * padding_.area();
    const int64_t values = (widest_ + kEspArms * n_) * stride_ + bordered_size();
    const A* total = sum_over_tiles<A>(device_, p_.batch * stripes_, pixels, starts_.back(),
                                       4 * pixels * p_.out_channels(), values,
                                       std::bind_front(&SeparableBackward::run_stripe, this));
    for (int a = 0; a < kEspArms; ++a) {
      unpack_correlation(total + starts_[a], {p_.arm_channels(a), n_, multiples(n_, 1)},
                         static_cast<A*>(data_.grad_weights[a]));
      A* grad = static_cast<A*>(data_.grad_depthwise[a]);
      for (int64_t i = 0; i < 9 * n_; ++i) grad[i] = sum(load(total + (a * 9 * n_ + i) * L));
    }
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      padding_.for_rows(device_, n_, [&](int64_t image, int64_t top, int64_t bottom) {
        add_copies(image, top, bottom, static_cast<T*>(data_.grad_reduced));
      });
    });
  }

 private:
  static constexpr int64_t L = kLanes<A>, kHalo = Padding<A>::kHalo;

  int64_t top_of(int64_t stripe) const { return p_.height * stripe / stripes_; }
  // Returns the first row of a stripe's copy. A spare row before it takes what falls outside the
  // map.
  int64_t reach_of(int64_t stripe) const { return std::max<int64_t>(top_of(stripe) - kHalo, 0); }
  int64_t bordered_size() const { return padding_.tile_vectors * (L + 2 * kHalo) + 2 * kHalo; }

  void run_stripe(int64_t task, A* sums, A* space, PrefetchQueue& ahead) const {
    const int64_t stripe = task % stripes_, top = top_of(stripe), rows = top_of(stripe + 1) - top;
    const int64_t vectors = padding_.row_vectors, capacity = padding_.tile_vectors;
    const int64_t across = ceil_div(vectors, std::min(capacity, kMostTileColumns));
    const int64_t down = ceil_div(rows, capacity / ceil_div(vectors, across));
    const auto list = [&](int64_t index, RowTile& tile) {
      const int64_t i = index / across, j = index % across;
      tile.image = task / stripes_;
      padding_.list_rectangle(top + rows * i / down, top + rows * (i + 1) / down,
                              vectors * j / across, vectors * (j + 1) / across, tile);
    };
    A *copy = copies_ + task * n_ * plane_, *grad_filtered = space + widest_ * stride_;
    std::fill_n(copy, n_ * plane_, A{});
    RowTile tiles[2];
    list(0, tiles[0]);
    for (int64_t i = 0; i < across * down; ++i) {
      const RowTile& tile = tiles[i % 2];
      const bool last = i + 1 == across * down;
      if (!last) list(i + 1, tiles[1 - i % 2]);
      for (int a = kEspArms - 1; a >= 0; --a) {
        read_arm_gradient(tile, a, space);
        ahead.clear();
        if (a > 0) prefetch_arm<A>(p_, tile, a - 1, 0, data_.grad_out, ahead);
        if (a == 0 && !last)
          prefetch_arm<A>(p_, tiles[1 - i % 2], kEspArms - 1, 0, data_.grad_out, ahead);
        pointwise_backward(tile, a, space, grad_filtered + a * n_ * stride_, sums + starts_[a],
                           ahead);
      }
      depthwise_backward(tile, grad_filtered, grad_filtered + kEspArms * n_ * stride_, copy,
                         reach_of(stripe), sums);
    }
  }

  // Turns `grad` from a tile of G[arm + 1] into that of G[arm].
  void read_arm_gradient(const RowTile& tile, int arm, A* grad) const {
    const bool fresh = arm == 0 || arm == kEspArms - 1;
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      const T* plane = static_cast<const T*>(data_.grad_out) +
                       (tile.image * p_.out_channels() + p_.arm_start(arm)) * padding_.area();
      for (int64_t c = p_.arm_channels(arm); c > 0;
           --c, plane += padding_.area(), grad += stride_) {
        fresh ? read_channel<false>(tile, plane, grad) : read_channel<true>(tile, plane, grad);
        for (int v = tile.count; v % kGroup; ++v) store(grad + v * L, Vec<A>{});
      }
    });
  }

  // Adds the 1x1 weight's gradient to `sums`, and writes a tile of T[arm].
  void pointwise_backward(const RowTile& tile, int arm, const A* grad, A* grad_filtered, A* sums,
                          PrefetchQueue& ahead) const {
    const int64_t rows = p_.arm_channels(arm);
    depthwise_tile(padding_, tile, rate_of(arm), reduced_ + tile.image * n_ * padding_.plane,
                   depthwise_[arm].data(), n_, grad_filtered, ahead);
    correlate<A>(grad, rows, stride_, tile.count,
                 {grad_filtered, in_order_.data(), offsets_.data(), 0, n_}, sums, ahead);
    for (int v = 0; v < tile.count; v += kGroup) {
      multiply_rows<kGroup>(filters_[arm].packed.data(), n_, rows, grad + v * L,
                            grad_filtered + v * L, stride_, false, ahead);
    }
  }

  // Adds a tile of T to the depthwise weights' `sums`, and to the `copy` that starts at
  // `first_row`. `bordered` takes one channel of the tile at a time, with zeros between its rows.
  void depthwise_backward(const RowTile& tile, const A* grad_filtered, A* bordered, A* copy,
                          int64_t first_row, A* sums) const {
    const int64_t rows = tile.band.rows, columns = tile.band.columns * L,
                  step = columns + 2 * kHalo;
    const int64_t top = tile.top, left = tile.left;
    std::fill_n(bordered, rows * step + 2 * kHalo, A{});
    bordered += 2 * kHalo;
    for (int64_t c = 0; c < n_; ++c, copy += plane_) {
      const A* reduced = reduced_ + (tile.image * n_ + c) * padding_.plane;
      for (int a = 0; a < kEspArms; ++a) {
        const A* from = grad_filtered + (a * n_ + c) * stride_;
        for (int64_t r = 0; r < rows; ++r, from += columns) {
          for (int64_t x = 0; x < columns; x += L) store(bordered + r * step + x, load(from + x));
        }
        const int64_t rate = rate_of(a), margin = round_up(rate, L);
        const int64_t begin = std::max<int64_t>(left - margin, 0);
        const int64_t count = std::min(left + columns + margin, pitch_) - begin;
        scatter(bordered + begin - left, step, rows, count, top, rate, &depthwise_[a][9 * c],
                reduced + begin, copy + begin, first_row, sums + (a * n_ + c) * 9 * L);
      }
    }
  }

  // Does the same for `rows` by `count` values of one channel and arm.
  __attribute__((noinline)) void scatter(const A* values, int64_t step, int64_t rows, int64_t count,
                                         int64_t top, int64_t rate, const A* weights,
                                         const A* reduced, A* copy, int64_t first_row,
                                         A* sums) const {
    const int64_t height = p_.height, pitch = pitch_, padded_pitch = padding_.pitch;
    Vec<A> w[9], totals[9];
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap)
      w[tap] = splat(weights[tap]), totals[tap] = load(sums + tap * L);
    for (int64_t y = top; y < top + rows; ++y, values += step) {
      const A* inputs[3];
      A* targets[3];
      MBAOPS_UNROLL
      for (int i = 0; i < 3; ++i) {
        const int64_t row = y + (i - 1) * rate;
        const bool inside = row >= 0 && row < height;
        inputs[i] = reduced + (inside ? row : -1) * padded_pitch;
        targets[i] = copy + (inside ? row - first_row + 1 : 0) * pitch;
      }
      for (int64_t x = 0; x < count; x += L) {
        const Vec<A> t[3] = {in_register(load(values + x + rate)), in_register(load(values + x)),
                             in_register(load(values + x - rate))};
        MBAOPS_UNROLL
        for (int i = 0; i < 3; ++i) {
          const Vec<A> input = in_register(load(inputs[i] + x));
          MBAOPS_UNROLL
          for (int j = 0; j < 3; ++j) totals[3 * i + j] += input * t[j];
          store(targets[i] + x, load(targets[i] + x) +
                                    (w[3 * i] * t[0] + w[3 * i + 1] * t[1] + w[3 * i + 2] * t[2]));
        }
      }
    }
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) store(sums + tap * L, totals[tap]);
  }

  // Writes rows [top, bottom) of an image of grad_reduced.
  template <class T>
  void add_copies(int64_t image, int64_t top, int64_t bottom, T* grad) const {
    const int64_t width = p_.width, next = n_ * plane_;
    for (int64_t first = 0, end = 0, stop; top < bottom; top = stop) {
      // The stripes [first, end) reach all of the rows [top, stop).
      while (top_of(first + 1) + kHalo <= top) ++first;
      while (end < stripes_ && reach_of(end) <= top) ++end;
      stop = std::min({bottom, top_of(first + 1) + kHalo, end < stripes_ ? reach_of(end) : bottom});
      const int64_t count = end - first;
      const A* rows[2 * kHalo / kLeastStripeRows + 2];
      for (int64_t s = first; s < end; ++s) {
        rows[s - first] =
            copies_ + (image * stripes_ + s) * next + (top - reach_of(s) + 1) * pitch_;
      }
      for (int64_t c = 0; c < n_; ++c) {
        T* to = grad + ((image * n_ + c) * p_.height + top) * width;
        for (int64_t y = 0, at = c * plane_; y < stop - top; ++y, to += width) {
          for (int64_t x = 0; x < width; x += L, at += L) {
            Vec<A> total = load(rows[0] + at);
            for (int64_t s = 1; s < count; ++s) total += load(rows[s] + at);
            store(to + x, total, width - x);
          }
        }
      }
    }
  }

  const EspPyramid& p_;
  const EspPyramidBackward& data_;
  Device& device_;
  const Padding<A> padding_;
  const int64_t n_, widest_, stride_;
  const int64_t stripes_;        // in each image
  const int64_t pitch_, plane_;  // between the rows and the channels of a copy
  const std::vector<int64_t> in_order_, offsets_;
  const A* const reduced_;
  A* const copies_;
  std::vector<std::vector<A>> depthwise_;
  std::vector<PackedWeights<A>> filters_;
  std::vector<int64_t> starts_;  // of the sums of each 1x1 weight
};

}  // namespace

void separable_backward(const EspPyramid& problem, const EspPyramidBackward& data, Device& device) {
  with_accumulator(problem.dtype,
                   [&]<class A>(A) { SeparableBackward<A>(problem, data, device).run(); });
}

}  // namespace mbaops::cpu::narrow
