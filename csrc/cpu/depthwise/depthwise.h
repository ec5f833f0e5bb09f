// What the planar and the interleaved depthwise kernels share: which sources each output reads.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/depthwise.h"
#include "cpu/common/epilogue.h"

namespace mbaops::cpu {

// One axis of a correlation whose input has `spread - 1` zeros between its samples. The forward
// pass has spread 1. The input's gradient is a correlation too: of the output's gradient, spread
// by the stride, with the flipped weights.
struct Stencil : ConvAxis {
  int64_t spread = 1;

  static Stencil transposed(const ConvAxis& a) {
    const int64_t padding = a.dilation * (a.kernel - 1) - a.padding;
    return {{a.out, a.in, a.kernel, 1, padding, a.dilation}, a.stride};
  }

  // The sample that a tap reads, or -1 for a zero.
  int64_t sample(int64_t position, int64_t tap) const {
    int64_t v = source(position, tap);
    if (spread > 1) v = v % spread ? -1 : v / spread;
    return v >= 0 && v < in ? v : -1;
  }

  // The first sample that the outputs [begin, end) may read, and how many follow from it.
  std::pair<int64_t, int64_t> sources(int64_t begin, int64_t end) const {
    const int64_t first = std::clamp<int64_t>(floor_div(source(begin, 0), spread), 0, in);
    const int64_t last = floor_div(source(end - 1, kernel - 1), spread);
    return {first, std::clamp(last + 1, first, in) - first};
  }
};

// Outputs one dilation apart share all but one of their samples. Returns the kernel size where such
// chains `along` an axis have a specialised kernel, and otherwise 0. That for 3 is for 3x3.
inline int chain_of(const Stencil& along, const Stencil& across, DType dtype) {
  auto chains = [](const Stencil& s, int64_t k) {
    return s.kernel == k && s.stride * s.spread == 1;
  };
  if (dtype == DType::f64) return 0;
  return chains(along, 3) && chains(across, 3) ? 3
         : chains(along, 5)                    ? 5
         : chains(along, 7)                    ? 7
                                               : 0;
}

// The outputs first, first + step, ... that a kernel holds in registers together.
struct Run {
  int64_t first;
  int64_t count;
  int64_t table;    // where its entries start in Runs::table
  int64_t entries;  // off a chain: the number of taps that read a sample
};

// Cuts an axis into runs of at most `length` outputs, and tabulates where their samples lie.
// A chain's table has a place for each sample that a run spans. Otherwise it has, for each tap that
// reads anything, the tap's number and `length` places.
struct Runs {
  Runs(const Stencil& axis, int chain, int64_t length)
      : axis(axis), chain(chain), length(length), step(chain ? axis.dilation : axis.spread) {}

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

  // Adds the outputs [begin, end). place(sample) gives a table entry; the sample may be -1.
  template <class Place>
  void add(int64_t begin, int64_t end, const Place& place) {
    for_each_run(begin, end, [&](Run& run) {
      for (int64_t k = 0; chain && k < (length - 1) * axis.stride + chain; ++k) {
        const bool read = k < (run.count - 1) * axis.stride + chain;
        table.push_back(place(read ? axis.sample(run.first, k) : -1));
      }
      for (int64_t tap = 0; !chain && tap < axis.kernel; ++tap) {
        bool live = false;
        table.push_back(tap);
        for (int64_t k = 0; k < length; ++k) {
          const int64_t sample = k < run.count ? axis.sample(run.first + k * step, tap) : -1;
          table.push_back(place(sample));
          live |= sample >= 0;
        }
        run.entries += live;
        if (!live) table.resize(table.size() - length - 1);
      }
    });
  }

  Stencil axis;
  int chain;
  int64_t length, step;
  std::vector<Run> list;
  std::vector<int64_t> table;
};

// Adds up sums[slice][channel][tap] over the slices, in order. The bias follows the weights' taps.
template <class A>
void store_parameter_gradients(const Depthwise& p, const DepthwiseBackward& data,
                               std::vector<A>& sums) {
  const int64_t taps = p.rows.kernel * p.cols.kernel, size = p.channels * (taps + 1);
  for (int64_t slice = size; slice < std::ssize(sums); slice += size) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[slice + i];
  }
  with_storage<A>(p.dtype, [&]<class T>(T) {
    for (int64_t c = 0; c < p.channels; ++c) {
      convert(&sums[c * (taps + 1)], static_cast<T*>(data.grad_weight) + c * taps, taps);
      store_scalar(static_cast<T*>(data.grad_bias) + c, sums[c * (taps + 1) + taps]);
    }
  });
}

// The bytes of the output and of `inputs` maps of the input's shape.
inline int64_t traffic_of(const Depthwise& p, int64_t inputs) {
  return p.batch * p.channels * bytes_of(p.dtype) *
         (inputs * p.rows.in * p.cols.in + p.rows.out * p.cols.out);
}

// The turned kernels' buffers hold about this many pixels, and the backward pass takes whole
// planes. They serve the types that accumulate in float.
constexpr int64_t kTurnedPixels = (256 << 10) / kVectorBytes;

// The flat kernel pays only where the instruction set masks lanes for free.
constexpr bool kHasFlat = kVectorBytes == 64;

// The largest window of the rowwise kernel, which serves the types that accumulate in float.
constexpr int kRowwiseTaps = 9;

// Whether a channel's values at successive pixels crowd into a few sets of the first-level cache.
inline bool pixels_collide(const Depthwise& p) { return p.channels * bytes_of(p.dtype) % 512 == 0; }

void depthwise_rowwise_forward(const Depthwise&, const DepthwiseForward&, Device&);
void depthwise_transposed_forward(const Depthwise&, const DepthwiseForward&, Device&);
void depthwise_transposed_backward(const Depthwise&, const DepthwiseBackward&, Device&);
void depthwise_masked_forward(const Depthwise&, const DepthwiseForward&, Device&);
void depthwise_masked_backward(const Depthwise&, const DepthwiseBackward&, Device&);
void depthwise_nchw_forward(const Depthwise&, const DepthwiseForward&, Device&);
void depthwise_nchw_backward(const Depthwise&, const DepthwiseBackward&, Device&);
void depthwise_nhwc_forward(const Depthwise&, const DepthwiseForward&, Device&);
void depthwise_nhwc_backward(const Depthwise&, const DepthwiseBackward&, Device&);

}  // namespace mbaops::cpu
