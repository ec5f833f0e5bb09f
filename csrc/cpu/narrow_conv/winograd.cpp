// The convolutions of winograd.h.
//
// A task owns a few strips (see strips.h) in every channel. It transforms them into its L2 cache,
// and runs one product of microkernel.h for each of the 36 points. The weight's gradient reads the
// same transformed strips. The FMA rate limits the products, and stores limit the transforms.
#include "cpu/narrow_conv/winograd.h"

#include <stdexcept>

#include "cpu/narrow_conv/strips.h"

namespace mbaops::cpu::narrow {
namespace {

constexpr int64_t L = kFloats;
// The weight gradient sums the lanes of its registers once for this many strips.
constexpr int kSummedStrips = 64 / L;
// The most slices of a job's weight gradients, and the most values in all of their sums.
constexpr int64_t kMostSlices = 128, kMostSums = 1 << 22;

using Group = Points<kSmallGroup>;
using Summed = Points<kSummedStrips>;

class Convolution {
 public:
  Convolution(int64_t batch, const WinogradConv& conv, int64_t convs, Device& device)
      : conv_(conv),
        covered_(conv.grad_weight ? conv.grad_output : conv.output),
        rows_(covered_.channels()),
        depth_(conv.input.channels()),
        strips_(batch, conv.input.height, covered_, conv.rate),
        filter_size_(odd_lines<float>(rows_ * depth_)),
        group_size_(std::max(rows_, depth_) * Group::kChannel),
        sums_size_(correlation_size<float>(rows_, depth_)),
        tiles_(ceil_div(strips_.count, conv.grad_weight ? kSummedStrips : kSmallGroup)),
        filters_(device.scratch_array<float>(kPoints * filter_size_)),
        tasks(tiles_) {
    if (!conv.grad_weight) return;
    const int64_t most = std::min(kMostSlices, kMostSums / (9 * sums_size_)) / convs;
    tasks = std::min(tiles_, std::max<int64_t>(most, 2));
    slices_ = device.scratch_array<float>(tasks * 9 * sums_size_);
    offsets_ = multiples(depth_, Group::kChannel);
    for (int v = 0; v < kSummedStrips; ++v) {
      positions_.push_back(v / kSmallGroup * group_size_ + v % kSmallGroup * L);
    }
  }

  int64_t work() const { return strips_.count * kPoints * rows_ * depth_; }
  int64_t filter_work() const { return kPoints * rows_ * depth_; }
  int64_t workspace() const {
    if (!conv_.grad_weight) return group_size_;
    return kSummedStrips / kSmallGroup * group_size_ + rows_ * Summed::kChannel +
           kPoints * sums_size_;
  }

  void transform_filters() const {
    if (!conv_.output.channels()) return;
    const Weights<float> weights(conv_.weight, rows_ * depth_ * 9);
    const WeightView view = tap_view();
    std::vector<PackedWeights<float>> taps;
    for (int i = 0; i < 9; ++i) taps.emplace_back(weights.data() + tap_index(i), view);
    for (int64_t i = 0, size = rows_ * depth_; i < size; i += L) {
      transform<3, 6, from_filter>(
          [&](int y, int x) MBAOPS_LAMBDA { return load(&taps[y * 3 + x].packed[i], size - i); },
          [&](int y, int x, Floats value)
              MBAOPS_LAMBDA { store(filters_ + (y * 6 + x) * filter_size_ + i, value); });
    }
  }

  // Returns whether the task's outputs are finite.
  bool run(int64_t task, float* space, PrefetchQueue& prefetches) const {
    if (!conv_.grad_weight)
      return run_tile(task * kSmallGroup, kSmallGroup, nullptr, space, prefetches);
    float* slice = slices_ + task * 9 * sums_size_;
    std::fill_n(slice, 9 * sums_size_, 0.f);
    bool finite = true;
    for (int64_t tile = tiles_ * task / tasks; tile < tiles_ * (task + 1) / tasks; ++tile) {
      finite &= run_tile(tile * kSummedStrips, kSummedStrips, slice, space, prefetches);
    }
    return finite;
  }

  // Writes any weight gradient, and returns whether it is finite.
  bool finish(Device& device) const {
    if (!conv_.grad_weight) return true;
    add_slices(device, slices_, tasks, 9 * sums_size_);
    const WeightView view = tap_view();
    for (int i = 0; i < 9; ++i) {
      unpack_correlation(slices_ + i * sums_size_, view, conv_.grad_weight + tap_index(i));
    }
    Floats zeros{};
    for (int64_t i = 0; i < 9 * sums_size_; i += L) zeros += load(slices_ + i) * 0;
    return sum(zeros) == 0;
  }

 private:
  // Views one tap's weights as a matrix from the input's channels to the output's.
  WeightView tap_view() const {
    const bool transposed = conv_.transposed;
    return {rows_, transposed ? 9 : 9 * depth_, multiples(depth_, transposed ? 9 * rows_ : 9)};
  }
  int tap_index(int tap) const { return conv_.transposed ? 8 - tap : tap; }

  template <int Side, int Count>
  void transform_map(const ChannelPlanes& map, const Strip* strips, int count, float* out) const {
    with_rate(conv_.rate, [&](auto rate) {
      with_storage<float>(map.dtype, [&]<class T>(T) {
        transform_strips<decltype(rate)::value, Side, Count, T>(map, strips, count, out);
      });
    });
  }

  // Runs up to `size` strips from `first` on, and adds to any `slice` of the weight's gradient.
  bool run_tile(int64_t first, int size, float* slice, float* space,
                PrefetchQueue& prefetches) const {
    const int count = static_cast<int>(std::min<int64_t>(size, strips_.count - first));
    const int groups = static_cast<int>(ceil_div(count, kSmallGroup));
    // The last group is filled with repeats, whose results nobody reads.
    Strip strips[kSummedStrips];
    for (int v = 0; v < groups * kSmallGroup; ++v)
      strips[v] = strips_.at(first + std::min(v, count - 1));
    // A point's results replace the inputs of the point before it, which are still in the L1 cache.
    float* inputs = space + Group::kPoint;
    for (int g = 0; g < groups; ++g) {
      transform_map<6, kSmallGroup>(conv_.input, strips + g * kSmallGroup, kSmallGroup,
                                    inputs + g * group_size_);
    }
    prefetches.clear();
    const int64_t next = first + size;
    strips_.prefetch(conv_.output, &TileSpan::out, first, next, prefetches);
    strips_.prefetch(conv_.input, &TileSpan::in, next, next + size, prefetches);
    if (slice) {
      strips_.prefetch(conv_.grad_output, &TileSpan::out, next, next + size, prefetches);
      add_to_slice(strips, count, inputs, space + size / kSmallGroup * group_size_, slice,
                   prefetches);
    }
    bool finite = true;
    for (int v = 0; v < count && conv_.output.channels(); v += kSmallGroup, space += group_size_) {
      for (int i = 0; i < kPoints; ++i) {
        multiply_rows<kSmallGroup>(filters_ + i * filter_size_, rows_, depth_,
                                   space + (i + 1) * Group::kPoint, space + i * Group::kPoint,
                                   Group::kChannel, false, prefetches);
      }
      finite &= write(strips + v, std::min(count - v, kSmallGroup), space);
    }
    return finite;
  }

  void add_to_slice(const Strip* strips, int count, const float* inputs, float* grads, float* slice,
                    PrefetchQueue& prefetches) const {
    const int64_t size = sums_size_;
    float* sums = grads + rows_ * Summed::kChannel;
    transform_map<4, kSummedStrips>(conv_.grad_output, strips, count, grads);
    for (int i = 0; i < kPoints; ++i) {
      std::fill_n(sums + i * size, size, 0.f);
      correlate<float>(grads + i * Summed::kPoint, rows_, Summed::kChannel, count,
                       {inputs + i * Group::kPoint, positions_.data(), offsets_.data(), 0, depth_},
                       sums + i * size, prefetches);
    }
    for (int64_t i = 0; i < size; i += L) {
      transform<6, 3, to_filter>([&](int y, int x)
                                     MBAOPS_LAMBDA { return load(sums + (y * 6 + x) * size + i); },
                                 [&](int y, int x, Floats value) MBAOPS_LAMBDA {
                                   float* total = slice + (y * 3 + x) * size + i;
                                   store(total, load(total) + value);
                                 });
    }
  }

  bool write(const Strip* strips, int count, const float* points) const {
    const ChannelPlanes &output = conv_.output, &addends = conv_.addends;
    const bool adds = addends.channels() > 0;
    bool finite = false;
    if (output.dtype == DType::f32 && !adds && conv_.epilogue.is_identity()) {
      with_rate(conv_.rate, [&](auto rate) {
        finite = write_strips<rate(), float>(output, strips, count, points, [](auto&&...) {});
      });
      return finite;
    }
    with_storage<float>(output.dtype, [&]<class T>(T) {
      const auto finish = [&addends, adds, epilogue = conv_.epilogue](
                              int64_t c, int64_t image, int64_t at, int64_t rest,
                              Floats(&row)[4]) MBAOPS_LAMBDA {
        const VectorEpilogue<float> own = epilogue.broadcast(c);
        MBAOPS_UNROLL
        for (int k = 0; k < 4; ++k) {
          if (adds && k * L < rest)
            row[k] += load(addends.at<T>(image, c) + at + k * L, rest - k * L);
          row[k] = own.normalise(row[k]);
        }
        activate_all(own.activation, row, own.slope);
      };
      finite = write_strips<1, T>(output, strips, count, points, finish);
    });
    return finite;
  }

  const WinogradConv& conv_;
  const ChannelPlanes& covered_;  // a map shaped like the output
  const int64_t rows_, depth_;
  const Strips strips_;
  const int64_t filter_size_, group_size_, sums_size_, tiles_;
  float* const filters_;
  float* slices_ = nullptr;
  std::vector<int64_t> positions_, offsets_;  // of the strips and the channels of a tile's input

 public:
  int64_t tasks;
};

void require_support(const NarrowConv& p) {
  if (p.kernel != 3 || p.stride != 1 || p.padding != 1 || p.dtype == DType::f64) {
    throw std::invalid_argument(
        "narrow_conv2d: Winograd takes a 3x3 at stride 1 and padding 1, and no float64");
  }
}

WinogradConv undilated(const NarrowConv& p, const ConcatenatedMaps& addends) {
  return {1, p.weight, p.transposed, {p.input, p.dtype}, {p.output, p.dtype}, {addends, p.dtype}};
}

}  // namespace

bool try_winograd(int64_t batch, const std::vector<WinogradConv>& given, Device& device) {
  std::vector<Convolution> convs;
  convs.reserve(given.size());
  int64_t tasks = 0, work = 0, filter_work = 0, values = 0;
  for (const WinogradConv& one : given) {
    const Convolution& conv = convs.emplace_back(batch, one, std::ssize(given), device);
    tasks += conv.tasks, work += conv.work(), filter_work += conv.filter_work();
    values = std::max(values, conv.workspace());
  }
  parallel(device, std::ssize(convs), 2 * filter_work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) convs[i].transform_filters();
  });
  std::atomic<bool> finite = true;
  for_tasks<float>(device, tasks, work, values,
                   [&](int64_t task, float* space, PrefetchQueue& queue) {
                     const Convolution* conv = convs.data();
                     for (; task >= conv->tasks; ++conv) task -= conv->tasks;
                     if (!conv->run(task, space, queue)) finite = false;
                   });
  return finite && std::ranges::all_of(convs, [&](auto& conv) { return conv.finish(device); });
}

}  // namespace mbaops::cpu::narrow

void mbaops::narrow_conv_winograd_forward(const NarrowConv& p, const NarrowConvForward& data,
                                          Device& device) {
  using namespace cpu::narrow;
  require_support(p);
  const cpu::PreparedEpilogue<float> epilogue(data.epilogue, p.output.all_channels());
  WinogradConv conv = undilated(p, data.addends);
  conv.epilogue = epilogue;
  if (!try_winograd(p.batch, {conv}, device)) narrow_conv_forward(p, data, device);
}

// A convolution and its transpose have the same weight gradient, with the two maps exchanged.
void mbaops::narrow_conv_winograd_backward(const NarrowConv& p, const NarrowConvBackward& data,
                                           Device& device) {
  using namespace cpu::narrow;
  require_support(p);
  if (!data.grad_weight && data.grad_input.data.empty()) return;
  WinogradConv conv = undilated(input_gradient_of(p, data), data.addends);
  conv.grad_output = {p.input, p.dtype};
  conv.grad_weight = static_cast<float*>(data.grad_weight);
  if (!try_winograd(p.batch, {conv}, device)) narrow_conv_backward(p, data, device);
}
