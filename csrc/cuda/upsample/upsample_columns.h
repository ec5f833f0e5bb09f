// The resizing of logits to any size. A thread owns up to four rows of one column of a cell, so
// that four loads give four z.
#pragma once

#include "cuda/upsample/upsample.h"

namespace mbaops::cuda {

constexpr int kColumnThreads = 128;
constexpr int kColumnRows = 4;  // the rows that share one thread's loads

// This is ResizeAxis::blend in 32 bits and without its division. An axis that keeps its size blends
// each position with itself in equal parts, which is exact, even for infinities, and spreads no
// NaN.
template <class A>
struct LerpAxis {
  explicit LerpAxis(const ResizeAxis& axis)
      : in(static_cast<int>(axis.in)),
        out(static_cast<int>(axis.out)),
        ratio(in == out ? 1 : axis.ratio<A>()),
        inverse(ratio > 0 ? 1 / ratio : 0),
        centre(axis.align_corners && in != out ? 0 : 0.5),
        shift(in == out ? 0 : -centre) {}

  __device__ __forceinline__ A source(int position) const {
    return fmax(fma(ratio, position + centre, shift), A(0));
  }

  __device__ __forceinline__ int cell(int position) const {
    return in == out ? position : min(static_cast<int>(source(position)), in - 1);
  }

  __device__ __forceinline__ int high(int cell) const {
    return cell + (in != out && cell + 1 < in);
  }

  __device__ __forceinline__ Lerp<A> lerp(int position, int cell) const {
    const A share = source(position) - cell;
    return {1 - share, share};
  }

  // Returns the first resized position of a cell, or of the next one that has any.
  __device__ __forceinline__ int start(int first_cell) const {
    if (first_cell <= 0 || first_cell >= in) return first_cell <= 0 ? 0 : out;
    int position = min(static_cast<int>((first_cell - shift) * inverse + A(0.5)), out);
    while (position > 0 && cell(position - 1) >= first_cell) --position;
    while (position < out && cell(position) < first_cell) ++position;
    return position;
  }

  int in, out;
  A ratio, inverse, centre, shift;
};

template <class A>
struct Resizing {
  explicit Resizing(const Upsample& p)
      : logits(p.layout, p.batch, p.classes, p.rows.in, p.cols.in),
        pixels(Layout::nchw, p.batch, 1, p.rows.out, p.cols.out),
        rows(p.rows),
        cols(p.cols),
        row_groups(ceil_div(ceil_div(p.rows.out, p.rows.in), kColumnRows)),
        threads(p.batch * p.rows.in * row_groups * p.cols.out) {}

  Map<> logits, pixels;
  LerpAxis<A> rows, cols;
  Divisor row_groups;  // threads for one column of a cell
  int64_t threads;
};

// A thread's rows of one column of a cell. It visits them kColumnRows at a time.
template <class T>
struct Column {
  using A = Acc<T>;

  __device__ __forceinline__ Column(const Resizing<A>& g, const T* logits) {
    int64_t image = min(global_thread(), g.threads - 1);
    const int col = g.pixels.width.peel(image), group = g.row_groups.peel(image);
    top = g.logits.height.peel(image);
    const int left = g.cols.cell(col);
    row = g.rows.start(top) + group * kColumnRows;
    end = global_thread() < g.threads ? g.rows.start(top + 1) : 0;
    across = g.cols.lerp(col, left);
    corner = logits + g.logits.offset(image, 0, top, left);
    right = (g.cols.high(left) - left) * g.logits.col_stride;
    down = (g.rows.high(top) - top) * g.logits.row_stride;
    first_pixel = g.pixels.offset(image, 0, 0, col);
  }

  // Returns one class's values in this column on the cell's upper and lower edge.
  __device__ __forceinline__ Pack<A, 2> edges(const Resizing<A>& g, int label) const {
    const T* at = corner + label * g.logits.channel_stride;
    return {{across.mix(upcast(load(at)), upcast(load(at + right))),
             across.mix(upcast(load(at + down)), upcast(load(at + down + right)))}};
  }

  __device__ __forceinline__ auto row_lerps(const Resizing<A>& g) const {
    return generate<kColumnRows>([&](int r) { return g.rows.lerp(row + r, top); });
  }

  __device__ __forceinline__ int64_t pixel(const Resizing<A>& g, int r) const {
    return first_pixel + (row + r) * g.pixels.row_stride;
  }

  int top, row, end;
  Lerp<A> across;
  const T* corner;
  int64_t right, down, first_pixel;
};

// Returns each pixel's Softmax, whose factor is 0 unless the pixel counts. It also writes `totals`
// as UpsampleCrossEntropy's, unless that is null.
const void* pixel_softmaxes(const Upsample&, const LabelledLogits&, void* totals, Device&);

// The gradient of the class sums. With u[c] = grad[0][c] + (c == label) * grad[1][c], that of z[c]
// is p[c] * (u[c] - dot(p, u)). `dots` has each pixel's dot(p, u).
void class_sums_gradient(const Upsample&, const LabelledLogits&, const void* softmaxes,
                         const void* grad, const void* dots, Device&);

}  // namespace mbaops::cuda
