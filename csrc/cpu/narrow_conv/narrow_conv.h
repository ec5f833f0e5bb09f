// How a narrow convolution cuts its maps into tiles, and stages the source under each.
#pragma once

#include <numeric>

#include "core/narrow_conv.h"
#include "cpu/narrow_conv/tile.h"

namespace mbaops::cpu::narrow {

// What a tile's staged input and results may take, and its limits in pixels.
constexpr int64_t kTileBytes = 256 << 10;
constexpr int64_t kLeastTilePixels = 128, kMostTilePixels = 1024, kLeastTiles = 32;
constexpr int64_t kMostTileColumns = 256;

// The channels of concatenated maps, one by one.
struct Planes {
  Planes(const Maps& maps, DType dtype, bool flatten)
      : height(flatten ? 1 : maps.height),
        width(flatten ? maps.height * maps.width : maps.width),
        item(bytes_of(dtype)) {
    const int64_t bytes = height * width * item;
    for (size_t i = 0; i < maps.data.size(); ++i) {
      for (int64_t c = 0; c < maps.channels[i]; ++c) {
        first.push_back(static_cast<char*>(maps.data[i]) + c * bytes);
        image_bytes.push_back(maps.channels[i] * bytes);
      }
    }
  }

  int64_t channels() const { return std::ssize(first); }
  template <class T>
  T* at(int64_t image, int64_t c) const {
    return reinterpret_cast<T*>(first[c] + image * image_bytes[c]);
  }

  // Queues a rectangle of every channel, clipped to the map.
  void prefetch(int64_t image, int64_t top, int64_t rows, int64_t left, int64_t columns,
                Prefetches& prefetches) const {
    const Patch patch(height, width, item, top, top + rows, left, left + columns);
    for (int64_t c = 0; c < channels(); ++c) prefetches.add(at<char>(image, c), patch);
  }

  int64_t height, width, item;
  std::vector<char*> first;
  std::vector<int64_t> image_bytes;
};

// Where results go: target = tail(result + addends). There may be no addends.
template <class A>
struct Output {
  Output(const NarrowConv& p, const Maps& maps, const Maps& added, const Epilogue& transform)
      : target(maps, p.dtype, p.is_pointwise()),
        addends(added, p.dtype, p.is_pointwise()),
        coefficients(transform, target.channels()) {}

  template <class T>
  const T* addend(int64_t image, int64_t c) const {
    return addends.channels() ? addends.at<T>(image, c) : nullptr;
  }

  const Planes target, addends;
  const Coefficients<A> coefficients;
};

// narrow_conv_winograd.cpp. A value that is not finite spoils its whole tile, so both kernels
// return whether they met none; otherwise the sweep has to do their work again.
bool winograd_pays(const NarrowConv& p);
bool winograd_forward(const NarrowConv& p, bool transposed, Parameter weight,
                      const Output<float>& output, Device& device);
bool winograd_weight_gradient(const NarrowConv& p, float* grad_weight, Device& device);

// Kernel index `index` reads the source at grid position * step + shift.
struct Tap {
  int64_t index, shift;
};

// A tile's place in the grid.
struct Corner {
  int64_t image, row, column, rows, vectors;
};

template <class A>
class Sweep {
 public:
  static constexpr int64_t L = kLanes<A>;

  Sweep(const NarrowConv& p, bool transposed)
      : source(transposed ? p.coarse : p.fine, p.dtype, p.is_pointwise()),
        target(transposed ? p.fine : p.coarse, p.dtype, p.is_pointwise()),
        phases(transposed ? p.stride : 1),
        p_(p),
        transposed_(transposed),
        step_(transposed ? 1 : p.stride),
        grid_rows_(ceil_div(target.height, phases)),
        grid_vectors_(ceil_div(target.width, phases * L)) {
    for (int64_t phase = 0; phase < phases; ++phase) {
      for (const Tap& tap : taps(phase)) {
        least_shift_ = std::min(least_shift_, tap.shift);
        most_shift_ = std::max(most_shift_, tap.shift);
      }
    }
    // Staging starts on a whole vector, so that a vector left of the map lies wholly outside it.
    origin_ = floor_div(least_shift_, step_ * L) * step_ * L;
    choose_tile();
    phase_pitch_ = staged_vectors(tile_vectors_) * L;
    plane_ = spread<A>(staged_rows(tile_rows_) * step_ * phase_pitch_);
  }

  int64_t tiles() const { return p_.batch * row_tiles_ * column_tiles_; }
  int64_t pixels() const { return p_.batch * grid_rows_ * grid_vectors_ * L; }
  int64_t work() const {
    return pixels() * source.channels() * target.channels() * p_.kernel * p_.kernel / 8;
  }
  int64_t staged_size() const { return source.channels() * plane_; }
  // The distance between the channels of a tile's results.
  int64_t stride() const { return spread<A>(round_up(tile_rows_ * tile_vectors_, kGroup) * L); }

  // The weights of one phase of the output, and where their inputs are staged.
  WeightView view(int64_t row_phase, int64_t column_phase, std::vector<int64_t>& offsets) const {
    const int64_t area = p_.kernel * p_.kernel;
    const int64_t channel_stride = transposed_ ? target.channels() * area : area;
    WeightView view{target.channels(), transposed_ ? area : source.channels() * area, {}};
    const std::vector<Tap> down = taps(row_phase), across = taps(column_phase);
    for (int64_t c = 0; c < source.channels(); ++c) {
      for (const Tap& i : down) {
        for (const Tap& j : across) {
          const int64_t column = j.shift - origin_, odd = column & (step_ - 1);
          view.columns.push_back(c * channel_stride + i.index * p_.kernel + j.index);
          offsets.push_back(c * plane_ + ((i.shift - least_shift_) * step_ + odd) * phase_pitch_ +
                            (column >> (step_ - 1)));
        }
      }
    }
    return view;
  }

  Corner corner(int64_t tile) const {
    const int64_t row = tile / column_tiles_ % row_tiles_ * tile_rows_;
    const int64_t vector = tile % column_tiles_ * tile_vectors_;
    return {tile / (column_tiles_ * row_tiles_), row, vector * L,
            std::min(tile_rows_, grid_rows_ - row),
            std::min(tile_vectors_, grid_vectors_ - vector)};
  }

  // Lists the vectors whose output row exists. With two phases, each stands for two of the target.
  void list(const Corner& at, int64_t row_phase, Tile& tile) const {
    tile.count = 0;
    for (int64_t r = 0; r < at.rows; ++r) {
      const int64_t y = (at.row + r) * phases + row_phase;
      for (int64_t v = 0; v < at.vectors && y < target.height; ++v) {
        const int64_t x = (at.column + v * L) * phases;
        tile.add(r * step_ * step_ * phase_pitch_ + v * L, y * target.width + x,
                 std::min(phases * L, target.width - x));
      }
    }
    tile.close();
  }

  // Returns a tile's source. A 1x1 reads whole vectors of its own type where they are, and then
  // `in_place` gets the offsets that stand for those of `view`.
  const A* stage(const Corner& at, A* staged, std::vector<int64_t>& in_place) const {
    if (p_.is_pointwise() && source.item == sizeof(A) &&
        at.column + at.vectors * L <= source.width) {
      const auto address = [&](int64_t c) {
        return reinterpret_cast<intptr_t>(source.at<A>(at.image, c));
      };
      in_place.resize(source.channels());
      for (int64_t c = 0; c < source.channels(); ++c)
        in_place[c] = (address(c) - address(0)) / int64_t{sizeof(A)};
      return source.at<A>(at.image, 0) + at.column;
    }
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      step_ == 1 ? stage<T, 1>(at, staged) : stage<T, 2>(at, staged);
    });
    return staged;
  }

  // Stages the source of a 1x1 through a norm and an activation.
  const A* stage_transformed(const Corner& at, const Coefficients<A>& coefficients,
                             A* staged) const {
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      const int64_t count = std::min(at.vectors * L, source.width - at.column);
      for (int64_t c = 0; c < source.channels(); ++c) {
        const ChannelTail<A> tail(coefficients, c);
        const T* from = source.at<T>(at.image, c) + at.column;
        A* to = staged + c * plane_;
        for (int64_t x = 0; x < count; x += L) store(to + x, tail(load(from + x, count - x)));
      }
    });
    return staged;
  }

  // Queue the source under a tile, and a tile of a map that is shaped like the target. The tile may
  // be past the last.
  void prefetch_source(int64_t tile, Prefetches& prefetches) const {
    if (tile >= tiles()) return;
    const Corner at = corner(tile);
    source.prefetch(at.image, at.row * step_ + least_shift_, staged_rows(at.rows),
                    at.column * step_ + origin_, staged_vectors(at.vectors) * step_ * L,
                    prefetches);
  }
  void prefetch(const Planes& map, int64_t tile, Prefetches& prefetches) const {
    if (tile >= tiles()) return;
    const Corner at = corner(tile);
    map.prefetch(at.image, at.row * phases, at.rows * phases, at.column * phases,
                 at.vectors * L * phases, prefetches);
  }

  const Planes source, target;
  const int64_t phases;

 private:
  std::vector<Tap> taps(int64_t phase) const {
    std::vector<Tap> found;
    for (int64_t i = 0; i < p_.kernel; ++i) {
      const int64_t distance = phase + p_.padding - i;
      if (distance % phases == 0) found.push_back({i, transposed_ ? distance / phases : -distance});
    }
    return found;
  }

  int64_t staged_rows(int64_t rows) const {
    return (rows - 1) * step_ + most_shift_ - least_shift_ + 1;
  }
  int64_t staged_vectors(int64_t vectors) const {
    return vectors + ceil_div((most_shift_ - origin_) / step_, L);
  }

  void choose_tile() {
    const int64_t pixel_bytes =
        (source.channels() * step_ * step_ + target.channels() * phases) * sizeof(A);
    const int64_t wanted = std::clamp(std::min(kTileBytes / pixel_bytes, pixels() / kLeastTiles),
                                      kLeastTilePixels, kMostTilePixels);
    const int64_t vectors = std::min<int64_t>(wanted / L, Tile::kCapacity) / kGroup * kGroup;
    const int64_t widest = grid_rows_ == 1 ? vectors : std::min(vectors, kMostTileColumns / L);
    column_tiles_ = ceil_div(grid_vectors_, widest);
    tile_vectors_ = column_tiles_ == 1 ? grid_vectors_
                                       : round_up(ceil_div(grid_vectors_, column_tiles_), kGroup);
    // Enough rows for whole groups of vectors, where the tile has room for them.
    const int64_t multiple = kGroup / std::gcd<int64_t>(kGroup, tile_vectors_);
    tile_rows_ = std::min({std::max<int64_t>(vectors / tile_vectors_ / multiple, 1) * multiple,
                           Tile::kCapacity / tile_vectors_, grid_rows_});
    row_tiles_ = ceil_div(grid_rows_, tile_rows_);
  }

  template <class T, int Step>
  void stage(const Corner& at, A* staged) const {
    const int64_t height = source.height, width = source.width, pitch = phase_pitch_;
    const int64_t top = at.row * Step + least_shift_, rows = staged_rows(at.rows);
    const int64_t left = at.column * Step + origin_, vectors = staged_vectors(at.vectors);
    // A row's vectors [first, whole) lie inside the map, and [whole, last) partly so.
    const int64_t first = left < 0, inside = std::max<int64_t>(width - left, 0);
    const int64_t whole = std::min(inside / (Step * L), vectors);
    const int64_t last = std::min(ceil_div(inside, Step * L), vectors);
    const auto put = [&](A* to, Vec<A> a, Vec<A> b) MBAOPS_LAMBDA {
      store(to, Step == 1 ? a : unzip<0>(a, b));
      if (Step == 2) store(to + pitch, unzip<1>(a, b));
    };
    for (int64_t c = 0, channels = source.channels(); c < channels; ++c) {
      const T* plane = source.at<T>(at.image, c);
      A* to = staged + c * plane_;
      for (int64_t y = top; y < top + rows; ++y, to += Step * pitch) {
        int64_t v = 0;
        if (y >= 0 && y < height) {
          if (first) put(to + v++ * L, Vec<A>{}, Vec<A>{});
          const T* from = plane + y * width + left + v * Step * L;
          for (; v < whole; ++v, from += Step * L) {
            put(to + v * L, load(from), Step == 2 ? load(from + L) : Vec<A>{});
          }
          if (v < last) {
            const int64_t rest = inside - v * Step * L;
            put(to + v++ * L, load(from, rest), rest > L ? load(from + L, rest - L) : Vec<A>{});
          }
        }
        for (; v < vectors; ++v) put(to + v * L, Vec<A>{}, Vec<A>{});
      }
    }
  }

  const NarrowConv& p_;
  const bool transposed_;
  const int64_t step_, grid_rows_, grid_vectors_;
  int64_t least_shift_ = 0, most_shift_ = 0, origin_;
  int64_t tile_rows_, tile_vectors_, row_tiles_, column_tiles_, phase_pitch_, plane_;
};

}  // namespace mbaops::cpu::narrow
