// The tiles of nchw.cu, and how they move between global and shared memory.
#pragma once

#include <algorithm>

#include "cuda/common/divide.h"
#include "cuda/common/ptx.h"

namespace mbaops::cuda {

// How the rows of a rectangle lie in shared memory, in elements.
struct Buffer {
  int pitch;  // equals the period modulo the pack size, which keeps each row's alignment
  int size;
};

struct NchwTiling {
  int64_t tiles, elements;
  Divisor channels, width;
  int plane, period, steps;  // elements in a plane; elements in a matrix row; matrix rows
  int col_dilation, halo_width;
  Split rows, cols;
  Divisor columns;             // in a tile, each as wide as one thread's access
  int segment_rows, segments;  // the height of a segment of a column; their number in a tile
  Buffer source, own;          // a tile with its halo, and without
  int team_size;               // the elements of all buffers of a team
};

// Rows [top, bottom) and columns [left, right) of a plane's matrix, and their copy in shared
// memory.
template <class T>
struct Rectangle {
  static constexpr int V = kPackSize<T>;

  __device__ __forceinline__ Rectangle(const NchwTiling& t, const Buffer& buffer, T* shared,
                                       const T* tensor, int64_t plane, int top, int bottom,
                                       int left, int right)
      : period(t.period), pitch(buffer.pitch), one_run(t.cols.size == t.period) {
    const int start = top * period + left;
    runs = one_run ? min(1, bottom - top) : bottom - top;
    length = one_run ? (bottom - top) * period : right - left;
    rest_of_plane = t.plane - start;
    offset = plane * t.plane + start;
    global = const_cast<T*>(tensor) + offset;
    first = shared + misalignment(global);
    origin = -top * pitch - left;
  }

  __device__ __forceinline__ T* at(int row, int col) const {
    return first + (origin + row * pitch + col);
  }

  // Calls visit(index in global, shared, length, rank, threads) for each contiguous run of memory
  // that this thread helps to move. The whole team moves a single run; otherwise a warp moves each.
  template <class Visitor>
  __device__ __forceinline__ void for_each_run(Visitor visit) const {
    const int threads = one_run ? blockDim.x : kWarpSize, rank = threadIdx.x & (threads - 1);
#pragma unroll 1
    for (int run = one_run ? 0 : threadIdx.x / kWarpSize; run < runs;
         run += blockDim.x / kWarpSize) {
      const int count = min(length, rest_of_plane - run * period);
      if (count > 0) visit(run * period, first + run * pitch, count, rank, threads);
    }
  }

  // Fetches whole packs, which may include elements beside a run, except at the tensor's two ends.
  __device__ __forceinline__ void fetch(int64_t elements) const {
    for_each_run([&](int index, T* shared, int count, int rank, int threads) {
      const T* run = global + index;
      int begin = -misalignment(run), end = count + ((begin - count) & (V - 1));
      if (offset + index + begin < 0 || offset + index + end > elements) {
        begin &= V - 1;
        end = count - ((count - begin) & (V - 1));
        const int i = edge_element(rank, begin, end);
        store_shared(shared + i, load(run + i, within(i, count)), within(i, count));
      }
#pragma unroll 1
      for (int i = begin + rank * V; i < end; i += threads * V) copy_async(shared + i, run + i);
    });
  }

  __device__ __forceinline__ void write_back() const {
    for_each_run([&](int index, const T* shared, int count, int rank, int threads) {
      T* run = global + index;
      const int begin = -misalignment(run) & (V - 1), end = count - ((count - begin) & (V - 1));
      const int edge = edge_element(rank, begin, end);
      store(run + edge, load_shared(shared + edge, within(edge, count)), within(edge, count));
#pragma unroll 2
      for (int i = begin + rank * V; i < end; i += threads * V) {
        store(as_pack<V>(run + i), load_shared(as_pack<V>(shared + i)));
      }
    });
  }

  // The first 2V threads share the elements before and after the whole packs in [begin, end).
  static __device__ __forceinline__ int edge_element(int rank, int begin, int end) {
    return rank < V ? begin - V + rank : rank < 2 * V ? max(begin, end) + rank - V : -1;
  }

  T *global, *first;
  int64_t offset;
  int period, pitch, origin, runs, length, rest_of_plane;
  bool one_run;
};

inline Buffer plan_buffer(const NchwTiling& t, int64_t rows, int64_t cols, int pack) {
  rows = std::min<int64_t>(rows, t.steps);
  const bool one_run = t.cols.size == t.period;
  const int64_t run =
      one_run ? std::min<int64_t>(rows * t.period, t.plane) : std::min<int64_t>(cols, t.period);
  const int64_t room = round_up(run + pack - 1, pack);
  const int64_t pitch = one_run ? t.period : room + pack + t.period % pack;
  const int64_t size = one_run ? room : round_up(rows * pitch, pack);
  return {static_cast<int>(pitch), static_cast<int>(std::min<int64_t>(size, 1 << 20))};
}

}  // namespace mbaops::cuda
