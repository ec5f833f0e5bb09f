// to[n, y, x, c] = sum_ij rows[y, i] * cols[x, j] * from[n, i, j, c], where the sparse matrices
// `rows` and `cols` hold the shares of bilinear resizing, or their transposes for its gradient.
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

// Returns the terms that each position of the result sums along one axis, whose sources lie `step`
// apart.
std::vector<SampleTerms> terms_of(const Resize& p, ResizeAxis axis, int64_t step) {
  std::vector<SampleTerms> terms(p.transposed ? axis.in : axis.out);
  for (int64_t out = 0; out < axis.out; ++out) {
    const Blend<float> b = axis.blend<float>(out);
    auto add = [&](int64_t in, float share) {
      terms[p.transposed ? in : out].push_back({(p.transposed ? out : in) * step, share});
    };
    add(b.low, 1 - b.share);
    add(b.high, b.share);
  }
  return terms;
}

MBAOPS_INLINE void sum_terms(const SampleTerms& terms, const float* from, float* to,
                             int64_t count) {
  const SampleTerm *begin = terms.data(), *end = begin + terms.size();
  for (int64_t c = 0; c < count; c += kFloats) {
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
  const int64_t from_rows = p.transposed ? p.rows.out : p.rows.in;
  const int64_t line_size = (p.transposed ? p.cols.out : p.cols.in) * p.channels;
  const auto rows = terms_of(p, p.rows, line_size), cols = terms_of(p, p.cols, p.channels);
  const int64_t height = std::ssize(rows), work = p.batch * p.rows.out * p.cols.out * p.channels;
  parallel(device, p.batch * height, work, line_size * sizeof(float),
           [&](int64_t begin, int64_t end, void* space) {
             const int64_t channels = p.channels;
             float* line = static_cast<float*>(space);
             float* to = p.to + begin * std::ssize(cols) * channels;
             for (int64_t task = begin; task < end; ++task) {
               const float* image = p.from + task / height * from_rows * line_size;
               sum_terms(rows[task % height], image, line, line_size);
               for (const SampleTerms& terms : cols) {
                 sum_terms(terms, line, to, channels);
                 to += channels;
               }
             }
           });
}
