// A sum over a whole map, such as a weight's gradient, is split into slices with private sums. No
// slice depends on which thread takes it, so results repeat bit for bit.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace mbaops::cpu {

// Adds `slices` consecutive arrays of `size` values into the first. They are added in pairs, so the
// rounding error grows only with the logarithm of their number.
template <class A>
void add_slices(Device& device, A* sums, int64_t slices, int64_t size) {
  constexpr int L = kLanes<A>;
  parallel(device, ceil_div(size, L), (slices - 1) * size, [=](int64_t begin, int64_t end) {
    for (int64_t step = 1; step < slices; step *= 2) {
      for (int64_t slice = 0; slice + step < slices; slice += 2 * step) {
        A *to = sums + slice * size, *from = to + step * size;
        for (int64_t i = begin * L; i < end * L; i += L) {
          store(to + i, load(to + i, size - i) + load(from + i, size - i), size - i);
        }
      }
    }
  });
}

}  // namespace mbaops::cpu
