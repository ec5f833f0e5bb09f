// LayerNorm of groups of channels, and its gradients. With z = x + shift and h = grad * weight:
//   out = unit * weight + bias,  unit = (z - mean_c z) / sqrt(var_c z + eps)
//   grad_x = (h - mean_c h - unit * mean_c(h * unit)) / sqrt(var_c z + eps)
//
// A block walks through rows of one group. A team of its threads holds a few rows in registers, 16
// bytes of each for a thread, so every tensor is read once. A thread keeps its channels, with their
// parameters and the sums of their gradients. Memory bandwidth limits the speed.
#include "core/layer_norm.h"

#include "cuda/common/partial_sums.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = LayerNorm::kMostRowBytes / 16;
// The rows that a team holds at once, and the blocks that fit on a multiprocessor.
template <bool kBackward>
constexpr int kRows = kBackward ? 2 : 4;
constexpr int kResidentBlocks = 2;

struct Problem : LayerNorm {
  void* maps[kMostGroups];  // the outputs, or their gradients
  Divisor group_count;
  int lanes;  // the threads of a team, a power of two
  int64_t parts;
  bool packed;
};

// Gives each thread the sums over its team. The whole block calls this.
template <class A, int K>
__device__ __forceinline__ Pack<A, K> team_sum(Pack<A, K> values, int lanes) {
  values = warp_sum(values, 1, min(lanes, kWarpSize));
  if (lanes <= kWarpSize) return values;
  const int warp = threadIdx.x / kWarpSize, warps = lanes / kWarpSize;
  A* shared = shared_memory<A>();
#pragma unroll
  for (int k = 0; k < K; ++k)
    store_shared(shared + warp * K + k, values[k], threadIdx.x % kWarpSize == 0);
  __syncthreads();
  values = {};
#pragma unroll 1
  for (int other = warp & -warps; other < (warp & -warps) + warps; ++other) {
    values += generate<K>([&](int k) { return load_shared(shared + other * K + k); });
  }
  __syncthreads();
  return values;
}

template <class A, int N>
__device__ __forceinline__ A sum_of(const Pack<A, N>& values) {
  A sum = values[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum += values[i];
  return sum;
}

// The backward pass writes grad_x, and this block's part of the parameters' gradients to `sums`.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    layer_norm_kernel(const __grid_constant__ Problem p, Acc<T> inverse_channels, Acc<T> eps,
                      T* grad_x, Acc<T>* sums) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>, R = kRows<kBackward>;
  int part = blockIdx.x;
  const int group = p.group_count.peel(part), lane_bits = __popc(p.lanes - 1);
  const int teams = kThreads >> lane_bits, team = threadIdx.x >> lane_bits;
  const int channel = (threadIdx.x & (p.lanes - 1)) * N,
            own = static_cast<int>(p.channels) - channel;
  const int64_t width = p.groups * p.channels, column = group * p.channels + channel;
  const auto channels_of = [&](const Parameter& array) {
    if (!array.data) return Pack<A, N>{};
    if (sizeof(T) == 2 && array.dtype != DType::f32) {
      return upcast(gather<N>(static_cast<const T*>(array.data) + column, 1, own));
    }
    return gather<N>(static_cast<const A*>(array.data) + column, 1, own);
  };
  const auto weight = channels_of(p.weight), shift = channels_of(p.shift);
  const auto bias = kBackward ? Pack<A, N>{} : channels_of(p.bias);
  const T* x = static_cast<const T*>(p.x) + column;
  T* map = static_cast<T*>(p.maps[group]) + channel;
  Pack<A, N> grads[3] = {};  // of the weight, the bias and the shift

#pragma unroll 1
  for (int64_t first = int64_t{part} * teams * R; first < p.rows; first += p.parts * teams * R) {
    const auto row = [&](int r) { return first + r * teams + team; };
    const auto count = [&](int r) { return row(r) < p.rows ? own : 0; };
    const auto words = generate<kBackward ? 2 * R : R>([&](int k) {
      const T* address = k < R ? x + row(k) * width : map + row(k - R) * p.channels;
      return load_words(address, count(k % R), p.packed);
    });
    auto z = generate<R>([&](int r) { return unpack<T>(words[r]) + shift; });
    const auto means = team_sum(generate<R>([&](int r) { return sum_of(z[r]); }), p.lanes);
    const auto grad = [&](int r) { return unpack<T>(words[kBackward ? R + r : r]); };
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const A mean = means[r] * inverse_channels;
      z[r] = generate<N>([&](int i) { return i < count(r) ? z[r][i] - mean : 0; });
    }
    // For each row the mean of z * z, and backward also those of h and of h * z.
    const auto terms = generate<kBackward ? 3 * R : R>([&](int k) {
      const auto h = grad(k % R) * weight;
      return sum_of(k < R ? z[k % R] * z[k % R] : k < 2 * R ? h : h * z[k % R]);
    });
    const auto moments = team_sum(terms, p.lanes) * inverse_channels;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const A inverse = row(r) < p.rows ? inverse_sqrt(moments[r] + eps) : 0;
      const auto unit = z[r] * inverse;
      if constexpr (kBackward) {
        const auto of_x =
            (grad(r) * weight - moments[R + r] - unit * (moments[2 * R + r] * inverse)) * inverse;
        grads[0] += grad(r) * unit, grads[1] += grad(r), grads[2] += of_x;
        store_run(grad_x + row(r) * width + column, count(r), p.packed, downcast<T>(of_x));
      } else {
        store_run(map + row(r) * p.channels, count(r), p.packed, downcast<T>(unit * weight + bias));
      }
    }
  }

  if constexpr (kBackward) {
    const int entries = p.shift.data ? 3 : 2;
    A* shared = shared_memory<A>();
#pragma unroll
    for (int entry = 0; entry < 3; ++entry) {
#pragma unroll
      for (int i = 0; i < N; ++i) store_shared(shared + threadIdx.x * N + i, grads[entry][i]);
      __syncthreads();
#pragma unroll 1
      for (int c = threadIdx.x; entry < entries && c < p.channels; c += kThreads) {
        A total = 0;
#pragma unroll 1
        for (int t = 0; t < teams; ++t) total += load_shared(shared + t * p.lanes * N + c);
        store(sums + (int64_t{part} * entries + entry) * width + group * p.channels + c, total);
      }
      __syncthreads();
    }
  }
}

// Runs either pass, and returns the backward pass's partial sums.
template <bool kBackward, class Pointer>
PartialSums run(const LayerNorm& given, const std::vector<Pointer>& maps, void* grad_x,
                Device& device) {
  PartialSums sums{nullptr, 0, true};
  visit_dtype(given.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    constexpr int N = kPackSize<T>;
    Problem p{given, {}, Divisor(given.groups)};
    p.lanes = power_of_two(ceil_div(p.channels, N), 1, kThreads);
    p.packed = p.channels % N == 0 && are_aligned(p.x, grad_x);
    for (int group = 0; group < p.groups; ++group) {
      p.maps[group] = const_cast<void*>(maps[group]), p.packed &= are_aligned(maps[group]);
    }
    const int64_t at_once =
        std::max<int64_t>(kResidentBlocks * gpu::multiprocessors() / p.groups, 1);
    sums.parts = p.parts =
        std::min(ceil_div(p.rows, kThreads / p.lanes * kRows<kBackward>), at_once);
    if (kBackward) sums.data = device.scratch_array<A>(p.parts * 3 * p.groups * p.channels);
    launch(layer_norm_kernel<T, kBackward>,
           {p.parts * p.groups, kThreads, kThreads * N * sizeof(A)}, device.stream(), p,
           A(1. / p.channels), A(p.eps), grad_x, sums.data);
  });
  return sums;
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::layer_norm_forward(const LayerNorm& p, const std::vector<void*>& outs,
                                Device& device) {
  cuda::run<false>(p, outs, nullptr, device);
}

void mbaops::layer_norm_backward(const LayerNorm& p, const std::vector<const void*>& grad_outs,
                                 const LayerNormGradients& grads, Device& device) {
  const cuda::PartialSums sums = cuda::run<true>(p, grad_outs, grads.x, device);
  sum_tables(sums,
             {p.weight.dtype, p.groups * p.channels, 1, grads.weight, grads.bias, grads.shift},
             device);
}
