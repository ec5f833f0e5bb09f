// The transforms of dense_conv/winograd.h on NCHW maps.
//
// A tile's rows and columns lie one dilation apart. The lanes of a vector are different tiles of
// the same four rows, and together they are a strip, which covers four vectors of each row.
#pragma once

#include "cpu/dense_conv/winograd.h"
#include "cpu/narrow_conv/narrow_conv.h"

namespace mbaops::cpu::narrow {

constexpr int kMostRate = 16;

// Calls f(std::integral_constant<int, rate>) for a power of two up to kMostRate.
template <class F>
MBAOPS_INLINE void with_rate(int64_t rate, const F& f) {
  with_count<std::bit_width(unsigned{kMostRate})>(std::bit_width(uint64_t(rate)), [&](auto bits) {
    f(std::integral_constant<int, 1 << (bits() - 1)>{});
  });
}

// The distance between a strip's vectors in a row.
constexpr int64_t vector_step(int64_t rate) { return std::max<int64_t>(rate, kFloats); }

struct Strip {
  int64_t image, column;
  const TileSpan* rows;
};

// The strips that cover an output, with those of the same rows next to each other.
class Strips {
 public:
  Strips(int64_t batch, int64_t input_height, const ChannelPlanes& output, int64_t rate)
      : spans_(spans_of({input_height, output.height, 3, 1, rate, rate})),
        step_(vector_step(rate)),
        across_(output.width / (4 * step_) * (step_ / kFloats) +
                ceil_div(std::min(output.width % (4 * step_), step_), kFloats)),
        count(batch * std::ssize(spans_) * across_) {}

  Strip at(int64_t i) const {
    const int64_t line = i / across_, x = i % across_ * kFloats;
    return {line / std::ssize(spans_), x / step_ * 4 * step_ + x % step_,
            &spans_[line % spans_.size()]};
  }

  // Queues the rows of a map that the strips [first, end) list in `TileSpan::in` or `out`.
  template <class Rows>
  void prefetch(const ChannelPlanes& map, Rows TileSpan::* rows, int64_t first, int64_t end,
                PrefetchQueue& prefetches) const {
    for (end = std::min(end, count); first < end;) {
      const Strip strip = at(first);
      const int64_t run = std::min(end - first, across_ - first % across_);
      map.prefetch(strip.image, prefetches, [&](auto add) {
        for (int64_t y : strip.rows->*rows) add(y, 1, strip.column, run * 4 * kFloats);
      });
      first += run;
    }
  }

 private:
  const std::vector<TileSpan> spans_;
  const int64_t step_, across_;

 public:
  const int64_t count;
};

// The layout of `Count` transformed strips: by channel, then point, then strip. A spare point makes
// the distance between channels an odd multiple of that between points.
template <int Count>
struct Points {
  static constexpr int64_t kPoint = Count * kFloats, kChannel = (kPoints + 1) * kPoint;
};

// Moves pixels between a strip's four vectors of a row and the four columns of its tiles. A pixel's
// position has its column in the bits Rate and 2 * Rate. Where such a bit selects a lane, it is
// exchanged with a bit that selects the vector.
template <int Rate>
class Columns {
 public:
  static MBAOPS_INLINE Line<4> of_row(Line<4> v) {
    if constexpr (4 * Rate <= L) {
      exchange<Rate>(v[0], v[1]), exchange<Rate>(v[2], v[3]);
      exchange<2 * Rate>(v[0], v[2]), exchange<2 * Rate>(v[1], v[3]);
    } else if constexpr (2 * Rate == L) {
      exchange<Rate>(v[0], v[2]), exchange<Rate>(v[1], v[3]);
      std::swap(v[1], v[2]);
    }
    return v;
  }

  // The same with one more vector on each side, which give the columns left and right of a tile.
  static MBAOPS_INLINE Line<6> of_row(const Line<6>& v) {
    if constexpr (Rate >= L) {
      return v;
    } else {
      const auto [a, b, c, d] = of_row(Line<4>{v[1], v[2], v[3], v[4]});
      return {shuffle(d, v[0], [](int i) { return lane_of(first_pixel(i) - Rate); }),    a, b, c, d,
              shuffle(a, v[5], [](int i) { return lane_of(first_pixel(i) + 4 * Rate); })};
    }
  }

  static MBAOPS_INLINE Line<4> to_row(Line<4> v) {
    if constexpr (2 * Rate != L) return of_row(v);
    std::swap(v[1], v[2]);
    v = of_row(v);
    std::swap(v[1], v[2]);
    return v;
  }

 private:
  static constexpr int L = kFloats;

  template <int Bit>
  static MBAOPS_INLINE void exchange(Floats& a, Floats& b) {
    const Floats low = shuffle(a, b, [](int i) { return i & Bit ? L + i - Bit : i; });
    b = shuffle(a, b, [](int i) { return i & Bit ? L + i : i + Bit; });
    a = low;
  }

  // Returns the position in the strip of the first column of a lane's tile.
  static constexpr int first_pixel(int lane) {
    return lane / Rate % 4 * (2 * Rate == L ? 2 * L : L) + (lane & ~(3 * Rate));
  }

  // Returns the lane whose tile has a pixel, or L plus its lane in a vector beside the strip.
  static constexpr int lane_of(int pixel) {
    for (int lane = 0; lane < L; ++lane) {
      if (first_pixel(lane) == (pixel & ~(3 * Rate))) return lane;
    }
    return L + (pixel + L) % L;
  }
};

// Transforms `count` strips of every channel into Points<Count>: with their halo as an input
// (Side 6), or without as an output's gradient (Side 4).
template <int Rate, int Side, int Count, class T>
__attribute__((noinline)) void transform_strips(const ChannelPlanes& map, const Strip* strips,
                                                int count, float* points) {
  constexpr int64_t kStep = vector_step(Rate), kHalo = (Side - 4) / 2;
  constexpr auto along = [](const Line<Side>& line) MBAOPS_LAMBDA {
    if constexpr (kHalo) {
      return from_input(line);
    } else {
      return from_output(line);
    }
  };
  static constexpr T kZeros[6 * kStep] = {};
  const int64_t width = map.width;
  for (int64_t c = 0, channels = map.channels(); c < channels; ++c) {
    for (int v = 0; v < count; ++v) {
      const Strip strip = strips[v];
      const T *corner = map.at<T>(strip.image, c) + strip.column, *rows[Side];
      MBAOPS_UNROLL
      for (int i = 0; i < Side; ++i) {
        const int64_t y = kHalo ? strip.rows->in[i] : strip.rows->out[i];
        rows[i] = y < 0 ? kZeros + kStep : corner + y * width;
      }
      Line<6> half[Side];
      MBAOPS_UNROLL
      for (int j = 0; j < Side; ++j) {
        const int64_t x = (j - kHalo) * kStep;
        const int64_t rest = j == 0 && strip.column + x < 0 ? 0 : width - strip.column - x;
        Line<Side> column{};
        if (rest >= kFloats) {
          MBAOPS_UNROLL
          for (int i = 0; i < Side; ++i) column[i] = load(rows[i] + x);
        } else if (rest > 0) {
          MBAOPS_UNROLL
          for (int i = 0; i < Side; ++i) column[i] = load(rows[i] + x, rest);
        }
        half[j] = along(column);
      }
      float* out = points + c * Points<Count>::kChannel + v * kFloats;
      MBAOPS_UNROLL
      for (int i = 0; i < 6; ++i) {
        Line<Side> row;
        MBAOPS_UNROLL
        for (int j = 0; j < Side; ++j) row[j] = half[j][i];
        const Line<6> result = along(Columns<Rate>::of_row(row));
        MBAOPS_UNROLL
        for (int j = 0; j < 6; ++j) store(out + (i * 6 + j) * Points<Count>::kPoint, result[j]);
      }
    }
  }
}

// Transforms `count` strips back from Points<kSmallGroup> to the channels of a map. For each row,
// finish(channel, image, position in the plane, pixels up to the row's end, vectors) may change the
// vectors before they are stored.
//
// Returns whether all sums are finite. Every point contributes to a corner of its tile, so only the
// corners are tested.
template <int Rate, class T, class Finish>
__attribute__((noinline)) bool write_strips(const ChannelPlanes& map, const Strip* strips,
                                            int count, const float* points, const Finish finish) {
  constexpr int64_t kStep = vector_step(Rate);
  const int64_t width = map.width;
  Floats zeros{};
  for (int64_t c = 0, channels = map.channels(); c < channels; ++c) {
    for (int v = 0; v < count; ++v) {
      const Strip strip = strips[v];
      const int64_t rest = width - strip.column;
      const float* in = points + c * Points<kSmallGroup>::kChannel + v * kFloats;
      T* plane = map.at<T>(strip.image, c);
      Line<4> columns;
      const auto read = [&](int i, int j) MBAOPS_LAMBDA {
        return load(in + (i * 6 + j) * Points<kSmallGroup>::kPoint);
      };
      transform<6, 4, to_output>(read, [&](int i, int j, Floats value) MBAOPS_LAMBDA {
        columns[j] = value;
        if (i % 3 == 0 && j % 3 == 0) zeros += value * 0;
        if (j < 3 || strip.rows->out[i] < 0) return;
        const int64_t at = strip.rows->out[i] * width + strip.column;
        const auto [first, second, third, fourth] = Columns<Rate>::to_row(columns);
        Floats row[4] = {first, second, third, fourth};
        finish(c, strip.image, at, rest, row);
        MBAOPS_UNROLL
        for (int k = 0; k < 4; ++k) {
          if (k * kStep < rest) store(plane + at + k * kStep, row[k], rest - k * kStep);
        }
      });
    }
  }
  return sum(zeros) == 0;
}

}  // namespace mbaops::cpu::narrow
