// The argmax and cross-entropy of upsample.h: the choice of kernel, and the kernels for any sizes.
//
// The argmax and the loss work in the columns of upsample_columns.h. The loss saves each pixel's
// Softmax for the gradient. For the gradient, a thread owns eight classes of a few cells, one below
// the other. It sums each cell's pixels into the four corners, and gets the left neighbour's part
// by a shuffle, so each logit's gradient has one writer. Arithmetic limits the speed, above all one
// exp for each pixel and class.
#include <algorithm>

#include "cuda/upsample/upsample_columns.h"

namespace mbaops::cuda {
namespace {

constexpr int kOwnLanes = kWarpSize - 1;  // lane 0 repeats the previous warp's last cell
constexpr int kStripRows = 8;             // the most cells for a thread of the gradient
constexpr int kMaxClassGroups = 4;        // in a block of the gradient

template <class T>
constexpr int kGroupClasses = sizeof(Acc<T>) == 4 ? 8 : 4;

template <class T>
__global__ void __launch_bounds__(kColumnThreads, 4)
    upsample_argmax_kernel(const Resizing<Acc<T>> g, const T* logits, int64_t* out) {
  using A = Acc<T>;
#pragma unroll 1
  for (Column<T> column(g, logits); column.row < column.end;
       column.row += kColumnRows * g.row_groups) {
    const auto down = column.row_lerps(g);
    Argmax<A> winners[kColumnRows];
#pragma unroll 4
    for (int label = 0; label < g.logits.channels; ++label) {
      const Pack<A, 2> edges = column.edges(g, label);
#pragma unroll
      for (int r = 0; r < kColumnRows; ++r)
        winners[r].offer(down[r].mix(edges[0], edges[1]), label);
    }
#pragma unroll
    for (int r = 0; r < kColumnRows; ++r) {
      store(out + column.pixel(g, r), int64_t{winners[r].label}, column.row + r < column.end);
    }
  }
}

// The kernels are compiled for three forms: the plain loss, the loss that has_options(), and for
// the gradient alone the class sums.
struct Plain {};

template <class A>
struct ClassSums {
  const A *grad, *dots;  // as class_sums_gradient takes them
};

template <class A>
struct Options {
  Options(const Upsample& p, const UpsampleCrossEntropy& data)
      : kept(1 - data.smoothing),
        spread(data.smoothing / p.classes),
        factors(static_cast<const A*>(data.pixel_factors)),
        losses(data.reduction == Reduction::none ? static_cast<A*>(data.loss) : nullptr) {}

  __device__ __forceinline__ A factor(int64_t pixel, bool active = true) const {
    return factors ? load(factors + pixel, active) : 1;
  }

  A kept, spread;  // q[c] = weight[c] * ((c == label) * kept + spread)
  const A* factors;
  A* losses;
};

template <class Form>
constexpr bool kPlain = std::is_same_v<Form, Plain>;
template <class T, class Form>
constexpr int kLossBlocks = sizeof(T) == 8 ? 2 : 4 + kPlain<Form>;  // on a multiprocessor

// The factor of each of `softmaxes` includes the sum of q, and the pixel's own factor.
template <class T, class Form>
__global__ void __launch_bounds__(kColumnThreads, kLossBlocks<T, Form>)
    upsample_loss_kernel(const Resizing<Acc<T>> g, const T* logits, const Labels<Acc<T>> labels,
                         const Form form, Softmax<Acc<T>>* softmaxes, Acc<T>* block_totals) {
  using A = Acc<T>;
  constexpr int kClassesAtOnce = sizeof(A) == 4 ? 4 : 1;  // between rescalings of the sum of exps
  Pack<A, kLossSums> totals{};
#pragma unroll 1
  for (Column<T> column(g, logits); column.row < column.end;
       column.row += kColumnRows * g.row_groups) {
    const auto down = column.row_lerps(g);
    const auto label = generate<kColumnRows>([&](int r) {
      return load(labels.target + column.pixel(g, r), column.row + r < column.end);
    });
    LogSumExp<A> exps[kColumnRows];
    // The part of q that smoothing spreads: its sum, and that of its products with the edges.
    A spread_sum = 0;
    Pack<A, 2> spread_edges{};
#pragma unroll 1
    for (int first = 0; first < labels.classes; first += kClassesAtOnce) {
      const auto edges = generate<kClassesAtOnce>(
          [&](int k) { return column.edges(g, min(first + k, labels.classes - 1)); });
#pragma unroll
      for (int r = 0; r < kColumnRows; ++r) {
        exps[r].add(generate<kClassesAtOnce>([&](int k) {
          return first + k < labels.classes ? down[r].mix(edges[k][0], edges[k][1]) : -INFINITY;
        }));
      }
      if constexpr (!kPlain<Form>) {
#pragma unroll
        for (int k = 0; k < kClassesAtOnce; ++k) {
          if (form.spread == 0) break;
          const A spread = form.spread * labels.weight(first + k, first + k < labels.classes);
          spread_sum += spread;
          if (first + k < labels.classes) spread_edges += edges[k] * spread;
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kColumnRows; ++r) {
      const bool exists = column.row + r < column.end, counts = exists && labels.counts(label[r]);
      const A weight = labels.weight(label[r], counts);
      const Pack<A, 2> edges = column.edges(g, counts ? label[r] : 0);
      const bool stray = exists && !counts && label[r] != labels.ignore_index;
      const A log_sum = log(exps[r].sum);
      A loss = weight * (exps[r].largest - down[r].mix(edges[0], edges[1]) + log_sum);
      A mass = weight;
      if constexpr (!kPlain<Form>) {
        const A factor = form.factor(column.pixel(g, r), exists);
        const A others =
            fma(spread_sum, exps[r].largest, -down[r].mix(spread_edges[0], spread_edges[1]));
        loss = form.factors ? 0 : form.kept * loss + (spread_sum * log_sum + others);
        mass = factor * (form.kept * weight + spread_sum);
        if (form.losses) {
          store(form.losses + column.pixel(g, r), counts ? loss : stray ? A(NAN) : 0, exists);
        }
      }
      totals[0] += counts ? loss : 0;
      totals[1] += weight;
      totals[2] += stray;
      if (softmaxes) {
        store(softmaxes + column.pixel(g, r),
              Softmax<A>{exps[r].largest, counts ? mass / exps[r].sum : 0}, exists);
      }
    }
  }
  store_block_totals(totals, shared_memory<A>(), block_totals);
}

template <class A>
__global__ void __launch_bounds__(1024)
    upsample_totals_kernel(const A* block_totals, int64_t blocks, Reduction reduction, A* loss,
                           A* out) {
  Pack<double, kLossSums> totals{};
#pragma unroll 2
  for (int64_t block = threadIdx.x; block < blocks; block += blockDim.x) {
    totals += gather<kLossSums>(block_totals + block, blocks, kLossSums);
  }
#pragma unroll
  for (int k = 0; k < kLossSums; ++k) totals[k] = block_sum(totals[k], shared_memory<double>());
  if (threadIdx.x != 0) return;
  const double factor = loss_factor(reduction, totals[1], totals[2]);
  store(loss, static_cast<A>(totals[0] * factor), reduction != Reduction::none);
  store(out, static_cast<A>(factor));
  store(out + 1, static_cast<A>(totals[2]));
}

struct GradientPlan {
  Split class_groups, rows;  // into blocks; into the strips of one thread
  int64_t threads;           // one for each cell of a strip's first row
};

// threadIdx.y picks the group of classes, so that a block's warps share the labels in the cache.
template <class T, class Form>
__global__ void __launch_bounds__(kWarpSize* kMaxClassGroups,
                                  sizeof(T) == 8 || !kPlain<Form> ? 2 : 3)
    upsample_gradient_kernel(const Resizing<Acc<T>> g, const GradientPlan plan, const T* logits,
                             const Labels<Acc<T>> labels, const Form form,
                             const Softmax<Acc<T>>* softmaxes, Acc<T>* grad_sum) {
  using A = Acc<T>;
  constexpr int C = kGroupClasses<T>;
  constexpr bool kOptions = std::is_same_v<Form, Options<A>>,
                 kSums = std::is_same_v<Form, ClassSums<A>>;
  int warp = blockIdx.x;
  const int first_class = (plan.class_groups.peel_start(warp) + threadIdx.y) * C;
  const int classes = labels.classes - first_class;
  if (classes <= 0) return;
  const int64_t thread = int64_t{warp} * kOwnLanes + threadIdx.x - 1;
  const bool exists = thread >= 0 && thread < plan.threads;
  int64_t image = exists ? thread : 0;
  const int left = g.logits.width.peel(image), first_row = plan.rows.peel_start(image);
  const int begin = g.cols.start(left), end = exists ? g.cols.start(left + 1) : 0;
  const bool has_right = g.cols.high(left) != left;
  const int64_t origin = g.logits.offset(image, first_class, 0, left);
  const int64_t right = has_right ? g.logits.col_stride : 0;
  Pack<A, C> class_grads{};
  if constexpr (kSums) class_grads = gather<C>(form.grad + first_class, 1, classes);

  Pack<A, C> carried[2] = {};  // what the cell above gave to this row's left and right logit
#pragma unroll 1
  for (int top = first_row - 1; top < first_row + plan.rows.size; ++top) {
    const bool has_cell = exists && within(top, g.logits.height);
    const int bottom = g.rows.high(top);
    Pack<A, C> corners[2][2], sums[2][2] = {{carried[0], carried[1]}};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int i = corner / 2, j = corner % 2;
      const T* at = logits + origin + (i ? bottom : top) * g.logits.row_stride + j * right;
      corners[i][j] = upcast(gather<C>(at, g.logits.channel_stride, has_cell ? classes : 0));
    }
    const int row_begin = g.rows.start(top), row_end = has_cell ? g.rows.start(top + 1) : 0;
    Pack<A, 2> factor_sums[2] = {};  // the pixels' factors, summed into the left and right corners

#pragma unroll 1
    for (int col = begin; col < end && has_cell; ++col) {
      const Lerp<A> across = g.cols.lerp(col, left);
      Pack<A, C> edges[2], column_sums[2] = {};
      Pack<A, 2> column_factors{};
#pragma unroll
      for (int c = 0; c < C; ++c) {
        edges[0][c] = pinned(across.mix(corners[0][0][c], corners[0][1][c]));
        edges[1][c] = pinned(across.mix(corners[1][0][c], corners[1][1][c]));
      }
      int64_t pixel = g.pixels.offset(image, 0, row_begin, col);
#pragma unroll 1
      for (int row = row_begin; row < row_end; ++row, pixel += g.pixels.row_stride) {
        const int label = static_cast<int>(load(labels.target + pixel));
        const Softmax<A> softmax = load(softmaxes + pixel);
        if (softmax.factor == 0) continue;  // the label is ignored, or has no weight
        A on_label = labels.weight(label), dot = 0;
        const Lerp<A> down = g.rows.lerp(row, top);
        if constexpr (kOptions) {
          const A factor = form.factor(pixel);
          on_label *= form.kept * factor;
          column_factors += Pack<A, 2>{{down.low, down.high}} * factor;
        } else if constexpr (kSums) {
          on_label = load(form.grad + labels.classes + label), dot = load(form.dots + pixel);
        }
        const auto grad = generate<C>([&](int c) {
          const A probability = softmax(down.mix(edges[0][c], edges[1][c]));
          const bool own = c == label - first_class;
          const A of_loss = own ? probability - on_label : probability;
          return kSums ? probability * (class_grads[c] + (own ? on_label : 0) - dot) : of_loss;
        });
        column_sums[0] += grad * down.low, column_sums[1] += grad * down.high;
      }
      sums[0][0] += column_sums[0] * across.low, sums[0][1] += column_sums[0] * across.high;
      sums[1][0] += column_sums[1] * across.low, sums[1][1] += column_sums[1] * across.high;
      factor_sums[0] += column_factors * across.low, factor_sums[1] += column_factors * across.high;
    }
    // What smoothing spreads is the same at each pixel but for its factor, so it comes off at once.
    if constexpr (kOptions) {
#pragma unroll
      for (int c = 0; c < C; ++c) {
        const A spread = form.spread * labels.weight(first_class + c, c < classes);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          sums[corner / 2][corner % 2][c] -= spread * factor_sums[corner % 2][corner / 2];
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
    if (!g.logits.nhwc) {
      scatter(grad_sum + offset, g.logits.channel_stride, owns ? classes : 0, result);
      continue;
    }
    // In NHWC, adjacent lanes must write adjacent classes, so the warp transposes its results.
    A* transposed = shared_memory<A>() + threadIdx.y * kWarpSize * (C + 1);
#pragma unroll
    for (int c = 0; c < C; ++c) store_shared(transposed + threadIdx.x * (C + 1) + c, result[c]);
    __syncwarp();
#pragma unroll 1
    for (int item = threadIdx.x; item < kWarpSize * C; item += kWarpSize) {
      const int lane = item / C, c = item % C;
      const int64_t target = __shfl_sync(kWholeWarp, owns ? offset : -1, lane);
      store(grad_sum + target + c, load_shared(transposed + lane * (C + 1) + c),
            target >= 0 && c < classes);
    }
    __syncwarp();
  }
}

// Returns the pixels' softmaxes if they are `wanted`. Without `totals`, nothing is added up.
template <class T, class Form>
const void* loss_in_columns(const Upsample& p, const UpsampleCrossEntropy& data, const Form& form,
                            bool wanted, Device& device) {
  using A = Acc<T>;
  const Resizing<A> g(p);
  const int64_t blocks = ceil_div(g.threads, kColumnThreads);
  A* totals = device.scratch_array<A>(kLossSums * blocks);
  auto* softmaxes = wanted ? device.scratch_array<Softmax<A>>(g.pixels.size) : nullptr;
  launch(upsample_loss_kernel<T, Form>, {blocks, kColumnThreads, kWarpSize * sizeof(A)},
         device.stream(), g, data.logits, Labels<A>(p, data), form, softmaxes, totals);
  if (data.totals) finish_loss(totals, blocks, data, device);
  return softmaxes;
}

template <class T, class Form>
void gradient_in_strips(const Upsample& p, const LabelledLogits& data, const Form& form,
                        const void* softmaxes, Device& device) {
  using A = Acc<T>;
  // Each strip recomputes the row of cells above it, so strips are shortened only to fill the GPU.
  const int64_t groups = ceil_div(p.classes, kGroupClasses<T>);
  const int64_t warp_rows = groups * p.batch * p.rows.in * p.cols.in / kOwnLanes;
  const int64_t rows = std::min<int64_t>(kStripRows, warp_rows / (10 * gpu::multiprocessors()));
  GradientPlan plan{Split::even(groups, kMaxClassGroups), Split::even(p.rows.in, rows)};
  plan.threads = p.batch * plan.rows.count * p.cols.in;
  const int warps = plan.class_groups.size;
  const Grid grid{ceil_div(plan.threads, kOwnLanes) * plan.class_groups.count,
                  dim3(kWarpSize, warps),
                  warps * kWarpSize * (kGroupClasses<T> + 1) * int{sizeof(A)}};
  launch(upsample_gradient_kernel<T, Form>, grid, device.stream(), Resizing<A>(p), plan,
         data.logits, Labels<A>(p, data), form, softmaxes, data.grad_sum);
}

}  // namespace

template <class A>
void finish_loss(const A* block_totals, int64_t blocks, const UpsampleCrossEntropy& data,
                 Device& device) {
  const Grid grid{1, power_of_two(blocks / 2, kWarpSize, 1024), kWarpSize * sizeof(double)};
  launch(upsample_totals_kernel<A>, grid, device.stream(), block_totals, blocks, data.reduction,
         data.loss, data.totals);
}
template void finish_loss(const float*, int64_t, const UpsampleCrossEntropy&, Device&);

const void* pixel_softmaxes(const Upsample& p, const LabelledLogits& data, void* totals,
                            Device& device) {
  const UpsampleCrossEntropy loss{data, Reduction::none, 0, nullptr, nullptr, totals};
  const void* softmaxes = nullptr;
  visit_dtype(p.dtype,
              [&]<class T>(T) { softmaxes = loss_in_columns<T>(p, loss, Plain{}, true, device); });
  return softmaxes;
}

void class_sums_gradient(const Upsample& p, const LabelledLogits& data, const void* softmaxes,
                         const void* grad, const void* dots, Device& device) {
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const ClassSums<A> form{static_cast<const A*>(grad), static_cast<const A*>(dots)};
    gradient_in_strips<T>(p, data, form, softmaxes, device);
  });
}

}  // namespace mbaops::cuda

void mbaops::upsample_cross_entropy(const Upsample& p, const UpsampleCrossEntropy& data,
                                    Device& device) {
  using namespace cuda;
  if (loss_in_patches(p, data, device)) return;
  visit_dtype(p.dtype, [&]<class T>(T) {
    auto run = [&](const auto& form) {
      const void* softmaxes = loss_in_columns<T>(p, data, form, data.grad_sum, device);
      if (data.grad_sum) gradient_in_strips<T>(p, data, form, softmaxes, device);
    };
    has_options(data) ? run(Options<Acc<T>>(p, data)) : run(Plain{});
  });
}

void mbaops::upsample_argmax(const Upsample& p, const void* logits, int64_t* out, Device& device) {
  using namespace cuda;
  if (argmax_in_patches(p, logits, out, device)) return;
  visit_dtype(p.dtype, [&]<class T>(T) {
    const Resizing<Acc<T>> g(p);
    launch(upsample_argmax_kernel<T>, Grid::covering(g.threads, kColumnThreads), device.stream(), g,
           logits, out);
  });
}
