// The tiles of nchw.cu, and how they move between global and shared memory.
#pragma once

#include <algorithm>

#include "cuda/depthwise/depthwise.h"

namespace mbaops::cuda {

// How the rows of a rectangle lie in shared memory, in elements.
struct Buffer {
  int pitch;  // equals the period modulo the pack size, which keeps each row's alignment
  int size;
};

// Where the planes of a tensor lie in the grid of depthwise.h.
struct Placement {
  Placement() = default;
  Placement(const Depthwise& p, bool is_output)
      : rows(p.rows, is_output),
        cols(p.cols, is_output),
        fills_grid(!rows.margin && !cols.margin) {}

  __device__ __forceinline__ bool contains(int row, int col) const {
    return rows.contains(row) && cols.contains(col);
  }

  Extent rows, cols;
  bool fills_grid;
};

struct NchwTiling {
  int tiles;
  int end_planes, inner_planes;  // those within a pack of one end of a tensor; all between the ends
  Divisor channels, width;
  int plane, period, steps;  // elements in a plane; elements in a matrix row; matrix rows
  int long_columns;          // the columns that reach the last matrix row
  int col_dilation, halo_width;
  Split rows, cols;
  Divisor columns;     // in a tile, each as wide as one thread's access
  int segments;        // in a tile
  Buffer source, own;  // a tile with its halo, and without
  int team_size;       // the elements of a team's part of shared memory
  Placement source_place, own_place;
};

// Rows [top, bottom) and columns [left, right) of a plane's matrix, and their copy in shared
// memory, whose buffer starts at element `slot`.
template <class T>
struct Rectangle {
  static constexpr int V = kPackSize<T>;

  __device__ __forceinline__ Rectangle(const NchwTiling& t, const Buffer& buffer, int slot,
                                       const T* tensor, int plane, int top, int bottom, int left,
                                       int right)
      : tensor(const_cast<T*>(tensor)),
        plane(plane),
        pitch(buffer.pitch),
        start(top * t.period + left),
        end(min((bottom - 1) * t.period + right, t.plane)),
        width(right - left) {
    global = this->tensor + int64_t{plane} * t.plane;
    slot = pinned(slot + misalignment(global + start));
    first = shared_memory<T>() + slot;
    origin = pinned(slot - (top * pitch + left));
  }

  __device__ __forceinline__ T* at(int row, int col) const {
    return shared_memory<T>() + pinned(origin + row * pitch + col);
  }

  // Calls visit(index in the plane, shared, length, rank, threads) for each contiguous run of
  // memory that this thread helps to move. The whole team moves a single run; otherwise a warp
  // moves each.
  template <class Visitor>
  __device__ __forceinline__ void for_each_run(const NchwTiling& t, Visitor visit) const {
    if (t.cols.size == t.period) {
      if (start < end) visit(start, first, end - start, int(threadIdx.x), int(blockDim.x));
      return;
    }
#pragma unroll 1
    for (int run = threadIdx.x / kWarpSize; start + run * t.period < end;
         run += blockDim.x / kWarpSize) {
      const int index = start + run * t.period;
      visit(index, first + run * pitch, min(width, end - index), int(threadIdx.x % kWarpSize),
            kWarpSize);
    }
  }

  // Calls visit(global, shared, whether the tensor has it) for each element that this thread moves.
  // The rows of a tensor that is smaller than the grid are aligned differently from the grid's.
  template <class Visitor>
  __device__ __forceinline__ void for_each_element(const NchwTiling& t, const Placement& place,
                                                   Visitor visit) const {
    T* own_plane = tensor + int64_t{plane} * (place.rows.size * place.cols.size);
    for_each_run(t, [&](int index, T* shared, int count, int rank, int threads) {
#pragma unroll 1
      for (int i = rank; i < count; i += threads) {
        int row = index + i;
        const int col = t.width.peel(row);
        visit(own_plane + ((row - place.rows.margin) * place.cols.size + col - place.cols.margin),
              shared + i, place.contains(row, col));
      }
    });
  }

  // Fetches whole packs, which may include elements beside a run, except near the tensor's ends.
  __device__ __forceinline__ void fetch(const NchwTiling& t, const Placement& place) const {
    if (!place.fills_grid) {
      return for_each_element(t, place, [](const T* element, T* shared, bool exists) {
        if constexpr (sizeof(T) == 4) {
          copy_async<4>(shared, element, exists);
        } else {
          store_shared(shared, load(element, exists));
        }
      });
    }
    for_each_run(t, [&](int index, T* shared, int count, int rank, int threads) {
      const T* run = global + index;
      int begin = -misalignment(run), end = count;
      if (!within(plane - t.end_planes, t.inner_planes) &&
          (index < V || index + count + V > t.plane)) {
        const Packs packs(run, count);
        packs.for_each_edge(rank, [&](int i, bool exists) {
          store_shared(shared + i, load(run + i, exists), exists);
        });
        begin = packs.begin, end = packs.end;
      }
#pragma unroll 1
      for (int i = begin + rank * V; i < end; i += threads * V) copy_async(shared + i, run + i);
    });
  }

  __device__ __forceinline__ void write_back(const NchwTiling& t, const Placement& place) const {
    if (!place.fills_grid) {
      return for_each_element(t, place, [](T* element, const T* shared, bool exists) {
        store(element, load_shared(shared), exists);
      });
    }
    for_each_run(t, [&](int index, const T* shared, int count, int rank, int threads) {
      T* run = global + index;
      const Packs packs(run, count);
      packs.for_each_edge(rank, [&](int i, bool exists) {
        store(run + i, load_shared(shared + i, exists), exists);
      });
#pragma unroll 1
      for (int i = packs.begin + rank * V; i < packs.end; i += threads * V) {
        store(as_pack<V>(advance(run, i, sizeof(T))), load_shared(as_pack<V>(shared + i)));
      }
    });
  }

  // The whole, aligned packs of a run are its elements [begin, end).
  struct Packs {
    __device__ __forceinline__ Packs(const T* run, int count)
        : count(count),
          begin(min(-misalignment(run) & (V - 1), count)),
          end(count - ((count - begin) & (V - 1))) {}

    // The first V threads each take one element before the packs, and one after them.
    template <class Visitor>
    __device__ __forceinline__ void for_each_edge(int rank, Visitor visit) const {
      visit(rank, rank < begin);
      visit(end + rank, end + rank < count);
    }

    int count, begin, end;
  };

  T *tensor, *global, *first;
  int plane, pitch, origin, start, end, width;  // `start` and `end` are indices in the plane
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
