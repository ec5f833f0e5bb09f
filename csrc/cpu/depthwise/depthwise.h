// What the depthwise variants share: tables of the input samples that each output reads.
//
// All variants fold the epilogue's scale into the weights, and start each sum from what the norm
// makes of zero. Only the activation is then left to apply to a finished sum.
#pragma once

#include <bit>
#include <stdexcept>
#include <vector>

#include "core/depthwise.h"
#include "cpu/common/epilogue.h"
#include "cpu/common/partial_sums.h"
#include "cpu/common/prefetch.h"
#include "cpu/common/streaming.h"

namespace mbaops::cpu {

// One axis of a correlation whose input has `in_dilation - 1` zeros between its samples. The
// forward pass has no such zeros. The input's gradient is a correlation too: that of the output's
// gradient, dilated by the stride, with the flipped weights.
struct CorrelationAxis : ConvAxis {
  int64_t in_dilation = 1;

  static CorrelationAxis transposed(const ConvAxis& a) {
    const int64_t padding = a.dilation * (a.kernel - 1) - a.padding;
    return {{a.out, a.in, a.kernel, 1, padding, a.dilation}, a.stride};
  }

  // Returns the sample that a tap reads, or -1 if it reads a zero.
  int64_t sample(int64_t position, int64_t tap) const {
    int64_t v = source(position, tap);
    if (in_dilation > 1) v = v % in_dilation ? -1 : v / in_dilation;
    return v >= 0 && v < in ? v : -1;
  }

  // Returns the first sample that the outputs [begin, end) may read, and the number of samples.
  std::pair<int64_t, int64_t> sources(int64_t begin, int64_t end) const {
    const int64_t first = std::clamp<int64_t>(floor_div(source(begin, 0), in_dilation), 0, in);
    const int64_t last = floor_div(source(end - 1, kernel - 1), in_dilation);
    return {first, std::clamp(last + 1, first, in) - first};
  }
};

// At stride 1, outputs that lie one dilation apart share all but one of their samples, so a kernel
// can slide a window over samples that it loads once. Such kernels exist for 3x3 filters, and for 5
// or 7 taps `along` the sliding axis. Returns the window's size, or 0 if there is no such kernel.
inline int sliding_window(const CorrelationAxis& along, const CorrelationAxis& across,
                          DType dtype) {
  auto slides = [](const CorrelationAxis& a) { return a.stride * a.in_dilation == 1; };
  if (dtype == DType::f64 || !slides(along)) return 0;
  if (along.kernel == 3) return across.kernel == 3 && slides(across) ? 3 : 0;
  return along.kernel == 5 || along.kernel == 7 ? along.kernel : 0;
}

// The outputs first, first + step, ... that a kernel holds in registers together.
struct Run {
  int64_t first;
  int64_t count;
  int64_t table;    // where its entries start in Runs::table
  int64_t entries;  // without a sliding window, the number of taps that read a sample
};

// Cuts an axis into runs of at most `length` outputs, and tabulates where their samples lie. With a
// sliding window, a run's table has the offset of each sample that the run spans. Without one, it
// has an entry for each tap that reads any sample: the tap's number, and then `length` offsets.
struct Runs {
  Runs(const CorrelationAxis& axis, int window, int64_t length)
      : axis(axis),
        window(window),
        length(length),
        step(window ? axis.dilation : axis.in_dilation) {}

  // Adds the runs of the outputs [begin, end). tabulate(run) appends a run's entries.
  template <class Tabulate>
  void for_each_run(int64_t begin, int64_t end, const Tabulate& tabulate) {
    for (int64_t start = begin; start < end; start += step * length) {
      for (int64_t first = start; first < std::min(start + step, end); ++first) {
        list.push_back(
            {first, std::min(length, ceil_div(end - first, step)), std::ssize(table), 0});
        tabulate(list.back());
      }
    }
  }

  // Adds the outputs [begin, end). offset(sample) locates a sample, which may be -1.
  template <class Offset>
  void add(int64_t begin, int64_t end, const Offset& offset) {
    for_each_run(begin, end, [&](Run& run) {
      for (int64_t k = 0; window && k < (length - 1) * axis.stride + window; ++k) {
        const bool read = k < (run.count - 1) * axis.stride + window;
        table.push_back(offset(read ? axis.sample(run.first, k) : -1));
      }
      for (int64_t tap = 0; !window && tap < axis.kernel; ++tap) {
        bool live = false;
        table.push_back(tap);
        for (int64_t k = 0; k < length; ++k) {
          const int64_t sample = k < run.count ? axis.sample(run.first + k * step, tap) : -1;
          table.push_back(offset(sample));
          live |= sample >= 0;
        }
        run.entries += live;
        if (!live) table.resize(table.size() - length - 1);
      }
    });
  }

  CorrelationAxis axis;
  int window;
  int64_t length, step;
  std::vector<Run> list;
  std::vector<int64_t> table;
};

// Returns the (C, kh, kw) weights in the accumulator's type, times the epilogue's scale.
template <class A>
std::vector<A> scaled_weights(const Depthwise& p, const void* weight, const A* scale) {
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  std::vector<A> weights = upcast<A>({weight, p.dtype}, p.channels * taps);
  for (int64_t c = 0; scale && c < p.channels; ++c) {
    for (int64_t tap = 0; tap < taps; ++tap) weights[c * taps + tap] *= scale[c];
  }
  return weights;
}

// Adds up sums[slice][channel][tap] and stores the result. The bias's sum follows the last tap's.
template <class A>
void store_parameter_gradients(const Depthwise& p, const DepthwiseBackward& data, A* sums,
                               int64_t slices, Device& device) {
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  add_slices(device, sums, slices, p.channels * (taps + 1));
  with_storage<A>(p.dtype, [&]<class T>(T) {
    for (int64_t c = 0; c < p.channels; ++c) {
      convert(&sums[c * (taps + 1)], static_cast<T*>(data.grad_weight) + c * taps, taps);
      store_scalar(static_cast<T*>(data.grad_bias) + c, sums[c * (taps + 1) + taps]);
    }
  });
}

// Returns the bytes of the output and of `inputs` maps of the input's shape.
inline int64_t traffic_bytes(const Depthwise& p, int64_t inputs) {
  return p.batch * p.channels * bytes_of(p.dtype) *
         (inputs * p.rows.in * p.cols.in + p.rows.out * p.cols.out);
}

// Throws unless the maps are in `layout`. With one channel, or one pixel, the layouts are the same.
inline void require_layout(const Depthwise& p, Layout layout) {
  const int64_t pixels = std::max(p.rows.in * p.cols.in, p.rows.out * p.cols.out);
  if (p.layout != layout && p.channels > 1 && pixels > 1) {
    throw std::invalid_argument("depthwise_conv2d: this variant takes the other memory layout");
  }
}

// Throws unless the maps are NCHW and accumulate in float.
inline void require_nchw_floats(const Depthwise& p) {
  require_layout(p, Layout::nchw);
  if (p.dtype == DType::f64) {
    throw std::invalid_argument("depthwise_conv2d: this variant does not take float64");
  }
}

}  // namespace mbaops::cpu
