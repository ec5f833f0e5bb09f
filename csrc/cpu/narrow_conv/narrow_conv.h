// How a narrow convolution cuts its maps into tiles, and stages the input under each.
#pragma once

#include "core/hardware.h"
#include "core/narrow_conv.h"
#include "cpu/narrow_conv/tile.h"

namespace mbaops::cpu::narrow {

// The channels of concatenated maps, one by one.
struct ChannelPlanes {
  ChannelPlanes() = default;
  ChannelPlanes(const ConcatenatedMaps& maps, DType dtype, bool flatten = false)
      : dtype(dtype),
        height(flatten ? 1 : maps.height),
        width(flatten ? maps.height * maps.width : maps.width),
        element_bytes(bytes_of(dtype)) {
    const int64_t bytes = height * width * element_bytes;
    first.reserve(maps.all_channels()), image_bytes.reserve(maps.all_channels());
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

  ChannelPlanes slice(int64_t begin, int64_t count) const {
    ChannelPlanes part = *this;
    part.first.assign(&first[begin], &first[begin] + count);
    part.image_bytes.assign(&image_bytes[begin], &image_bytes[begin] + count);
    return part;
  }

  // Queues rectangles of every channel, clipped to the map. list(add) calls add(top, rows, left,
  // columns) for each.
  template <class List>
  void prefetch(int64_t image, PrefetchQueue& prefetches, const List& list) const {
    if (first.empty()) return;
    const int64_t* begin = prefetches.pending.end;
    const char* plane = at<char>(image, 0);
    // In a channel that starts elsewhere in a cache line, a run may reach one more line.
    const bool aligned = height * width * element_bytes % kCacheLineBytes == 0;
    list([&](int64_t top, int64_t rows, int64_t left, int64_t columns) {
      ByteRuns runs(height, width, element_bytes, top, top + rows, left, left + columns);
      runs.bytes += aligned ? 0 : kCacheLineBytes;
      prefetches.add(plane, runs);
    });
    const int64_t* end = prefetches.pending.end;
    for (int64_t c = 1; c < channels(); ++c)
      prefetches.repeat(begin, end, at<char>(image, c) - plane);
  }

  DType dtype = DType::f32;
  int64_t height = 0, width = 0, element_bytes = 0;
  std::vector<char*> first;
  std::vector<int64_t> image_bytes;
};

// The result of a convolution goes to maps = epilogue(sums + addends). There may be no addends.
template <class A>
struct Destination {
  Destination(const NarrowConv& p, const NarrowConvForward& data)
      : maps(p.output, p.dtype, p.is_pointwise()),
        addends(data.addends, p.dtype, p.is_pointwise()),
        epilogue(data.epilogue, maps.channels()) {}

  template <class T>
  const T* addend(int64_t image, int64_t c) const {
    return addends.channels() ? addends.at<T>(image, c) : nullptr;
  }

  const ChannelPlanes maps, addends;
  const PreparedEpilogue<A> epilogue;
};

// Returns the convolution that writes the input's gradient.
inline NarrowConv input_gradient_of(const NarrowConv& p, const NarrowConvBackward& data) {
  NarrowConv reversed = p.reversed();
  reversed.output = data.grad_input;
  return reversed;
}

// The filter's element `index` along one axis reads the input at grid position * step + shift.
struct Tap {
  int64_t index, shift;
};

// The place of a tile in the grid, and its size.
struct TilePlace {
  int64_t image, row, column, rows, vectors;
};

// The tiles cover a grid that has the size of the output. A transpose at stride 2 has two phases
// along each axis, its even and its odd outputs, and its grid has the size of one phase.
template <class A>
class Tiling {
 public:
  static constexpr int64_t L = kLanes<A>;

  Tiling(const NarrowConv& p, int threads)
      : input(p.input, p.dtype, p.is_pointwise()),
        output(p.output, p.dtype, p.is_pointwise()),
        phases(p.transposed ? p.stride : 1),
        p_(p),
        step_(p.transposed ? 1 : p.stride),
        grid_rows_(ceil_div(output.height, phases)),
        grid_vectors_(ceil_div(output.width, phases * L)) {
    for (int64_t phase = 0; phase < phases; ++phase) {
      for (const Tap& tap : taps(phase)) {
        least_shift_ = std::min(least_shift_, tap.shift);
        most_shift_ = std::max(most_shift_, tap.shift);
      }
    }
    // Staging starts on a whole vector, so that a vector left of the map lies wholly outside it.
    origin_ = floor_div(least_shift_, step_ * L) * step_ * L;
    choose_tile(std::max(kLeastTiles, 2 * threads));
    phase_pitch_ = staged_vectors(tile_vectors_) * L;
    plane_ = odd_lines<A>(staged_rows(tile_rows_) * step_ * phase_pitch_);
  }

  int64_t tiles() const { return p_.batch * row_tiles_ * column_tiles_; }
  int64_t pixels() const { return p_.batch * grid_rows_ * grid_vectors_ * L; }
  int64_t work() const {
    return pixels() * input.channels() * output.channels() * p_.kernel * p_.kernel / 8;
  }
  int64_t staged_size() const { return input.channels() * plane_; }
  // Returns the distance between the channels of a tile's results.
  int64_t stride() const { return odd_lines<A>(round_up(tile_rows_ * tile_vectors_, kGroup) * L); }

  // Returns the weights of one phase of the output. `offsets` gets where their inputs are staged.
  WeightView view(int64_t row_phase, int64_t column_phase, std::vector<int64_t>& offsets) const {
    const int64_t area = p_.kernel * p_.kernel;
    const int64_t channel_stride = p_.transposed ? output.channels() * area : area;
    WeightView view{output.channels(), p_.transposed ? area : input.channels() * area, {}};
    const std::vector<Tap> down = taps(row_phase), across = taps(column_phase);
    const int64_t count = std::ssize(down) * std::ssize(across);
    view.columns.resize(input.channels() * count), offsets.resize(input.channels() * count);
    int64_t tap = 0;
    for (const Tap& i : down) {
      for (const Tap& j : across) {
        const int64_t column = j.shift - origin_, odd = column & (step_ - 1);
        const int64_t offset =
            ((i.shift - least_shift_) * step_ + odd) * phase_pitch_ + (column >> (step_ - 1));
        for (int64_t c = 0, k = tap++; c < input.channels(); ++c, k += count) {
          view.columns[k] = c * channel_stride + i.index * p_.kernel + j.index;
          offsets[k] = c * plane_ + offset;
        }
      }
    }
    return view;
  }

  TilePlace place(int64_t tile) const {
    const int64_t row = tile / column_tiles_ % row_tiles_ * tile_rows_;
    const int64_t vector = tile % column_tiles_ * tile_vectors_;
    return {tile / (column_tiles_ * row_tiles_), row, vector * L,
            std::min(tile_rows_, grid_rows_ - row),
            std::min(tile_vectors_, grid_vectors_ - vector)};
  }

  // Lists the vectors whose output row exists. With two phases, each stands for two vectors of the
  // output.
  void list(const TilePlace& at, int64_t row_phase, PixelTile& tile) const {
    tile.count = 0;
    for (int64_t r = 0; r < at.rows; ++r) {
      const int64_t y = (at.row + r) * phases + row_phase;
      for (int64_t v = 0; v < at.vectors && y < output.height; ++v) {
        const int64_t x = (at.column + v * L) * phases;
        tile.add(r * step_ * step_ * phase_pitch_ + v * L, y * output.width + x,
                 std::min(phases * L, output.width - x));
      }
    }
    tile.close();
  }

  // Stages and returns the input under a tile. A 1x1 needs no copy of whole vectors that have the
  // type A. It reads them in place, and `in_place` gets offsets that replace those of `view`.
  const A* stage(const TilePlace& at, A* staged, std::vector<int64_t>& in_place) const {
    if (p_.is_pointwise() && input.element_bytes == sizeof(A) &&
        at.column + at.vectors * L <= input.width) {
      const auto address = [&](int64_t c) {
        return reinterpret_cast<intptr_t>(input.at<A>(at.image, c));
      };
      in_place.resize(input.channels());
      for (int64_t c = 0; c < input.channels(); ++c)
        in_place[c] = (address(c) - address(0)) / int64_t{sizeof(A)};
      return input.at<A>(at.image, 0) + at.column;
    }
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      step_ == 1 ? stage<T, 1>(at, staged) : stage<T, 2>(at, staged);
    });
    return staged;
  }

  // Stages the input of a 1x1 through an epilogue.
  const A* stage_through(const EpilogueView<A>& epilogue, const TilePlace& at, A* staged) const {
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      const int64_t count = std::min(at.vectors * L, input.width - at.column);
      for (int64_t c = 0; c < input.channels(); ++c) {
        VectorEpilogue<A> own = epilogue.broadcast(c);
        const T* from = input.at<T>(at.image, c) + at.column;
        A* to = staged + c * plane_;
        with_activation(own.activation, [&](Activation known) MBAOPS_LAMBDA {
          own.activation = known;
          for (int64_t x = 0; x < count; x += L) store(to + x, own(load(from + x, count - x)));
        });
      }
    });
    return staged;
  }

  // These two queue the input under a tile, and a tile of a map that is shaped like the output. The
  // tile may be past the last.
  void prefetch_input(int64_t tile, PrefetchQueue& prefetches) const {
    if (tile >= tiles()) return;
    const TilePlace at = place(tile);
    input.prefetch(at.image, prefetches, [&](auto add) {
      add(at.row * step_ + least_shift_, staged_rows(at.rows), at.column * step_ + origin_,
          staged_vectors(at.vectors) * step_ * L);
    });
  }
  void prefetch(const ChannelPlanes& map, int64_t tile, PrefetchQueue& prefetches) const {
    if (tile >= tiles()) return;
    const TilePlace at = place(tile);
    map.prefetch(at.image, prefetches, [&](auto add) {
      add(at.row * phases, at.rows * phases, at.column * phases, at.vectors * L * phases);
    });
  }

  const ChannelPlanes input, output;
  const int64_t phases;

 private:
  static constexpr int kLeastTiles = 32;

  std::vector<Tap> taps(int64_t phase) const {
    std::vector<Tap> found;
    for (int64_t i = 0; i < p_.kernel; ++i) {
      const int64_t distance = phase + p_.padding - i;
      if (distance % phases == 0)
        found.push_back({i, p_.transposed ? distance / phases : -distance});
    }
    return found;
  }

  int64_t staged_rows(int64_t rows) const {
    return (rows - 1) * step_ + most_shift_ - least_shift_ + 1;
  }
  int64_t staged_vectors(int64_t vectors) const {
    return vectors + ceil_div((most_shift_ - origin_) / step_, L);
  }

  // A tile's staged input and its results fill a quarter of the L2 cache, within these limits.
  void choose_tile(int64_t least_tiles) {
    constexpr int64_t kLeastTilePixels = 128, kMostTilePixels = 1024, kMostTileColumns = 256;
    const int64_t pixel_bytes =
        (input.channels() * step_ * step_ + output.channels() * phases) * sizeof(A);
    const int64_t wanted =
        std::clamp(std::min(cache_sizes().l2 / 4 / pixel_bytes, pixels() / least_tiles),
                   kLeastTilePixels, kMostTilePixels);
    const int64_t vectors = std::min<int64_t>(wanted / L, PixelTile::kCapacity) / kGroup * kGroup;
    const int64_t widest = grid_rows_ == 1 ? vectors : std::min(vectors, kMostTileColumns / L);
    column_tiles_ = ceil_div(grid_vectors_, widest);
    tile_vectors_ = column_tiles_ == 1 ? grid_vectors_
                                       : round_up(ceil_div(grid_vectors_, column_tiles_), kGroup);
    // The rows make whole groups of vectors, where the tile has room for that many.
    const int64_t multiple = kGroup / std::gcd<int64_t>(kGroup, tile_vectors_);
    tile_rows_ = std::min({std::max<int64_t>(vectors / tile_vectors_ / multiple, 1) * multiple,
                           PixelTile::kCapacity / tile_vectors_, grid_rows_});
    row_tiles_ = ceil_div(grid_rows_, tile_rows_);
  }

  template <class T, int Step>
  void stage(const TilePlace& at, A* staged) const {
    const int64_t height = input.height, width = input.width, pitch = phase_pitch_;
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
    for (int64_t c = 0, channels = input.channels(); c < channels; ++c) {
      const T* plane = input.at<T>(at.image, c);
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
  const int64_t step_, grid_rows_, grid_vectors_;
  int64_t least_shift_ = 0, most_shift_ = 0, origin_;
  int64_t tile_rows_, tile_vectors_, row_tiles_, column_tiles_, phase_pitch_, plane_;
};

}  // namespace mbaops::cpu::narrow
