// The MRB on tensor cores, with up to 256 output channels (see MrbMma in core/mrb.h):
//   out = shortcut(residual) + b_project + w_project hardswish(b_depthwise + depthwise3x3(active)),
//   active = hardswish(b_expand + w_expand layer_norm(x))
//
// A block owns a tile of output pixels, and takes the hidden channels in chunks of 64 bytes, which
// exist only in shared memory. Its warps have two roles, because no thread has registers for both.
// Four producers make `active` for the tile and its halo, with x in registers as matrix operands.
// Four consumers project, with the output's sums in registers. All eight share the filter.
//
// In one step the block produces a chunk, filters the one before and projects the one before that,
// so a step has a single barrier. Producers filter last and consumers first, which keeps the tensor
// cores busy during the filter's arithmetic. Tensor cores and shared memory limit the speed.
//
// Where the tiles would leave most multiprocessors idle, several blocks share the hidden channels
// of a tile, and a second launch adds up their sums.
#include "core/mrb.h"

#include <algorithm>

#include "cuda/common/map.h"
#include "cuda/common/reduce.h"
#include "cuda/common/tunable.h"
#include "cuda/mrb/mrb_hidden.h"

namespace mbaops::cuda {
namespace {

// A block that shares a tile takes at least this many chunks.
Tunable fewest_chunks("mrb.chunks", {4, 8, 2});

constexpr int kRoleThreads = 128, kThreads = 2 * kRoleThreads, kTileColumns = 16;

// Neither x nor the output has more than kWidth channels. Without kExpands, x is the hidden map,
// and may have any number.
template <class T, int kChannels, bool kExpanding>
struct Config {
  using Value = T;
  static constexpr bool kExpands = kExpanding;
  static constexpr int kWidth = kChannels, N = kPackSize<T>, kChunk = 4 * N;
  // A consumer warp has up to 160 registers of sums, for 64 channels of this many pixels.
  static constexpr int kWarpPixels = kWidth == 64 ? 48 : 80;
  static constexpr int kPixels = kWarpPixels * 256 / kWidth;
  // A producer has up to 128 registers of x, for a quarter of the channels of kRuns pixels.
  static constexpr int kRuns = kWidth == 256 ? 4 : 8, kHaloPixels = 32 * kRuns;
  // The weights come from the L2 cache, but the hidden map comes from memory and takes longer.
  static constexpr int kStages = kExpands ? 2 : 4;
  // The number of 16-byte packs of the output for each thread.
  static constexpr int kRounds = kPixels * kWidth / N / kThreads;
};

// A map that is `packed` moves 16 bytes of channels at a time.
struct Operand : Map<> {
  bool packed;
};

struct MrbTiling {
  Operand x, residual, out;
  Split rows, cols, parts;  // `parts` cuts the hidden channels
  Divisor halo_width;
  int hidden_channels;
  bool packed_weights;
  float* sums;  // (tiles, parts, kPixels, kWidth), or null if there is one part
};

// The rows of coefficients that finish each output channel.
enum FinishRow { kMean, kScale, kShift, kProjectBias, kFinishRows };

template <class C, class T = typename C::Value>
struct Pipeline {
  // A producer's input is a chunk of w_expand, or else of the hidden map. The padding of the
  // weights keeps two adjacent rows in different banks.
  T inputs[C::kStages][C::kExpands ? C::kChunk : C::kHaloPixels]
          [C::kExpands ? C::kWidth + 32 : C::kChunk];
  T project[2][C::kWidth][C::kChunk];
  T active[2][C::kHaloPixels][C::kChunk], filtered[2][C::kPixels][C::kChunk];
  T filters[2][9 * C::kChunk], filter_biases[2][C::kChunk], input_biases[C::kStages][C::kChunk];
  float ln_weight[C::kWidth], ln_bias[C::kWidth];
};

// This takes the pipeline's place after the last step.
template <class C>
struct Results {
  float coefficients[kFinishRows][C::kWidth], sums[C::kPixels][C::kWidth + 8];
};

struct Tile {
  __device__ __forceinline__ Tile(const MrbTiling& t, int number) : number(number), image(number) {
    left = t.cols.peel_start(image);
    top = t.rows.peel_start(image);
  }

  // Returns the position of the tile's pixel `index`, with a halo of 0 or 1. Its channel is
  // negative if the pixel lies outside the tile or the map, and still aligned, since cp.async names
  // it.
  __device__ __forceinline__ Position pixel(const MrbTiling& t, int index, int halo,
                                            int channel) const {
    const int col = left - halo + (halo ? t.halo_width : t.cols.size).peel(index);
    const int row = top - halo + index;
    const bool exists =
        index < t.rows.size + 2 * halo && within(row, t.x.height) && within(col, t.x.width);
    return {image, exists ? channel : -8, row, col};
  }

  int number, image, left, top;
};

__device__ __forceinline__ int64_t offset_of(const Operand& map, const Position& at) {
  return map.offset(at.image, at.channel, at.row, at.col);
}

__device__ __forceinline__ int channels_from(const Operand& map, const Position& at) {
  return at.channel < 0 ? 0 : map.channels - at.channel;
}

// Loads kPacks packs at each of K positions, 64 bytes apart. `packed` is the map's, as a constant,
// so that no branch keeps the loads from being in flight together.
template <int kPacks, class T, int K>
__device__ __forceinline__ Pack<Words, K * kPacks> load_channels(const T* data, const Operand& map,
                                                                 const Pack<Position, K>& at,
                                                                 bool packed) {
  return generate<K * kPacks>([&](int i) {
    const int skipped = i % kPacks * 4 * kPackSize<T>;
    const int count = channels_from(map, at[i / kPacks]) - skipped;
    const T* first = data + offset_of(map, at[i / kPacks]);
    if (packed) return load_words(first + skipped, count, true);
    return bit_cast<Words>(
        gather<kPackSize<T>>(first + skipped * map.channel_stride, map.channel_stride, count));
  });
}

template <int N>
__device__ __forceinline__ Pack<float, N> load_floats(const float* shared) {
  return bit_cast<Pack<float, N>>(
      generate<N / 4>([&](int i) { return load_shared(as_pack<4>(shared + 4 * i)); }));
}

// `project` and `filtered` permute each row's packs, so that ldmatrix has no bank conflicts.
template <class T>
__device__ __forceinline__ int swizzled(int row, int channel) {
  return channel ^ (row >> 1 & 3) * kPackSize<T>;
}

// The threads of one role copy a matrix to target(row, column), padded with zeros.
template <int kRows, int kColumns, class T, class Target>
__device__ __forceinline__ void stage_matrix(Target target, const T* source, int rows, int columns,
                                             int pitch, bool packed) {
  constexpr int kPacks = kColumns / kPackSize<T>, kStep = kRoleThreads / kPacks;
  const int first = threadIdx.x % kRoleThreads / kPacks;
  const int column = threadIdx.x % kPacks * kPackSize<T>;
  source += int64_t{first} * pitch + column;
  const auto copy = [&](int row, bool whole) {
    stage_pack(target(row, column), source, row < rows ? columns - column : 0, whole);
    source += int64_t{kStep} * pitch;
  };
  if (packed) {
#pragma unroll
    for (int row = 0; row < kRows; row += kStep) copy(first + row, true);
  } else {
#pragma unroll 1
    for (int row = 0; row < kRows; row += kStep) copy(first + row, false);
  }
}

// Copies the chunk from channel `first` of an array with kEach values for each hidden channel. An
// absent array is zero, and `spare` is then an address that the copy names but does not read.
template <int kEach, class T, int kSize>
__device__ __forceinline__ void stage_array(const MrbTiling& t, T (&target)[kSize],
                                            const void* array, int first, const void* spare) {
  const int index = threadIdx.x % kRoleThreads * kPackSize<T>;
  if (index >= kSize) return;
  const int count = array ? min(t.hidden_channels - first, kSize / kEach) * kEach - index : 0;
  stage_pack(target + index,
             static_cast<const T*>(array ? array : spare) + int64_t{first} * kEach + index, count,
             t.packed_weights);
}

// Sixteen lanes, with four bytes of channels each, run down one column of the tile.
template <class C>
__device__ __forceinline__ void filter_columns(const MrbTiling& t, Pipeline<C>& shared,
                                               int buffer) {
  using T = typename C::Value;
  constexpr int V = 4 / sizeof(T);
  const int col = threadIdx.x / 16, channel = threadIdx.x % 16 * V;
  if (col >= t.cols.size) return;
  ColumnFilter<float, V> filter;
#pragma unroll
  for (int i = 0; i < 9 * V; i += V) {
    filter.set_weights(i,
                       upcast(load_shared(as_pack<V>(&shared.filters[buffer][9 * channel + i]))));
  }
  filter.bias = upcast(load_shared(as_pack<V>(&shared.filter_biases[buffer][channel])));
  const T* source = &shared.active[buffer][col][channel];
  const auto fetch = [&] {
    return generate<3>([&](int j) {
      return load_shared(reinterpret_cast<const uint32_t*>(source + j * C::kChunk));
    });
  };
  // Each row is fetched while the one before it is filtered. The last is fetched twice.
  auto fetched = fetch();
  const auto next = [&](bool has_more) {
    const auto row = generate<3>([&](int j) { return upcast(bit_cast<Pack<T, V>>(fetched[j])); });
    if (has_more) source += t.halo_width * C::kChunk;
    fetched = fetch();
    return filter.push(row);
  };
  next(true);
  next(true);
#pragma unroll 2
  for (int rows = t.rows.size, pixel = col; rows > 0; --rows, pixel += t.cols.size) {
    auto values = hardswish(next(rows > 1));
    if constexpr (V == 1) values[0] = round_to_tf32(values[0]);
    store_shared(as_pack<V>(&shared.filtered[buffer][pixel][swizzled<T>(pixel, channel)]),
                 downcast<T>(values));
  }
}

// With g = lane / 4 and t = lane % 4, a producer has pack t of each chunk, for every eighth pixel
// of its warp's quarter of the tile and its halo.
template <class C>
__device__ __forceinline__ int produced_pixel(int run) {
  return threadIdx.x % kRoleThreads / kWarpSize * 8 * C::kRuns + 8 * run +
         threadIdx.x % kWarpSize / 4;
}

// Makes the hidden map from x. The product takes its output channels in an order that leaves each
// lane eight adjacent ones: column n of the j-th product is channel 8 * (n / 2) + 2 * j + n % 2.
template <class C, class T = typename C::Value>
struct Expander {
  static constexpr int kPacks = C::kWidth / 32;
  // x[kPacks * run + s] holds a pixel's channels from 32s + 8t.
  Pack<Words, C::kRuns * kPacks> x;

  __device__ __forceinline__ void stage(const MrbTiling& t, const MrbMma& data,
                                        const Pack<Position, C::kRuns>&, Pipeline<C>& shared,
                                        int first, int buffer) const {
    stage_matrix<C::kChunk, C::kWidth>(
        [&](int row, int column) { return &shared.inputs[buffer][row][column]; },
        static_cast<const T*>(data.w_expand) + int64_t{first} * t.x.channels,
        t.hidden_channels - first, t.x.channels, t.x.channels, t.packed_weights);
  }

  // Drops the first run's pixel, and appends another. A loop over the runs can thus stay rolled.
  __device__ __forceinline__ void push(const Pack<Words, kPacks>& pixel) {
    constexpr int kKept = (C::kRuns - 1) * kPacks;
#pragma unroll
    for (int i = 0; i < kKept; ++i) x[i] = x[i + kPacks];
#pragma unroll
    for (int s = 0; s < kPacks; ++s) x[kKept + s] = pixel[s];
  }

  __device__ __forceinline__ void load_x(const MrbTiling& t, const T* data, const Tile& tile,
                                         const Pack<Position, C::kRuns>& at) {
    if (t.x.packed) {
      x = load_channels<kPacks>(data, t.x, at, true);
      return;
    }
    x = {};
#pragma unroll 1
    for (int run = 0; run < C::kRuns; ++run) {
      const Pack<Position, 1> one{{tile.pixel(t, produced_pixel<C>(run), 1, threadIdx.x % 4 * 8)}};
      push(load_channels<kPacks>(data, t.x, one, false));
    }
  }

  __device__ __forceinline__ void layer_norm(const Pipeline<C>& shared, int channels, float eps) {
    const int first = threadIdx.x % 4 * 8;
    const float inverse_count = fast_divide(1.f, static_cast<float>(channels));
    const auto average = [&](const Pack<float, 8>& v) {
      const float sum = (v[0] + v[1]) + (v[2] + v[3]) + ((v[4] + v[5]) + (v[6] + v[7]));
      return warp_sum(sum, 1, 4) * inverse_count;
    };
#pragma unroll 1
    for (int run = 0; run < C::kRuns; ++run) {
      auto values = generate<kPacks>([&](int s) { return unpack<T>(x[s]); });
      Pack<float, 8> sums = values[0], squares{};
#pragma unroll
      for (int s = 1; s < kPacks; ++s) sums += values[s];
      const float mean = average(sums);
#pragma unroll
      for (int s = 0; s < kPacks; ++s) {
        values[s] = generate<8>(
            [&](int i) { return 32 * s + i < channels - first ? values[s][i] - mean : 0; });
        squares += values[s] * values[s];
      }
      const float inverse = inverse_sqrt(average(squares) + eps);
      push(generate<kPacks>([&](int s) {
        const auto weight = load_floats<8>(&shared.ln_weight[32 * s + first]),
                   bias = load_floats<8>(&shared.ln_bias[32 * s + first]);
        return bit_cast<Words>(downcast<T>(values[s] * inverse * weight + bias));
      }));
    }
  }

  // Returns the hidden map's values, with their bias, for four runs from `run`.
  __device__ __forceinline__ Pack<Pack<float, 8>, 4> make(const Pipeline<C>& shared, int buffer,
                                                          int run,
                                                          const Pack<float, 8>& bias) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
    Pack<Pack<float, 8>, 4> sums{{bias, bias, bias, bias}};
#pragma unroll
    for (int s = 0; s < kPacks; ++s) {
      const auto w = generate<4>([&](int j) {
        const T* row = shared.inputs[buffer][g / 2 * 8 + 2 * j + g % 2];
        return load_shared(reinterpret_cast<const Words*>(row + 32 * s + 8 * t));
      });
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          const Words &upper = x[(run + r) * kPacks + s], &lower = x[(run + r + 1) * kPacks + s];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            mma<T>(sums[r][2 * j], sums[r][2 * j + 1], sums[r + 1][2 * j], sums[r + 1][2 * j + 1],
                   {{upper[i], lower[i], upper[i + 1], lower[i + 1]}}, {{w[j][i], w[j][i + 1]}});
          }
        }
      }
    }
    return sums;
  }
};

// Reads the hidden map from memory.
template <class C, class T = typename C::Value>
struct Loader {
  __device__ __forceinline__ void stage(const MrbTiling& t, const MrbMma& data,
                                        const Pack<Position, C::kRuns>& at, Pipeline<C>& shared,
                                        int first, int buffer) const {
#pragma unroll
    for (int r = 0; r < C::kRuns; ++r) {
      stage_pack(&shared.inputs[buffer][produced_pixel<C>(r)][threadIdx.x % 4 * C::N],
                 static_cast<const T*>(data.x) + offset_of(t.x, at[r]) + first,
                 channels_from(t.x, at[r]) - first, t.x.packed);
    }
  }

  __device__ __forceinline__ auto make(const Pipeline<C>& shared, int buffer, int run,
                                       const Pack<float, C::N>& bias) const {
    return generate<4>([&](int r) {
      const T* row = shared.inputs[buffer][produced_pixel<C>(run + r)];
      return upcast(load_shared(as_pack<C::N>(row + threadIdx.x % 4 * C::N))) + bias;
    });
  }
};

// Both roles run chunks + 2 steps, for the hidden channels from `first`.
template <class C>
__device__ __forceinline__ void produce(const MrbTiling& t, const MrbMma& data, const Tile& tile,
                                        int first, int chunks) {
  using T = typename C::Value;
  Pipeline<C>& shared = *shared_memory<Pipeline<C>>();
  const int channel = threadIdx.x % 4 * C::N;
  const auto at =
      generate<C::kRuns>([&](int r) { return tile.pixel(t, produced_pixel<C>(r), 1, channel); });
  std::conditional_t<C::kExpands, Expander<C>, Loader<C>> source;
  const auto stage = [&](int chunk) {
    if (chunk < chunks) {
      const int start = first + chunk * C::kChunk, buffer = chunk & (C::kStages - 1);
      source.stage(t, data, at, shared, start, buffer);
      stage_array<1>(t, shared.input_biases[buffer], data.b_expand, start, data.w_depthwise);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < C::kStages - 1; ++chunk) stage(chunk);
  if constexpr (C::kExpands) source.load_x(t, static_cast<const T*>(data.x), tile, at);
  wait_copies<C::kStages - 2>();
  sync_roles();
  if constexpr (C::kExpands) {
    if (data.ln_weight.data) source.layer_norm(shared, t.x.channels, data.ln_eps);
  }
#pragma unroll 1
  for (int step = 0; step < chunks + 2; ++step) {
    stage(step + C::kStages - 1);
    if (step < chunks) {
      const int buffer = step & (C::kStages - 1);
      const auto bias = upcast(load_shared(as_pack<C::N>(&shared.input_biases[buffer][channel])));
#pragma unroll
      for (int run = 0; run < C::kRuns; run += 4) {
        const auto values = source.make(shared, buffer, run, bias);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const Words active = bit_cast<Words>(downcast<T>(hardswish(values[r])));
          T* target = &shared.active[step & 1][produced_pixel<C>(run + r)][channel];
          store_shared(reinterpret_cast<Words*>(target),
                       generate<4>([&](int i) { return at[run + r].channel < 0 ? 0 : active[i]; }));
        }
      }
    }
    if (within(step - 1, chunks)) filter_columns(t, shared, ~step & 1);
    wait_copies<C::kStages - 2>();
    sync_roles();
  }
}

// sums[r][j] holds two channels from 8j + 2t of pixel 8r + g, both counted from the warp's first.
template <class C, class Sums>
__device__ __forceinline__ void project(const Pipeline<C>& shared, int buffer, int first_pixel,
                                        int first_channel, Sums& sums) {
  using T = typename C::Value;
  const int lane = threadIdx.x % kWarpSize;
  // Both warps' first rows are multiples of 16, so only the lane decides the permutation.
  const int pixel = lane % 16, channel = lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int pack = 0; pack < 4; pack += 2) {
    const auto a = generate<C::kWarpPixels / 16>([&](int m) {
      const T* row = shared.filtered[buffer][first_pixel + pixel + 16 * m];
      return load_matrices(row + swizzled<T>(pixel, (pack + lane / 16) * C::N));
    });
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const T* row = shared.project[buffer][first_channel + channel + 8 * j];
      Words w = load_matrices(row + swizzled<T>(channel, (pack + lane / 8 % 2) * C::N));
      if constexpr (sizeof(T) == 4) {
        w = generate<4>(
            [&](int i) { return bit_cast<uint32_t>(round_to_tf32(bit_cast<float>(w[i]))); });
      }
#pragma unroll
      for (int m = 0; m < C::kWarpPixels / 16; ++m) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          auto &upper = sums[2 * m][j + i], &lower = sums[2 * m + 1][j + i];
          mma<T>(upper[0], upper[1], lower[0], lower[1], a[m], {{w[2 * i], w[2 * i + 1]}});
        }
      }
    }
  }
}

// Leaves the sums in Results, or in t.sums if blocks share the tile.
template <class C>
__device__ __forceinline__ void consume(const MrbTiling& t, const MrbMma& data, int first,
                                        int chunks) {
  using T = typename C::Value;
  Pipeline<C>& shared = *shared_memory<Pipeline<C>>();
  if (C::kExpands && data.ln_weight.data) {
#pragma unroll 1
    for (int c = threadIdx.x; c < C::kWidth; c += kRoleThreads) {
      store_shared(&shared.ln_weight[c], c < t.x.channels ? read<T>(data.ln_weight, c) : 0);
      store_shared(&shared.ln_bias[c], c < t.x.channels ? read<T>(data.ln_bias, c) : 0);
    }
  }
  sync_roles();
  const int warp = threadIdx.x / kWarpSize, first_channel = warp * 64 % C::kWidth;
  const int first_pixel = warp * 64 / C::kWidth * C::kWarpPixels;
  Pack<float, 2> sums[C::kWarpPixels / 8][8] = {};
#pragma unroll 1
  for (int step = 0; step < chunks + 2; ++step) {
    const int start = first + step * C::kChunk, even = step & 1, odd = even ^ 1;
    if (step < chunks) {
      stage_array<9>(t, shared.filters[even], data.w_depthwise, start, data.w_depthwise);
      stage_array<1>(t, shared.filter_biases[even], data.b_depthwise, start, data.w_depthwise);
    }
    if (within(step - 1, chunks)) {
      const int before = start - C::kChunk;
      stage_matrix<C::kWidth, C::kChunk>(
          [&](int row, int column) { return &shared.project[odd][row][swizzled<T>(row, column)]; },
          static_cast<const T*>(data.w_project) + before, t.out.channels,
          t.hidden_channels - before, t.hidden_channels, t.packed_weights);
      filter_columns(t, shared, odd);
    }
    commit_copies();
    if (step >= 2) project(shared, even, first_pixel, first_channel, sums);
    wait_copies();
    sync_roles();
  }
  const auto for_each_pair = [&](auto write) {
#pragma unroll
    for (int i = 0; i < C::kWarpPixels; ++i) {
      write(first_pixel + i / 8 * 8 + threadIdx.x % kWarpSize / 4,
            first_channel + i % 8 * 8 + threadIdx.x % 4 * 2, sums[i / 8][i % 8]);
    }
  };
  if (t.sums) {
    float* own = t.sums + int64_t{blockIdx.x} * C::kPixels * C::kWidth;
    for_each_pair([&](int pixel, int channel, const Pack<float, 2>& pair) {
      store(as_pack<2>(own + pixel * C::kWidth + channel), pair);
    });
  } else {
    for_each_pair([&](int pixel, int channel, const Pack<float, 2>& pair) {
      store_shared(as_pack<2>(&shared_memory<Results<C>>()->sums[pixel][channel]), pair);
    });
  }
}

// The whole block calls this before finish().
template <class C>
__device__ __forceinline__ void read_coefficients(const MrbTiling& t, const MrbMma& data) {
  using T = typename C::Value;
  auto& rows = shared_memory<Results<C>>()->coefficients;
  if (const int channel = threadIdx.x; channel < C::kWidth) {
    const int source = min(channel, t.out.channels - 1);
    const Coefficients<float> c = read<T>(data.shortcut, source);
    store_shared(&rows[kMean][channel], c.mean);
    store_shared(&rows[kScale][channel], c.scale);
    store_shared(&rows[kShift][channel], c.bias);
    store_shared(&rows[kProjectBias][channel], read<T>(data.b_project, source));
  }
  __syncthreads();
}

// Writes kRounds packs of the output for each thread, from sums_of(pixel, channel). Adjacent
// threads take whatever is adjacent in the output: channels in NHWC, and pixels in NCHW.
template <class C, int kRounds, class Sums>
__device__ __forceinline__ void finish(const MrbTiling& t, const MrbMma& data, const Tile& tile,
                                       int first_round, Sums sums_of) {
  using T = typename C::Value;
  constexpr int N = C::N, kPacks = C::kWidth / N;
  Pack<int, kRounds> pixels;
  const auto at = generate<kRounds>([&](int i) {
    const unsigned index = (first_round + i) * kThreads + threadIdx.x;
    pixels[i] = t.out.nhwc ? index / kPacks : index % C::kPixels;
    return tile.pixel(t, pixels[i], 0, (t.out.nhwc ? index % kPacks : index / C::kPixels) * N);
  });
  Pack<Words, kRounds> residuals{};
  if (data.residual) {
    const T* residual = static_cast<const T*>(data.residual);
    residuals = t.residual.packed ? load_channels<1>(residual, t.residual, at, true)
                                  : load_channels<1>(residual, t.residual, at, false);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int channel = max(at[i].channel, 0), count = channels_from(t.out, at[i]);
    const auto row = [&](FinishRow kind) {
      return load_floats<N>(&shared_memory<Results<C>>()->coefficients[kind][channel]);
    };
    auto shortcut = unpack<T>(residuals[i]);
    if (data.shortcut.activation == Activation::relu) {
      shortcut = activate((shortcut - row(kMean)) * row(kScale) + row(kShift), Activation::relu, 0);
    }
    const auto values = downcast<T>(sums_of(pixels[i], channel) + row(kProjectBias) + shortcut);
    T* target = static_cast<T*>(data.out) + offset_of(t.out, at[i]);
    if (t.out.packed) {
      store(as_pack<N>(target), values, count > 0);
    } else {
      scatter(target, t.out.channel_stride, count, values);
    }
  }
}

template <class T, int kWidth, bool kExpands>
__global__ void __launch_bounds__(kThreads, 1)
    mrb_kernel(const __grid_constant__ MrbTiling t, const __grid_constant__ MrbMma data) {
  using C = Config<T, kWidth, kExpands>;
  int number = blockIdx.x;
  const int first = t.parts.peel_start(number);
  const int chunks = (min(int{t.parts.size}, t.hidden_channels - first) - 1) / C::kChunk + 1;
  const Tile tile(t, number);
  // The shuffle tells the compiler that a whole warp takes the same branch.
  if (__shfl_sync(kWholeWarp, threadIdx.x / kRoleThreads, 0)) {
    produce<C>(t, data, tile, first, chunks);
  } else {
    consume<C>(t, data, first, chunks);
  }
  if (t.sums) return;
  read_coefficients<C>(t, data);
  constexpr int kAtOnce = C::kWarpPixels / 16;
#pragma unroll 1
  for (int round = 0; round < C::kRounds; round += kAtOnce) {
    finish<C, kAtOnce>(t, data, tile, round, [](int pixel, int channel) {
      return load_floats<C::N>(&shared_memory<Results<C>>()->sums[pixel][channel]);
    });
  }
}

// Adds up the parts of a tile's sums. A block takes one round of a tile.
template <class T, int kWidth, bool kExpands>
__global__ void __launch_bounds__(kThreads, 2)
    mrb_parts_kernel(const __grid_constant__ MrbTiling t, const __grid_constant__ MrbMma data) {
  using C = Config<T, kWidth, kExpands>;
  constexpr int kPartSize = C::kPixels * kWidth;
  const Tile tile(t, blockIdx.x / C::kRounds);
  read_coefficients<C>(t, data);
  finish<C, 1>(t, data, tile, blockIdx.x % C::kRounds, [&](int pixel, int channel) {
    const float* sums =
        t.sums + int64_t{tile.number} * t.parts.count * kPartSize + pixel * kWidth + channel;
    Pack<float, C::N> total{};
#pragma unroll 4
    for (int part = 0; part < t.parts.count; ++part) {
      total += load(as_pack<C::N>(sums + part * kPartSize));
    }
    return total;
  });
}

// A tile costs the same however full it is, so this finds the fewest tiles that cover the map. Of
// those it takes the widest, which give the filter the most threads.
template <class C>
void cut_into_tiles(const Mrb& p, MrbTiling& t) {
  int64_t fewest = INT64_MAX;
  for (int limit = kTileColumns; limit > 0; --limit) {
    const Split cols = Split::even(p.width, limit);
    const Split rows = Split::even(
        p.height, std::min(C::kPixels / cols.size, C::kHaloPixels / (cols.size + 2) - 2));
    if (const int64_t tiles = int64_t{rows.count} * cols.count; tiles < fewest) {
      fewest = tiles, t.rows = rows, t.cols = cols;
    }
  }
  t.halo_width = Divisor(t.cols.size + 2);
}

template <class T, int kWidth, bool kExpands>
void run(const Mrb& p, const MrbMma& data, Device& device) {
  using C = Config<T, kWidth, kExpands>;
  if (!has_mma(mrb_kernel<T, kWidth, kExpands>)) {
    throw std::invalid_argument("mrb: the fused kernel needs a GPU and a build for sm_80 or later");
  }
  const auto operand = [&](const void* map, Layout layout, int64_t channels) {
    return Operand{{layout, p.batch, channels, p.height, p.width},
                   layout == Layout::nhwc && channels % C::N == 0 && are_aligned(map)};
  };
  MrbTiling t{operand(data.x, data.x_layout, p.in_channels),
              operand(data.residual, data.residual_layout, p.out_channels),
              operand(data.out, data.out_layout, p.out_channels)};
  t.hidden_channels = checked_int(p.hidden_channels, 4 * C::kChunk);
  t.packed_weights =
      (p.in_channels | p.hidden_channels) % C::N == 0 &&
      are_aligned(data.w_expand, data.b_expand, data.w_depthwise, data.b_depthwise, data.w_project);
  cut_into_tiles<C>(p, t);
  const int64_t tiles = p.batch * t.rows.count * t.cols.count;
  const int64_t chunks = ceil_div(p.hidden_channels, C::kChunk);
  // The second launch costs about as much as eight steps, so few chunks are not worth sharing.
  const int64_t most = chunks < 4 * fewest_chunks ? 1 : chunks / fewest_chunks;
  const int64_t parts = std::clamp<int64_t>(gpu::multiprocessors() / tiles, 1, most);
  t.parts = Split(p.hidden_channels, ceil_div(chunks, parts) * C::kChunk);
  const int64_t blocks = tiles * t.parts.count;
  if (blocks > tiles) t.sums = device.scratch_array<float>(blocks * C::kPixels * kWidth);
  constexpr int64_t kSharedBytes = std::max(sizeof(Pipeline<C>), sizeof(Results<C>));
  static_assert(kSharedBytes <= 99 << 10, "this is all that a GeForce card gives a block");
  launch(mrb_kernel<T, kWidth, kExpands>, {blocks, kThreads, kSharedBytes}, device.stream(), t,
         data);
  if (!t.sums) return;
  launch(mrb_parts_kernel<T, kWidth, kExpands>,
         {tiles * C::kRounds, kThreads, sizeof(Results<C>::coefficients)}, device.stream(), t,
         data);
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::mrb_mma_forward(const Mrb& p, const MrbMma& data, Device& device) {
  using namespace cuda;
  const int64_t channels = std::max(data.w_expand ? p.in_channels : 0, p.out_channels);
  if (channels > 256 || (data.w_expand && bytes_of(p.dtype) != 2)) {
    throw std::invalid_argument(
        "mrb: the fused kernel takes at most 256 channels, and expands only half types");
  }
  if (!data.w_expand) {
    return visit_dtype<float>(p.dtype, [&]<class T>(T) { run<T, 256, false>(p, data, device); });
  }
  visit_dtype<__half>(p.dtype, [&]<class T>(T) {
    visit_constant<64, 128, 256>(power_of_two(channels, 64, 256),
                                 [&](auto width) { run<T, width(), true>(p, data, device); });
  });
}
