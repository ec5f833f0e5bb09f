// Dropout with no stored mask. Whether a value is kept follows from a seed and the value's place,
// so a backward pass finds the same mask again. mbaops/reference/dropout.py computes the same.
#pragma once

#include <cmath>

#include "core/types.h"

namespace mbaops {

// Each value of a (pixels, channels) map gets a draw of 16 bits. Four adjacent channels take theirs
// from one random word, lowest bits first, and each pixel starts a new word.
struct Dropout {
  Dropout(double probability, int64_t channels)
      : threshold(static_cast<uint32_t>(std::lround(probability * 65536))),
        scale(probability < 1 ? 1 / (1 - probability) : 0),
        pixel_words(ceil_div(channels, 4)) {}

  MBAOPS_HOST_DEVICE uint64_t word_index(int64_t pixel, int64_t channel) const {
    return pixel * pixel_words + (channel >> 2);
  }

  // The generator is SplitMix64 (Steele, Lea and Flood, 2014). W is uint64_t or a vector of them.
  template <class W>
  MBAOPS_HOST_DEVICE static W word(uint64_t seed, W index) {
    W bits = seed + index * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
  }

  uint32_t threshold;  // a value is dropped if its draw is below this
  double scale;        // of the values that are kept
  int64_t pixel_words;
};

}  // namespace mbaops
