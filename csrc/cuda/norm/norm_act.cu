// BatchNorm, a residual and an activation:
//   z = (x - mean) * scale + bias + residual,  scale = weight / sqrt(variance + eps),  out = act(z)
//   g = act'(z) * grad_out = grad_residual,  grad_x = scale * (g - offset - (x - mean) * tilt)
// With batch statistics, offset = mean(g) and tilt = mean(g * (x - mean)) / (variance + eps).
// Otherwise both are zero.
//
// Threads walk the map as norm_act.h describes. With batch statistics, each pass sums over a
// channel and then reads it again to write it. On a small map one block owns its channels and does
// both. On a large one, the blocks of a first launch save their sums, and each block of a second
// launch adds up those of its channels before it writes. Memory bandwidth limits the speed.
#include "cuda/norm/norm_act.h"

#include <utility>

#include "cuda/common/epilogue.h"
#include "cuda/common/partial_sums.h"
#include "cuda/common/tunable.h"
#include "cuda/norm/running_statistics.h"

namespace mbaops::cuda {
namespace {

Tunable blocks_per_multiprocessor("norm_act.blocks", {8, 4, 16});
// A block reads this many KiB of a map twice in about the time that a second launch would add.
Tunable owned_kib("norm_act.owned_kib", {64, 32, 128});

// The number of pieces of each map that a thread has in flight.
constexpr int kMomentPieces = 4, kForwardPieces = 2, kBackwardPieces = 2;
// The number of concatenated maps that one launch takes.
constexpr int kMapsAtOnce = 4;
// Neither pass has more sums for a channel.
constexpr int kSums = 4;

// A pass is one `whole` launch, or a launch that saves each block's `sum` and one to `finish`.
enum class Phase { whole, sum, finish };

template <class Data>
struct Job {
  struct Map {
    NormWalk walk;
    Data data;
    void* saved;  // the blocks' sums, as (groups, kSums, channels of a lane, parts, lanes)
    int first_block;
  } maps[kMapsAtOnce];
  Phase phase;
  bool batch_statistics;
  double inverse_count;  // of a channel's values

  __device__ __forceinline__ const Map& own_map() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMapsAtOnce; ++i) index += blockIdx.x >= maps[i].first_block;
    return maps[index];
  }
};

// Shared memory has one row of each of these for the block's channels, and then the column sums.
enum SharedRow { kMean, kScale, kBias, kSlope, kOffset, kTilt, kTotals, kRows = kTotals + kSums };
constexpr int kRowSize = kNormLanes * 8;

// A thread's place in the walk, with access to what its block keeps for each channel.
template <class T, bool kNhwc>
struct BlockWalker : NormWalker<T, kNhwc> {
  using A = Acc<T>;
  static constexpr int K = NormWalker<T, kNhwc>::kChannels;

  template <class Map>
  __device__ __forceinline__ explicit BlockWalker(const Map& map)
      : NormWalker<T, kNhwc>(map.walk, blockIdx.x - map.first_block), saved(map.saved) {}

  static int64_t shared_bytes(int threads, bool sums) {
    return kRows * kRowSize * sizeof(A) +
           (sums ? column_sum_bytes<A>(threads, kNhwc ? kNormLanes : 1, 3 * K) : 0);
  }

  static __device__ __forceinline__ A* cell(int row, int lane, int k) {
    return shared_memory<A>() + row * kRowSize + k * kNormLanes + lane;
  }

  __device__ __forceinline__ Pack<A, K> own(int row) const {
    return generate<K>([&](int k) { return load_shared(cell(row, this->lane, k)); });
  }

  // One thread calls f(lane, k, channel) for each of the block's channels. Spare ones stand for
  // channel 0, so that they can be read.
  template <class F>
  __device__ __forceinline__ void for_each_channel(F f) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < this->lanes * K; index += blockDim.x) {
      const int lane = index / K, k = index % K;
      f(lane, k, this->exists(lane, k) ? this->channel(lane, k) : 0);
    }
  }

  // Whether this block writes the results that a channel has only once.
  __device__ __forceinline__ bool reports(int lane, int k) const {
    return this->part == 0 && this->exists(lane, k);
  }

  // The block gets each channel's coefficients from make(lane, k, channel), and each thread its
  // own.
  template <class Make>
  __device__ __forceinline__ Coefficients<Pack<A, K>> coefficients(Make make) const {
    for_each_channel([&](int lane, int k, int channel) {
      const Coefficients<A> c = make(lane, k, channel);
      store_shared(cell(kMean, lane, k), c.mean);
      store_shared(cell(kScale, lane, k), c.scale);
      store_shared(cell(kBias, lane, k), c.bias);
      store_shared(cell(kSlope, lane, k), c.slope);
    });
    __syncthreads();
    return {own(kMean), own(kScale), own(kBias), own(kSlope)};
  }

  // Sums values[i] over the block, and leaves it in `total(first + i / K, lane, i % K)`.
  template <int M>
  __device__ __forceinline__ void add_up(int first, const Pack<A, M>& values) const {
    sum_columns<M>(values, this->lanes, cell(kRows, 0, 0), [&](int lane, int i, A sum) {
      store_shared(cell(kTotals + first + i / K, lane, i % K), sum);
    });
  }

  static __device__ __forceinline__ A total(int kind, int lane, int k) {
    return load_shared(cell(kTotals + kind, lane, k));
  }

  // The saved sums of a kind, for the k-th channel of each lane of each part, lie side by side.
  __device__ __forceinline__ A* saved_row(int kind, int k) const {
    const int64_t row = (int64_t{this->group} * kSums + kind) * K + k;
    return static_cast<A*>(saved) + row * this->walk.parts * this->lanes;
  }

  __device__ __forceinline__ void save(int kind, int lane, int k, A value) const {
    store(saved_row(kind, k) + this->part * this->lanes + lane, value);
  }

  // Calls use(read) for this thread's share of the parts. read(kind, k) gives what that part saved.
  template <class Use>
  __device__ __forceinline__ void for_each_saved(Use use) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < this->walk.parts * this->lanes; i += blockDim.x) {
      use([&](int kind, int k) { return load(saved_row(kind, k) + i); });
    }
  }

  void* const& saved;
};

// The sums of x - centre and of its square over `count` values, for K channels. The variance
// follows from them without cancellation only if the centre is near the mean. So the centre keeps
// moving to the mean of the values seen, and neither a large mean nor an outlier costs precision.
template <class A, int K>
struct Moments {
  Pack<A, K> sum, squares, centre;
  A count;

  __device__ __forceinline__ void move_centre(const Pack<A, K>& target) {
    const auto step = target - centre, moved_sum = sum - step * count;
    squares -= step * (sum + moved_sum);
    sum = moved_sum, centre = target;
  }

  __device__ __forceinline__ void recentre() {
    move_centre(centre + sum * (count > 0 ? fast_divide(A(1), count) : 0));
  }
};

// Where the block's totals and the saved sums hold each field of the Moments.
enum MomentKind { kSum, kSquares, kCentre, kCount };

// Returns the Moments of this thread's pieces.
template <class T, bool kNhwc>
__device__ __forceinline__ auto moments_of_pieces(const BlockWalker<T, kNhwc>& at, const T* x) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>, K = BlockWalker<T, kNhwc>::K;
  const Piece start = at.piece(at.first_item);
  Moments<A, K> m{};
  if constexpr (kNhwc) {
    m.centre = unpack<T>(at.read(x + start.offset, start));
  } else {
    const int64_t plane = int64_t{at.group} * at.walk.pixels;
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
    if (last) m.recentre();
  });
  return m;
}

// Returns the Moments of this thread's share of the blocks of the first launch.
template <class T, bool kNhwc>
__device__ __forceinline__ auto moments_of_parts(const BlockWalker<T, kNhwc>& at) {
  constexpr int K = BlockWalker<T, kNhwc>::K;
  Moments<Acc<T>, K> m{};
  at.for_each_saved([&](auto read) {
    const auto row = [&](int kind) { return generate<K>([&](int k) { return read(kind, k); }); };
    Moments<Acc<T>, K> part{row(kSum), row(kSquares), row(kCentre), read(kCount, 0)};
    if (m.count == 0) m.centre = part.centre;
    part.move_centre(m.centre);
    m.sum += part.sum, m.squares += part.squares, m.count += part.count;
    m.recentre();
  });
  return m;
}

// The centre that a block's threads agree on: their approximate mean.
template <class Walker>
__device__ __forceinline__ auto common_centre(int lane, int k) {
  const auto count = Walker::total(kCount, lane, 0);
  return count > 0 ? Walker::total(kCentre, lane, k) / count : 0;
}

// Leaves the sums of all threads' Moments, around their common centre, in the block's totals.
template <class Walker, class A, int K>
__device__ __forceinline__ void add_up_moments(const Walker& at, Moments<A, K> m) {
  at.add_up(kCentre,
            generate<K + 1>([&](int i) { return m.count * (i < K ? m.centre[i % K] : 1); }));
  m.move_centre(generate<K>([&](int k) { return common_centre<Walker>(at.lane, k); }));
  at.add_up(kSum, generate<2 * K>([&](int i) { return i < K ? m.sum[i % K] : m.squares[i % K]; }));
}

template <class T, bool kNhwc, bool kBatchStatistics>
__global__ void __launch_bounds__(kMostNormThreads, 1)
    norm_act_forward_kernel(const __grid_constant__ Job<NormActForward> job) {
  using A = Acc<T>;
  using Walker = BlockWalker<T, kNhwc>;
  const auto& map = job.own_map();
  const NormActForward& data = map.data;
  const Epilogue& epilogue = data.epilogue;
  const Walker at(map);
  const T *x = static_cast<const T*>(data.x), *residual = static_cast<const T*>(data.residual);

  if constexpr (kBatchStatistics) {
    if (job.phase == Phase::finish && !data.out && at.part > 0) return;
    add_up_moments(at,
                   job.phase == Phase::finish ? moments_of_parts(at) : moments_of_pieces(at, x));
    if (job.phase == Phase::sum) {
      return at.for_each_channel([&](int lane, int k, int) {
        at.save(kSum, lane, k, at.total(kSum, lane, k));
        at.save(kSquares, lane, k, at.total(kSquares, lane, k));
        at.save(kCentre, lane, k, common_centre<Walker>(lane, k));
        if (k == 0) at.save(kCount, lane, 0, at.total(kCount, lane, 0));
      });
    }
  }
  const auto c = at.coefficients([&](int lane, int k, int channel) {
    Coefficients<A> own = read<T>(epilogue, channel);
    if constexpr (kBatchStatistics) {
      const A inverse_count = job.inverse_count, offset = at.total(kSum, lane, k) * inverse_count;
      const A spread = at.total(kSquares, lane, k) * inverse_count - offset * offset;
      const A variance = spread < 0 ? 0 : spread;
      own.mean = common_centre<Walker>(lane, k) + offset;
      own.scale *= inverse_sqrt(variance + A(epilogue.eps));
      if (at.reports(lane, k)) {
        store(static_cast<A*>(data.batch_mean) + channel, own.mean);
        store(static_cast<A*>(data.batch_variance) + channel, variance);
        track<T>(data.running, channel, own.mean, variance);
      }
    }
    return own;
  });
  if (!data.out) return;

  const auto fetch = [&](const Piece& piece) {
    return Pack<Words, 2>{{at.read(x + piece.offset, piece),
                           residual ? at.read(residual + piece.offset, piece) : Words{}}};
  };
  T* out = static_cast<T*>(data.out);
  at.template for_each_piece<kForwardPieces>(fetch, [&](const Piece& piece, const auto& in, bool) {
    const auto z = c.normalise(unpack<T>(in[0])) + unpack<T>(in[1]);
    at.write(out + piece.out_offset, piece, downcast<T>(activate(z, epilogue.activation, c.slope)));
  });
}

// The sums of the backward pass: of g, of g * (x - mean), and the slope's gradient.
enum GradientKind { kPlain, kCentred, kOfSlope, kGradientKinds };

template <class T, bool kNhwc>
__global__ void __launch_bounds__(kMostNormThreads, 1)
    norm_act_backward_kernel(const __grid_constant__ Job<NormActBackward> job) {
  using A = Acc<T>;
  constexpr int N = kPackSize<T>, K = BlockWalker<T, kNhwc>::K;
  // With eight channels, the coefficients and sums leave registers for only one piece of each map.
  constexpr int kPieces = K == 8 ? 1 : kBackwardPieces;
  const auto& map = job.own_map();
  const NormActBackward& data = map.data;
  const Epilogue& epilogue = data.epilogue;
  const BlockWalker<T, kNhwc> at(map);
  // With fixed statistics the first launch writes the maps, which leaves the parameters' gradients.
  if (job.phase == Phase::finish && !job.batch_statistics && at.part > 0) return;
  const auto c = at.coefficients([&](int, int, int channel) { return read<T>(epilogue, channel); });

  // Calls use(piece, x - mean, z, grad_out, g) for this thread's pieces.
  const auto for_each_piece = [&](auto use) {
    const auto fetch = [&](const Piece& piece) {
      const auto words = [&](const void* map, int64_t offset) {
        return at.read(static_cast<const T*>(map) + offset, piece);
      };
      return Pack<Words, 3>{{words(data.x, piece.offset), words(data.grad_out, piece.out_offset),
                             data.residual ? words(data.residual, piece.offset) : Words{}}};
    };
    at.template for_each_piece<kPieces>(fetch, [&](const Piece& piece, const auto& in, bool) {
      const auto x = unpack<T>(in[0]), grad = unpack<T>(in[1]);
      const auto z = c.normalise(x) + unpack<T>(in[2]);
      // The slopes stay in shared memory, which leaves their registers to the sums.
      const auto g = epilogue.activation == Activation::prelu
                         ? activate_backward(z, grad, Activation::prelu, at.own(kSlope))
                         : activate_backward(z, grad, epilogue.activation);
      use(piece, x - c.mean, z, grad, g);
    });
  };
  const auto write = [&](void* map, const Piece& piece, const Pack<A, N>& values) {
    if (map) at.write(static_cast<T*>(map) + piece.offset, piece, downcast<T>(values));
  };

  Pack<A, kGradientKinds * K> sums{};
  if (job.phase == Phase::finish) {
    at.for_each_saved([&](auto read) {
      sums += generate<kGradientKinds * K>([&](int i) { return read(i / K, i % K); });
    });
  } else {
    for_each_piece([&](const Piece& piece, auto centred, auto z, auto grad, auto g) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums[kPlain * K + i % K] += g[i];
        sums[kCentred * K + i % K] += g[i] * centred[i];
      }
      if (epilogue.activation == Activation::prelu) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[kOfSlope * K + i % K] += z[i] > 0 ? 0 : grad[i] * z[i];
      }
      if (job.batch_statistics) return;
      write(data.grad_residual, piece, g);
      write(data.grad_x, piece, g * c.scale);
    });
  }
  if (!job.batch_statistics && !data.grad_weight) return;

  at.add_up(0, sums);
  at.for_each_channel([&](int lane, int k, int channel) {
    const auto totals = generate<kGradientKinds>([&](int kind) { return at.total(kind, lane, k); });
    if (job.phase == Phase::sum) {
#pragma unroll
      for (int kind = 0; kind < kGradientKinds; ++kind) at.save(kind, lane, k, totals[kind]);
      return;
    }
    const A inverse = inverse_deviation<T>(epilogue, channel), inverse_count = job.inverse_count;
    store_shared(at.cell(kOffset, lane, k), totals[kPlain] * inverse_count);
    store_shared(at.cell(kTilt, lane, k), totals[kCentred] * inverse_count * inverse * inverse);
    if (!data.grad_weight || !at.reports(lane, k)) return;
    store(static_cast<A*>(data.grad_bias) + channel, totals[kPlain]);
    store(static_cast<A*>(data.grad_weight) + channel, totals[kCentred] * inverse);
    store(static_cast<A*>(data.grad_slope) + channel, totals[kOfSlope]);
  });
  if (job.phase == Phase::sum || !job.batch_statistics) return;

  __syncthreads();
  const auto offset = at.own(kOffset), tilt = at.own(kTilt);
  for_each_piece([&](const Piece& piece, auto centred, auto, auto, auto g) {
    write(data.grad_residual, piece, g);
    write(data.grad_x, piece, (g - offset - centred * tilt) * c.scale);
  });
}

template <class T>
NormWalk walk_of(const NormAct& p, bool nhwc, const NormActForward& data, bool sums) {
  NormWalk walk = NormWalk::of(p, nhwc, static_cast<const T*>(data.x), {data.residual}, data.out);
  sums ? walk.share_sums(nhwc, kMomentPieces, blocks_per_multiprocessor, owned_kib << 10)
       : walk.share(nhwc, kForwardPieces, 2 * blocks_per_multiprocessor);
  return walk;
}

template <class T>
NormWalk walk_of(const NormAct& p, bool nhwc, const NormActBackward& data, bool sums) {
  NormWalk walk = NormWalk::of(p, nhwc, static_cast<const T*>(data.x),
                               {data.residual, data.grad_x, data.grad_residual}, data.grad_out);
  sums ? walk.share_sums(nhwc, kBackwardPieces, blocks_per_multiprocessor, owned_kib << 10)
       : walk.share(nhwc, 2 * kBackwardPieces, blocks_per_multiprocessor);
  return walk;
}

// Launches `kernel` on the maps, once or in two phases. `sums` says whether it sums over channels.
template <class T, bool kNhwc, class Data>
void run(void (*kernel)(Job<Data>), const std::vector<NormActMap<Data>>& maps, bool sums,
         Device& device) {
  using Walker = BlockWalker<T, kNhwc>;
  const NormAct& p = maps[0].problem;
  for (size_t first = 0; first < maps.size(); first += kMapsAtOnce) {
    const size_t count = std::min<size_t>(kMapsAtOnce, maps.size() - first);
    Job<Data> job{};
    job.batch_statistics = p.batch_statistics, job.inverse_count = 1. / (p.batch * p.pixels);
    int64_t blocks = 0;
    int threads = 0;
    for (auto& map : job.maps) map.first_block = INT32_MAX;
    for (size_t i = 0; i < count; ++i) {
      const auto& [problem, data] = maps[first + i];
      const NormWalk walk = walk_of<T>(problem, kNhwc, data, sums);
      job.maps[i] = {walk, data, nullptr, checked_int(blocks)};
      blocks += walk.blocks(), threads = std::max(threads, walk.threads);
      if (sums && walk.parts > 1) job.phase = Phase::sum;
    }
    for (size_t i = 0; i < count && job.phase == Phase::sum; ++i) {
      const NormWalk& walk = job.maps[i].walk;
      job.maps[i].saved =
          device.scratch_array<Acc<T>>(walk.blocks() * kSums * Walker::K * walk.lanes);
    }
    const Grid grid{blocks, threads, Walker::shared_bytes(threads, sums)};
    launch(kernel, grid, device.stream(), job);
    if (std::exchange(job.phase, Phase::finish) == Phase::sum) {
      launch(kernel, grid, device.stream(), job);
    }
  }
}

template <class T, bool kNhwc>
void run(const std::vector<NormActMap<NormActForward>>& maps, Device& device) {
  const bool sums = maps[0].problem.batch_statistics;
  run<T, kNhwc>(
      sums ? norm_act_forward_kernel<T, kNhwc, true> : norm_act_forward_kernel<T, kNhwc, false>,
      maps, sums, device);
}

template <class T, bool kNhwc>
void run(const std::vector<NormActMap<NormActBackward>>& maps, Device& device) {
  const bool sums = maps[0].problem.batch_statistics || maps[0].data.grad_weight;
  run<T, kNhwc>(norm_act_backward_kernel<T, kNhwc>, maps, sums, device);
}

template <class Data>
void dispatch(const std::vector<NormActMap<Data>>& maps, Device& device) {
  const NormAct& p = maps[0].problem;
  // A map of one pixel, or of one channel, is in both layouts. This picks the one with longer runs.
  const bool nhwc = p.pixels == 1 || (p.layout == Layout::nhwc && p.out_channels > 1);
  visit_dtype(p.dtype,
              [&]<class T>(T) { nhwc ? run<T, true>(maps, device) : run<T, false>(maps, device); });
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::norm_act_forward(const std::vector<NormActMap<NormActForward>>& maps, Device& device) {
  cuda::dispatch(maps, device);
}

void mbaops::norm_act_backward(const std::vector<NormActMap<NormActBackward>>& maps,
                               Device& device) {
  cuda::dispatch(maps, device);
}
