// BatchNorm, a residual and an activation:
//   z = (x - mean) * scale + bias + residual,  scale = weight / sqrt(variance + eps),  out = act(z)
//   g = act'(z) * grad_out = grad_residual,  grad_x = scale * (g - offset - (x - mean) * tilt)
// where, with batch statistics, offset = mean(g) and tilt = mean(g * (x - mean)) / (variance +
// eps).
//
// Threads walk the map as norm_act.h describes. With batch statistics each direction reads its
// inputs twice, around a small launch that adds up the blocks' sums; without, once. Memory limits
// the speed.
#include "cuda/norm/norm_act.h"

#include "cuda/common/activation.h"
#include "cuda/common/columns.h"
#include "cuda/common/hardswish.h"
#include "cuda/common/parameter.h"
#include "cuda/common/tunable.h"

namespace mbaops::cuda {
namespace {

Tunable blocks_per_multiprocessor("norm_act.blocks", {8, 4, 16});

// Pieces of each map that a thread has in flight.
constexpr int kMomentPieces = 4, kForwardPieces = 2, kBackwardPieces = 2;

// What a block keeps for each of its channels, as rows in shared memory ahead of the column sums.
enum Row { kMean, kScale, kBias, kSlope, kOffset, kTilt, kRows };
constexpr int kRowSize = kNormLanes * 8;

template <class T>
constexpr int64_t kSharedBytes = kRows * kRowSize * sizeof(Wide<T>) +
                                 column_sum_bytes<Wide<T>>(kNormThreads, kNormLanes, kPackSize<T>);

template <class T, bool kInterleaved>
struct Channels {
  using A = Wide<T>;
  using Walker = NormWalker<T, kInterleaved>;
  static constexpr int K = Walker::kChannels;

  // `corrections` is null, or holds every channel's offset and then every channel's tilt.
  __device__ __forceinline__ void fill(const Epilogue& transform,
                                       const A* corrections = nullptr) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < at.lanes * K; index += blockDim.x) {
      const int lane = index / K, k = index % K;
      const int channel = at.exists(lane, k) ? at.channel(lane, k) : 0;
      const ChannelAffine<A> affine = read_affine<T>(transform, channel);
      store_shared(cell(kMean, lane, k), affine.mean);
      store_shared(cell(kScale, lane, k), affine.scale);
      store_shared(cell(kBias, lane, k), affine.bias);
      store_shared(cell(kSlope, lane, k), affine.slope);
      if (!corrections) continue;
      store_shared(cell(kOffset, lane, k), load(corrections + channel));
      store_shared(cell(kTilt, lane, k), load(corrections + at.walk.channels + channel));
    }
    __syncthreads();
  }

  __device__ __forceinline__ A* cell(Row row, int lane, int k) const {
    return shared_memory<A>() + row * kRowSize + k * kNormLanes + lane;
  }

  __device__ __forceinline__ Pack<A, K> own(Row row) const {
    Pack<A, K> values;
#pragma unroll
    for (int k = 0; k < K; ++k) values[k] = load_shared(cell(row, at.lane, k));
    return values;
  }

  template <class Use>
  __device__ __forceinline__ void sum(const Pack<A, K>& values, Use use) const {
    sum_columns<K>(values, at.lanes, cell(kRows, 0, 0), use);
  }

  // Block sums have the shape (parts, 3, channels).
  __device__ __forceinline__ void save(A* sums, int index, int lane, int k, A value) const {
    store(sums + (int64_t{at.part} * 3 + index) * at.walk.channels + at.channel(lane, k), value,
          at.exists(lane, k));
  }

  const Walker& at;
};

// Each block's count, mean and sum of squared deviations. A thread sums around the first value that
// it meets and a block around its own mean, so that no large mean cancels.
template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_moments_kernel(const __grid_constant__ NormWalk walk, const T* x, Wide<T>* sums) {
  using A = Wide<T>;
  using Walker = NormWalker<T, kInterleaved>;
  constexpr int N = Walker::N, K = Walker::kChannels;
  const Walker at(walk);
  const Channels<T, kInterleaved> channels{at};

  const Piece start = at.piece(at.first_item);
  Pack<A, K> pivot, sum{}, squares{};
  if constexpr (kInterleaved) {
    pivot = unpack<T>(at.read(x + start.offset, start));
  } else {
    const int64_t plane = int64_t{at.group} * walk.pixels;
    pivot[0] = widen(load(x + (start.high > start.low ? start.offset + start.low : plane)));
  }
  A count = 0;
#pragma unroll 1
  for (int64_t item = at.first_item; item < at.end; item += kMomentPieces * at.step) {
    Piece pieces[kMomentPieces];
    Words packs[kMomentPieces];
#pragma unroll
    for (int j = 0; j < kMomentPieces; ++j) {
      pieces[j] = at.piece(item + j * at.step);
      packs[j] = at.read(x + pieces[j].offset, pieces[j]);
    }
#pragma unroll
    for (int j = 0; j < kMomentPieces; ++j) {
      const Pack<A, N> values = unpack<T>(packs[j]);
      const int low = pieces[j].low, high = pieces[j].high;
      count += kInterleaved ? high > 0 : max(high - low, 0);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int k = Walker::channel_of(i);
        const A deviation = i >= low && i < high ? values[i] - pivot[k] : 0;
        sum[k] += deviation;
        squares[k] += deviation * deviation;
      }
    }
  }

  const A share = count > 0 ? 1 / count : 0;
  Pack<A, K> mean, weighted;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    mean[k] = pivot[k] + sum[k] * share;
    squares[k] -= sum[k] * sum[k] * share;
    weighted[k] = mean[k] * count;
  }
  sum_columns<1>(
      Pack<A, 1>{{count}}, at.lanes, channels.cell(kRows, 0, 0),
      [&](int lane, int, A total) { store_shared(channels.cell(kScale, lane, 0), total); });
  channels.sum(weighted, [&](int lane, int k, A total) {
    const A block_count = load_shared(channels.cell(kScale, lane, 0));
    const A block_mean = block_count > 0 ? total / block_count : 0;
    store_shared(channels.cell(kMean, lane, k), block_mean);
    channels.save(sums, 0, lane, k, block_count);
    channels.save(sums, 1, lane, k, block_mean);
  });
  const Pack<A, K> block_mean = channels.own(kMean);
#pragma unroll
  for (int k = 0; k < K; ++k) {
    squares[k] += count * (mean[k] - block_mean[k]) * (mean[k] - block_mean[k]);
  }
  channels.sum(squares, [&](int lane, int k, A total) { channels.save(sums, 2, lane, k, total); });
}

template <class A>
__global__ void __launch_bounds__(Totals::kThreads, 1)
    norm_act_statistics_kernel(const A* sums, int parts, int channels, A share, A* batch_mean,
                               A* batch_variance) {
  const int64_t channel = Totals::column();
  const auto entry = [&](int64_t part, int index) {
    return load(sums + (part * 3 + index) * channels + channel, channel < channels);
  };
  const A mean =
      share * Totals::sum<A>(parts, [&](int64_t p) { return entry(p, 0) * entry(p, 1); });
  const A squares = Totals::sum<A>(parts, [&](int64_t p) {
    const A deviation = entry(p, 1) - mean;
    return entry(p, 2) + entry(p, 0) * deviation * deviation;
  });
  store(batch_mean + channel, mean, Totals::writes(channels));
  store(batch_variance + channel, squares < 0 ? 0 : squares * share, Totals::writes(channels));
}

template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_forward_kernel(const __grid_constant__ NormWalk walk,
                            const __grid_constant__ Epilogue transform, const T* x,
                            const T* residual, T* out) {
  using Walker = NormWalker<T, kInterleaved>;
  constexpr int N = Walker::N;
  const Walker at(walk);
  const Channels<T, kInterleaved> channels{at};
  channels.fill(transform);
  const auto mean = channels.own(kMean), scale = channels.own(kScale), bias = channels.own(kBias),
             slope = channels.own(kSlope);
#pragma unroll 1
  for (int64_t item = at.first_item; item < at.end; item += kForwardPieces * at.step) {
    Piece pieces[kForwardPieces];
    Words packs[kForwardPieces], added[kForwardPieces] = {};
#pragma unroll
    for (int j = 0; j < kForwardPieces; ++j) {
      pieces[j] = at.piece(item + j * at.step);
      packs[j] = at.read(x + pieces[j].offset, pieces[j]);
      if (residual) added[j] = at.read(residual + pieces[j].offset, pieces[j]);
    }
#pragma unroll
    for (int j = 0; j < kForwardPieces; ++j) {
      auto z = unpack<T>(packs[j]);
      const auto extra = unpack<T>(added[j]);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int k = Walker::channel_of(i);
        z[i] = (z[i] - mean[k]) * scale[k] + bias[k] + extra[i];
      }
      if (transform.activation == Activation::prelu) {
#pragma unroll
        for (int i = 0; i < N; ++i) z[i] = z[i] > 0 ? z[i] : z[i] * slope[Walker::channel_of(i)];
      } else {
        z = activate(z, transform.activation);
      }
      at.write(out + pieces[j].out_offset, pieces[j], narrow<T>(z));
    }
  }
}

// The gradient at the input z of any activation but PReLU.
template <class A, int N>
__device__ __forceinline__ Pack<A, N> activate_backward(const Pack<A, N>& z, Pack<A, N> grad,
                                                        Activation activation) {
  if (activation == Activation::silu) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A sum = 1 + fast_exp(-z[i]);
      const A gate = std::is_same_v<A, float> ? __fdividef(1.f, float(sum)) : 1 / sum;
      grad[i] *= gate * (1 + z[i] * (1 - gate));
    }
  } else if (activation == Activation::hardswish) {
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] = hardswish_backward(z[i], grad[i]);
  } else if (activation != Activation::none) {
    const A top = activation == Activation::relu6 ? 6 : NAN;  // nothing reaches NaN
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] = z[i] <= 0 || z[i] >= top ? 0 : grad[i];
  }
  return grad;
}

template <class T>
struct BackwardMaps {
  const T *grad_out, *x, *residual;
  T *grad_x, *grad_residual;
};

// With kSums, writes the block's sums of g, g * (x - mean) and the slope's gradient, and then any
// grad_x is that of fixed statistics. Without, reads each channel's offset and tilt from `sums`.
template <class T, bool kInterleaved, bool kSums>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_backward_kernel(const __grid_constant__ NormWalk walk,
                             const __grid_constant__ Epilogue transform, const BackwardMaps<T> maps,
                             Wide<T>* sums) {
  using A = Wide<T>;
  using Walker = NormWalker<T, kInterleaved>;
  constexpr int N = Walker::N, K = Walker::kChannels;
  // Eight channels' coefficients and sums leave registers for one piece of each map.
  constexpr int kPieces = K == 8 ? 1 : kBackwardPieces;
  const Walker at(walk);
  const Channels<T, kInterleaved> channels{at};
  channels.fill(transform, kSums ? nullptr : sums);
  const auto mean = channels.own(kMean), scale = channels.own(kScale), bias = channels.own(kBias),
             slope = channels.own(kSlope);
  Pack<A, K> offset{}, tilt{}, grad_slope{};
  if (!kSums) offset = channels.own(kOffset), tilt = channels.own(kTilt);
#pragma unroll 1
  for (int64_t item = at.first_item; item < at.end; item += kPieces * at.step) {
    Piece pieces[kPieces];
    Words packs[kPieces], grads[kPieces], added[kPieces] = {};
#pragma unroll
    for (int j = 0; j < kPieces; ++j) {
      pieces[j] = at.piece(item + j * at.step);
      packs[j] = at.read(maps.x + pieces[j].offset, pieces[j]);
      grads[j] = at.read(maps.grad_out + pieces[j].out_offset, pieces[j]);
      if (maps.residual) added[j] = at.read(maps.residual + pieces[j].offset, pieces[j]);
    }
#pragma unroll
    for (int j = 0; j < kPieces; ++j) {
      auto centred = unpack<T>(packs[j]), z = unpack<T>(added[j]), g = unpack<T>(grads[j]);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int k = Walker::channel_of(i);
        centred[i] -= mean[k];
        z[i] += centred[i] * scale[k] + bias[k];
      }
      if (transform.activation == Activation::prelu) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const int k = Walker::channel_of(i);
          if (kSums) grad_slope[k] += z[i] > 0 ? 0 : g[i] * z[i];
          g[i] = z[i] > 0 ? g[i] : g[i] * slope[k];
        }
      } else {
        g = activate_backward(z, g, transform.activation);
      }
      if (maps.grad_residual) {
        at.write(maps.grad_residual + pieces[j].offset, pieces[j], narrow<T>(g));
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int k = Walker::channel_of(i);
        if (kSums) offset[k] += g[i], tilt[k] += g[i] * centred[i];
        g[i] = scale[k] * (kSums ? g[i] : g[i] - offset[k] - centred[i] * tilt[k]);
      }
      if (maps.grad_x) at.write(maps.grad_x + pieces[j].offset, pieces[j], narrow<T>(g));
    }
  }
  const int sums_wanted = kSums && sums ? 3 : 0;
#pragma unroll 1
  for (int index = 0; index < sums_wanted; ++index) {
    channels.sum(offset,
                 [&](int lane, int k, A total) { channels.save(sums, index, lane, k, total); });
    offset = tilt;
    tilt = grad_slope;
  }
}

template <class T>
__global__ void __launch_bounds__(Totals::kThreads, 1)
    norm_act_gradients_kernel(const Wide<T>* sums, int parts, int channels, Wide<T> share,
                              const __grid_constant__ NormActBackward data, Wide<T>* corrections) {
  using A = Wide<T>;
  const int64_t channel = Totals::column();
  A totals[3];
#pragma unroll
  for (int64_t index = 0; index < 3; ++index) {
    totals[index] =
        Totals::sum(sums + index * channels, parts, int64_t{3} * channels, channel < channels);
  }
  if (!Totals::writes(channels)) return;
  const A inverse = inverse_deviation<T>(data.transform, channel);
  store(corrections + channel, totals[0] * share);
  store(corrections + channels + channel, totals[1] * share * inverse * inverse);
  if (!data.grad_weight) return;
  store(static_cast<A*>(data.grad_bias) + channel, totals[0]);
  store(static_cast<A*>(data.grad_weight) + channel, totals[1] * inverse);
  store(static_cast<A*>(data.grad_slope) + channel, totals[2]);
}

template <class T, bool kInterleaved>
void run(const NormAct& p, const NormActForward& data, Device& device) {
  using A = Wide<T>;
  const T* x = static_cast<const T*>(data.x);
  Epilogue transform = data.transform;
  if (p.batch_statistics) {
    const auto walk =
        NormWalk::of(p, kInterleaved, x, {}, nullptr, kMomentPieces, blocks_per_multiprocessor);
    A* sums = device.scratch_array<A>(3 * p.channels * walk.parts);
    launch(norm_act_moments_kernel<T, kInterleaved>, walk.grid(kSharedBytes<T>), device.stream(),
           walk, x, sums);
    launch(norm_act_statistics_kernel<A>, Totals::grid<A>(p.channels), device.stream(), sums,
           walk.parts, walk.channels, A(1. / (p.batch * p.pixels)),
           static_cast<A*>(data.batch_mean), static_cast<A*>(data.batch_variance));
    transform.mean = {data.batch_mean, accumulator(p.dtype)};
    transform.variance = {data.batch_variance, accumulator(p.dtype)};
  }
  const auto walk = NormWalk::of(p, kInterleaved, x, {data.residual}, data.out, kForwardPieces,
                                 2 * blocks_per_multiprocessor);
  launch(norm_act_forward_kernel<T, kInterleaved>, walk.grid(kSharedBytes<T>), device.stream(),
         walk, transform, x, static_cast<const T*>(data.residual), static_cast<T*>(data.out));
}

template <class T, bool kInterleaved>
void run(const NormAct& p, const NormActBackward& data, Device& device) {
  using A = Wide<T>;
  const BackwardMaps<T> maps{static_cast<const T*>(data.grad_out), static_cast<const T*>(data.x),
                             static_cast<const T*>(data.residual), static_cast<T*>(data.grad_x),
                             static_cast<T*>(data.grad_residual)};
  const auto walk =
      NormWalk::of(p, kInterleaved, maps.x, {maps.residual, maps.grad_x, maps.grad_residual},
                   maps.grad_out, 2 * kBackwardPieces, blocks_per_multiprocessor);
  const Grid grid = walk.grid(kSharedBytes<T>);
  const bool wants_sums = p.batch_statistics || data.grad_weight;
  A* sums = wants_sums ? device.scratch_array<A>(3 * p.channels * walk.parts) : nullptr;
  BackwardMaps<T> first_pass = maps;
  if (p.batch_statistics) first_pass.grad_x = first_pass.grad_residual = nullptr;
  launch(norm_act_backward_kernel<T, kInterleaved, true>, grid, device.stream(), walk,
         data.transform, first_pass, sums);
  if (!wants_sums) return;
  A* corrections = device.scratch_array<A>(2 * p.channels);
  launch(norm_act_gradients_kernel<T>, Totals::grid<A>(p.channels), device.stream(), sums,
         walk.parts, walk.channels, A(1. / (p.batch * p.pixels)), data, corrections);
  if (!p.batch_statistics) return;
  launch(norm_act_backward_kernel<T, kInterleaved, false>, grid, device.stream(), walk,
         data.transform, maps, corrections);
}

template <class Data>
void run_any(const NormAct& p, const Data& data, Device& device) {
  // A map of one pixel, or of one channel, has both layouts; one of them has longer runs.
  const bool interleaved = p.pixels == 1 || (p.layout == Layout::nhwc && p.out_channels > 1);
  visit_dtype(p.dtype, [&]<class T>(T) {
    interleaved ? run<T, true>(p, data, device) : run<T, false>(p, data, device);
  });
}

}  // namespace
}  // namespace mbaops::cuda

namespace mbaops {

void norm_act_forward(const NormAct& problem, const NormActForward& data, Device& device) {
  cuda::run_any(problem, data, device);
}

void norm_act_backward(const NormAct& problem, const NormActBackward& data, Device& device) {
  cuda::run_any(problem, data, device);
}

}  // namespace mbaops
