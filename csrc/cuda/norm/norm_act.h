// How the norm_act kernels walk a map in either layout, so that a thread keeps its channels.
//
// A thread takes one piece, 16 bytes, at a time. In NCHW a piece is pixels of one channel, and a
// block has one channel; planes need not start on a 16-byte boundary, so a plane's first and last
// pieces may be partial. In NHWC a piece is channels of one pixel, and a block has up to eight
// pieces side by side. Where the maps disagree on alignment, a piece's elements lie `slots` apart
// instead, which keeps a warp's single-element accesses adjacent.
#pragma once

#include <algorithm>

#include "core/norm_act.h"
#include "cuda/common/divide.h"
#include "cuda/common/launch.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

constexpr int kNormThreads = 256, kNormLanes = 8;

// Elements [low, high) of a piece exist. Offsets are those of element 0, in x and in the output.
struct Piece {
  int64_t offset, out_offset;
  int low, high;
};

struct NormWalk {
  int64_t items;  // the pieces that hold any one channel
  int64_t span;   // those of one block
  int channels, out_channels, pixels;
  Divisor slots;   // pieces in a plane or a pixel
  Divisor groups;  // blocks side by side over the channels
  int parts;       // blocks that share a channel
  int threads, lanes;
  int stride;  // between a piece's elements
  int phase;   // x's misalignment
  bool packed;

  // `like_x` and `like_out` are the other maps that the kernel touches, or null.
  template <class T>
  static NormWalk of(const NormAct& p, bool interleaved, const T* x,
                     std::initializer_list<const void*> like_x, const void* like_out,
                     int pieces_per_turn, int blocks_per_multiprocessor) {
    constexpr int N = kPackSize<T>;
    NormWalk walk;
    walk.channels = Divisor(p.channels);
    walk.out_channels = Divisor(p.out_channels);
    walk.pixels = interleaved ? 1 : Divisor(p.pixels + 2 * N) - 2 * N;
    walk.phase = misalignment(x);
    const auto agrees = [&](const void* map) {
      return !map || misalignment(static_cast<const T*>(map)) == walk.phase;
    };
    const int64_t run = interleaved ? p.channels : p.pixels;
    const int64_t gap = (p.out_channels - p.channels) * walk.pixels;
    const bool whole = run % N == 0 && walk.phase == 0;
    walk.packed = std::all_of(like_x.begin(), like_x.end(), agrees) && agrees(like_out) &&
                  (!like_out || gap % N == 0) && (whole || !interleaved);
    walk.slots = Divisor(ceil_div(run + (walk.packed && !whole ? N - 1 : 0), N));
    walk.stride = walk.packed ? 1 : walk.slots;
    walk.lanes = interleaved ? power_of_two(walk.slots, 1, kNormLanes) : 1;
    walk.groups = Divisor(interleaved ? ceil_div(walk.slots, walk.lanes) : p.channels);
    walk.items = interleaved ? p.batch * p.pixels : int{Divisor(p.batch * walk.slots)};
    walk.threads =
        power_of_two(ceil_div(walk.items, pieces_per_turn) * walk.lanes, kWarpSize, kNormThreads);
    const int turn = walk.threads / walk.lanes * pieces_per_turn;
    const int64_t most = ceil_div(blocks_per_multiprocessor * gpu::multiprocessors(), walk.groups);
    walk.span = round_up(ceil_div(walk.items, most), turn);
    walk.parts = static_cast<int>(ceil_div(walk.items, walk.span));
    return walk;
  }

  Grid grid(int64_t shared_bytes) const {
    return {int64_t{groups} * parts, static_cast<unsigned>(threads), shared_bytes};
  }
};

// One thread's place in the walk.
template <class T, bool kInterleaved>
struct NormWalker {
  static constexpr int N = kPackSize<T>;
  static constexpr int kChannels = kInterleaved ? N : 1;

  __device__ __forceinline__ explicit NormWalker(const NormWalk& walk)
      : walk(walk), lanes(kInterleaved ? walk.lanes : 1), part(blockIdx.x) {
    group = walk.groups.peel(part);
    lane = threadIdx.x & (lanes - 1);
    const int shift = __popc(lanes - 1);
    first_item = part * walk.span + (threadIdx.x >> shift);
    end = min((part + 1) * walk.span, walk.items);
    step = blockDim.x >> shift;
    if (kInterleaved) {
#pragma unroll
      for (int k = 0; k < N; ++k) own_channels += exists(lane, k);
    }
  }

  // Which of a thread's channels element i of a piece belongs to.
  static constexpr __host__ __device__ int channel_of(int i) { return kInterleaved ? i : 0; }

  // The k-th channel of any lane of this block.
  __device__ __forceinline__ int channel(int any_lane, int k) const {
    if (!kInterleaved) return group;
    return (group * lanes + any_lane) * (walk.packed ? N : 1) + k * walk.stride;
  }

  __device__ __forceinline__ bool exists(int any_lane, int k) const {
    return !kInterleaved ||
           (group * lanes + any_lane < walk.slots && channel(any_lane, k) < walk.channels);
  }

  __device__ __forceinline__ Piece piece(int64_t item) const {
    if (kInterleaved) {
      const int first = channel(lane, 0);
      return {item * walk.channels + first, item * walk.out_channels + first, 0,
              item < end ? own_channels : 0};
    }
    int image = static_cast<int>(item < end ? item : 0);
    const int slot = walk.slots.peel(image);
    const int64_t plane = (int64_t{image} * walk.channels + group) * walk.pixels;
    const int first =
        walk.packed ? slot * N - static_cast<int>((plane + walk.phase) & (N - 1)) : slot;
    const int left = walk.pixels - first;
    const int high = walk.packed ? min(left, N) : walk.slots.quotient(left - 1) + 1;
    return {plane + first, (int64_t{image} * walk.out_channels + group) * walk.pixels + first,
            max(-first, 0), item < end ? max(high, 0) : 0};
  }

  __device__ __forceinline__ bool is_partial(const Piece& piece) const {
    return piece.high > 0 && !(walk.packed && piece.high - piece.low == N);
  }

  // Elements that do not exist are zero.
  __device__ __forceinline__ Words read(const T* address, const Piece& piece) const {
    const bool partial = is_partial(piece);
    const Words whole = load(reinterpret_cast<const Words*>(address), piece.high > 0 && !partial);
    if (!partial) return whole;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack[i] = load(address + i * walk.stride, i >= piece.low && i < piece.high);
    }
    return bit_cast<Words>(pack);
  }

  __device__ __forceinline__ void write(T* address, const Piece& piece,
                                        const Pack<T, N>& pack) const {
    const bool partial = is_partial(piece);
    store(as_pack<N>(address), pack, piece.high > 0 && !partial);
    if (partial) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        store(address + i * walk.stride, pack[i], i >= piece.low && i < piece.high);
      }
    }
  }

  const NormWalk& walk;
  const int lanes;
  int part, group, lane, step, own_channels = 0;
  int64_t first_item, end;
};

}  // namespace mbaops::cuda
