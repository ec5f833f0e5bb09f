// An OMRB's LayerNorm and its BatchNorm, ReLU and dropout path (see core/omrb.h), both directions.
//
// A task owns a run of pixels, and its own row of the partial sums for the per-channel gradients.
// Each pixel is swept three times, but from the L1 cache: memory bandwidth limits the speed.
#include "core/omrb.h"

#include "cpu/common/activation.h"
#include "cpu/common/parallel.h"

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
    V total{}, squares{};
    each([&](int64_t c, int n) { total += z(c, n); });
    mean_ = sum(total) / channels_;
    each([&](int64_t c, int n) {
      const V centred = keep_first(z(c, n) - mean_, n);
      squares += centred * centred;
    });
    inverse_std = 1 / std::sqrt(sum(squares) / channels_ + static_cast<A>(p.eps));
  }

  // Calls f(c, n) for each vector of n channels from c on.
  template <class F>
  MBAOPS_INLINE void each(F f) const {
    for (int64_t c = 0; c < channels_; c += kLanes<T>) {
      f(c, static_cast<int>(std::min<int64_t>(kLanes<T>, channels_ - c)));
    }
  }

  V z(int64_t c, int n) const { return load(z_ + c, n); }
  V standard(int64_t c, int n) const { return (z(c, n) - mean_) * inverse_std; }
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
        store(normed + c, pixel.standard(c, n) * pixel.affine(0, c, n) + pixel.affine(1, c, n), n);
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

  V plain{}, weighted{};
  pixel.each([&](int64_t c, int n) {
    const V grad = load(grad_normed + c, n) * pixel.affine(0, c, n);
    plain += grad;
    weighted += grad * pixel.standard(c, n);
  });
  const Acc<T> mean = sum(plain) / channels, slope = sum(weighted) / channels;
  pixel.each([&](int64_t c, int n) {
    const V standard = pixel.standard(c, n), across = load(grad_normed + c, n);
    const V down = activate_backward(Activation::relu, pixel.batch_normed(c, n),
                                     pixel.dropped(load(grad_vertical + c, n), c, n));
    const V centred = across * pixel.affine(0, c, n) - mean - standard * slope;
    store(grad_z + c, centred * pixel.inverse_std + down * pixel.affine(2, c, n), n);
    const V terms[4] = {across * standard, across, down * pixel.z(c, n), down};
    MBAOPS_UNROLL
    for (int row = 0; row < 4; ++row) {
      Acc<T>* total = sums + row * channels + c;
      store(total, load(total, n) + terms[row], n);
    }
  });
}

template <class T>
void backward(const Omrb& p, const OmrbBackward& d, Device& device) {
  using A = Acc<T>;
  const int64_t runs = std::min<int64_t>(ceil_div(p.pixels, 64), 256), size = 4 * p.channels;
  A* sums = device.scratch_array<A>(runs * size);
  parallel(device, runs, p.pixels * p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      std::fill_n(sums + run * size, size, 0);
      for (int64_t i = p.pixels * run / runs; i < p.pixels * (run + 1) / runs; ++i) {
        backward_pixel<T>(p, d, i, sums + run * size);
      }
    }
  });
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    Vec<A> total{};
    for (int64_t run = 0; run < runs; ++run) total += load(sums + run * size + i, size - i);
    store(static_cast<A*>(d.grad_affine) + i, total, size - i);
  }
}

}  // namespace
}  // namespace mbaops::cpu

namespace mbaops {

void omrb_forward(const Omrb& problem, const OmrbForward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::forward<T>(problem, data, device); });
}

void omrb_backward(const Omrb& problem, const OmrbBackward& data, Device& device) {
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(problem, data, device); });
}

}  // namespace mbaops
