// to[n, y, x, c] = sum_ij rows[y, i] * cols[x, j] * from[n, i, j, c], where the sparse matrices
// `rows` and `cols` hold the shares of bilinear resizing, or their transposes for its gradient.
// Each tap of a position counts as a position of its own along an axis.
//
// A task owns a row of the result. It sums the source rows into a line that stays in the cache, and
// then that line's pixels. Memory bandwidth on the larger map is the limit.
#include "core/resize.h"

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/gemm/gemm.h"

namespace mbaops::cpu {
namespace {

struct SampleTerm {
  int64_t offset;
  float share;
};
using SampleTerms = std::vector<SampleTerm>;

// Where the taps of the positions along one axis lie in memory.
struct TapSteps {
  int64_t taps, position_step, tap_step;

  int64_t operator()(int64_t index) const {
    return index / taps * position_step + index % taps * tap_step;
  }
};

// Returns the terms that each position of the result sums along one axis.
std::vector<SampleTerms> terms_of(const Resize& p, ResizeAxis axis, TapSteps source) {
  std::vector<SampleTerms> terms(p.transposed ? axis.in * p.taps : axis.out);
  for (int64_t out = 0; out < axis.out; ++out) {
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      const int64_t shifted = out + tap - p.taps / 2;
      if (shifted < 0 || shifted >= axis.out) continue;
      const Blend<float> b = axis.blend<float>(shifted);
      auto add = [&](int64_t in, float share) {
        terms[p.transposed ? in : out].push_back({source(p.transposed ? out : in), share});
      };
      add(b.low * p.taps + tap, 1 - b.share);
      add(b.high * p.taps + tap, b.share);
    }
  }
  return terms;
}

MBAOPS_INLINE void sum_terms(const SampleTerms& terms, const float* from, float* to,
                             int64_t count) {
  const SampleTerm *begin = terms.data(), *end = begin + terms.size();
  constexpr int64_t kVectors = 4;  // They share the reading of a term.
  int64_t c = 0;
  for (; c + kVectors * kFloats <= count; c += kVectors * kFloats) {
    Floats totals[kVectors]{};
    for (const SampleTerm* t = begin; t != end; ++t) {
      MBAOPS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[v] += t->share * load(from + t->offset + c + v * kFloats);
    }
    MBAOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + c + v * kFloats, totals[v]);
  }
  for (; c < count; c += kFloats) {
    Floats total{};
    for (const SampleTerm* t = begin; t != end; ++t) {
      total += t->share * load(from + t->offset + c, count - c);
    }
    store(to + c, total, count - c);
  }
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::resize(const Resize& p, Device& device) {
  using namespace cpu;
  const int64_t channels = p.channels, from_taps = p.transposed ? 1 : p.taps,
                to_taps = p.taps / from_taps;
  const int64_t from_rows = p.transposed ? p.rows.out : p.rows.in;
  const int64_t from_cols = p.transposed ? p.cols.out : p.cols.in;
  const int64_t to_cols = p.transposed ? p.cols.in : p.cols.out;
  const int64_t from_pixel = from_taps * from_taps * channels,
                to_pixel = to_taps * to_taps * channels;
  const auto rows = terms_of(p, p.rows, {from_taps, from_cols * from_pixel, channels});
  const auto cols = terms_of(p, p.cols, {1, channels, 0});
  const TapSteps to_row{to_taps, to_cols * to_pixel, channels};
  // Without taps, a source row is a single run of memory.
  const int64_t line_size = from_cols * from_taps * channels,
                run = from_taps > 1 ? channels : line_size;
  const int64_t height = std::ssize(rows), work = p.batch * p.rows.out * p.cols.out * channels;
  parallel(device, p.batch * height, work, line_size * sizeof(float),
           [&](int64_t begin, int64_t end, void* space) {
             const int64_t count = channels, step = to_taps * channels;
             float* line = static_cast<float*>(space);
             for (int64_t task = begin; task < end; ++task) {
               const float* image = p.from + task / height * from_rows * from_cols * from_pixel;
               const SampleTerms& row = rows[task % height];
               for (int64_t i = 0; i < line_size; i += run) {
                 sum_terms(row, image + i * from_taps, line + i, run);
               }
               float* to = p.to + to_row(task);
               for (const SampleTerms& terms : cols) {
                 sum_terms(terms, line, to, count);
                 to += step;
               }
             }
           });
}
