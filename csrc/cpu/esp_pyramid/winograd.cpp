// The dense ESP pyramid with its arms as five convolutions of narrow_conv/winograd.h, which run as
// one job. Tiles of different dilations cover different pixels, so the running sums take a pass of
// their own: after the arms in the forward pass, and before them in the backward pass.
#include "cpu/narrow_conv/winograd.h"

#include <stdexcept>

#include "cpu/esp_pyramid/esp_pyramid.h"

namespace mbaops::cpu::narrow {
namespace {

constexpr int64_t kPiecePixels = 1024;

// Returns the channels [first, first + count) of a map of `channels`.
ChannelPlanes planes(const EspPyramid& p, const void* map, DType dtype, int64_t channels,
                     int64_t first, int64_t count) {
  return ChannelPlanes({p.height, p.width, {channels}, {const_cast<void*>(map)}}, dtype)
      .slice(first, count);
}

ChannelPlanes reduced_planes(const EspPyramid& p, const void* map) {
  return planes(p, map, p.dtype, p.channels, 0, p.channels);
}

// Returns an arm's slice of a map that is shaped like the output.
ChannelPlanes arm_planes(const EspPyramid& p, const void* map, DType dtype, int arm) {
  return planes(p, map, dtype, p.out_channels(), p.arm_start(arm), p.arm_channels(arm));
}

// Calls f(image, channel, first pixel, pixels) on pieces that cover a map of `channels`.
template <class F>
void for_pieces(const EspPyramid& p, int64_t channels, Device& device, const F& f) {
  const int64_t area = p.height * p.width, pieces = ceil_div(area, kPiecePixels);
  const int64_t work = p.batch * area * p.out_channels();
  parallel(device, p.batch * channels * pieces, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t plane = i / pieces, first = i % pieces * kPiecePixels;
      f(plane / channels, plane % channels, first, std::min(kPiecePixels, area - first));
    }
  });
}

// Writes out = epilogue(running sums of the arms + residual). `arms` may be `out` itself.
template <class T>
void merge(const EspPyramid& p, const EspPyramidForward& data, const float* arms, Device& device) {
  const PreparedEpilogue<float> epilogue(data.epilogue, p.out_channels());
  const int64_t area = p.height * p.width, widest = std::max(p.channels, p.first_channels);
  for_pieces(p, widest, device, [&](int64_t image, int64_t c, int64_t first, int64_t count) {
    Vec<float> sums[kPiecePixels / kLanes<T>];
    for (int a = 0; a < kEspArms; ++a) {
      if (c >= p.arm_channels(a)) continue;
      const int64_t channel = p.arm_start(a) + c;
      const int64_t at = (image * p.out_channels() + channel) * area + first;
      const float* arm = arms + at;
      const T* residual = data.residual ? static_cast<const T*>(data.residual) + at : nullptr;
      T* out = static_cast<T*>(data.out) + at;
      VectorEpilogue<float> own = epilogue.broadcast(channel);
      with_activation(own.activation, [&](Activation known) MBAOPS_LAMBDA {
        own.activation = known;
        for_vectors<T>(count, [&](int64_t i, int64_t n) MBAOPS_LAMBDA {
          Vec<float>& sum = sums[uint64_t(i) / kLanes<T>];
          sum = a > 1 ? sum + load(arm + i, n) : load(arm + i, n);
          store(out + i, own(residual ? sum + load(residual + i, n) : sum), n);
        });
      });
    }
  });
}

bool try_forward(const EspPyramid& p, const EspPyramidForward& data, Device& device) {
  const int64_t size = p.batch * p.out_channels() * p.height * p.width;
  float* arms =
      p.dtype == DType::f32 ? static_cast<float*>(data.out) : device.scratch_array<float>(size);
  std::vector<WinogradConv> convs;
  for (int a = 0; a < kEspArms; ++a) {
    convs.push_back({rate_of(a), p.weights[a], false, reduced_planes(p, data.reduced),
                     arm_planes(p, arms, DType::f32, a)});
  }
  if (!try_winograd(p.batch, convs, device)) return false;
  with_storage<float>(p.dtype, [&]<class T>(T) { merge<T>(p, data, arms, device); });
  return true;
}

// Arm a >= 1 has the sum of the output gradient's slices a to 4 as its gradient. Each arm writes
// its own term of the reduced map's gradient, and the terms are then added.
template <class T>
bool try_backward(const EspPyramid& p, const EspPyramidBackward& data, Device& device) {
  constexpr int kSummed = kEspArms - 2;  // The first and the last arm read their slice in place.
  const int64_t n = p.channels, area = p.height * p.width, size = p.batch * n * area;
  float* sums = device.scratch_array<float>((kSummed + kEspArms) * size);
  float* terms = sums + kSummed * size;
  for_pieces(p, n, device, [&](int64_t image, int64_t c, int64_t first, int64_t count) {
    const T* from = static_cast<const T*>(data.grad_out) +
                    (image * p.out_channels() + p.arm_start(1) + c) * area + first;
    float* to = sums + (image * n + c) * area + first;
    for_vectors<T>(count, [&](int64_t i, int64_t lanes) MBAOPS_LAMBDA {
      Vec<float> sum = load(from + kSummed * n * area + i, lanes);
      MBAOPS_UNROLL
      for (int k = kSummed - 1; k >= 0; --k) {
        store(to + k * size + i, sum += load(from + k * n * area + i, lanes), lanes);
      }
    });
  });
  std::vector<WinogradConv> convs;
  for (int a = 0; a < kEspArms; ++a) {
    const ChannelPlanes grad = a >= 1 && a <= kSummed
                                   ? planes(p, sums + (a - 1) * size, DType::f32, n, 0, n)
                                   : arm_planes(p, data.grad_out, p.dtype, a);
    convs.push_back({.rate = rate_of(a),
                     .weight = p.weights[a],
                     .transposed = true,
                     .input = grad,
                     .output = planes(p, terms + a * size, DType::f32, n, 0, n),
                     .grad_output = reduced_planes(p, data.reduced),
                     .grad_weight = static_cast<float*>(data.grad_weights[a])});
  }
  if (!try_winograd(p.batch, convs, device)) return false;
  for_pieces(p, n, device, [&](int64_t image, int64_t c, int64_t first, int64_t count) {
    const int64_t at = (image * n + c) * area + first;
    for_vectors<T>(count, [&](int64_t i, int64_t lanes) MBAOPS_LAMBDA {
      Vec<float> total{};
      MBAOPS_UNROLL
      for (int a = 0; a < kEspArms; ++a) total += load(terms + a * size + at + i, lanes);
      store(static_cast<T*>(data.grad_reduced) + at + i, total, lanes);
    });
  });
  return true;
}

void require_support(const EspPyramid& p) {
  if (p.separable || p.dtype == DType::f64) {
    throw std::invalid_argument("esp_pyramid: Winograd takes dense arms, and no float64");
  }
}

}  // namespace
}  // namespace mbaops::cpu::narrow

void mbaops::esp_pyramid_winograd_forward(const EspPyramid& p, const EspPyramidForward& data,
                                          Device& device) {
  cpu::narrow::require_support(p);
  if (!cpu::narrow::try_forward(p, data, device)) esp_pyramid_forward(p, data, device);
}

void mbaops::esp_pyramid_winograd_backward(const EspPyramid& p, const EspPyramidBackward& data,
                                           Device& device) {
  cpu::narrow::require_support(p);
  cpu::with_storage<float>(p.dtype, [&]<class T>(T) {
    if (!cpu::narrow::try_backward<T>(p, data, device)) esp_pyramid_backward(p, data, device);
  });
}
