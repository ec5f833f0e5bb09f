// The argmax and cross-entropy of upsample.h: the choice of kernel, and the kernels for any sizes.
//
// Argmax and loss: a thread owns up to four rows of one column of a cell, so that four loads give
// four z. The loss leaves two numbers for each pixel, from which the gradient recovers its softmax.
// Gradient: a thread owns eight classes of a few cells, one below the other. It sums each cell's
// pixels into the four corners, and takes the left neighbour's share by a shuffle, so each logit's
// gradient has one owner. Arithmetic, above all one exp for each pixel and class, limits the speed.
#include <algorithm>
#include <cfloat>

#include "cuda/common/ptx.h"
#include "cuda/common/reduce.h"
#include "cuda/upsample/upsample.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;                  // that share the loads of one thread
constexpr int kOwnLanes = kWarpSize - 1;  // lane 0 repeats the previous warp's last cell
constexpr int kStripRows = 8;             // of cells, for a thread of the gradient
constexpr int kMaxClassGroups = 4;        // in a block of the gradient

template <class T>
constexpr int kGroupClasses = sizeof(Wide<T>) == 4 ? 8 : 4;

// ResizeAxis::blend in 32 bits and without its division. An axis that keeps its size blends each
// position with itself, half and half: that is exact, also for infinities, and spreads no NaN.
template <class A>
struct Axis {
  explicit Axis(const ResizeAxis& axis)
      : in(static_cast<int>(axis.in)),
        out(static_cast<int>(axis.out)),
        ratio(A(axis.in) / A(axis.out)),
        inverse(1 / ratio),
        shift(in == out ? 0 : -0.5) {}

  __device__ __forceinline__ A source(int position) const {
    return fmax(fma(ratio, position + A(0.5), shift), A(0));
  }

  __device__ __forceinline__ int cell(int position) const {
    return in == out ? position : min(static_cast<int>(source(position)), in - 1);
  }

  __device__ __forceinline__ int high(int cell) const {
    return cell + (in != out && cell + 1 < in);
  }

  __device__ __forceinline__ Shares<A> shares(int position, int cell) const {
    const A share = source(position) - cell;
    return {1 - share, share};
  }

  // The first resized position of a cell, or of the next one that has any.
  __device__ __forceinline__ int start(int first_cell) const {
    if (first_cell <= 0 || first_cell >= in) return first_cell <= 0 ? 0 : out;
    int position = min(static_cast<int>((first_cell - shift) * inverse + A(0.5)), out);
    while (position > 0 && cell(position - 1) >= first_cell) --position;
    while (position < out && cell(position) < first_cell) ++position;
    return position;
  }

  int in, out;
  A ratio, inverse, shift;
};

template <class A>
struct Resizing {
  explicit Resizing(const Upsample& p)
      : logits(p.layout, p.batch, p.classes, p.rows.in, p.cols.in),
        pixels(Layout::nchw, p.batch, 1, p.rows.out, p.cols.out),
        rows(p.rows),
        cols(p.cols),
        row_groups(ceil_div(ceil_div(p.rows.out, p.rows.in), kRows)),
        threads(p.batch * p.rows.in * row_groups * p.cols.out) {}

  Map<> logits, pixels;
  Axis<A> rows, cols;
  Divisor row_groups;  // threads for one column of a cell
  int64_t threads;
};

// A thread's rows of one column of a cell. It visits them kRows at a time.
template <class T>
struct Column {
  using A = Wide<T>;

  __device__ __forceinline__ Column(const Resizing<A>& g, const T* logits) {
    int64_t image = min(global_thread(), g.threads - 1);
    const int col = g.pixels.width.peel(image), group = g.row_groups.peel(image);
    top = g.logits.height.peel(image);
    const int left = g.cols.cell(col);
    row = g.rows.start(top) + group * kRows;
    end = global_thread() < g.threads ? g.rows.start(top + 1) : 0;
    across = g.cols.shares(col, left);
    corner = logits + g.logits.offset(image, 0, top, left);
    right = (g.cols.high(left) - left) * g.logits.col_stride;
    down = (g.rows.high(top) - top) * g.logits.row_stride;
    first_pixel = g.pixels.offset(image, 0, 0, col);
  }

  // One class's values in this column on the cell's upper and lower edge.
  __device__ __forceinline__ Pack<A, 2> edges(const Resizing<A>& g, int label) const {
    const T* at = corner + label * g.logits.channel_stride;
    return {{across.mix(widen(load(at)), widen(load(at + right))),
             across.mix(widen(load(at + down)), widen(load(at + down + right)))}};
  }

  __device__ __forceinline__ int64_t pixel(const Resizing<A>& g, int r) const {
    return first_pixel + (row + r) * g.pixels.row_stride;
  }

  int top, row, end;
  Shares<A> across;
  const T* corner;
  int64_t right, down, first_pixel;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    upsample_argmax_kernel(const Resizing<Wide<T>> g, const T* logits, int64_t* out) {
  using A = Wide<T>;
#pragma unroll 1
  for (Column<T> column(g, logits); column.row < column.end; column.row += kRows * g.row_groups) {
    Shares<A> down[kRows];
    A best[kRows];
    int winner[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      down[r] = g.rows.shares(column.row + r, column.top);
      best[r] = -INFINITY;
    }
#pragma unroll 4
    for (int label = 0; label < g.logits.channels; ++label) {
      const Pack<A, 2> edges = column.edges(g, label);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const A z = down[r].mix(edges[0], edges[1]);
        if (!(z <= best[r]) && best[r] == best[r]) best[r] = z, winner[r] = label;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      store(out + column.pixel(g, r), int64_t{winner[r]}, column.row + r < column.end);
    }
  }
}

// A pixel's weighted softmax is exp(z - largest) * factor.
template <class A>
struct alignas(2 * sizeof(A)) PixelSoftmax {
  A largest, factor;
};

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    upsample_loss_kernel(const Resizing<Wide<T>> g, const T* logits, const Labels<Wide<T>> labels,
                         PixelSoftmax<Wide<T>>* softmaxes, Wide<T>* block_totals) {
  using A = Wide<T>;
  constexpr int kClassesAtOnce = sizeof(A) == 4 ? 4 : 1;  // between rescalings of the sum of exps
  A totals[kTotals] = {};
#pragma unroll 1
  for (Column<T> column(g, logits); column.row < column.end; column.row += kRows * g.row_groups) {
    Shares<A> down[kRows];
    A largest[kRows], sum[kRows] = {};
    int64_t label[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      down[r] = g.rows.shares(column.row + r, column.top);
      largest[r] = sizeof(A) == 4 ? -FLT_MAX : -DBL_MAX;  // finite, so that -inf less it is no NaN
      label[r] = load(labels.target + column.pixel(g, r), column.row + r < column.end);
    }
#pragma unroll 1
    for (int first = 0; first < labels.classes; first += kClassesAtOnce) {
      Pack<A, 2> edges[kClassesAtOnce];
#pragma unroll
      for (int k = 0; k < kClassesAtOnce; ++k) {
        edges[k] = column.edges(g, min(first + k, labels.classes - 1));
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        A z[kClassesAtOnce], top = largest[r];
#pragma unroll
        for (int k = 0; k < kClassesAtOnce; ++k) {
          z[k] = first + k < labels.classes ? down[r].mix(edges[k][0], edges[k][1]) : -INFINITY;
          top = fmax(top, z[k]);
        }
        sum[r] *= fast_exp(largest[r] - top);
#pragma unroll
        for (int k = 0; k < kClassesAtOnce; ++k) sum[r] += fast_exp(z[k] - top);
        largest[r] = top;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool exists = column.row + r < column.end, counts = exists && labels.counts(label[r]);
      const A weight = labels.weight(label[r], counts);
      const Pack<A, 2> edges = column.edges(g, counts ? label[r] : 0);
      const A loss = largest[r] - down[r].mix(edges[0], edges[1]) + log(sum[r]);
      totals[0] += counts ? weight * loss : 0;
      totals[1] += weight;
      totals[2] += exists && !counts && label[r] != labels.ignore_index;
      if (softmaxes) {
        store(softmaxes + column.pixel(g, r),
              PixelSoftmax<A>{largest[r], counts ? weight / sum[r] : 0}, exists);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kTotals; ++k) {
    store(block_totals + k * int64_t{gridDim.x} + blockIdx.x,
          block_sum(totals[k], shared_memory<A>()), threadIdx.x == 0);
  }
}

template <class A>
__global__ void __launch_bounds__(1024)
    upsample_totals_kernel(const A* block_totals, int64_t blocks, A* out) {
  double totals[kTotals] = {};
#pragma unroll 2
  for (int64_t block = threadIdx.x; block < blocks; block += blockDim.x) {
#pragma unroll
    for (int k = 0; k < kTotals; ++k) totals[k] += load(block_totals + k * blocks + block);
  }
#pragma unroll
  for (int k = 0; k < kTotals; ++k) totals[k] = block_sum(totals[k], shared_memory<double>());
  if (threadIdx.x != 0) return;
  const double loss = totals[1] == 0 ? 0 : totals[0] / totals[1];
  store(out, static_cast<A>(totals[2] > 0 ? NAN : loss));
  store(out + 1, static_cast<A>(totals[1] == 0 ? 0 : 1 / totals[1]));
  store(out + 2, static_cast<A>(totals[2]));
}

struct Strips {
  Divisor class_blocks, count;  // blocks across the classes; strips down an image
  int rows;
  int64_t threads;  // one for each cell of a strip's first row
};

// threadIdx.y picks the group of classes, so that a block's warps share the labels in the cache.
template <class T>
__global__ void __launch_bounds__(kWarpSize* kMaxClassGroups, sizeof(T) == 8 ? 2 : 3)
    upsample_gradient_kernel(const Resizing<Wide<T>> g, const Strips strips, const T* logits,
                             const Labels<Wide<T>> labels, const PixelSoftmax<Wide<T>>* softmaxes,
                             Wide<T>* grad_sum) {
  using A = Wide<T>;
  constexpr int C = kGroupClasses<T>;
  int warp = blockIdx.x;
  const int first_class = (strips.class_blocks.peel(warp) * blockDim.y + threadIdx.y) * C;
  const int classes = labels.classes - first_class;
  if (classes <= 0) return;
  const int64_t thread = int64_t{warp} * kOwnLanes + threadIdx.x - 1;
  const bool exists = thread >= 0 && thread < strips.threads;
  int64_t image = exists ? thread : 0;
  const int left = g.logits.width.peel(image), first_row = strips.count.peel(image) * strips.rows;
  const int begin = g.cols.start(left), end = exists ? g.cols.start(left + 1) : 0;
  const bool has_right = g.cols.high(left) != left;
  const int64_t origin = g.logits.offset(image, first_class, 0, left);
  const int64_t right = has_right ? g.logits.col_stride : 0;

  A carried[2][C] = {};  // what the cell above gave to this row's left and right logit
#pragma unroll 1
  for (int top = first_row - 1; top < first_row + strips.rows; ++top) {
    const bool has_cell = exists && within(top, g.logits.height);
    const int bottom = g.rows.high(top);
    Pack<A, C> corners[2][2];
    A sums[2][2][C];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int i = corner / 2, j = corner % 2;
      const T* at = logits + origin + (i ? bottom : top) * g.logits.row_stride + j * right;
      corners[i][j] = widen(gather<C>(at, g.logits.channel_stride, has_cell ? classes : 0));
#pragma unroll
      for (int c = 0; c < C; ++c) sums[i][j][c] = i ? 0 : carried[j][c];
    }
    const int row_begin = g.rows.start(top), row_end = has_cell ? g.rows.start(top + 1) : 0;

#pragma unroll 1
    for (int col = begin; col < end && has_cell; ++col) {
      const Shares<A> across = g.cols.shares(col, left);
      A edges[2][C], column_sums[2][C] = {};
#pragma unroll
      for (int c = 0; c < C; ++c) {
        edges[0][c] = pinned(across.mix(corners[0][0][c], corners[0][1][c]));
        edges[1][c] = pinned(across.mix(corners[1][0][c], corners[1][1][c]));
      }
      int64_t pixel = g.pixels.offset(image, 0, row_begin, col);
#pragma unroll 1
      for (int row = row_begin; row < row_end; ++row, pixel += g.pixels.row_stride) {
        const int label = static_cast<int>(load(labels.target + pixel));
        const PixelSoftmax<A> softmax = load(softmaxes + pixel);
        if (softmax.factor == 0) continue;  // the label is ignored, or has no weight
        const A weight = labels.weight(label);
        const Shares<A> down = g.rows.shares(row, top);
        const int own = label - first_class;
#pragma unroll
        for (int c = 0; c < C; ++c) {
          A grad = fast_exp(down.mix(edges[0][c], edges[1][c]) - softmax.largest) * softmax.factor;
          if (c == own) grad -= weight;
          column_sums[0][c] += down.low * grad;
          column_sums[1][c] += down.high * grad;
        }
      }
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
#pragma unroll
        for (int c = 0; c < C; ++c) {
          sums[corner / 2][corner % 2][c] +=
              (corner % 2 ? across.high : across.low) * column_sums[corner / 2][c];
        }
      }
    }

    // A cell on the map's edge, or of an axis that keeps its size, has coinciding corners.
    Pack<A, C> result;
#pragma unroll
    for (int c = 0; c < C; ++c) {
      A row_sums[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        row_sums[j] = sums[0][j][c] + (bottom == top ? sums[1][j][c] : 0);
        carried[j][c] = bottom == top ? 0 : sums[1][j][c];
      }
      result[c] = row_sums[0] + (has_right ? 0 : row_sums[1]) +
                  __shfl_up_sync(kWholeWarp, has_right ? row_sums[1] : 0, 1);
    }
    const bool owns = has_cell && top >= first_row && threadIdx.x > 0;
    const int64_t offset = origin + top * g.logits.row_stride;
    if (!g.logits.interleaved) {
      scatter(grad_sum + offset, g.logits.channel_stride, owns ? classes : 0, result);
      continue;
    }
    // Adjacent lanes must write adjacent classes.
    A* turned = shared_memory<A>() + threadIdx.y * kWarpSize * (C + 1);
#pragma unroll
    for (int c = 0; c < C; ++c) store_shared(turned + threadIdx.x * (C + 1) + c, result[c]);
    __syncwarp();
#pragma unroll 1
    for (int item = threadIdx.x; item < kWarpSize * C; item += kWarpSize) {
      const int lane = item / C, c = item % C;
      const int64_t target = __shfl_sync(kWholeWarp, owns ? offset : -1, lane);
      store(grad_sum + target + c, load_shared(turned + lane * (C + 1) + c),
            target >= 0 && c < classes);
    }
    __syncwarp();
  }
}

template <class T>
BlockTotals<Wide<T>> loss_in_columns(const Upsample& p, const UpsampleCrossEntropy& data,
                                     Device& device) {
  using A = Wide<T>;
  const Resizing<A> g(p);
  const T* logits = static_cast<const T*>(data.logits);
  const Labels<A> labels(p, data);
  const BlockTotals<A> totals(ceil_div(g.threads, kThreads), device);
  auto* softmaxes = data.grad_sum ? device.scratch_array<PixelSoftmax<A>>(g.pixels.size) : nullptr;
  launch(upsample_loss_kernel<T>, {totals.blocks, kThreads, kWarpSize * sizeof(A)}, device.stream(),
         g, logits, labels, softmaxes, totals.sums);
  if (!data.grad_sum) return totals;

  // Each strip repeats the row of cells above it, so strips are short only to fill the GPU.
  const int64_t groups = ceil_div(p.classes, kGroupClasses<T>);
  const int64_t warp_rows = groups * p.batch * p.rows.in * p.cols.in / kOwnLanes;
  const int block_groups = even_piece(groups, kMaxClassGroups);
  Strips strips;
  strips.rows = even_piece(
      p.rows.in, std::min<int64_t>(kStripRows, warp_rows / (10 * gpu::multiprocessors())));
  strips.count = Divisor(ceil_div(p.rows.in, strips.rows));
  strips.class_blocks = Divisor(ceil_div(groups, block_groups));
  strips.threads = p.batch * strips.count * p.cols.in;
  const Grid grid{ceil_div(strips.threads, kOwnLanes) * strips.class_blocks,
                  dim3(kWarpSize, block_groups),
                  block_groups * kWarpSize * (kGroupClasses<T> + 1) * int{sizeof(A)}};
  launch(upsample_gradient_kernel<T>, grid, device.stream(), g, strips, logits, labels, softmaxes,
         static_cast<A*>(data.grad_sum));
  return totals;
}

template <class A>
void add_up(const BlockTotals<A>& totals, void* out, Device& device) {
  const unsigned summers = power_of_two(totals.blocks / 2, kWarpSize, 1024);
  launch(upsample_totals_kernel<A>, {1, summers, kWarpSize * sizeof(double)}, device.stream(),
         totals.sums, totals.blocks, static_cast<A*>(out));
}

}  // namespace
}  // namespace mbaops::cuda

namespace mbaops {

void upsample_cross_entropy(const Upsample& problem, const UpsampleCrossEntropy& data,
                            Device& device) {
  if (const auto totals = cuda::loss_in_patches(problem, data, device)) {
    return cuda::add_up(*totals, data.totals, device);
  }
  cuda::visit_dtype(problem.dtype, [&]<class T>(T) {
    cuda::add_up(cuda::loss_in_columns<T>(problem, data, device), data.totals, device);
  });
}

void upsample_argmax(const Upsample& problem, const void* logits, int64_t* out, Device& device) {
  if (cuda::argmax_in_patches(problem, logits, out, device)) return;
  cuda::visit_dtype(problem.dtype, [&]<class T>(T) {
    const cuda::Resizing<cuda::Wide<T>> g(problem);
    cuda::launch(cuda::upsample_argmax_kernel<T>,
                 {ceil_div(g.threads, cuda::kThreads), cuda::kThreads}, device.stream(), g,
                 static_cast<const T*>(logits), out);
  });
}

}  // namespace mbaops
