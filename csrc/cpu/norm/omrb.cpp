// Both passes of an OMRB's LayerNorm, and of its path through BatchNorm, ReLU and dropout (see
// core/omrb.h).
//
// A task owns a run of pixels, and its own row of the partial sums for the per-channel gradients.
// Each pixel is read three times, but twice from the L1 cache, so memory bandwidth limits the
// speed. With batch statistics, the backward pass first goes over the map for BatchNorm's two sums.
#include "core/omrb.h"

#include <stdexcept>

#include "cpu/common/epilogue.h"
#include "cpu/common/partial_sums.h"

namespace mbaops::cpu {
namespace {

// What all pixels share. Each array may be read a whole vector past its end.
template <class A>
struct Channels {
  Channels(const Omrb& p, const OmrbInputs& in)
      : ln_weight(upcast<A>(in.ln_weight, p.channels)),
        ln_bias(upcast<A>(in.ln_bias, p.channels)),
        offset(upcast<A>(in.offset, p.channels)),
        mean(upcast<A>(in.norm.mean, p.channels)),
        inverse(upcast<A>(in.norm.variance, p.channels)),
        scale(upcast<A>(in.norm.weight, p.channels)),
        bias(upcast<A>(in.norm.bias, p.channels)) {
    if (p.z_layout != Layout::nhwc) throw std::invalid_argument("omrb: the CPU takes only NHWC");
    for (int64_t c = 0; c < p.channels; ++c) {
      inverse[c] = in.norm.variance.data ? 1 / std::sqrt(inverse[c] + A(in.norm.eps)) : 1;
      scale[c] = in.norm.weight.data ? scale[c] * inverse[c] : inverse[c];
    }
  }

  std::vector<A> ln_weight, ln_bias, offset, mean, inverse, scale, bias;
};

template <class T>
class Pixel {
 public:
  using A = Acc<T>;
  using V = Vec<A>;

  Pixel(const Omrb& p, const OmrbInputs& in, const Channels<A>& channels, int64_t index)
      : count_(p.channels),
        z_(static_cast<const T*>(in.z) + index * count_),
        mean_(channels.mean.data()),
        scale_(channels.scale.data()),
        bias_(channels.bias.data()),
        dropout_(p.dropout),
        drops_(in.seed),
        seed_(drops_ ? *in.seed : 0),
        index_(index) {}

  // Finds LayerNorm's statistics, for unit().
  MBAOPS_INLINE void measure(double eps) {
    V total{}, excess{}, squares{};
    each([&](int64_t c, int n) MBAOPS_LAMBDA { total += z(c, n); });
    const A centre = sum(total) / count_;
    each([&](int64_t c, int n) MBAOPS_LAMBDA {
      const V deviation = keep_first(z(c, n) - centre, n);
      excess += deviation, squares += deviation * deviation;
    });
    // The offset is the rounding error of the first sum, which matters beside a tiny variance.
    const A offset = sum(excess) / count_;
    const A variance = std::max<A>(sum(squares) / count_ - offset * offset, 0);
    centre_ = centre + offset, inverse_std = 1 / std::sqrt(variance + static_cast<A>(eps));
  }

  // Calls f(c, n) for each vector of n channels from c on.
  template <class F>
  MBAOPS_INLINE void each(F f) const {
    for_vectors<T>(count_, f);
  }

  MBAOPS_INLINE V z(int64_t c, int n) const { return load(z_ + c, n); }
  MBAOPS_INLINE V unit(int64_t c, int n) const { return (z(c, n) - centre_) * inverse_std; }
  MBAOPS_INLINE V centred(int64_t c, int n) const { return z(c, n) - load(mean_ + c); }
  MBAOPS_INLINE V batch_normed(int64_t c, int n) const {
    return centred(c, n) * load(scale_ + c) + load(bias_ + c);
  }

  MBAOPS_INLINE V dropped(V value, int64_t c) const {
    if (!drops_) return value;
    constexpr int L = kLanes<A>, kWords = (L + 3) / 4;
    typename VectorOf<uint64_t, 8 * kWords>::type words;
    for (int i = 0; i < kWords; ++i) words[i] = i;
    words = Dropout::word(seed_, words + dropout_.word_index(index_, c));
    typename VectorOf<uint16_t, 2 * L>::type draws;
    std::memcpy(&draws, reinterpret_cast<char*>(&words) + (L < 4 ? c % 4 * 2 : 0), sizeof draws);
    const auto kept = __builtin_convertvector(draws, Mask<A>) >= int32_t(dropout_.threshold);
    return value * (kept ? splat(A(dropout_.scale)) : V{});
  }

  // The gradient at the ReLU's input, given that of `vertical`.
  MBAOPS_INLINE V at_relu(V grad, int64_t c, int n) const {
    return activate_backward(Activation::relu, batch_normed(c, n), dropped(grad, c));
  }

  A inverse_std;

 private:
  int64_t count_;
  const T* z_;
  const A *mean_, *scale_, *bias_;
  Dropout dropout_;
  bool drops_;
  uint64_t seed_;
  int64_t index_;
  A centre_;
};

template <class T>
void forward(const Omrb& p, const OmrbForward& d, Device& device) {
  const Channels<Acc<T>> channels(p, d.in);
  const int64_t pixels = p.batch * p.pixels;
  parallel(device, pixels, pixels * p.channels, [&](int64_t begin, int64_t end) {
    const auto *weight = channels.ln_weight.data(), *bias = channels.ln_bias.data(),
               *offset = channels.offset.data();
    for (int64_t index = begin; index < end; ++index) {
      Pixel<T> pixel(p, d.in, channels, index);
      pixel.measure(p.eps);
      T* normed = static_cast<T*>(d.normed) + index * p.channels;
      T* vertical = static_cast<T*>(d.vertical) + index * p.channels;
      pixel.each([&](int64_t c, int n) MBAOPS_LAMBDA {
        const auto positive = activate(Activation::relu, pixel.batch_normed(c, n));
        store(normed + c, pixel.unit(c, n) * load(weight + c) + load(bias + c), n);
        store(vertical + c, pixel.dropped(positive, c) + load(offset + c), n);
      });
    }
  });
}

// Calls visit(pixel, index, add) for each pixel, where add(row, c, term) adds to a vector of
// channels of a table. It returns the table, whose rows are `pitch` apart.
template <class T, class Visit>
Acc<T>* sum_over_pixels(const Omrb& p, const OmrbInputs& in, const Channels<Acc<T>>& channels,
                        int64_t pitch, Device& device, Visit visit) {
  using A = Acc<T>;
  const int64_t pixels = p.batch * p.pixels, size = kOmrbParameters * pitch;
  const int64_t slices = std::min<int64_t>(ceil_div(pixels, 64), 256);
  A* sums = device.scratch_array<A>(slices * size);
  parallel(device, slices, pixels * p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      A* own = sums + slice * size;
      std::fill_n(own, size, 0);
      const auto add = [=](OmrbParameter row, int64_t c, Vec<A> term) MBAOPS_LAMBDA {
        store(own + row * pitch + c, load(own + row * pitch + c) + term);
      };
      for (int64_t i = pixels * slice / slices; i < pixels * (slice + 1) / slices; ++i) {
        visit(Pixel<T>(p, in, channels, i), i, add);
      }
    }
  });
  add_slices(device, sums, slices, size);
  return sums;
}

template <class T>
void backward(const Omrb& p, const OmrbBackward& d, Device& device) {
  using A = Acc<T>;
  using V = Vec<A>;
  const Channels<A> channels(p, d.in);
  const int64_t count = p.channels, pitch = round_up(count, kLanes<A>);
  const T *grad_normed = static_cast<const T*>(d.grad_normed),
          *grad_vertical = static_cast<const T*>(d.grad_vertical);
  T* const grad_z = static_cast<T*>(d.grad_z);

  // Through the batch's statistics, g loses level + (z - mean) * tilt.
  std::vector<A> corrections(2 * pitch);
  A *level = corrections.data(), *tilt = level + pitch;
  if (d.batch_statistics) {
    const A* sums = sum_over_pixels<T>(
        p, d.in, channels, pitch, device, [=](Pixel<T> pixel, int64_t i, auto add) MBAOPS_LAMBDA {
          pixel.each([&](int64_t c, int n) MBAOPS_LAMBDA {
            const V g = pixel.at_relu(load(grad_vertical + i * count + c, n), c, n);
            add(kNormWeight, c, g * pixel.centred(c, n));
            add(kNormBias, c, g);
          });
        });
    for (int64_t c = 0; c < count; ++c) {
      const A values = p.batch * p.pixels, inverse = channels.inverse[c];
      level[c] = sums[kNormBias * pitch + c] / values;
      tilt[c] = sums[kNormWeight * pitch + c] / values * inverse * inverse;
    }
  }

  const A *weight = channels.ln_weight.data(), *scale = channels.scale.data();
  const double eps = p.eps;
  A* sums = sum_over_pixels<T>(
      p, d.in, channels, pitch, device, [=](Pixel<T> pixel, int64_t i, auto add) MBAOPS_LAMBDA {
        pixel.measure(eps);
        V total{}, weighted{};
        pixel.each([&](int64_t c, int n) MBAOPS_LAMBDA {
          const V h = load(grad_normed + i * count + c, n) * load(weight + c);
          total += h, weighted += h * pixel.unit(c, n);
        });
        const A mean = sum(total) / count, slope = sum(weighted) / count;
        pixel.each([&](int64_t c, int n) MBAOPS_LAMBDA {
          const V unit = pixel.unit(c, n), centred = pixel.centred(c, n);
          const V of_normed = load(grad_normed + i * count + c, n);
          const V of_vertical = load(grad_vertical + i * count + c, n);
          const V g = pixel.at_relu(of_vertical, c, n);
          const V left = (of_normed * load(weight + c) - mean - unit * slope) * pixel.inverse_std;
          const V right = (g - load(level + c) - centred * load(tilt + c)) * load(scale + c);
          store(grad_z + i * count + c, left + right, n);
          add(kLnWeight, c, of_normed * unit), add(kLnBias, c, of_normed);
          add(kNormWeight, c, g * centred), add(kNormBias, c, g), add(kOffset, c, of_vertical);
        });
      });
  for (int64_t c = 0; c < count; ++c) sums[kNormWeight * pitch + c] *= channels.inverse[c];
  for (int row = 0; row < kOmrbParameters; ++row) {
    std::copy_n(sums + row * pitch, count, static_cast<A*>(d.grad_parameters) + row * count);
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::forward<T>(problem, data, device); });
}

void mbaops::omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(problem, data, device); });
}
