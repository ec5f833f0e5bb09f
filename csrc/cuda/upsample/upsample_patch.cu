// The argmax and cross-entropy of upsample.h where the logits grow by about 2, 4 or 8 times.
//
// A block keeps a tile of logits, with all their classes, in shared memory. A thread owns a patch
// of P x P resized pixels within one cell, so that four 128-bit loads give 4 * P * P values of z.
// The loss walks the classes twice: for each pixel's softmax, which stays in registers, and for the
// gradient at the cell's corners, which the corners' owners then add up. Tiles overlap by one cell
// for that. Labels move once, in whole rows. The rate at which instructions issue limits the speed.
#include <algorithm>
#include <cfloat>

#include "cuda/common/ptx.h"
#include "cuda/common/reduce.h"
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
  float best[P * P];
  int winner[P * P] = {};
#pragma unroll
  for (int p = 0; p < P * P; ++p) best[p] = -INFINITY;
  patch.for_each_class(t, [&](int first, const auto& corners, auto count) {
#pragma unroll
    for (int c = 0; c < count(); ++c) {
#pragma unroll
      for (int p = 0; p < P * P; ++p) {
        const float z = patch.z(corners, c, p / P, p % P);
        if (!(z <= best[p]) && best[p] == best[p]) best[p] = z, winner[p] = first + c;
      }
    }
  });

  Label* slots = after_tile<Label>(t);
#pragma unroll
  for (int p = 0; p < P * P; ++p) {
    store_shared(slots + patch.slot(t, p / P, p % P), Label(winner[p]), patch.has(p / P, p % P));
  }
  __syncthreads();
#pragma unroll 4
  for (int turn = 0; turn < P * P; ++turn) {
    const int slot = turn * blockDim.x + threadIdx.x;
    const int64_t pixel = patch.pixel(t, slot);
    store(out + max(pixel, int64_t{0}), int64_t{load_shared(slots + slot, pixel >= 0)}, pixel >= 0);
  }
}

// What the gradient needs of a pixel. Its weighted softmax is exp(z - largest) * factor.
struct Pixel {
  float largest, factor;
  int label;
};

// The gradient of the loss's numerator. Each pack of it replaces that of the logits in the tile.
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
          float grad = fast_exp(patch.z(corners, c, i, j) - pixel.largest) * pixel.factor;
          if (pixel.label == first + c) grad -= weight;
          upper += patch.rows.shares[i].low * grad;
          lower += patch.rows.shares[i].high * grad;
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Shares<float> across = patch.cols.shares[j];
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
        const Classes share = load_shared(own + k * blockDim.x + (1 - k / 2) * cell_pitch +
                                          (1 - k % 2) * t.cols.parts);
#pragma unroll
        for (int c = 0; c < kClasses; ++c) total[c] += share[c];
      }
    }
    if (t.logits.interleaved) {
      store_shared(shared_memory<Classes>() + pack * t.pack_pitch + threadIdx.x, total);
    } else {
      scatter(grad_sum + t.logits.offset(first, row, col), t.logits.channel_stride,
              labels.classes - first, total);
    }
  }
  if (!t.logits.interleaved) return;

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
__global__ void __launch_bounds__(kMaxThreads, 2)
    upsample_patch_loss_kernel(const PatchTiling t, const void* logits, const Labels<float> labels,
                               float* block_totals, float* grad_sum) {
  const Patch<P> patch(t, blockIdx.x, threadIdx.x);
  Label* slots = after_tile<Label>(t);
  int64_t targets[P * P];
#pragma unroll
  for (int turn = 0; turn < P * P; ++turn) {
    const int64_t pixel = patch.pixel(t, turn * blockDim.x + threadIdx.x);
    targets[turn] = load(labels.target + max(pixel, int64_t{0}), pixel >= 0);
  }
  patch.fetch(t, logits);
#pragma unroll
  for (int turn = 0; turn < P * P; ++turn) {
    const Label other = targets[turn] == labels.ignore_index ? kIgnored : kOutOfRange;
    store_shared(slots + turn * blockDim.x + threadIdx.x,
                 labels.counts(targets[turn]) ? Label(targets[turn]) : other);
  }
  __syncthreads();

  Pixel pixels[P * P];  // column after column
  float sums[P * P] = {};
#pragma unroll
  for (int p = 0; p < P * P; ++p) pixels[p].largest = -FLT_MAX;  // -inf less this is no NaN
  patch.for_each_class(t, [&](int, const auto& corners, auto count) {
#pragma unroll
    for (int p = 0; p < P * P; ++p) {
      float z[kClasses], top = pixels[p].largest;
#pragma unroll
      for (int c = 0; c < count(); ++c) top = fmaxf(top, z[c] = patch.z(corners, c, p % P, p / P));
      sums[p] *= fast_exp(pixels[p].largest - top);
#pragma unroll
      for (int c = 0; c < count(); ++c) sums[p] += fast_exp(z[c] - top);
      pixels[p].largest = top;
    }
  });

  float totals[kTotals] = {};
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
    const float loss = pixel.largest - patch.z(corners, 0, i, j) + logf(sums[p]);
    totals[0] += counts ? weight * loss : 0;
    totals[1] += weight;
    totals[2] += pixel.label == kOutOfRange;
    pixel.factor = counts ? __fdividef(weight, sums[p]) : 0;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kTotals; ++k) {
    const float own = patch.rows.owned && patch.cols.owned ? totals[k] : 0;
    store(block_totals + k * int64_t{gridDim.x} + blockIdx.x, block_sum(own, after_tile<float>(t)),
          threadIdx.x == 0);
  }
  if (grad_sum) write_gradient(t, patch, labels, pixels, grad_sum);
}

// An axis in tiles of at most `most_cells`, of which `overlap` are the next tile's too.
TiledAxis plan_axis(const ResizeAxis& axis, int patch, int64_t most_cells, int overlap) {
  TiledAxis tiled;
  tiled.in = static_cast<int>(axis.in);
  tiled.out = static_cast<int>(axis.out);
  tiled.ratio = float(axis.in) / float(axis.out);
  tiled.twice_in = Divisor(2 * axis.in);
  tiled.parts = Divisor(ceil_div(axis.out, axis.in * patch));
  tiled.step = Divisor(even_piece(axis.in + 1 - overlap, most_cells - overlap));
  tiled.tiles = Divisor(ceil_div(axis.in + 1 - overlap, tiled.step));
  tiled.cells = tiled.step + overlap;
  tiled.logits = Divisor(tiled.cells + 1);
  tiled.patches = Divisor(tiled.cells * tiled.parts);
  tiled.pixels = Divisor(tiled.patches * patch);
  return tiled;
}

struct Plan {
  PatchTiling tiling;
  Grid grid;
  int patch;
};

// Nothing where under 60% of the patches' pixels would be of use: they then take more
// instructions than the kernels for any size.
std::optional<Plan> plan(const Upsample& p, const void* logits, int overlap) {
  auto suits = [](const ResizeAxis& axis) { return axis.in < axis.out && axis.out <= 1 << 14; };
  if (p.dtype == DType::f64 || !suits(p.rows) || !suits(p.cols) ||
      p.classes > INT32_MAX / 2 / p.rows.in / p.cols.in) {
    return {};
  }
  const int patch = p.rows.out <= 2 * p.rows.in && p.cols.out <= 2 * p.cols.in ? 2 : 4;
  const int64_t packs = ceil_div(p.classes, kClasses);
  const int64_t thread_bytes = overlap ? 4 * sizeof(Classes) : patch * patch * sizeof(Label);
  const int64_t budget = std::max(gpu::max_shared_bytes() * 7 / 16, kDefaultSharedBytes);
  const int64_t most_logits = (budget - block_threads * thread_bytes) / sizeof(Classes) / packs - 1;
  const int64_t row_parts = ceil_div(p.rows.out, p.rows.in * patch);
  const int64_t most_cells = block_threads / row_parts / ceil_div(p.cols.out, p.cols.in * patch);
  // So many classes that two blocks on a multiprocessor would have under eight warps.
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
  t.packed = t.logits.interleaved && p.classes % kClasses == 0 && are_aligned(logits);
  t.packs = Divisor(packs);
  t.pack_pitch = t.rows.logits * t.cols.logits | 1;
  const int64_t shared_bytes = packs * t.pack_pitch * sizeof(Classes) + threads * thread_bytes;
  return Plan{t, {p.batch * tiles, static_cast<unsigned>(threads), shared_bytes}, patch};
}

}  // namespace

bool argmax_in_patches(const Upsample& p, const void* logits, int64_t* out, Device& device) {
  const auto found = plan(p, logits, 0);
  if (!found) return false;
  launch(found->patch == 2 ? upsample_patch_argmax_kernel<2> : upsample_patch_argmax_kernel<4>,
         found->grid, device.stream(), found->tiling, logits, out);
  return true;
}

std::optional<BlockTotals<float>> loss_in_patches(const Upsample& p,
                                                  const UpsampleCrossEntropy& data,
                                                  Device& device) {
  const auto found = plan(p, data.logits, 1);
  if (!found) return {};
  const BlockTotals<float> totals(found->grid.blocks, device);
  launch(found->patch == 2 ? upsample_patch_loss_kernel<2> : upsample_patch_loss_kernel<4>,
         found->grid, device.stream(), found->tiling, data.logits, Labels<float>(p, data),
         totals.sums, static_cast<float*>(data.grad_sum));
  return totals;
}

}  // namespace mbaops::cuda
