// How the norm_act kernels walk over a map in either layout. A thread's channels never change.
//
// A thread takes one piece of 16 bytes at a time. In NCHW a piece is pixels of one channel, and a
// block has one channel. Planes need not start on a 16-byte boundary, so a plane's first and last
// pieces may be partial. In NHWC a piece is channels of one pixel, and a block has up to eight
// pieces side by side. If the maps differ in alignment, a piece's elements lie `slots` apart
// instead, so that a warp's single-element accesses are adjacent.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/norm_act.h"
#include "cuda/common/divide.h"
#include "cuda/common/launch.h"
#include "cuda/common/memory.h"

namespace mbaops::cuda {

constexpr int kNormThreads = 256, kMostNormThreads = 512, kNormLanes = 8;

// Elements [low, high) of a piece exist. Offsets are those of element 0, in x and in the output.
struct Piece {
  int64_t offset, out_offset;
  int low, high;

  __device__ __forceinline__ bool has(int i) const { return i >= low && i < high; }
};

struct NormWalk {
  int64_t items;  // the number of pieces that hold any one channel
  int64_t span;   // how many of them one block takes
  int channels, out_channels, pixels;
  Divisor slots;   // pieces in a plane or a pixel
  Divisor groups;  // blocks side by side over the channels
  int parts;       // blocks that share a channel
  int threads, lanes;
  int stride;  // between a piece's elements
  int phase;   // x's misalignment
  bool packed;

  // `like_x` and `like_out` are the other maps that the kernel touches, or null. The walk
  // is complete after `share` or `share_sums`.
  template <class T>
  static NormWalk of(const NormAct& p, bool nhwc, const T* x,
                     std::initializer_list<const void*> like_x, const void* like_out) {
    constexpr int N = kPackSize<T>;
    NormWalk walk;
    walk.channels = checked_int(p.channels);
    walk.out_channels = checked_int(p.out_channels);
    walk.pixels = nhwc ? 1 : checked_int(p.pixels, 2 * N);
    walk.phase = misalignment(x);
    const auto agrees = [&](const void* map) {
      return !map || misalignment(static_cast<const T*>(map)) == walk.phase;
    };
    const int64_t run = nhwc ? p.channels : p.pixels;
    const int64_t gap = (p.out_channels - p.channels) * walk.pixels;
    const bool whole = run % N == 0 && walk.phase == 0;
    walk.packed = std::all_of(like_x.begin(), like_x.end(), agrees) && agrees(like_out) &&
                  (!like_out || gap % N == 0) && (whole || !nhwc);
    walk.slots = Divisor(ceil_div(run + (walk.packed && !whole ? N - 1 : 0), N));
    walk.stride = walk.packed ? 1 : walk.slots;
    walk.items = nhwc ? p.batch * p.pixels : checked_int(p.batch * walk.slots);
    return walk;
  }

  // Shares out a pass whose blocks do not depend on each other.
  void share(bool nhwc, int pieces_in_flight, int blocks_per_multiprocessor) {
    set_lanes(nhwc, kNormLanes);
    split(ceil_div(blocks_per_multiprocessor * gpu::multiprocessors(), groups), kNormThreads,
          pieces_in_flight);
  }

  // Shares out a pass that sums over each channel. If a block's channels have at most
  // `owned_bytes`, it takes the whole of them, and in NHWC it then has only one 32-byte sector of
  // each pixel.
  void share_sums(bool nhwc, int pieces_in_flight, int blocks_per_multiprocessor, int owned_bytes) {
    set_lanes(nhwc, packed ? 2 : kNormLanes);
    if (items * lanes * 16 <= owned_bytes) return split(1, kMostNormThreads, pieces_in_flight);
    if (!nhwc) return share(nhwc, pieces_in_flight, blocks_per_multiprocessor);
    // Each block will read the sums of all parts of its channels. To keep that near a tenth of its
    // traffic, the blocks are few and large, and a narrow map gives each only 64 bytes of a pixel.
    set_lanes(nhwc, packed && slots < 32 ? 4 : kNormLanes);
    const int multiprocessors = gpu::multiprocessors();
    const auto affordable = static_cast<int64_t>(std::sqrt(items / 32.)) * groups / multiprocessors;
    const int64_t waves = std::clamp<int64_t>(affordable, 1, blocks_per_multiprocessor / 2);
    split(std::max<int64_t>(waves * multiprocessors / groups, 1), kMostNormThreads,
          pieces_in_flight);
  }

  int64_t blocks() const { return int64_t{groups} * parts; }

 private:
  void set_lanes(bool nhwc, int most) {
    lanes = nhwc ? power_of_two(slots, 1, most) : 1;
    groups = Divisor(nhwc ? ceil_div(slots, lanes) : channels);
  }

  void split(int64_t most_parts, int most_threads, int pieces_in_flight) {
    threads = power_of_two(ceil_div(items, pieces_in_flight) * lanes, kWarpSize, most_threads);
    span = round_up(ceil_div(items, most_parts), threads / lanes * pieces_in_flight);
    parts = static_cast<int>(ceil_div(items, span));
  }
};

// One thread's place in the walk.
template <class T, bool kNhwc>
struct NormWalker {
  static constexpr int N = kPackSize<T>;
  static constexpr int kChannels = kNhwc ? N : 1;

  __device__ __forceinline__ NormWalker(const NormWalk& walk, int block)
      : walk(walk), lanes(kNhwc ? walk.lanes : 1), part(block) {
    group = walk.groups.peel(part);
    lane = threadIdx.x & (lanes - 1);
    const int shift = __popc(lanes - 1);
    first_item = part * walk.span + (threadIdx.x >> shift);
    end = min((part + 1) * walk.span, walk.items);
    step = blockDim.x >> shift;
    if (kNhwc) {
#pragma unroll
      for (int k = 0; k < N; ++k) own_channels += exists(lane, k);
    }
  }

  // Returns the k-th channel of a lane of this block.
  __device__ __forceinline__ int channel(int any_lane, int k) const {
    if (!kNhwc) return group;
    return (group * lanes + any_lane) * (walk.packed ? N : 1) + k * walk.stride;
  }

  __device__ __forceinline__ bool exists(int any_lane, int k) const {
    return !kNhwc ||
           (group * lanes + any_lane < walk.slots && channel(any_lane, k) < walk.channels);
  }

  __device__ __forceinline__ Piece piece(int64_t item) const {
    if (kNhwc) {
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

  // Calls use(piece, fetch(piece), last) for this thread's pieces, in batches of kBatch. All loads
  // of a batch start before its first use, and `last` marks its last. Spare pieces are empty.
  template <int kBatch, class Fetch, class Use>
  __device__ __forceinline__ void for_each_piece(Fetch fetch, Use use) const {
#pragma unroll 1
    for (int64_t item = first_item; item < end; item += kBatch * step) {
      Piece pieces[kBatch];
      const auto fetched =
          generate<kBatch>([&](int j) { return fetch(pieces[j] = piece(item + j * step)); });
#pragma unroll
      for (int j = 0; j < kBatch; ++j) use(pieces[j], fetched[j], j == kBatch - 1);
    }
  }

  __device__ __forceinline__ bool is_partial(const Piece& piece) const {
    return piece.high > 0 && !(walk.packed && piece.high - piece.low == N);
  }

  // Returns zeros for the elements that do not exist.
  __device__ __forceinline__ Words read(const T* address, const Piece& piece) const {
    const bool partial = is_partial(piece);
    const Words whole = load(reinterpret_cast<const Words*>(address), piece.high > 0 && !partial);
    if (!partial) return whole;
    return bit_cast<Words>(
        generate<N>([&](int i) { return load(address + i * walk.stride, piece.has(i)); }));
  }

  __device__ __forceinline__ void write(T* address, const Piece& piece,
                                        const Pack<T, N>& pack) const {
    const bool partial = is_partial(piece);
    store_unsplit(as_pack<N>(address), pack, piece.high > 0 && !partial);
    if (partial) {
#pragma unroll
      for (int i = 0; i < N; ++i) store(address + i * walk.stride, pack[i], piece.has(i));
    }
  }

  const NormWalk& walk;
  const int lanes;
  int part, group, lane, step, own_channels = 0;
  int64_t first_item, end;
};

}  // namespace mbaops::cuda
