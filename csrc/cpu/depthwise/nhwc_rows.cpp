// Depthwise forward on NHWC for small windows whose neighbours share few samples.
//
// Register tiles would have little to reuse, so one vector of channels keeps its weights in
// registers and runs along a whole output row. At stride 1 the row is one flat array, which fills
// the vectors at any channel count. A task owns output rows. Loads limit the speed.
#include <numeric>

#include "cpu/common/activation.h"
#include "cpu/common/parallel.h"
#include "cpu/depthwise/depthwise.h"

namespace mbaops::cpu {
namespace {

constexpr int L = kLanes<float>;

// Output columns that read samples through the same column taps.
struct Stretch {
  int64_t first, count;
};

std::vector<Stretch> stretches_of(const Stencil& cols) {
  std::vector<Stretch> stretches;
  for (int64_t x = 0; x < cols.out; ++x) {
    bool same = x > 0;
    for (int64_t j = 0; same && j < cols.kernel; ++j) {
      same = (cols.sample(x, j) < 0) == (cols.sample(x - 1, j) < 0);
    }
    if (!same) stretches.push_back({x, 0});
    ++stretches.back().count;
  }
  return stretches;
}

// A row for each tap and then one for the bias. Each repeats its channels up to `pitch`, so that a
// load may start at any of them.
const float* wrapped_weights(const Depthwise& p, const DepthwiseForward& data, int64_t pitch,
                             Device& device) {
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  const auto weight = upcast<float>({data.weight, p.dtype}, p.channels * taps);
  const auto bias = upcast<float>({data.bias, p.dtype}, p.channels);
  float* table = device.scratch_array<float>((taps + 1) * pitch);
  for (int64_t i = 0, c = 0; i < pitch; ++i, c = c + 1 < p.channels ? c + 1 : 0) {
    for (int64_t t = 0; t < taps; ++t) table[t * pitch + i] = weight[c * taps + t];
    table[taps * pitch + i] = bias[c];
  }
  return table;
}

// `size` outputs, whose channels repeat every `period`. A period's samples lie `step` after those
// of the one before.
template <class T>
struct Pass {
  const T* samples[kRowwiseTaps];
  const float* weights[kRowwiseTaps];
  const float* bias;
  T* out;
  int64_t size, period, step, channels;
  Activation activation;
};

// `p` is a copy, which no store can alias.
template <int Taps, class T>
__attribute__((noinline)) void correlate(const Pass<T> p) {
  const int64_t width = std::min<int64_t>(p.period, L);
  for (int64_t start = 0; start < std::min(p.period, p.size); start += L) {
    const int64_t first = std::min(start, p.period - width);  // the last vector may overlap
    const int64_t c = first % p.channels;
    const Vec<float> bias = load(p.bias + c);
    Vec<float> weights[Taps + 1];
    MBAOPS_UNROLL
    for (int t = 0; t < Taps; ++t) weights[t] = load(p.weights[t] + c);

    int64_t from = first, to = first;
    auto write = [&](auto... count) MBAOPS_LAMBDA {
      Vec<float> sum = bias;
      MBAOPS_UNROLL
      for (int t = 0; t < Taps; ++t) sum += load(p.samples[t] + from, count...) * weights[t];
      if (p.activation != Activation::none) sum = activate(p.activation, sum);
      store(p.out + to, sum, count...);
    };
    for (; width == L && to + L <= p.size; to += p.period, from += p.step) write();
    for (; to < p.size; to += p.period, from += p.step) write(std::min(width, p.size - to));
  }
}

// The same for whole vectors of channels, a pixel at a time, loading the weights again for each.
template <int Taps, class T>
__attribute__((noinline)) void correlate_in_order(const Pass<T> p) {
  for (int64_t from = 0, to = 0; to < p.size; from += p.step, to += p.period) {
    for (int64_t c = 0; c < p.period; c += L) {
      Vec<float> sum = load(p.bias + c);
      MBAOPS_UNROLL
      for (int t = 0; t < Taps; ++t) sum += load(p.samples[t] + from + c) * load(p.weights[t] + c);
      if (p.activation != Activation::none) sum = activate(p.activation, sum);
      store(p.out + to + c, sum);
    }
  }
}

template <class T>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const Stencil rows{p.rows}, cols{p.cols};
  const int64_t channels = p.channels, taps = rows.kernel * cols.kernel, pitch = channels + L;
  const int64_t period = cols.stride == 1 ? std::lcm<int64_t>(channels, L) : channels;
  const auto stretches = stretches_of(cols);
  const float* table = wrapped_weights(p, data, pitch, device);
  const bool in_order = pixels_collide(p);

  auto run = [&](int64_t row, const Stretch& stretch) {
    Pass<T> pass{.bias = &table[taps * pitch],
                 .out = static_cast<T*>(data.out) + (row * cols.out + stretch.first) * channels,
                 .size = stretch.count * channels,
                 .period = period,
                 .step = cols.stride * period,
                 .channels = channels,
                 .activation = data.activation};
    const int64_t n = row / rows.out;
    int live = 0;
    for (int64_t i = 0; i < rows.kernel; ++i) {
      const int64_t y = rows.sample(row - n * rows.out, i);
      for (int64_t j = 0; y >= 0 && j < cols.kernel; ++j) {
        const int64_t x = cols.sample(stretch.first, j);
        if (x < 0) continue;
        const int64_t pixel = (n * rows.in + y) * cols.in + x;
        pass.samples[live] = static_cast<const T*>(data.x) + pixel * channels;
        pass.weights[live++] = &table[(i * cols.kernel + j) * pitch];
      }
    }
    with_count<kRowwiseTaps + 1>(live + 1, [&](auto count) {
      in_order ? correlate_in_order<count() - 1>(pass) : correlate<count() - 1>(pass);
    });
  };
  parallel(device, p.batch * rows.out, p.batch * rows.out * cols.out * channels * (taps + 3) / 4,
           [&](int64_t begin, int64_t end) {
             for (int64_t row = begin; row < end; ++row) {
               for (const Stretch& stretch : stretches) run(row, stretch);
             }
           });
}

}  // namespace

void depthwise_rowwise_forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  with_storage<float>(p.dtype, [&]<class T>(T) { forward<T>(p, data, device); });
}

}  // namespace mbaops::cpu
