// The convolution of core/narrow_conv.h, its transpose and its weight gradient.
//
// All three sweep a grid of coarse pixels. A task owns a tile of it: it stages the source under the
// tile in its L2 cache (concatenated, widened, zero-padded, and with even and odd columns apart for
// stride 2), runs pixel_gemm.h on that, and writes each output once, through the fused tail. The
// transpose at stride 2 is four stride-1 convolutions, one for each phase of the output.
// The FMA rate limits 3x3 kernels; 1x1 kernels also wait for memory while they stage.
#include "core/narrow_conv.h"

#include <numeric>

#include "cpu/pixel_tile.h"

namespace mbaops {
namespace cpu::narrow {
namespace {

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
    const int64_t bottom = std::min(top + rows, height), right = std::min(left + columns, width);
    top = std::max<int64_t>(top, 0), left = std::max<int64_t>(left, 0);
    if (left >= right) return;
    for (int64_t c = 0; c < channels(); ++c) {
      for (int64_t y = top; y < bottom; ++y) {
        prefetches.add(at<char>(image, c) + (y * width + left) * item, (right - left) * item);
      }
    }
  }

  int64_t height, width, item;
  std::vector<char*> first;
  std::vector<int64_t> image_bytes;
};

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
      : source(transposed ? p.coarse : p.fine, p.dtype, is_pointwise(p)),
        target(transposed ? p.fine : p.coarse, p.dtype, is_pointwise(p)),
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

  void stage(const Corner& at, A* staged) const {
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      step_ == 1 ? stage<T, 1>(at, staged) : stage<T, 2>(at, staged);
    });
  }

  // Queues the target of one tile and the source of another. Either may be past the last.
  void prefetch(int64_t target_tile, int64_t source_tile, Prefetches& prefetches) const {
    prefetches.clear();
    if (source_tile < tiles()) {
      const Corner at = corner(source_tile);
      source.prefetch(at.image, at.row * step_ + least_shift_, staged_rows(at.rows),
                      at.column * step_ + origin_, staged_vectors(at.vectors) * step_ * L,
                      prefetches);
    }
    if (target_tile < tiles()) {
      const Corner at = corner(target_tile);
      target.prefetch(at.image, at.row * phases, at.rows * phases, at.column * phases,
                      at.vectors * L * phases, prefetches);
    }
  }

  const Planes source, target;
  const int64_t phases;

 private:
  static bool is_pointwise(const NarrowConv& p) {
    return p.kernel == 1 && p.stride == 1 && p.fine.height == p.coarse.height &&
           p.fine.width == p.coarse.width;
  }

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

// A channel's pixels = tail(the two rows, interleaved).
template <class T>
MBAOPS_INLINE void write_interleaved(const Tile& tile, const Acc<T>* even, const Acc<T>* odd,
                                     const ChannelTail<Acc<T>> tail, T* plane) {
  constexpr int L = kLanes<T>;
  for (int v = 0, count = tile.count; v < count; ++v) {
    const auto a = tail(load(even + v * L)), b = tail(load(odd + v * L));
    T* to = plane + tile.pixels[v];
    const int lanes = tile.lanes[v];
    store(to, zip<0>(a, b), lanes);
    if (lanes > L) store(to + L, zip<1>(a, b), lanes - L);
  }
}

template <class A>
void forward(const NarrowConv& p, bool transposed, Parameter weight,
             const ChannelTransform& transform, Device& device) {
  const Sweep<A> sweep(p, transposed);
  const int64_t channels = sweep.target.channels(), phases = sweep.phases, stride = sweep.stride();
  const Coefficients<A> coefficients(transform, channels);
  const auto weights = widened<A>(weight, channels * sweep.source.channels() * p.kernel * p.kernel);
  std::vector<std::vector<int64_t>> offsets(phases * phases);
  std::vector<Filter<A>> filters;
  for (int64_t i = 0; i < phases * phases; ++i) {
    filters.emplace_back(weights.data(), sweep.view(i / phases, i % phases, offsets[i]));
  }

  const auto write = [&]<class T>(T, const Tile& tile, int64_t image, const A* results) {
    for (int64_t c = 0; c < channels; ++c) {
      const A* row = results + c * stride;
      T* plane = sweep.target.template at<T>(image, c);
      phases == 1 ? write_channel<T>(tile, row, nullptr, {coefficients, c}, plane)
                  : write_interleaved(tile, row, row + channels * stride, {coefficients, c}, plane);
    }
  };
  const int64_t bytes = (sweep.staged_size() + phases * channels * stride) * sizeof(A);
  const auto run = [&](int64_t task, void* space, Prefetches& prefetches) {
    A *staged = static_cast<A*>(space), *results = staged + sweep.staged_size();
    const Corner at = sweep.corner(task);
    sweep.stage(at, staged);
    sweep.prefetch(task, task + 1, prefetches);
    Tile tile;
    for (int64_t row_phase = 0; row_phase < phases; ++row_phase) {
      sweep.list(at, row_phase, tile);
      for (int v = 0; v < tile.count; v += kGroup) {
        for (int64_t phase = 0; phase < phases; ++phase) {
          const int64_t i = row_phase * phases + phase;
          multiply(filters[i], {staged, tile.positions + v, offsets[i].data(), 0, filters[i].depth},
                   results + phase * channels * stride + v * kLanes<A>, stride, false, prefetches);
        }
      }
      with_storage<A>(p.dtype, [&](auto type) { write(type, tile, at.image, results); });
    }
  };
  const Maps& out = transposed ? p.fine : p.coarse;
  for (size_t i = 0; i < out.data.size(); ++i) {
    touch_pages(device, out.data[i],
                p.batch * out.channels[i] * out.height * out.width * bytes_of(p.dtype));
  }
  for_tasks(device, sweep.tiles(), sweep.work(), bytes, run);
}

template <class A>
void weight_gradient(const NarrowConv& p, A* grad_weight, Device& device) {
  const Sweep<A> sweep(p, false);
  const int64_t channels = sweep.target.channels(), stride = sweep.stride();
  std::vector<int64_t> offsets;
  const WeightView view = sweep.view(0, 0, offsets);
  SlicedSums<A> slices(device, sweep.tiles(), sweep.pixels(),
                       correlation_size<A>(channels, view.depth()));
  const int64_t bytes = (sweep.staged_size() + channels * stride) * sizeof(A);
  const auto run = [&](int64_t task, A* sums, void* space, Prefetches& prefetches) {
    A *staged = static_cast<A*>(space), *coarse = staged + sweep.staged_size();
    const Corner at = sweep.corner(task);
    Tile tile;
    sweep.list(at, 0, tile);
    sweep.stage(at, staged);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      for (int64_t c = 0; c < channels; ++c) {
        read_channel<false>(tile, sweep.target.template at<T>(at.image, c), coarse + c * stride);
      }
    });
    sweep.prefetch(task + 1, task + 1, prefetches);
    correlate<A>(coarse, channels, stride, tile.count,
                 {staged, tile.positions, offsets.data(), 0, view.depth()}, sums, prefetches);
  };
  unpack_correlation(slices.run(device, sweep.work(), bytes, run), view, grad_weight);
}

}  // namespace
}  // namespace cpu::narrow

void narrow_conv_forward(const NarrowConv& problem, bool transposed, Parameter weight,
                         const ChannelTransform& transform, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::forward<A>(problem, transposed, weight, transform, device);
  });
}

void narrow_conv_weight_gradient(const NarrowConv& problem, void* grad_weight, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::weight_gradient(problem, static_cast<A*>(grad_weight), device);
  });
}

}  // namespace mbaops
