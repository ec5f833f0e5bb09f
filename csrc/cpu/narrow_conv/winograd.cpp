// The narrow 3x3 at stride 1 and padding 1 by the F(4x4, 3x3) of winograd.h: a quarter of the FMAs.
//
// The lanes of a vector are tiles that lie side by side, so it covers a strip of four rows by four
// vectors of pixels. A task owns a few strips in every channel. It transforms them into its L2
// cache, and runs one product of pixel_gemm.h for each of the 36 points. The products take two
// thirds of the time at 21 channels, and the transforms' stores most of the rest.
#include "cpu/dense_conv/winograd.h"
#include "cpu/narrow_conv/narrow_conv.h"

namespace mbaops::cpu::narrow {
namespace {

constexpr int64_t L = kFloats, kSide = 4, kStripColumns = kSide * L;
// The weight gradient sums the lanes of its registers once for this many strips.
constexpr int64_t kSummedStrips = 8;

struct Strip {
  int64_t image, row, column;
};

// The strips of a map, in the order of memory.
struct Strips {
  Strips(int64_t batch, const Planes& map)
      : across(ceil_div(map.width, kStripColumns)),
        down(ceil_div(map.height, kSide)),
        count(batch * down * across) {}

  Strip at(int64_t i) const {
    return {i / (across * down), i / across % down * kSide, i % across * kStripColumns};
  }

  // Queues the strips [first, end) of a map, with `halo` rows above and below.
  void prefetch(const Planes& map, int64_t first, int64_t end, int64_t halo,
                Prefetches& prefetches) const {
    for (end = std::min(end, count); first < end;) {
      const Strip strip = at(first);
      const int64_t run = std::min(end - first, across - first % across);
      map.prefetch(strip.image, strip.row - halo, kSide + 2 * halo, strip.column,
                   run * kStripColumns, prefetches);
      first += run;
    }
  }

  const int64_t across, down, count;
};

// Column j of each tile, from a row of which `count` pixels exist.
template <class T>
MBAOPS_INLINE Line<4> read_columns(const T* row, int64_t count) {
  const auto part = [&](int i) MBAOPS_LAMBDA {
    return load(row + i * L, std::max<int64_t>(count - i * L, 0));
  };
  const Floats a = part(0), b = part(1), c = part(2), d = part(3);
  const Floats even[2] = {unzip<0>(a, b), unzip<0>(c, d)},
               odd[2] = {unzip<1>(a, b), unzip<1>(c, d)};
  return {unzip<0>(even[0], even[1]), unzip<0>(odd[0], odd[1]), unzip<1>(even[0], even[1]),
          unzip<1>(odd[0], odd[1])};
}

// The reverse: four vectors of consecutive pixels.
MBAOPS_INLINE Line<4> as_row(const Line<4>& columns) {
  const Floats even[2] = {zip<0>(columns[0], columns[2]), zip<1>(columns[0], columns[2])};
  const Floats odd[2] = {zip<0>(columns[1], columns[3]), zip<1>(columns[1], columns[3])};
  return {zip<0>(even[0], odd[0]), zip<1>(even[0], odd[0]), zip<0>(even[1], odd[1]),
          zip<1>(even[1], odd[1])};
}

// Transformed strips: the vector of a point, channel and strip.
struct Points {
  Points(int64_t channels, int64_t strips)
      : channel(spread<float>(strips * L)), point(spread<float>(channels * channel)) {}

  float* at(float* data, int y, int x) const { return data + (y * 6 + x) * point; }

  const int64_t channel, point;  // strides
};

// Transforms a strip of every channel: with its halo as an input (Side 6), or without as an
// output's gradient (Side 4). `transform` reads by columns, so it is given the transpose.
template <class T, int Side>
void transform_strip(const Planes& map, const Strip& strip, const Points points, float* out) {
  constexpr int kHalo = (Side - kSide) / 2;
  const int64_t width = map.width, height = map.height, count = width - strip.column;
  for (int64_t c = 0; c < map.channels(); ++c, out += points.channel) {
    const T* corner = map.at<T>(strip.image, c) + strip.column;
    Line<Side> line;
    const auto read = [&](int x, int y) MBAOPS_LAMBDA {
      if (x > 0) return line[x];
      const int64_t at = strip.row + y - kHalo;
      line = {};
      if (at < 0 || at >= height) return line[0];
      const T* row = corner + at * width;
      const Line<4> inner = read_columns(row, count);
      if constexpr (kHalo) {
        const float left = strip.column > 0 && count >= 0 ? load_scalar(row - 1) : 0;
        const float right = count > kStripColumns ? load_scalar(row + kStripColumns) : 0;
        line = {shuffle(splat(left), inner[3], [](int i) { return int{L} + i - 1; }),
                inner[0],
                inner[1],
                inner[2],
                inner[3],
                shuffle(inner[0], splat(right), [](int i) { return i + 1; })};
      } else {
        line = inner;
      }
      return line[0];
    };
    const auto write = [&](int x, int y, Floats value)
                           MBAOPS_LAMBDA { store(points.at(out, y, x), value); };
    if constexpr (kHalo) {
      transform<6, 6, from_input>(read, write);
    } else {
      transform<4, 6, from_output>(read, write);
    }
  }
}

// Writes a strip of every channel. Returns whether it is finite, as its tiles' corners tell.
template <class T>
bool write_strip(const Output<float>& output, const Strip& strip, const Points points, float* in) {
  const Planes& map = output.target;
  const int64_t width = map.width, rows = map.height - strip.row, count = width - strip.column;
  const int64_t first = strip.row * width + strip.column;
  Floats zeros{};
  for (int64_t c = 0; c < map.channels(); ++c, in += points.channel) {
    const ChannelTail<float> tail(output.coefficients, c);
    T* plane = map.at<T>(strip.image, c);
    const T* addend = output.addend<T>(strip.image, c);
    Line<4> columns;
    const auto write = [&](int y, int x, Floats value) MBAOPS_LAMBDA {
      columns[x] = value;
      if (y % 3 == 0 && x % 3 == 0) zeros += value * 0;
      if (x < 3 || y >= rows) return;
      const Line<4> row = as_row(columns);
      MBAOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t at = first + y * width + i * L, lanes = count - i * L;
        if (lanes <= 0) break;
        store(plane + at, tail(addend ? row[i] + load(addend + at, lanes) : row[i]), lanes);
      }
    };
    transform<6, 4, to_output>(
        [&](int y, int x) MBAOPS_LAMBDA { return load(points.at(in, y, x)); }, write);
  }
  return sum(zeros) == 0;
}

// Each tap's weights as a matrix from the source's channels to the target's.
WeightView tap_view(int64_t rows, int64_t depth, bool transposed) {
  return {rows, transposed ? 9 : 9 * depth, multiples(depth, transposed ? 9 * rows : 9)};
}

std::vector<Filter<float>> transformed_filters(const float* weights, const WeightView& view,
                                               bool transposed) {
  std::vector<Filter<float>> taps;
  for (int i = 0; i < 9; ++i) taps.emplace_back(weights + (transposed ? 8 - i : i), view);
  std::vector<Filter<float>> points(kPoints, taps[0]);
  for (int64_t i = 0, size = std::ssize(taps[0].packed); i < size; i += L) {
    transform<3, 6, from_filter>(
        [&](int y, int x) MBAOPS_LAMBDA { return load(&taps[y * 3 + x].packed[i], size - i); },
        [&](int y, int x, Floats value)
            MBAOPS_LAMBDA { store(&points[y * 6 + x].packed[i], value, size - i); });
  }
  return points;
}

}  // namespace

bool winograd_pays(const NarrowConv& p) {
  if (p.kernel != 3 || p.stride != 1 || p.padding != 1 || p.dtype == DType::f64) return false;
  const auto total = [](const Maps& maps) {
    return std::accumulate(maps.channels.begin(), maps.channels.end(), 0.0);
  };
  // In FMAs, for four rows. A channel's transform takes as long as 220, and a vector's staging 16.
  const double pairs = total(p.fine) * total(p.coarse), ends = total(p.fine) + total(p.coarse);
  return ceil_div(p.coarse.width, kStripColumns) * (kPoints * pairs + 220 * ends) <
         ceil_div(p.coarse.width, L) * kSide * (9 * pairs + 16 * ends);
}

bool winograd_forward(const NarrowConv& p, bool transposed, Parameter weight,
                      const Output<float>& output, Device& device) {
  const Planes source(transposed ? p.coarse : p.fine, p.dtype, false);
  const int64_t depth = source.channels(), rows = output.target.channels();
  const auto filters = transformed_filters(upcast<float>(weight, rows * depth * 9).data(),
                                           tap_view(rows, depth, transposed), transposed);
  const Strips strips(p.batch, output.target);
  const Points points(std::max(rows, depth), kGroup);
  const auto positions = multiples(kGroup, L), offsets = multiples(depth, points.channel);
  std::atomic<bool> finite = true;
  const auto run = [&](int64_t task, void* space, Prefetches& prefetches) {
    // A point's results replace the inputs of the point before it, which are still in the L1 cache.
    float *results = static_cast<float*>(space), *inputs = results + points.point;
    const int64_t first = task * kGroup, last = std::min(first + kGroup, strips.count) - 1;
    with_storage<float>(p.dtype, [&]<class T>(T) {
      for (int v = 0; v < kGroup; ++v) {
        transform_strip<T, 6>(source, strips.at(std::min(first + v, last)), points, inputs + v * L);
      }
    });
    prefetches.clear();
    strips.prefetch(output.target, first, first + kGroup, 0, prefetches);
    strips.prefetch(source, first + kGroup, first + 2 * kGroup, 1, prefetches);
    for (int i = 0; i < kPoints; ++i) {
      multiply(filters[i], {inputs + i * points.point, positions.data(), offsets.data(), 0, depth},
               results + i * points.point, points.channel, false, prefetches);
    }
    with_storage<float>(p.dtype, [&]<class T>(T) {
      for (int64_t i = first; i <= last; ++i) {
        if (!write_strip<T>(output, strips.at(i), points, results + (i - first) * L))
          finite = false;
      }
    });
  };
  for_tasks(device, ceil_div(strips.count, kGroup), strips.count * L * rows * depth * 4,
            (kPoints + 1) * points.point * sizeof(float), run);
  return finite;
}

bool winograd_weight_gradient(const NarrowConv& p, float* grad_weight, Device& device) {
  const Planes fine(p.fine, p.dtype, false), coarse(p.coarse, p.dtype, false);
  const int64_t depth = fine.channels(), rows = coarse.channels();
  const Strips strips(p.batch, coarse);
  const Points of_fine(depth, kSummedStrips), of_coarse(rows, kSummedStrips);
  const auto positions = multiples(kSummedStrips, L), offsets = multiples(depth, of_fine.channel);
  const int64_t size = correlation_size<float>(rows, depth);
  const auto run = [&](int64_t task, float* sums, void* space, Prefetches& prefetches) {
    float *inputs = static_cast<float*>(space), *dense = inputs + kPoints * of_fine.point;
    const int64_t first = task * kSummedStrips;
    const int64_t count = std::min(kSummedStrips, strips.count - first);
    with_storage<float>(p.dtype, [&]<class T>(T) {
      for (int64_t v = 0; v < count; ++v) {
        transform_strip<T, 6>(fine, strips.at(first + v), of_fine, inputs + v * L);
        transform_strip<T, 4>(coarse, strips.at(first + v), of_coarse, dense + v * L);
      }
    });
    prefetches.clear();
    strips.prefetch(fine, first + count, first + 2 * count, 0, prefetches);
    strips.prefetch(coarse, first + count, first + 2 * count, 0, prefetches);
    for (int i = 0; i < kPoints; ++i) {
      correlate<float>(dense + i * of_coarse.point, rows, of_coarse.channel, count,
                       {inputs + i * of_fine.point, positions.data(), offsets.data(), 0, depth},
                       sums + i * size, prefetches);
    }
  };
  SlicedSums<float> slices(device, ceil_div(strips.count, kSummedStrips), strips.count * L,
                           kPoints * size);
  const float* total = slices.run(device, strips.count * L * rows * depth * 4,
                                  kPoints * (of_fine.point + of_coarse.point) * sizeof(float), run);

  std::vector<float> taps(9 * size);
  Floats zeros{};
  for (int64_t i = 0; i < size; i += L) {
    transform<6, 3, to_filter>([&](int y, int x)
                                   MBAOPS_LAMBDA { return load(total + (y * 6 + x) * size + i); },
                               [&](int y, int x, Floats value) MBAOPS_LAMBDA {
                                 zeros += value * 0;
                                 store(&taps[(y * 3 + x) * size + i], value);
                               });
  }
  const WeightView view = tap_view(rows, depth, false);
  for (int i = 0; i < 9; ++i) unpack_correlation(&taps[i * size], view, grad_weight + i);
  return sum(zeros) == 0;
}

}  // namespace mbaops::cpu::narrow
