// CAP-weighted concatenation of n branches, each a dense matrix, side by side:
//   out = cat(scale[i] * branch[i]),  scale = n * p,  p = softmax(weights)
//   grad_branch[i] = scale[i] * grad_out[i]
//   grad_weights[i] = scale[i] * (dot[i] - sum_j p[j] * dot[j]),  dot[i] = <grad_out[i], branch[i]>
//
// Each branch has the same number of blocks, which take its chunks in turn. A thread has four
// 128-bit loads in flight. Every element moves once, so memory bandwidth limits the speed.
#include <algorithm>

#include "core/cap_concat.h"
#include "cuda/common/divide.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable block_threads("cap_concat.threads", {256, 128, 512});

constexpr int kMaxThreads = 512;
constexpr int kBranchesAtOnce = 32;
constexpr int kPacksInFlight = 4, kElementsInFlight = 8;
constexpr int64_t kWideRow = 1 << 30;

// `width` and `size` count packs if `packed`, and otherwise elements.
struct Branch {
  const void* data;
  void* grad;
  int64_t width, size, start;
  Divisor narrow_width;  // the width, if that is below kWideRow
  bool packed;
};

struct Concatenation {
  Branch branches[kBranchesAtOnce];
  int first, count;  // the first branch of this launch, and the number in all launches
  Divisor blocks;    // for each branch
  int64_t width;
};

// softmax(weights)[i] is exp(weights[i] - largest) / sum. The whole warp constructs this.
template <class A>
struct BranchWeights {
  __device__ __forceinline__ BranchWeights(const A* weights, int count) : weights(weights) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int i = lane; i < count; i += kWarpSize) largest = max(largest, load(weights + i));
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, bit));
    }
#pragma unroll 1
    for (int i = lane; i < count; i += kWarpSize) sum += exp(load(weights + i) - largest);
    sum = warp_sum(sum);
  }

  __device__ __forceinline__ A operator[](int i) const {
    return exp(load(weights + i) - largest) / sum;
  }

  const A* weights;
  A largest = -INFINITY, sum = 0;
};

// The forward pass writes `joined`. The backward pass reads it, and returns this thread's part of
// the dot product.
template <class T, int N, int kInFlight, bool kBackward>
__device__ __forceinline__ Acc<T> scale_branch(const Concatenation& c, const Branch& branch,
                                               int block, Acc<T> scale, T* joined) {
  using Elements = Pack<T, N>;
  const Elements* data = static_cast<const Elements*>(branch.data);
  const int chunk = kInFlight * blockDim.x;
  Acc<T> dot = 0;
#pragma unroll 1
  for (int64_t first = int64_t{block} * chunk; first < branch.size;
       first += int64_t{c.blocks} * chunk) {
    const int64_t first_row = first / branch.width, first_col = first - first_row * branch.width;
    Elements own[kInFlight], grad[kInFlight];
    Elements* place[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int item = k * blockDim.x + threadIdx.x;
      const int64_t col = first_col + item;
      const int rows = branch.width < kWideRow ? branch.narrow_width.quotient(static_cast<int>(col))
                                               : col >= branch.width;
      place[k] = as_pack<N>(joined + (first_row + rows) * c.width + branch.start) +
                 (col - rows * branch.width);
      own[k] = load(data + first + item, first + item < branch.size);
      if (kBackward) grad[k] = load<Elements>(place[k], first + item < branch.size);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t index = first + (k * blockDim.x + threadIdx.x);
      const auto values = upcast(own[k]);
      const auto source = kBackward ? upcast(grad[k]) : values;
#pragma unroll
      for (int i = 0; i < N && kBackward; ++i) dot += source[i] * values[i];
      store(kBackward ? static_cast<Elements*>(branch.grad) + index : place[k],
            downcast<T>(source * scale), index < branch.size);
    }
  }
  return dot;
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kMaxThreads, 1)
    cap_concat_kernel(const __grid_constant__ Concatenation c, const Acc<T>* weights, T* joined,
                      Acc<T>* block_dots) {
  int index = blockIdx.x;
  const int block = c.blocks.peel(index);
  const Branch& branch = c.branches[index];
  const Acc<T> scale = c.count * BranchWeights(weights, c.count)[c.first + index];
  const Acc<T> dot = branch.packed ? scale_branch<T, kPackSize<T>, kPacksInFlight, kBackward>(
                                         c, branch, block, scale, joined)
                                   : scale_branch<T, 1, kElementsInFlight, kBackward>(
                                         c, branch, block, scale, joined);
  if constexpr (kBackward) {
    store(block_dots + int64_t{c.first} * c.blocks + blockIdx.x,
          block_sum(dot, shared_memory<Acc<T>>()), threadIdx.x == 0);
  }
}

// This runs as one block. Each warp adds up one branch's dot products at a time.
template <class A>
__global__ void __launch_bounds__(1024)
    cap_concat_weight_kernel(const A* block_dots, int blocks, const A* weights, int count,
                             A* grad_weights) {
  A* dots = shared_memory<A>();
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int i = threadIdx.x / kWarpSize; i < count; i += blockDim.x / kWarpSize) {
    A dot = 0;
#pragma unroll 8
    for (int block = lane; block < blocks; block += kWarpSize) {
      dot += load(block_dots + int64_t{i} * blocks + block);
    }
    store_shared(dots + i, warp_sum(dot), lane == 0);
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const BranchWeights<A> p(weights, count);
  A mean = 0;
#pragma unroll 1
  for (int i = lane; i < count; i += kWarpSize) mean += p[i] * load_shared(dots + i);
  mean = warp_sum(mean);
#pragma unroll 1
  for (int i = lane; i < count; i += kWarpSize) {
    store(grad_weights + i, count * p[i] * (load_shared(dots + i) - mean));
  }
}

int blocks_for_each_branch(const CapConcat& p) {
  const int64_t widest = *std::max_element(p.widths.begin(), p.widths.end());
  const int64_t chunks =
      ceil_div(p.rows * widest * bytes_of(p.dtype), 16 * kPacksInFlight * block_threads);
  return chunks == 0 ? 1 : Split::even(chunks, 16 * gpu::multiprocessors()).size;
}

template <class T, bool kBackward>
void scale_branches(const CapConcat& p, const void* const* data, void* const* grads,
                    const void* weights, const void* joined, Acc<T>* block_dots, Device& device) {
  constexpr int N = kPackSize<T>;
  Concatenation c;
  c.count = static_cast<int>(p.widths.size());
  c.blocks = Divisor(blocks_for_each_branch(p));
  c.width = 0;
  for (int64_t width : p.widths) c.width += width;

  int64_t start = 0;
  for (c.first = 0; c.first < c.count; c.first += kBranchesAtOnce) {
    const int count = std::min(kBranchesAtOnce, c.count - c.first);
    for (int i = c.first; i < c.first + count; start += p.widths[i++]) {
      void* grad = kBackward ? grads[i] : nullptr;
      const bool packed =
          (p.widths[i] | start | c.width) % N == 0 && are_aligned(data[i], grad, joined);
      const int64_t width = p.widths[i] / (packed ? N : 1);
      c.branches[i - c.first] = {data[i], grad,
                                 width,   p.rows * width,
                                 start,   Divisor(std::clamp<int64_t>(width, 1, kWideRow)),
                                 packed};
    }
    const Grid grid{int64_t{count} * c.blocks, int{block_threads},
                    kBackward ? kWarpSize * int{sizeof(Acc<T>)} : 0};
    launch(cap_concat_kernel<T, kBackward>, grid, device.stream(), c, weights,
           const_cast<void*>(joined), block_dots);
  }
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::cap_concat_forward(const CapConcat& p, const CapConcatForward& data, Device& device) {
  cuda::visit_dtype(p.dtype, [&]<class T>(T) {
    cuda::scale_branches<T, false>(p, data.branches.data(), nullptr, data.weights, data.out,
                                   nullptr, device);
  });
}

void mbaops::cap_concat_backward(const CapConcat& p, const CapConcatBackward& data,
                                 Device& device) {
  using namespace cuda;
  const int count = static_cast<int>(p.widths.size()), blocks = blocks_for_each_branch(p);
  visit_dtype(p.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    A* block_dots = device.scratch_array<A>(int64_t{count} * blocks);
    scale_branches<T, true>(p, data.branches.data(), data.grad_branches.data(), data.weights,
                            data.grad_out, block_dots, device);
    const Grid grid{1, std::min(count, 32) * kWarpSize, count * int64_t{sizeof(A)}};
    launch(cap_concat_weight_kernel<A>, grid, device.stream(), block_dots, blocks, data.weights,
           count, data.grad_weights);
  });
}
