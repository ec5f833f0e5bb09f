// The narrow 3x3 at stride 1 and padding 1, by the F(4x4, 3x3) of dense_conv/winograd.h, which
// needs a quarter of the FMAs.
//
// The lanes of a vector are tiles that lie side by side, so it covers a strip of four rows by four
// vectors of pixels. A task owns a few strips in every channel. It transforms them into its L2
// cache, and runs one product of microkernel.h for each of the 36 points. The FMA rate limits the
// products, and stores limit the transforms.
//
// A value that is not finite spoils its whole tile, and not only the outputs that read it. Where
// that happens, the direct kernel computes the result again.
#include "cpu/dense_conv/winograd.h"

#include <stdexcept>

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
  Strips(int64_t batch, const ChannelPlanes& map)
      : across(ceil_div(map.width, kStripColumns)),
        down(ceil_div(map.height, kSide)),
        count(batch * down * across) {}

  Strip at(int64_t i) const {
    return {i / (across * down), i / across % down * kSide, i % across * kStripColumns};
  }

  // Queues the strips [first, end) of a map, with `halo` rows above and below.
  void prefetch(const ChannelPlanes& map, int64_t first, int64_t end, int64_t halo,
                PrefetchQueue& prefetches) const {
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

// Element j of the result holds column j of each tile. They come from a row of which `count` pixels
// exist.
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

// Undoes read_columns, and returns four vectors of consecutive pixels.
MBAOPS_INLINE Line<4> as_row(const Line<4>& columns) {
  const Floats even[2] = {zip<0>(columns[0], columns[2]), zip<1>(columns[0], columns[2])};
  const Floats odd[2] = {zip<0>(columns[1], columns[3]), zip<1>(columns[1], columns[3])};
  return {zip<0>(even[0], odd[0]), zip<1>(even[0], odd[0]), zip<0>(even[1], odd[1]),
          zip<1>(even[1], odd[1])};
}

// The layout of transformed strips, which have one vector for each point, channel and strip.
struct Points {
  Points(int64_t channels, int64_t strips)
      : channel(odd_lines<float>(strips * L)), point(odd_lines<float>(channels * channel)) {}

  float* at(float* data, int y, int x) const { return data + (y * 6 + x) * point; }

  const int64_t channel, point;  // strides
};

// Transforms a strip of every channel: with its halo as an input (Side 6), or without as an
// output's gradient (Side 4). `transform` reads by columns, so it is given the transpose.
template <class T, int Side>
void transform_strip(const ChannelPlanes& map, const Strip& strip, const Points points,
                     float* out) {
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

// Writes a strip of every channel. Returns whether all of its sums are finite. Every point
// contributes to a corner of its tile, so only the corners are tested.
template <class T>
bool write_strip(const Destination<float>& output, const Strip& strip, const Points points,
                 float* in) {
  const ChannelPlanes& map = output.maps;
  const int64_t width = map.width, rows = map.height - strip.row, count = width - strip.column;
  const int64_t first = strip.row * width + strip.column;
  Floats zeros{};
  for (int64_t c = 0; c < map.channels(); ++c, in += points.channel) {
    const VectorEpilogue<float> epilogue = output.epilogue.broadcast(c);
    T* plane = map.at<T>(strip.image, c);
    const T* addend = output.addend<T>(strip.image, c);
    Line<4> columns;
    const auto write = [&](int y, int x, Floats value) MBAOPS_LAMBDA {
      columns[x] = value;
      if (y % 3 == 0 && x % 3 == 0) zeros += value * 0;
      if (x < 3 || y >= rows) return;
      const Line<4> row = as_row(columns);
      const int64_t at = first + y * width;
      Floats values[4];
      MBAOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const bool adds = addend && i * L < count;
        values[i] =
            epilogue.normalise(adds ? row[i] + load(addend + at + i * L, count - i * L) : row[i]);
      }
      activate_all(epilogue.activation, values, epilogue.slope);
      MBAOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i * L < count) store(plane + at + i * L, values[i], count - i * L);
      }
    };
    transform<6, 4, to_output>(
        [&](int y, int x) MBAOPS_LAMBDA { return load(points.at(in, y, x)); }, write);
  }
  return sum(zeros) == 0;
}

// Views one tap's weights as a matrix from the input's channels to the output's.
WeightView tap_view(int64_t rows, int64_t depth, bool transposed) {
  return {rows, transposed ? 9 : 9 * depth, multiples(depth, transposed ? 9 * rows : 9)};
}

std::vector<PackedWeights<float>> transformed_filters(const float* weights, const WeightView& view,
                                                      bool transposed) {
  std::vector<PackedWeights<float>> taps;
  for (int i = 0; i < 9; ++i) taps.emplace_back(weights + (transposed ? 8 - i : i), view);
  std::vector<PackedWeights<float>> points(kPoints, taps[0]);
  for (int64_t i = 0, size = std::ssize(taps[0].packed); i < size; i += L) {
    transform<3, 6, from_filter>(
        [&](int y, int x) MBAOPS_LAMBDA { return load(&taps[y * 3 + x].packed[i], size - i); },
        [&](int y, int x, Floats value)
            MBAOPS_LAMBDA { store(&points[y * 6 + x].packed[i], value, size - i); });
  }
  return points;
}

// Returns whether the result is finite, and so valid.
bool try_forward(const NarrowConv& p, const NarrowConvForward& data, Device& device) {
  const ChannelPlanes source(p.input, p.dtype, false);
  const Destination<float> output(p, data);
  const int64_t depth = source.channels(), rows = output.maps.channels();
  const auto filters = transformed_filters(upcast<float>(p.weight, rows * depth * 9).data(),
                                           tap_view(rows, depth, p.transposed), p.transposed);
  const Strips strips(p.batch, output.maps);
  const Points points(std::max(rows, depth), kGroup);
  const auto positions = multiples(kGroup, L), offsets = multiples(depth, points.channel);
  std::atomic<bool> finite = true;
  const auto run = [&](int64_t task, float* results, PrefetchQueue& prefetches) {
    // A point's results replace the inputs of the point before it, which are still in the L1 cache.
    float* inputs = results + points.point;
    const int64_t first = task * kGroup, last = std::min(first + kGroup, strips.count) - 1;
    with_storage<float>(p.dtype, [&]<class T>(T) {
      for (int v = 0; v < kGroup; ++v) {
        transform_strip<T, 6>(source, strips.at(std::min(first + v, last)), points, inputs + v * L);
      }
    });
    prefetches.clear();
    strips.prefetch(output.maps, first, first + kGroup, 0, prefetches);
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
  for_tasks<float>(device, ceil_div(strips.count, kGroup), strips.count * L * rows * depth * 4,
                   (kPoints + 1) * points.point, run);
  return finite;
}

// Returns the same for the weight gradient. `p` is not transposed.
bool try_weight_gradient(const NarrowConv& p, float* grad_weight, Device& device) {
  const ChannelPlanes input(p.input, p.dtype, false), grad(p.output, p.dtype, false);
  const int64_t depth = input.channels(), rows = grad.channels();
  const Strips strips(p.batch, grad);
  const Points of_input(depth, kSummedStrips), of_grad(rows, kSummedStrips);
  const auto positions = multiples(kSummedStrips, L), offsets = multiples(depth, of_input.channel);
  const int64_t size = correlation_size<float>(rows, depth);
  const auto run = [&](int64_t task, float* sums, float* inputs, PrefetchQueue& prefetches) {
    float* dense = inputs + kPoints * of_input.point;
    const int64_t first = task * kSummedStrips;
    const int64_t count = std::min(kSummedStrips, strips.count - first);
    with_storage<float>(p.dtype, [&]<class T>(T) {
      for (int64_t v = 0; v < count; ++v) {
        transform_strip<T, 6>(input, strips.at(first + v), of_input, inputs + v * L);
        transform_strip<T, 4>(grad, strips.at(first + v), of_grad, dense + v * L);
      }
    });
    prefetches.clear();
    strips.prefetch(input, first + count, first + 2 * count, 0, prefetches);
    strips.prefetch(grad, first + count, first + 2 * count, 0, prefetches);
    for (int i = 0; i < kPoints; ++i) {
      correlate<float>(dense + i * of_grad.point, rows, of_grad.channel, count,
                       {inputs + i * of_input.point, positions.data(), offsets.data(), 0, depth},
                       sums + i * size, prefetches);
    }
  };
  const float* total = sum_over_tiles<float>(
      device, ceil_div(strips.count, kSummedStrips), strips.count * L, kPoints * size,
      strips.count * L * rows * depth * 4, kPoints * (of_input.point + of_grad.point), run);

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

void require_support(const NarrowConv& p) {
  if (p.kernel != 3 || p.stride != 1 || p.padding != 1 || p.dtype == DType::f64) {
    throw std::invalid_argument(
        "narrow_conv2d: Winograd takes a 3x3 at stride 1 and padding 1, and no float64");
  }
}

}  // namespace
}  // namespace mbaops::cpu::narrow

void mbaops::narrow_conv_winograd_forward(const NarrowConv& p, const NarrowConvForward& data,
                                          Device& device) {
  cpu::narrow::require_support(p);
  if (!cpu::narrow::try_forward(p, data, device)) narrow_conv_forward(p, data, device);
}

void mbaops::narrow_conv_winograd_backward(const NarrowConv& p, const NarrowConvBackward& data,
                                           Device& device) {
  using namespace cpu::narrow;
  require_support(p);
  float* grad_weight = static_cast<float*>(data.grad_weight);
  if (grad_weight && !try_weight_gradient(p.transposed ? p.reversed() : p, grad_weight, device)) {
    return narrow_conv_backward(p, data, device);
  }
  if (data.grad_input.data.empty()) return;
  narrow_conv_winograd_forward(input_gradient_of(p, data), {data.addends, {}}, device);
}
