// An output whose sums several threads share, each over its own part of the inner dimension.
//
// Threads that share out a small output instead each prepare the same operands again.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {

// How many parts to make of a convolution's input channels: at most `most`, dividing `threads`.
inline int64_t channel_parts(int64_t channels, int64_t threads, int64_t most = INT64_MAX) {
  int64_t parts = std::clamp<int64_t>(std::min(most, threads), 1, ceil_div(channels, 256));
  while (threads % parts) --parts;
  return parts;
}

class SplitSum {
 public:
  SplitSum(Device& device, int64_t count, float* out, int64_t size, GemmEnding epilogue)
      : parts(count),
        size_(size),
        out_(out),
        later_(count > 1 ? device.scratch_array<float>((count - 1) * size) : nullptr),
        epilogue_(epilogue) {}

  // Where a part of [0, total) begins, at a multiple of `step`. No part is empty as long as there
  // are as many steps as parts.
  int64_t begin(int64_t part, int64_t total, int64_t step = 1) const {
    return std::min(total, ceil_div(total, step) * part / parts * step);
  }

  float* out(int64_t part) const { return part ? later_ + (part - 1) * size_ : out_; }

  // What ends a part's sums, from the element `at` on, which is in column `col`.
  GemmEnding epilogue(int64_t part, int64_t at = 0, int64_t col = 0) const {
    const auto [bias, residual, relu] = epilogue_;
    if (part) return {};
    return {bias ? bias + col : nullptr, residual ? residual + at : nullptr, relu && parts == 1};
  }

  // Adds the later parts to the first, in order.
  void finish(Device& device) const {
    if (parts == 1) return;
    parallel(device, ceil_div(size_, kFloats), parts * size_, [*this](int64_t first, int64_t last) {
      for (int64_t i = first * kFloats; i < last * kFloats; i += kFloats) {
        Floats total{};
        for (int64_t part = 0; part < parts; ++part) total += load(out(part) + i, size_ - i);
        store(out_ + i, epilogue_.relu ? max(Floats{}, total) : total, size_ - i);
      }
    });
  }

  const int64_t parts;

 private:
  int64_t size_;
  float *out_, *later_;
  GemmEnding epilogue_;
};

}  // namespace mbaops::cpu
