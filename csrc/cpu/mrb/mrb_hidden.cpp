// out = hardswish(bias + depthwise3x3(hardswish(hidden))) on NHWC maps, and its backward pass.
//
// A task owns a band of rows of a block of channels, and rolls down it with three activated rows in
// cache, so each map is read or written once. Memory bandwidth limits the speed.
#include "core/mrb_hidden.h"

#include <numeric>

#include "cpu/mrb/mrb_hidden.h"

namespace mbaops::cpu {
namespace {

template <class Data>
struct Plan : MrbHidden {
  Plan(const MrbHidden& problem, const Data& tensors, int64_t threads)
      : MrbHidden(problem),
        data(tensors),
        rows(batch * height),
        block(std::min<int64_t>(round_up(channels, 16), width > 64 ? 64 : 128)),
        blocks(ceil_div(channels, block)),
        pitch(block | 16),
        bands(rows >= 24 * threads
                  ? threads
                  : std::min(ceil_div(rows, 8), threads / std::gcd(blocks, threads))) {}

  struct Task {
    int64_t band, top, bottom, first, count;
  };
  Task task(int64_t index) const {
    const int64_t band = index / blocks, first = index % blocks * block;
    return {band, rows * band / bands, rows * (band + 1) / bands, first,
            std::min(block, channels - first)};
  }
  int64_t offset(int64_t y, int64_t c) const { return y * width * channels + c; }
  int64_t work() const { return rows * width * channels; }

  const Data& data;
  int64_t rows, block, blocks, pitch, bands;
  void* partial_sums = nullptr;  // (bands, kSums, blocks * block)
};

// The backward pass sums the gradients of the nine taps and of the bias, and grad_hidden.
constexpr int kSums = 11;

// Fills the inner pixels of a buffered row with hardswish(from[x, :count]).
template <class T>
void activate_row(const T* from, int64_t from_stride, int64_t width, int64_t pitch, int64_t count,
                  Acc<T>* row) {
  for (int64_t x = 0; x < width; ++x, from += from_stride) {
    for (int64_t c = 0; c < count; c += kLanes<T>) {
      __builtin_prefetch(from + 4 * from_stride + c);
      store(row + (x + 1) * pitch + c, activate(Activation::hardswish, load(from + c, count - c)));
    }
  }
}

template <class T>
class Forward {
 public:
  Forward(const Plan<MrbHiddenForward>& plan, Arena& arena)
      : p_(plan),
        filter_(arena.take<Acc<T>>(10 * p_.pitch)),
        activated_(arena, 3, p_.height, p_.width, p_.pitch) {}

  void prepare() { activated_.clear(); }

  void run(int64_t index) {
    const auto [band, top, bottom, first, count] = p_.task(index);
    const MrbHiddenForward& d = p_.data;
    gather_filter(static_cast<const T*>(d.weight), static_cast<const T*>(d.bias), first, count,
                  p_.pitch, filter_);
    for (int64_t y = std::max<int64_t>(top - 1, 0); y <= bottom; ++y) {
      if (y < p_.rows) {
        activate_row(static_cast<const T*>(d.hidden) + p_.offset(y, first), p_.channels, p_.width,
                     p_.pitch, count, activated_.row(y));
      }
      if (y > top) {
        filter_row(activated_.around(y - 1).data(), filter_, p_.width, p_.pitch, count,
                   static_cast<T*>(d.out) + p_.offset(y - 1, first), p_.channels,
                   Activation::hardswish);
      }
    }
  }

 private:
  const Plan<MrbHiddenForward>& p_;
  Acc<T>* filter_;
  RowRing<Acc<T>> activated_;
};

// Each step activates row y, finds the gradient at the filter's output in row y - 1, and from that
// grad_hidden in row y - 2.
template <class T>
class Backward {
  using A = Acc<T>;
  using V = Vec<A>;

 public:
  Backward(const Plan<MrbHiddenBackward>& plan, Arena& arena)
      : p_(plan),
        filter_(arena.take<A>(10 * p_.pitch)),
        activated_(arena, 3, p_.height, p_.width, p_.pitch),
        grads_(arena, 3, p_.height, p_.width, p_.pitch) {}

  void prepare() {
    activated_.clear();
    grads_.clear();
  }

  void run(int64_t index) {
    const auto task = p_.task(index);
    const auto [band, top, bottom, first, count] = task;
    const MrbHiddenBackward& d = p_.data;
    gather_filter(static_cast<const T*>(d.weight), static_cast<const T*>(d.bias), first, count,
                  p_.pitch, filter_);
    sum_stride_ = p_.blocks * p_.block;
    sums_ = static_cast<A*>(p_.partial_sums) + band * kSums * sum_stride_ + first;
    for (int i = 0; i < kSums; ++i) std::fill_n(sums_ + i * sum_stride_, p_.block, 0);

    for (int64_t y = std::max<int64_t>(top - 2, 0); y < bottom + 2; ++y) {
      if (y < p_.rows) {
        activate_row(static_cast<const T*>(d.hidden) + p_.offset(y, first), p_.channels, p_.width,
                     p_.pitch, count, activated_.row(y));
      }
      if (y >= std::max<int64_t>(top, 1) && y <= p_.rows) {
        filter_gradient(y - 1, first, count, y > top && y <= bottom);
      }
      if (y >= top + 2) hidden_gradient(y - 2, first, count);
    }
  }

 private:
  void add_sum(int which, int64_t c, V value) {
    A* sum = sums_ + which * sum_stride_ + c;
    store(sum, load(sum) + value);
  }

  // This and hidden_gradient walk a row one vector of channels at a time. Hardware prefetchers do
  // not follow that stride, so both prefetch the next row of the maps that they touch.
  void filter_gradient(int64_t y, int64_t first, int64_t count, bool owned) {
    const int64_t width = p_.width, pitch = p_.pitch, channels = p_.channels;
    const int64_t next = width * channels;
    const auto rows = activated_.around(y);
    const T* grad_out = static_cast<const T*>(p_.data.grad_out) + p_.offset(y, first);
    T* out = owned && p_.data.out ? static_cast<T*>(p_.data.out) + p_.offset(y, first) : nullptr;
    A* const grads = grads_.row(y) + pitch;
    for (int64_t c = 0; c < count; c += kLanes<T>) {
      const V bias = load(filter_ + 9 * pitch + c);
      V sums[10] = {};
      slide(rows.data(), filter_, c, width, pitch,
            [&](int64_t x, const V* window, const V* taps) MBAOPS_LAMBDA {
              const int64_t at = x * channels + c;
              __builtin_prefetch(grad_out + at + next, 0, 2);
              const V value = dot9(window, taps, bias);
              const V grad =
                  activate_backward(Activation::hardswish, value, load(grad_out + at, count - c));
              MBAOPS_UNROLL
              for (int tap = 0; tap < 9; ++tap) sums[tap] += grad * window[tap];
              sums[9] += grad;
              store(grads + x * pitch + c, grad);
              if (!out) return;
              __builtin_prefetch(out + at + next, 0, 2);
              store(out + at, activate(Activation::hardswish, value), count - c);
            });
      if (!owned) continue;
      MBAOPS_UNROLL
      for (int i = 0; i < 10; ++i) add_sum(i, c, sums[i]);
    }
  }

  void hidden_gradient(int64_t y, int64_t first, int64_t count) {
    const int64_t width = p_.width, pitch = p_.pitch, channels = p_.channels;
    const int64_t next = width * channels;
    const auto rows = grads_.around(y);
    const T* hidden = static_cast<const T*>(p_.data.hidden) + p_.offset(y, first);
    T* grad_hidden = static_cast<T*>(p_.data.grad_hidden) + p_.offset(y, first);
    for (int64_t c = 0; c < count; c += kLanes<T>) {
      V total{};
      slide(rows.data(), filter_, c, width, pitch,
            [&](int64_t x, const V* window, const V* taps) MBAOPS_LAMBDA {
              const int64_t at = x * channels + c;
              __builtin_prefetch(hidden + at + 3 * next, 0, 2);  // the next row to be activated
              __builtin_prefetch(grad_hidden + at + next, 0, 2);
              const V grad = activate_backward(Activation::hardswish, load(hidden + at, count - c),
                                               dot9<true>(window, taps, V{}));
              total += grad;
              store(grad_hidden + at, grad, count - c);
            });
      add_sum(10, c, total);
    }
  }

  const Plan<MrbHiddenBackward>& p_;
  A* filter_;
  RowRing<A> activated_, grads_;
  A* sums_ = nullptr;
  int64_t sum_stride_ = 0;
};

template <class T>
void backward(Plan<MrbHiddenBackward> p, Device& device) {
  const int64_t stride = p.blocks * p.block;
  Acc<T>* sums = device.scratch_array<Acc<T>>(p.bands * kSums * stride);
  p.partial_sums = sums;
  run_workers<Backward<T>>(device, p, p.bands * p.blocks, p.work());
  for (int64_t c = 0; c < p.channels; ++c) {
    for (int i = 0; i < kSums; ++i) {
      Acc<T> total = 0;
      for (int64_t band = 0; band < p.bands; ++band) total += sums[(band * kSums + i) * stride + c];
      store_scalar(i < 9    ? static_cast<T*>(p.data.grad_weight) + c * 9 + i
                   : i == 9 ? static_cast<T*>(p.data.grad_bias) + c
                            : static_cast<T*>(p.data.grad_hidden_sum) + c,
                   total);
    }
  }
}

}  // namespace
}  // namespace mbaops::cpu

namespace mbaops {

void mrb_hidden_forward(const MrbHidden& problem, const MrbHiddenForward& data, Device& device) {
  const cpu::Plan plan(problem, data, device.threads());
  cpu::with_type(problem.dtype, [&]<class T>(T) {
    cpu::run_workers<cpu::Forward<T>>(device, plan, plan.bands * plan.blocks, plan.work());
  });
}

void mrb_hidden_backward(const MrbHidden& problem, const MrbHiddenBackward& data, Device& device) {
  const cpu::Plan plan(problem, data, device.threads());
  cpu::with_type(problem.dtype, [&]<class T>(T) { cpu::backward<T>(plan, device); });
}

}  // namespace mbaops
