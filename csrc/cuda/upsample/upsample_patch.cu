// The argmax and cross-entropy of upsample.h where the logits grow by about 2, 4 or 8 times.
// They leave aligned corners, smoothing and each pixel's own loss to upsample.cu, since a patch
// already fills a thread's registers.
//
// A block keeps a tile of logits, with all their classes, in shared memory. A thread owns a patch
// of P x P resized pixels within one cell, so that four 128-bit loads give 4 * P * P values of z.
// The loss walks the classes twice. The first walk finds each pixel's softmax, which stays in
// registers. The second finds the gradient at the cell's corners, and one thread for each logit
// then adds up the four cells around it; tiles overlap by one cell for that. Labels move once, in
// whole rows. Instruction issue limits the speed.
#include <algorithm>
#include <optional>

#include "cuda/common/tunable.h"
#include "cuda/upsample/upsample_patch.h"

namespace mbaops::cuda {
namespace {

constexpr int kMaxThreads = 256;
Tunable block_threads("upsample_cross_entropy.patch_threads", {kMaxThreads, 128});

template <int P>
__global__ void __launch_bounds__(kMaxThreads, 2)
    upsample_patch_argmax_kernel(const PatchTiling t, const void* logits, int64_t* out) {
  const Patch<P> patch(t, blockIdx.x, threadIdx.x);
  patch.fetch(t, logits);
  __syncthreads();
  Argmax<float> winners[P * P];
  patch.for_each_class(t, [&](int first, const auto& corners, auto count) {
#pragma unroll
    for (int c = 0; c < count(); ++c) {
#pragma unroll
      for (int p = 0; p < P * P; ++p)
        winners[p].offer(patch.z(corners, c, p / P, p % P), first + c);
    }
  });

  Label* slots = after_tile<Label>(t);
#pragma unroll
  for (int p = 0; p < P * P; ++p) {
    store_shared(slots + patch.slot(t, p / P, p % P), Label(winners[p].label),
                 patch.has(p / P, p % P));
  }
  __syncthreads();
#pragma unroll 4
  for (int step = 0; step < P * P; ++step) {
    const int slot = step * blockDim.x + threadIdx.x;
    const int64_t pixel = patch.pixel(t, slot);
    store(out + max(pixel, int64_t{0}), int64_t{load_shared(slots + slot, pixel >= 0)}, pixel >= 0);
  }
}

// What the gradient needs of a pixel. The softmax's factor includes the label's weight.
struct Pixel {
  Softmax<float> softmax;
  int label;
};

// Writes the gradient of the loss's numerator. In NHWC it overwrites the tile's logits first.
template <int P>
__device__ __forceinline__ void write_gradient(const PatchTiling& t, const Patch<P>& patch,
                                               const Labels<float>& labels,
                                               const Pixel (&pixels)[P * P], float* grad_sum) {
  Classes* given = after_tile<Classes>(t);  // [corner][thread]
  grad_sum += patch.image * t.logits.image_stride +
              t.logits.offset(0, patch.rows.first_cell, patch.cols.first_cell);
  const int rows = min(int{t.rows.step}, t.rows.in - patch.rows.first_cell);
  const int cols = min(int{t.cols.step}, t.cols.in - patch.cols.first_cell);
#pragma unroll 1
  for (int pack = 0; pack < t.packs; ++pack) {
    const int first = pack * kClasses;
    Classes corners[4];
    patch.load_corners(t, first, corners);
#pragma unroll
    for (int c = 0; c < kClasses; ++c) {
      if (first + c >= labels.classes) break;
      const float weight = labels.weight(first + c);
      float sums[4] = {};
#pragma unroll
      for (int j = 0; j < P; ++j) {
        float upper = 0, lower = 0;
#pragma unroll
        for (int i = 0; i < P; ++i) {
          const Pixel& pixel = pixels[j * P + i];
          float grad = pixel.softmax(patch.z(corners, c, i, j));
          if (pixel.label == first + c) grad -= weight;
          upper += patch.rows.lerp[i].low * grad;
          lower += patch.rows.lerp[i].high * grad;
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Lerp<float> across = patch.cols.lerp[j];
          sums[k] += (k % 2 ? across.high : across.low) * (k / 2 ? lower : upper);
        }
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) corners[k][c] = sums[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 4; ++k) store_shared(given + k * blockDim.x + threadIdx.x, corners[k]);
    __syncthreads();

    // A logit is the last corner of the cell with its own index, and the first of the next.
    int row = threadIdx.x;
    const int col = t.cols.step.peel(row);
    if (row >= rows || col >= cols) continue;
    const int cell_pitch = t.rows.parts * t.cols.patches;
    Classes total = {};
#pragma unroll 1
    for (int part = 0; part < t.rows.parts * t.cols.parts; ++part) {
      int down = part;
      const int across = t.cols.parts.peel(down);
      const Classes* own =
          given + row * cell_pitch + down * t.cols.patches + col * t.cols.parts + across;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        total += load_shared(own + k * blockDim.x + (1 - k / 2) * cell_pitch +
                             (1 - k % 2) * t.cols.parts);
      }
    }
    if (t.logits.nhwc) {
      store_shared(shared_memory<Classes>() + pack * t.pack_pitch + threadIdx.x, total);
    } else {
      scatter(grad_sum + t.logits.offset(first, row, col), t.logits.channel_stride,
              labels.classes - first, total);
    }
  }
  if (!t.logits.nhwc) return;

  __syncthreads();  // adjacent threads must write adjacent classes
#pragma unroll 2
  for (int item = threadIdx.x; item < rows * t.cols.step * labels.classes; item += blockDim.x) {
    int row = item;
    const unsigned label = t.logits.channels.peel(row);
    const int slot = (label / kClasses * t.pack_pitch + row) * kClasses + label % kClasses;
    const int col = t.cols.step.peel(row);
    store(grad_sum + t.logits.offset(label, row, col), load_shared(shared_memory<float>() + slot),
          col < cols);
  }
}

template <int P>
__global__ void __launch_bounds__(kMaxThreads, P == 2 ? 4 : 2)
    upsample_patch_loss_kernel(const PatchTiling t, const void* logits, const Labels<float> labels,
                               float* block_totals, float* grad_sum) {
  const Patch<P> patch(t, blockIdx.x, threadIdx.x);
  Label* slots = after_tile<Label>(t);
  const auto targets = generate<P * P>([&](int step) {
    const int64_t pixel = patch.pixel(t, step * blockDim.x + threadIdx.x);
    return load(labels.target + max(pixel, int64_t{0}), pixel >= 0);
  });
  patch.fetch(t, logits);
#pragma unroll
  for (int step = 0; step < P * P; ++step) {
    const Label other = targets[step] == labels.ignore_index ? kIgnored : kOutOfRange;
    store_shared(slots + step * blockDim.x + threadIdx.x,
                 labels.counts(targets[step]) ? Label(targets[step]) : other);
  }
  __syncthreads();

  Pixel pixels[P * P];  // column after column
  LogSumExp<float> exps[P * P];
  patch.for_each_class(t, [&](int, const auto& corners, auto count) {
#pragma unroll
    for (int p = 0; p < P * P; ++p) {
      exps[p].add(generate<count()>([&](int c) { return patch.z(corners, c, p % P, p / P); }));
    }
  });

  Pack<float, kLossSums> totals{};
#pragma unroll
  for (int p = 0; p < P * P; ++p) {
    const int i = p % P, j = p / P;
    const Label label = load_shared(slots + patch.slot(t, i, j), patch.has(i, j));
    Pixel& pixel = pixels[p];
    pixel.label = patch.has(i, j) ? label : kIgnored;
    const bool counts = pixel.label >= 0;
    const float weight = labels.weight(label, counts);
    Pack<float, 1> corners[4];
    patch.load_corners(t, max(pixel.label, 0), corners);
    const float loss = exps[p].largest - patch.z(corners, 0, i, j) + logf(exps[p].sum);
    totals[0] += counts ? weight * loss : 0;
    totals[1] += weight;
    totals[2] += pixel.label == kOutOfRange;
    pixel.softmax = {exps[p].largest, counts ? fast_divide(weight, exps[p].sum) : 0};
  }
  __syncthreads();
  if (!patch.rows.owned || !patch.cols.owned) totals = {};
  store_block_totals(totals, after_tile<float>(t), block_totals);
  if (grad_sum) write_gradient(t, patch, labels, pixels, grad_sum);
}

// Cuts an axis into tiles of at most `most_cells`, of which the next tile repeats `overlap`.
TiledAxis plan_axis(const ResizeAxis& axis, int patch, int64_t most_cells, int overlap) {
  TiledAxis tiled;
  tiled.in = static_cast<int>(axis.in);
  tiled.out = static_cast<int>(axis.out);
  tiled.ratio = float(axis.in) / float(axis.out);
  tiled.twice_in = Divisor(2 * axis.in);
  tiled.parts = Divisor(ceil_div(axis.out, axis.in * patch));
  const Split steps = Split::even(axis.in + 1 - overlap, most_cells - overlap);
  tiled.step = steps.size, tiled.tiles = steps.count;
  tiled.cells = tiled.step + overlap;
  tiled.logits = Divisor(tiled.cells + 1);
  tiled.patches = Divisor(tiled.cells * tiled.parts);
  tiled.pixels = Divisor(tiled.patches * patch);
  return tiled;
}

struct PatchPlan {
  PatchTiling tiling;
  Grid grid;
  int patch;
};

// Returns nothing if under 60% of the patches' pixels would be used, because the patch kernels then
// issue more instructions than those for any size.
std::optional<PatchPlan> plan(const Upsample& p, const void* logits, int overlap) {
  auto suits = [](const ResizeAxis& axis) {
    return !axis.align_corners && axis.in < axis.out && axis.out <= 1 << 14;
  };
  if (p.dtype == DType::f64 || !suits(p.rows) || !suits(p.cols) ||
      p.classes > INT32_MAX / 2 / p.rows.in / p.cols.in) {
    return {};
  }
  const int patch = p.rows.out <= 2 * p.rows.in && p.cols.out <= 2 * p.cols.in ? 2 : 4;
  const int64_t packs = ceil_div(p.classes, kClasses);
  const int64_t thread_bytes = overlap ? 4 * sizeof(Classes) : patch * patch * sizeof(Label);
  const int64_t budget = gpu::shared_bytes_for_two_blocks();
  const int64_t most_logits = (budget - block_threads * thread_bytes) / sizeof(Classes) / packs - 1;
  const int64_t row_parts = ceil_div(p.rows.out, p.rows.in * patch);
  const int64_t most_cells = block_threads / row_parts / ceil_div(p.cols.out, p.cols.in * patch);
  // With too many classes, the two blocks on a multiprocessor would have under eight warps.
  if (most_logits * block_threads < most_cells * 4 * kWarpSize) return {};

  // Tiles are as square as the map allows, for the smallest overlap.
  const auto side = static_cast<int64_t>(std::min(sqrt(most_cells), sqrt(most_logits + 1) - 1));
  if (side <= overlap) return {};
  PatchTiling t;
  t.rows = plan_axis(p.rows, patch, side, overlap);
  const int64_t across = std::min(most_cells / t.rows.cells, most_logits / t.rows.logits - 1);
  if (across <= overlap) return {};
  t.cols = plan_axis(p.cols, patch, across, overlap);
  const int64_t tiles = int64_t{t.rows.tiles} * t.cols.tiles;
  const int64_t threads = round_up(t.rows.patches * t.cols.patches, kWarpSize);
  if (5 * p.rows.out * p.cols.out < 3 * tiles * threads * patch * patch) return {};

  t.logits = Map<int>(p.layout, p.batch, p.classes, p.rows.in, p.cols.in);
  t.dtype = p.dtype;
  t.packed = t.logits.nhwc && p.classes % kClasses == 0 && are_aligned(logits);
  t.packs = Divisor(packs);
  t.pack_pitch = t.rows.logits * t.cols.logits | 1;
  const int64_t shared_bytes = packs * t.pack_pitch * sizeof(Classes) + threads * thread_bytes;
  return PatchPlan{t, {p.batch * tiles, threads, shared_bytes}, patch};
}

}  // namespace

bool argmax_in_patches(const Upsample& p, const void* logits, int64_t* out, Device& device) {
  const auto found = plan(p, logits, 0);
  if (!found) return false;
  launch(found->patch == 2 ? upsample_patch_argmax_kernel<2> : upsample_patch_argmax_kernel<4>,
         found->grid, device.stream(), found->tiling, logits, out);
  return true;
}

bool loss_in_patches(const Upsample& p, const UpsampleCrossEntropy& data, Device& device) {
  const auto found = plan(p, data.logits, 1);
  if (!found || has_options(data)) return false;
  float* totals = device.scratch_array<float>(kLossSums * found->grid.blocks);
  launch(found->patch == 2 ? upsample_patch_loss_kernel<2> : upsample_patch_loss_kernel<4>,
         found->grid, device.stream(), found->tiling, data.logits, Labels<float>(p, data), totals,
         data.grad_sum);
  finish_loss(totals, found->grid.blocks, data, device);
  return true;
}

}  // namespace mbaops::cuda
