// The products of the narrow convolution (core/narrow_conv.h), on tensor cores.
//
// A block owns one or two tiles of 32 output channels. It converts their weights into shared memory
// once, and then walks over the batch, with eight runs of pixels for each warp. Weights that do not
// fit are converted again in chunks at each step. Reading the input limits the speed.
#pragma once

#include "cuda/narrow/windows.h"

namespace mbaops::cuda {

// Lane 4g + t holds sums[r][h] of a tile, for its channel 4g + r and the warp's run 4h + t.
using TileSums = Pack<float, kRun>[4][2];

// Two tiles share one read of the input, where the window leaves the registers for them.
template <class W>
constexpr int kTiles = W::size == 1 ? 2 : 1;
// The blocks that fit a multiprocessor's registers.
template <class W>
constexpr int kResident = kTiles<W> == 2 || (W::size == 3 && W::stride == 2) ? 2 : 3;
// The channels of the output map in a tile, and of the input in one mma.
template <class W>
constexpr int kTileChannels = W::shuffled ? 8 : 32;
template <class T>
constexpr int kStep = 8 * kPerWord<T>;

struct NarrowProducts {
  // Shared memory holds the epilogue's coefficients, and then the weights.
  static constexpr int kWeightsStart = 2 * 32 * sizeof(Coefficients<float>);

  template <class T, class W>
  NarrowProducts(const NarrowConv& p, T, W)
      : input(p.input, p.dtype, kStep<T>, p.is_pointwise()),
        output(p.output, p.dtype, kTileChannels<W>, p.is_pointwise(),
               W::shuffled ? kPackSize<T> : kRun),
        runs(p.batch, ceil_div(output.height, 1 + W::shuffled),
             ceil_div(output.width, 1 + W::shuffled)),
        weight(p.weight),
        kernel(static_cast<int>(p.kernel)),
        padding(static_cast<int>(p.padding)),
        transposed(p.transposed),
        in_stride(kernel * kernel * (transposed ? output.channels : 1)),
        out_stride(kernel * kernel * (transposed ? 1 : input.channels)),
        groups(ceil_div(output.padded_channels, kTiles<W> * kTileChannels<W>)) {
    checked_int(int64_t{input.padded_channels} * output.padded_channels * kernel * kernel);
    const int rows = 32 * std::min(kTiles<W>, output.padded_channels / kTileChannels<W>);
    const int spare = kWeightsStart + rows * (16 + 4), step_bytes = W::taps * 32;
    const int most = (gpu::shared_bytes_for_two_blocks() - spare) / (rows * step_bytes);
    const int steps = static_cast<int>(even_split(input.padded_channels / kStep<T>, most));
    chunk = steps * kStep<T>;
    pitch = steps * step_bytes + 16;
    shared_bytes = spare + rows * steps * step_bytes;
    const int resident = std::min(kResident<W>, gpu::max_shared_bytes() / shared_bytes);
    walkers = static_cast<int>(std::clamp<int64_t>(resident * gpu::multiprocessors() / groups, 1,
                                                   ceil_div(runs.count, 8 * kNarrowWarps)));
  }

  MBAOPS_HOST_DEVICE int blocks() const { return walkers * groups; }

  // Rows are an odd multiple of 16 bytes apart, and every eighth is shifted, which spreads both the
  // stores and ldmatrix over the banks. Row 8r + g of a tile is its channel 4g + r.
  __device__ __forceinline__ int row_offset(int row) const { return row * pitch + row / 8 * 32; }

  static __device__ __forceinline__ char* weights() {
    return shared_memory<char>() + kWeightsStart;
  }

  Parts input, output;
  Runs runs;
  Parameter weight;
  int kernel, padding;
  bool transposed;
  int in_stride, out_stride;  // of the weight
  Divisor groups;             // of tiles; adjacent blocks have those of the same pixels
  int walkers;                // the blocks of each group
  int chunk, pitch, shared_bytes;
};

// Converts the weights, of type S, for `depth` input channels from `first_in`. A row in shared
// memory is (steps, taps, channels of a step). A thread takes eight rows of a column at a time.
template <class T, class W, class S>
__device__ __forceinline__ void stage_weights(const NarrowProducts& p, int first_out, int tiles,
                                              int first_in, int depth) {
  constexpr int kAtOnce = 4, kApart = W::shuffled ? 1 : 4;
  const int r = threadIdx.x % 4, columns = depth * W::taps;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const auto out = p.output.from(first_out + tile * kTileChannels<W> + (W::shuffled ? 0 : r));
    const S* weight = static_cast<const S*>(p.weight.data) + out.index * p.out_stride;
#pragma unroll 1
    for (int first = 0; first < columns; first += kAtOnce * kNarrowThreads / 4) {
      const auto column_of = [&](int i) { return first + (i * kNarrowThreads + threadIdx.x) / 4; };
      Pack<S, 8> values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = column_of(i);
        const auto in = p.input.from(first_in + column / W::taps);
        const auto source = [&](int tap, int phase) {
          if (W::shuffled) return phase + p.padding - 2 * tap;
          return p.transposed ? W::size - 1 - tap : tap;
        };
        const int down = source(column % W::taps / W::size, r / 2);
        const int across = source(column % W::size, r % 2);
        const bool exists =
            column < columns && in.count > 0 && within(down, p.kernel) && within(across, p.kernel);
        values[i] =
            gather<8>(weight + (in.index * p.in_stride + down * p.kernel + across),
                      kApart * p.out_stride, exists ? (out.count + kApart - 1) / kApart : 0);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = column_of(i), in = column / W::taps;
        if (column >= columns) break;
        const int entry = (in / kStep<T> * W::taps + column % W::taps) * kStep<T> + in % kStep<T>;
        char* target = p.weights() + p.row_offset(32 * tile + 8 * r) + entry * sizeof(T);
#pragma unroll
        for (int g = 0; g < 8; ++g) {
          const float value = upcast(values[i][g]);
          store_shared(reinterpret_cast<T*>(target + g * p.pitch),
                       downcast<T>(sizeof(T) == 4 ? round_to_tf32(value) : value));
        }
      }
    }
  }
}

// Adds the products of the staged weights for the run at `place`, which is this lane's to load. A
// line is one row of the window for one step of channels. Single loads take more registers than
// packed ones, so fewer lines are then in flight.
template <class T, class W, bool kPacked>
__device__ __forceinline__ void add_products(const NarrowProducts& p, const Place& place, int tiles,
                                             int first_in, int depth, TileSums (&sums)[kTiles<W>]) {
  constexpr int kSteps = W::size > 1 ? 1 : kPacked ? 4 : 2, kRows = kPacked ? W::size : 1;
  constexpr int kLoads = 2 * kPerWord<T>;
  const int lane = threadIdx.x % kWarpSize, count = depth / kStep<T> * W::size;
  const char* own_row = p.weights() + p.row_offset(lane % 16) + lane / 16 * 16;
#pragma unroll 1
  for (int first = 0; first < count; first += kSteps * kRows) {
    Line<T, W> lines[kSteps * kRows][kLoads];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto in = p.input.from(first_in + (first / W::size + step) * kStep<T>, place.image);
#pragma unroll
      for (int i = 0; i < kRows * kLoads; ++i) {
        const int row = i / kLoads, k = i % kLoads, down = kPacked ? row : first % W::size;
        const int channel = (lane % 4 + k / kPerWord<T> * 4) * kPerWord<T> + k % kPerWord<T>;
        lines[step + row][k].template fetch<kPacked>(p.input, in, channel, place, down);
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps * kRows * W::size; ++i) {
      if (kSteps > 1 && i > 0 && first + i >= count) break;
      const auto pixels = generate<kRun>([&](int j) {
        const auto value = [&](int k) { return lines[i / W::size][k].at(j, i % W::size); };
        return generate<2>([&](int word) { return operand_word<T>(word * kPerWord<T>, value); });
      });
#pragma unroll
      for (int m = 0; m < 2 * kTiles<W>; ++m) {
        if (m >= 2 && tiles < 2) break;
        const Words weights =
            load_matrices(own_row + p.row_offset(16 * m) + (first * W::size + i) * 32);
        auto &upper = sums[m / 2][m % 2 * 2], &lower = sums[m / 2][m % 2 * 2 + 1];
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          mma<T>(upper[0][j], upper[1][j], lower[0][j], lower[1][j], weights, pixels[j]);
        }
      }
    }
  }
}

// Does the work of block number `block`. For each tile and step it calls begin(), which may set the
// sums, and at last finish(). Both take the tile's first padded channel, its number in the block,
// the places of the lane's two runs, and the sums. A barrier comes before the first finish().
template <class T, class W, class Begin, class Finish>
__device__ __forceinline__ void convolve(const NarrowProducts& p, int block, Begin begin,
                                         Finish finish) {
  const int first_out = p.groups.peel(block) * kTiles<W> * kTileChannels<W>;
  const int tiles = min(kTiles<W>, (p.output.padded_channels - first_out) / kTileChannels<W>);
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  bool staged = false;
#pragma unroll 1
  for (int first = block * 8 * kNarrowWarps; first < p.runs.count;
       first += p.walkers * 8 * kNarrowWarps) {
    const int run = first + threadIdx.x / kWarpSize * 8;
    TileSums sums[kTiles<W>] = {};
    const auto for_each_tile = [&](auto visit) {
      const int own = pinned(run + t);  // the places would otherwise be kept in registers
      const Place places[2] = {p.runs[own], p.runs[own + 4]};
#pragma unroll
      for (int tile = 0; tile < kTiles<W>; ++tile) {
        if (tile < tiles) visit(first_out + tile * kTileChannels<W>, tile, places, sums[tile]);
      }
    };
    for_each_tile(begin);
#pragma unroll 1
    for (int first_in = 0; first_in < p.input.padded_channels; first_in += p.chunk) {
      const int depth = min(p.chunk, p.input.padded_channels - first_in);
      if (!staged) {
        __syncthreads();
        if (sizeof(T) == 2 && p.weight.dtype != DType::f32) {
          stage_weights<T, W, T>(p, first_out, tiles, first_in, depth);
        } else {
          stage_weights<T, W, float>(p, first_out, tiles, first_in, depth);
        }
        __syncthreads();
        staged = depth == p.input.padded_channels;
      }
      if (run >= p.runs.count) continue;
      const Place place = p.runs[pinned(run) + g / 2 + g % 2 * 4];
      visit_flag(p.input.packed, [&](auto packed) {
        add_products<T, W, packed()>(p, place, tiles, first_in, depth, sums);
      });
    }
    for_each_tile(finish);
  }
}

}  // namespace mbaops::cuda
