// BatchNorm, a residual and an activation:
//   z = (x - mean) * scale + bias + residual,  scale = weight / sqrt(variance + eps),  out = act(z)
//   g = act'(z) * grad_out = grad_residual,  grad_x = scale * (g - offset - (x - mean) * tilt)
// With batch statistics, offset = mean(g) and tilt = mean(g * (x - mean)) / (variance + eps).
// Otherwise both are zero.
//
// Threads walk the map as norm_act.h describes. With batch statistics, each pass reads its inputs
// twice, and a small launch in between adds up the blocks' sums. Memory bandwidth limits the speed.
#include "cuda/norm/norm_act.h"

#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"
#include "cuda/common/tunable.h"
#include "cuda/norm/running_statistics.h"

namespace mbaops::cuda {
namespace {

Tunable blocks_per_multiprocessor("norm_act.blocks", {8, 4, 16});

// The number of pieces of each map that a thread has in flight.
constexpr int kMomentPieces = 4, kForwardPieces = 2, kBackwardPieces = 2;

// Shared memory has one row of each of these for the block's channels, and then the column sums.
enum SharedRow { kMean, kScale, kBias, kSlope, kOffset, kTilt, kSharedRows };
constexpr int kRowSize = kNormLanes * 8;

template <class T>
constexpr int64_t kSharedBytes = kSharedRows * kRowSize * sizeof(Acc<T>) +
                                 column_sum_bytes<Acc<T>>(kNormThreads, kNormLanes, kPackSize<T>);

// A thread's place in the walk, with access to what its block keeps for each channel.
template <class T, bool kNhwc>
struct BlockWalker : NormWalker<T, kNhwc> {
  using A = Acc<T>;
  using NormWalker<T, kNhwc>::NormWalker;
  static constexpr int K = NormWalker<T, kNhwc>::kChannels;

  // The block reads its channels' coefficients once, and each thread gets its own. `corrections` is
  // null, or holds every channel's offset and then every channel's tilt.
  __device__ __forceinline__ Coefficients<Pack<A, K>> coefficients(
      const Epilogue& epilogue, const A* corrections = nullptr) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < this->lanes * K; index += blockDim.x) {
      const int lane = index / K, k = index % K;
      const int channel = this->exists(lane, k) ? this->channel(lane, k) : 0;
      const Coefficients<A> c = cuda::read<T>(epilogue, channel);
      store_shared(cell(kMean, lane, k), c.mean);
      store_shared(cell(kScale, lane, k), c.scale);
      store_shared(cell(kBias, lane, k), c.bias);
      store_shared(cell(kSlope, lane, k), c.slope);
      if (!corrections) continue;
      store_shared(cell(kOffset, lane, k), load(corrections + channel));
      store_shared(cell(kTilt, lane, k), load(corrections + this->walk.channels + channel));
    }
    __syncthreads();
    return {own(kMean), own(kScale), own(kBias), own(kSlope)};
  }

  static __device__ __forceinline__ A* cell(SharedRow row, int lane, int k) {
    return shared_memory<A>() + row * kRowSize + k * kNormLanes + lane;
  }

  __device__ __forceinline__ Pack<A, K> own(SharedRow row) const {
    return generate<K>([&](int k) { return load_shared(cell(row, this->lane, k)); });
  }

  // `sums` has the shape (kinds of sum, parts, channels).
  __device__ __forceinline__ void save(A* sums, int kind, int lane, int k, A value) const {
    const int64_t row = int64_t{kind} * this->walk.parts + this->part;
    store(sums + row * this->walk.channels + this->channel(lane, k), value, this->exists(lane, k));
  }

  // Sums each channel over the block, and saves the results.
  __device__ __forceinline__ void save_sums(A* sums, int kind, const Pack<A, K>& values) const {
    sum_columns<K>(values, this->lanes, cell(kSharedRows, 0, 0),
                   [&](int lane, int k, A total) { save(sums, kind, lane, k, total); });
  }
};

// The sums of x - centre and of its square over `count` values. The variance follows from them
// without cancellation only if the centre is near the mean. V is A or a pack of A.
template <class A, class V = A>
struct Moments {
  A count;
  V centre, sum, squares;

  __device__ __forceinline__ V mean() const {
    return centre + sum * (count > 0 ? fast_divide(A(1), count) : 0);
  }

  __device__ __forceinline__ void move_centre(const V& target) {
    const V step = target - centre, moved_sum = sum - step * count;
    squares -= step * (sum + moved_sum);
    sum = moved_sum, centre = target;
  }
};

// Writes each block's Moments. A thread keeps moving its centre to the mean of the values that it
// has seen, so that neither a large mean nor an outlier costs precision.
template <class T, bool kNhwc>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_moments_kernel(const __grid_constant__ NormWalk walk, const T* x, Acc<T>* sums) {
  using A = Acc<T>;
  const BlockWalker<T, kNhwc> at(walk);
  constexpr int N = kPackSize<T>, K = BlockWalker<T, kNhwc>::K;

  const Piece start = at.piece(at.first_item);
  Moments<A, Pack<A, K>> m{};
  if constexpr (kNhwc) {
    m.centre = unpack<T>(at.read(x + start.offset, start));
  } else {
    const int64_t plane = int64_t{at.group} * walk.pixels;
    m.centre[0] = upcast(load(x + (start.high > start.low ? start.offset + start.low : plane)));
  }
  const auto fetch = [&](const Piece& piece) { return at.read(x + piece.offset, piece); };
  at.template for_each_piece<kMomentPieces>(fetch, [&](const Piece& piece, Words words, bool last) {
    const Pack<A, N> values = unpack<T>(words);
    m.count += kNhwc ? piece.high > 0 : max(piece.high - piece.low, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A deviation = piece.has(i) ? values[i] - m.centre[i % K] : 0;
      m.sum[i % K] += deviation;
      m.squares[i % K] += deviation * deviation;
    }
    if (last) m.move_centre(m.mean());
  });

  // The threads agree on a centre, the block's approximate mean, and add up their sums around it.
  A* scratch = at.cell(kSharedRows, 0, 0);
  sum_columns<1>(Pack<A, 1>{{m.count}}, at.lanes, scratch,
                 [&](int lane, int, A total) { store_shared(at.cell(kScale, lane, 0), total); });
  sum_columns<K>(m.centre * m.count, at.lanes, scratch, [&](int lane, int k, A total) {
    const A count = load_shared(at.cell(kScale, lane, 0)), centre = count > 0 ? total / count : 0;
    store_shared(at.cell(kMean, lane, k), centre);
    at.save(sums, 0, lane, k, count);
    at.save(sums, 1, lane, k, centre);
  });
  m.move_centre(at.own(kMean));
  at.save_sums(sums, 2, m.sum);
  at.save_sums(sums, 3, m.squares);
}

// Merges the blocks' Moments in the same way. `inverse_count` is 1 / (values of a channel).
template <class T, class A = Acc<T>>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    norm_act_statistics_kernel(const A* sums, int64_t parts, int channels, A inverse_count,
                               A* batch_mean, A* batch_variance, const RunningStatistics running) {
  const int64_t channel = ColumnTotals::column();
  const auto entry = [&](int kind, int64_t part) {
    return load(sums + (kind * parts + part) * channels + channel, channel < channels);
  };
  const auto average = [&](auto term) { return inverse_count * ColumnTotals::sum<A>(parts, term); };
  const A centre = average([&](int64_t part) { return entry(0, part) * entry(1, part); });
  const auto moments = [&](int64_t part) {
    Moments<A> m{entry(0, part), entry(1, part), entry(2, part), entry(3, part)};
    m.move_centre(centre);
    return m;
  };
  const A offset = average([&](int64_t part) { return moments(part).sum; });
  const A variance = average([&](int64_t part) { return moments(part).squares; }) - offset * offset;
  store(batch_mean + channel, centre + offset, ColumnTotals::writes(channels));
  store(batch_variance + channel, variance < 0 ? 0 : variance, ColumnTotals::writes(channels));
  if (ColumnTotals::writes(channels))
    track<T>(running, channel, centre + offset, variance < 0 ? 0 : variance);
}

template <class T, bool kNhwc>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_forward_kernel(const __grid_constant__ NormWalk walk,
                            const __grid_constant__ Epilogue epilogue, const T* x,
                            const T* residual, T* out) {
  const BlockWalker<T, kNhwc> at(walk);
  const auto c = at.coefficients(epilogue);
  const auto fetch = [&](const Piece& piece) {
    return Pack<Words, 2>{{at.read(x + piece.offset, piece),
                           residual ? at.read(residual + piece.offset, piece) : Words{}}};
  };
  at.template for_each_piece<kForwardPieces>(fetch, [&](const Piece& piece, const auto& in, bool) {
    const auto z = c.normalise(unpack<T>(in[0])) + unpack<T>(in[1]);
    at.write(out + piece.out_offset, piece, downcast<T>(activate(z, epilogue.activation, c.slope)));
  });
}

template <class T>
struct BackwardMaps {
  const T *grad_out, *x, *residual;
  T *grad_x, *grad_residual;
};

// With kSums, this writes the block's sums of g, of g * (x - mean) and of the slope's gradient, and
// computes grad_x as for fixed statistics. Otherwise it reads each offset and tilt from `sums`.
template <class T, bool kNhwc, bool kSums>
__global__ void __launch_bounds__(kNormThreads, 2)
    norm_act_backward_kernel(const __grid_constant__ NormWalk walk,
                             const __grid_constant__ Epilogue epilogue, const BackwardMaps<T> maps,
                             Acc<T>* sums) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>, K = BlockWalker<T, kNhwc>::K;
  // With eight channels, the coefficients and sums leave registers for only one piece of each map.
  constexpr int kPieces = K == 8 ? 1 : kBackwardPieces;
  const BlockWalker<T, kNhwc> at(walk);
  const auto c = at.coefficients(epilogue, kSums ? nullptr : sums);
  Pack<A, K> offset{}, tilt{}, grad_slope{};
  if (!kSums) offset = at.own(kOffset), tilt = at.own(kTilt);
  const auto fetch = [&](const Piece& piece) {
    return Pack<Words, 3>{{at.read(maps.x + piece.offset, piece),
                           at.read(maps.grad_out + piece.out_offset, piece),
                           maps.residual ? at.read(maps.residual + piece.offset, piece) : Words{}}};
  };
  at.template for_each_piece<kPieces>(fetch, [&](const Piece& piece, const auto& in, bool) {
    const auto x = unpack<T>(in[0]), grad = unpack<T>(in[1]);
    const auto centred = x - c.mean, z = c.normalise(x) + unpack<T>(in[2]);
    Pack<A, N> g;
    if (kSums && epilogue.activation == Activation::prelu) {
#pragma unroll
      for (int i = 0; i < N; ++i) grad_slope[i % K] += z[i] > 0 ? 0 : grad[i] * z[i];
      g = activate_backward(z, grad, Activation::prelu, c.slope);
    } else {
      g = activate_backward(z, grad, epilogue.activation, c.slope);
    }
    if (maps.grad_residual) at.write(maps.grad_residual + piece.offset, piece, downcast<T>(g));
    if constexpr (kSums) {
#pragma unroll
      for (int i = 0; i < N; ++i) offset[i % K] += g[i], tilt[i % K] += g[i] * centred[i];
    } else {
      g = g - offset - centred * tilt;
    }
    if (maps.grad_x) at.write(maps.grad_x + piece.offset, piece, downcast<T>(g * c.scale));
  });
  // The loop stays rolled to keep the code short, so the three sums take turns in `offset`.
#pragma unroll 1
  for (int kind = 0; kind < 3 && kSums && sums; ++kind, offset = tilt, tilt = grad_slope) {
    at.save_sums(sums, kind, offset);
  }
}

template <class T>
__global__ void __launch_bounds__(ColumnTotals::kThreads, 1)
    norm_act_gradients_kernel(const Acc<T>* sums, int64_t parts, int channels, Acc<T> inverse_count,
                              const __grid_constant__ NormActBackward data, Acc<T>* corrections) {
  using A = Acc<T>;
  const int64_t channel = ColumnTotals::column();
  const auto totals = generate<3>(
      [&](int kind) { return ColumnTotals::sum(sums + kind * parts * channels, parts, channels); });
  if (!ColumnTotals::writes(channels)) return;
  const A inverse = inverse_deviation<T>(data.epilogue, channel);
  store(corrections + channel, totals[0] * inverse_count);
  store(corrections + channels + channel, totals[1] * inverse_count * inverse * inverse);
  if (!data.grad_weight) return;
  store(static_cast<A*>(data.grad_bias) + channel, totals[0]);
  store(static_cast<A*>(data.grad_weight) + channel, totals[1] * inverse);
  store(static_cast<A*>(data.grad_slope) + channel, totals[2]);
}

template <class T, bool kNhwc>
void run(const NormAct& p, const NormActForward& data, Device& device) {
  using A = Acc<T>;
  const T* x = static_cast<const T*>(data.x);
  Epilogue epilogue = data.epilogue;
  if (p.batch_statistics) {
    const auto walk =
        NormWalk::of(p, kNhwc, x, {}, nullptr, kMomentPieces, blocks_per_multiprocessor);
    A* sums = device.scratch_array<A>(4 * p.channels * walk.parts);
    launch(norm_act_moments_kernel<T, kNhwc>, walk.grid(kSharedBytes<T>), device.stream(), walk, x,
           sums);
    launch(norm_act_statistics_kernel<T>, ColumnTotals::grid<A>(p.channels), device.stream(), sums,
           walk.parts, walk.channels, A(1. / (p.batch * p.pixels)), data.batch_mean,
           data.batch_variance, data.running);
    epilogue.mean = {data.batch_mean, accumulator(p.dtype)};
    epilogue.variance = {data.batch_variance, accumulator(p.dtype)};
  }
  const auto walk = NormWalk::of(p, kNhwc, x, {data.residual}, data.out, kForwardPieces,
                                 2 * blocks_per_multiprocessor);
  launch(norm_act_forward_kernel<T, kNhwc>, walk.grid(kSharedBytes<T>), device.stream(), walk,
         epilogue, x, data.residual, data.out);
}

template <class T, bool kNhwc>
void run(const NormAct& p, const NormActBackward& data, Device& device) {
  using A = Acc<T>;
  const BackwardMaps<T> maps{static_cast<const T*>(data.grad_out), static_cast<const T*>(data.x),
                             static_cast<const T*>(data.residual), static_cast<T*>(data.grad_x),
                             static_cast<T*>(data.grad_residual)};
  const auto walk = NormWalk::of(p, kNhwc, maps.x, {maps.residual, maps.grad_x, maps.grad_residual},
                                 maps.grad_out, 2 * kBackwardPieces, blocks_per_multiprocessor);
  const Grid grid = walk.grid(kSharedBytes<T>);
  const bool wants_sums = p.batch_statistics || data.grad_weight;
  A* sums = wants_sums ? device.scratch_array<A>(3 * p.channels * walk.parts) : nullptr;
  BackwardMaps<T> first_pass = maps;
  if (p.batch_statistics) first_pass.grad_x = first_pass.grad_residual = nullptr;
  launch(norm_act_backward_kernel<T, kNhwc, true>, grid, device.stream(), walk, data.epilogue,
         first_pass, sums);
  if (!wants_sums) return;
  A* corrections = device.scratch_array<A>(2 * p.channels);
  launch(norm_act_gradients_kernel<T>, ColumnTotals::grid<A>(p.channels), device.stream(), sums,
         walk.parts, walk.channels, A(1. / (p.batch * p.pixels)), data, corrections);
  if (!p.batch_statistics) return;
  launch(norm_act_backward_kernel<T, kNhwc, false>, grid, device.stream(), walk, data.epilogue,
         maps, corrections);
}

template <class Data>
void dispatch(const NormAct& p, const Data& data, Device& device) {
  // A map of one pixel, or of one channel, is in both layouts. This picks the one with longer runs.
  const bool nhwc = p.pixels == 1 || (p.layout == Layout::nhwc && p.out_channels > 1);
  visit_dtype(p.dtype, [&]<class T>(T) {
    nhwc ? run<T, true>(p, data, device) : run<T, false>(p, data, device);
  });
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::norm_act_forward(const NormAct& problem, const NormActForward& data, Device& device) {
  cuda::dispatch(problem, data, device);
}

void mbaops::norm_act_backward(const NormAct& problem, const NormActBackward& data,
                               Device& device) {
  cuda::dispatch(problem, data, device);
}
