// Both passes of an OMRB's LayerNorm, and of its path through BatchNorm, ReLU and dropout (see
// core/omrb.h).
//
// A task owns a run of pixels, and its own row of the partial sums for the per-channel gradients.
// Each pixel is read three times, but twice from the L1 cache, so memory bandwidth limits the
// speed.
#include "core/omrb.h"

#include "cpu/common/activation.h"
#include "cpu/common/partial_sums.h"

namespace mbaops::cpu {
namespace {

template <class T>
class Pixel {
 public:
  using A = Acc<T>;
  using V = Vec<A>;

  Pixel(const Omrb& p, const OmrbInputs& in, int64_t index)
      : channels_(p.channels),
        z_(static_cast<const T*>(in.z) + index * channels_),
        dropout_(in.dropout ? static_cast<const T*>(in.dropout) + index * channels_ : nullptr),
        affine_(static_cast<const A*>(in.affine)) {
    V total{}, excess{}, squares{};
    each([&](int64_t c, int n) { total += z(c, n); });
    const A centre = sum(total) / channels_;
    each([&](int64_t c, int n) {
      const V deviation = keep_first(z(c, n) - centre, n);
      excess += deviation, squares += deviation * deviation;
    });
    // The offset is the rounding error of the first sum, which matters beside a tiny variance.
    const A offset = sum(excess) / channels_;
    const A variance = std::max<A>(sum(squares) / channels_ - offset * offset, 0);
    mean_ = centre + offset, inverse_std = 1 / std::sqrt(variance + static_cast<A>(p.eps));
  }

  // Calls f(c, n) for each vector of n channels from c on.
  template <class F>
  MBAOPS_INLINE void each(F f) const {
    for (int64_t c = 0; c < channels_; c += kLanes<T>) {
      f(c, static_cast<int>(std::min<int64_t>(kLanes<T>, channels_ - c)));
    }
  }

  V z(int64_t c, int n) const { return load(z_ + c, n); }
  V normalised(int64_t c, int n) const { return (z(c, n) - mean_) * inverse_std; }
  V affine(int row, int64_t c, int n) const { return load(affine_ + row * channels_ + c, n); }
  V batch_normed(int64_t c, int n) const { return z(c, n) * affine(2, c, n) + affine(3, c, n); }
  V dropped(V value, int64_t c, int n) const {
    return dropout_ ? value * load(dropout_ + c, n) : value;
  }

  A inverse_std;

 private:
  int64_t channels_;
  const T *z_, *dropout_;
  const A* affine_;
  A mean_;
};

template <class T>
void forward(const Omrb& p, const OmrbForward& d, Device& device) {
  parallel(device, p.pixels, p.pixels * p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Pixel<T> pixel(p, d.in, index);
      T* normed = static_cast<T*>(d.normed) + index * p.channels;
      T* vertical = static_cast<T*>(d.vertical) + index * p.channels;
      pixel.each([&](int64_t c, int n) {
        store(normed + c, pixel.normalised(c, n) * pixel.affine(0, c, n) + pixel.affine(1, c, n),
              n);
        const auto positive = activate(Activation::relu, pixel.batch_normed(c, n));
        store(vertical + c, pixel.dropped(positive, c, n), n);
      });
    }
  });
}

template <class T>
void backward_pixel(const Omrb& p, const OmrbBackward& d, int64_t index, Acc<T>* sums) {
  using V = Vec<Acc<T>>;
  const int64_t channels = p.channels;
  const Pixel<T> pixel(p, d.in, index);
  const T* grad_normed = static_cast<const T*>(d.grad_normed) + index * channels;
  const T* grad_vertical = static_cast<const T*>(d.grad_vertical) + index * channels;
  T* grad_z = static_cast<T*>(d.grad_z) + index * channels;

  V total{}, weighted{};
  pixel.each([&](int64_t c, int n) {
    const V grad = load(grad_normed + c, n) * pixel.affine(0, c, n);
    total += grad;
    weighted += grad * pixel.normalised(c, n);
  });
  const Acc<T> mean = sum(total) / channels, slope = sum(weighted) / channels;
  pixel.each([&](int64_t c, int n) {
    const V normalised = pixel.normalised(c, n), of_layer_norm = load(grad_normed + c, n);
    const V of_batch_norm = activate_backward(Activation::relu, pixel.batch_normed(c, n),
                                              pixel.dropped(load(grad_vertical + c, n), c, n));
    const V centred = of_layer_norm * pixel.affine(0, c, n) - mean - normalised * slope;
    store(grad_z + c, centred * pixel.inverse_std + of_batch_norm * pixel.affine(2, c, n), n);
    const V terms[4] = {of_layer_norm * normalised, of_layer_norm, of_batch_norm * pixel.z(c, n),
                        of_batch_norm};
    MBAOPS_UNROLL
    for (int row = 0; row < 4; ++row) {
      Acc<T>* own = sums + row * channels + c;
      store(own, load(own, n) + terms[row], n);
    }
  });
}

template <class T>
void backward(const Omrb& p, const OmrbBackward& d, Device& device) {
  using A = Acc<T>;
  const int64_t slices = std::min<int64_t>(ceil_div(p.pixels, 64), 256), size = 4 * p.channels;
  A* sums = device.scratch_array<A>(slices * size);
  parallel(device, slices, p.pixels * p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      std::fill_n(sums + slice * size, size, 0);
      for (int64_t i = p.pixels * slice / slices; i < p.pixels * (slice + 1) / slices; ++i) {
        backward_pixel<T>(p, d, i, sums + slice * size);
      }
    }
  });
  add_slices(device, sums, slices, size);
  std::copy_n(sums, size, static_cast<A*>(d.grad_affine));
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::forward<T>(problem, data, device); });
}

void mbaops::omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(problem, data, device); });
}
