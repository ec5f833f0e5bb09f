// Depthwise 3x3 convolution on NCHW whose output has the input's size, straight from the tensors.
// A plane is one flat array, whatever its width, and each tap reads it at a fixed offset; lanes
// whose sample is padding are masked. The backward pass reads the same nine samples of grad_out for
// both gradients:
//   grad_x[i] = sum_t weight[8 - t] * grad_out[i + offset(t)]
//   grad_weight[8 - t] = sum_i x[i] * grad_out[i + offset(t)]
//
// A task owns a plane; in the backward pass, it owns a channel's planes in some images. Memory
// bandwidth bounds the kernel, and with a dilation so do the loads that straddle cache lines. It is
// meant for AVX-512, where masking a lane costs nothing.
#include "cpu/depthwise/depthwise.h"

namespace mbaops::cpu {
namespace {

using V = Vec<float>;
using Lanes = Mask<float>;
constexpr int L = kLanes<float>;

// Masked loads leave gaps in a stream of addresses, which can stop the hardware's prefetcher.
template <class T>
MBAOPS_INLINE void prefetch_after(const T* values) {
  __builtin_prefetch(values + 4096 / sizeof(T), 0, 2);
}

// The samples of one vector of outputs, and the lanes in which each row and column of them exists.
struct Window {
  V samples[9];
  Lanes position, column;
  int up, down, end, left, right;
  bool inner;  // whether all three rows exist in every lane

  // Returns sum + sample * factor in the lanes where the tap's sample exists, and otherwise sum.
  MBAOPS_INLINE V add(int tap, V factor, V sum) const {
    const V more = sum + samples[tap] * factor;
    const int r = tap / 3, c = tap % 3;
    if (inner) return c == 1 ? more : (c ? column < right : column >= left) ? more : sum;
    const Lanes row = r == 0   ? (position >= up) & (position < end)
                      : r == 1 ? position < end
                               : position < down;
    return (c == 0 ? row & (column >= left) : c == 1 ? row : row & (column < right)) ? more : sum;
  }

  // Each row has its own sum, which shortens the chains of dependent FMAs.
  MBAOPS_INLINE V correlate(const V* weight, V bias) const {
    V rows[3] = {V{}, bias, V{}};
    MBAOPS_UNROLL
    for (int tap = 0; tap < 9; ++tap) rows[tap / 3] = add(tap, weight[tap], rows[tap / 3]);
    return rows[0] + rows[1] + rows[2];
  }
};

struct Plan {
  Plan(const Depthwise& p, Device& device)
      : planes(p.batch * p.channels),
        width(p.cols.in),
        area(p.rows.in * width),
        across(std::min(p.cols.dilation, p.cols.in)),
        down(std::min(p.rows.dilation, p.rows.in) * width),
        reach(down + across + 2 * L),
        edge(ceil_div(reach, area)),
        copies(device.scratch(2 * edge * (area + 2 * reach) * bytes_of(p.dtype))),
        step(L % width) {
    for (int i = 0; i < 2 * L; ++i) columns[i] = i % width;
  }

  // Returns a plane with `reach` readable elements on each side. The `edge` planes at each end of
  // the tensor lack those, so they are copied.
  template <class T>
  const T* readable(const void* tensor, int64_t plane) const {
    const T* values = static_cast<const T*>(tensor) + plane * area;
    if (plane >= edge && plane < planes - edge) return values;
    const int64_t index = plane < edge ? plane : edge + planes - 1 - plane;
    T* copy = static_cast<T*>(copies) + index * (area + 2 * reach);
    std::fill_n(copy, area + 2 * reach, T{});
    std::copy_n(values, area, copy + reach);
    return copy + reach;
  }

  // Calls f(window, i, count) for each vector of a plane's outputs. The vector starts at output i,
  // and its first min(count, L) lanes exist. In a large plane, the vectors after the first are
  // aligned in `out`. `Adjacent` promises that the dilation along a row is 1.
  template <bool Adjacent, class T, class F>
  MBAOPS_INLINE void for_each_window(const T* in, const T* out, const F& f) const {
    const int head = area < 32 * L ? 0 : -reinterpret_cast<uintptr_t>(out) / sizeof(T) % L;
    const int width = this->width, step = this->step;
    const int64_t down = this->down, across = this->across;
    for (int begin = 0, end = head ? head : area; begin < end; begin = end, end = area) {
      Window w;
      std::memcpy(&w.column, columns + begin, sizeof w.column);
      w.up = down, w.down = std::min<int>(end, area - down), w.end = end;
      w.left = across, w.right = width - across;
      V before[3], here[3];
      MBAOPS_UNROLL
      for (int r = 0; Adjacent && r < 3; ++r) {
        before[r] = load(in + begin + (r - 1) * down - L),
        here[r] = load(in + begin + (r - 1) * down);
      }
      int64_t i = begin;
      auto advance = [&](bool inner) MBAOPS_LAMBDA {
        prefetch_after(in + i + down);
        MBAOPS_UNROLL
        for (int r = 0; r < 3; ++r) {
          const T* row = in + i + (r - 1) * down;
          V* samples = w.samples + 3 * r;
          if constexpr (Adjacent) {  // Shuffles cost less than loads that straddle cache lines.
            const V after = in_register(load(row + L));
            samples[0] = shuffle(before[r], here[r], [](int k) { return k + L - 1; });
            samples[1] = here[r];
            samples[2] = shuffle(here[r], after, [](int k) { return k + 1; });
            before[r] = here[r], here[r] = after;
          } else {
            samples[0] = load(row - across), samples[1] = load(row),
            samples[2] = load(row + across);
          }
        }
        w.inner = inner, w.position = lane_numbers<float>() + static_cast<int>(i);
        f(w, i, inner ? L : end - i);
        i += L;
        // The columns wrap around at the width. An unsigned minimum does that in one instruction.
        w.column = (Lanes)min((Vec<uint32_t>)(w.column + step),
                              (Vec<uint32_t>)(w.column + (step - width)));
      };
      for (int64_t stop = std::min(w.up, end); i < end; stop = end) {
        while (i < stop) advance(false);
        while (i + L <= w.down) advance(true);
      }
    }
  }

  int64_t planes, width, area;
  int64_t across, down;  // the offsets of the next tap in a row and in a column
  int64_t reach, edge;
  void* copies;
  int step;            // by how much a lane's column grows from one vector to the next
  int columns[2 * L];  // of the plane's first elements
};

template <class T>
MBAOPS_INLINE void write(T* out, V value, int64_t count, bool streamed) {
  (kStreams<T> && streamed && count >= L) ? stream(out, value) : store(out, value, count);
}

bool streams(const Depthwise& p, int64_t inputs) {
  return p.rows.in * p.cols.in >= 32 * L && traffic_bytes(p, inputs) > last_level_budget();
}

template <bool Adjacent, class T>
__attribute__((noinline)) void forward_plane(const Plan& plan, const T* x, const float* weight,
                                             const EpilogueView<float>& all, int64_t c,
                                             bool streamed, T* out) {
  const VectorEpilogue<float> epilogue = all.broadcast(c);
  V w[9];
  MBAOPS_UNROLL
  for (int tap = 0; tap < 9; ++tap) w[tap] = splat(weight[tap]);
  const V bias = epilogue.normalise(V{});
  auto visit = [&](const Window& window, int64_t i, int64_t count) MBAOPS_LAMBDA {
    V value = window.correlate(w, bias);
    if (epilogue.activation != Activation::none) value = epilogue.activate(value);
    write(out + i, value, count, streamed);
  };
  plan.for_each_window<Adjacent>(x, out, visit);
}

// Adds to the nine sums of the weights and to that of the bias. `x` or `grad_x` may be null.
template <bool Adjacent, class T>
__attribute__((noinline)) void backward_plane(const Plan& plan, const T* grad, const T* x,
                                              const float* weight, bool streamed, T* grad_x,
                                              V* all_sums) {
  V w[9], sums[10] = {};
  MBAOPS_UNROLL
  for (int tap = 0; tap < 9; ++tap) w[tap] = splat(weight[8 - tap]);
  auto visit = [&](const Window& window, int64_t i, int64_t count) MBAOPS_LAMBDA {
    if (x) {
      prefetch_after(x + i);
      const V centre = load(x + i, count);
      MBAOPS_UNROLL
      for (int tap = 0; tap < 9; ++tap) sums[8 - tap] = window.add(tap, centre, sums[8 - tap]);
      sums[9] = window.add(4, splat(1.f), sums[9]);
    }
    if (grad_x) write(grad_x + i, window.correlate(w, V{}), count, streamed);
  };
  plan.for_each_window<Adjacent>(grad, grad_x, visit);
  MBAOPS_UNROLL
  for (int k = 0; k < 10; ++k) all_sums[k] += sums[k];
}

template <class T>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const Plan plan(p, device);
  const PreparedEpilogue<float> epilogue(data.epilogue, p.channels);
  const auto weight = scaled_weights(p, data.weight, epilogue.scale);
  const auto run = plan.across == 1 ? forward_plane<true, T> : forward_plane<false, T>;
  const bool streamed = streams(p, 1);
  parallel(device, plan.planes, 2 * plan.planes * plan.area, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin, c = begin % p.channels; plane < end; ++plane) {
      run(plan, plan.readable<T>(data.x, plane), &weight[9 * c], epilogue, c, streamed,
          static_cast<T*>(data.out) + plane * plan.area);
      if (++c == p.channels) c = 0;
    }
    end_streaming();
  });
}

template <class T>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const Plan plan(p, device);
  const auto weight = upcast<float>({data.weight, p.dtype}, 9 * p.channels);
  const auto run = plan.across == 1 ? backward_plane<true, T> : backward_plane<false, T>;
  const bool streamed = streams(p, !!data.grad_x + !!data.grad_weight);
  // The batch is cut into enough slices to occupy many threads.
  const int64_t slices = std::min(p.batch, ceil_div(128, p.channels));
  std::vector<float> partial(slices * p.channels * 10);
  parallel(
      device, slices * p.channels, 4 * plan.planes * plan.area, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t slice = task / p.channels, c = task % p.channels;
          V sums[10] = {};
          for (int64_t n = p.batch * slice / slices; n < p.batch * (slice + 1) / slices; ++n) {
            const int64_t plane = n * p.channels + c, first = plane * plan.area;
            run(plan, plan.readable<T>(data.grad_out, plane),
                data.grad_weight ? static_cast<const T*>(data.x) + first : nullptr, &weight[9 * c],
                streamed, data.grad_x ? static_cast<T*>(data.grad_x) + first : nullptr, sums);
          }
          for (int k = 0; k < 10; ++k) partial[task * 10 + k] = sum(sums[k]);
        }
        end_streaming();
      });
  if (data.grad_weight) store_parameter_gradients(p, data, partial.data(), slices, device);
}

// The limit on a plane keeps its positions in 32 bits, and its float sums accurate.
void require_support(const Depthwise& p) {
  require_nchw_floats(p);
  auto keeps_size = [](ConvAxis a) {
    return a.kernel == 3 && a.stride == 1 && a.padding == a.dilation;
  };
  if (!keeps_size(p.rows) || !keeps_size(p.cols) || p.rows.in * p.cols.in > 1 << 18) {
    throw std::invalid_argument(
        "depthwise_conv2d: the masked variant takes a 3x3 that keeps a size of up to 2^18 pixels");
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::depthwise_masked_forward(const Depthwise& p, const DepthwiseForward& data,
                                      Device& device) {
  cpu::require_support(p);
  cpu::with_storage<float>(p.dtype, [&]<class T>(T) { cpu::forward<T>(p, data, device); });
}

void mbaops::depthwise_masked_backward(const Depthwise& p, const DepthwiseBackward& data,
                                       Device& device) {
  cpu::require_support(p);
  cpu::with_storage<float>(p.dtype, [&]<class T>(T) { cpu::backward<T>(p, data, device); });
}
