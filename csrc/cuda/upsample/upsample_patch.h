// A block's tile of logits in shared memory, and a thread's patch of resized pixels within it.
#pragma once

#include "cuda/upsample/upsample.h"

namespace mbaops::cuda {

constexpr int kClasses = 4;
using Classes = Pack<float, kClasses>;

// A label in shared memory is a class, or one of these.
using Label = int16_t;
constexpr Label kIgnored = -1, kOutOfRange = -2;

// Here cell k lies between logits k - 1 and k, so there are `in` + 1 cells. Their bounds are
// computed exactly, so that none has more than ceil(out / in) pixels.
struct TiledAxis {
  __device__ __forceinline__ int start(int cell) const {
    return min(twice_in.quotient(max((2 * cell - 1) * out + in - 1, 0)), out);
  }

  // The first and the last cell give no weight to the logit outside the map.
  __device__ __forceinline__ Lerp<float> lerp(int position, int cell) const {
    const float source = fma(ratio, position + 0.5f, -0.5f);
    const float share = cell == 0 ? 1 : cell >= in ? 0 : __saturatef(source - (cell - 1));
    return {1 - share, share};
  }

  int in, out;
  float ratio;
  Divisor twice_in;
  Divisor parts;            // patches in a cell
  int cells;                // in a tile
  Divisor step, tiles;      // cells from one tile to the next; tiles along the axis
  Divisor logits, patches;  // in a tile
  Divisor pixels;           // the most pixels in a tile
};

struct PatchTiling {
  Map<int> logits;
  DType dtype;
  bool packed;  // whether four classes of the logits move in one instruction
  TiledAxis rows, cols;
  Divisor packs;   // of classes
  int pack_pitch;  // the tile is [pack][row][col]; labels, or the corners' gradients, follow it
};

// A thread's P positions along one axis. Those past its cell's end repeat the cell's last.
template <int P>
struct Span {
  __device__ __forceinline__ Span(const TiledAxis& axis, int tile, int patch)
      : first_cell(tile * axis.step),
        tile_begin(axis.start(first_cell)),
        tile_size(axis.start(first_cell + axis.cells) - tile_begin),
        cell(patch) {
    const int part = axis.parts.peel(cell), own = first_cell + cell;
    const int begin = axis.start(own) + part * P, end = axis.start(own + 1);
    offset = begin - tile_begin;
    count = end - begin;
    owned = cell < axis.step || own == axis.in;
#pragma unroll
    for (int i = 0; i < P; ++i) lerp[i] = axis.lerp(min(begin + i, end - 1), own);
  }

  int first_cell, tile_begin, tile_size;  // of the block
  int cell, offset, count;                // within the tile
  bool owned;                             // false if the next tile has this cell too
  Lerp<float> lerp[P];
};

template <int P>
struct Patch {
  __device__ __forceinline__ Patch(const PatchTiling& t, int tile_row, int patch_row)
      : cols(t.cols, t.cols.tiles.peel(tile_row), t.cols.patches.peel(patch_row)),
        rows(t.rows, t.rows.tiles.peel(tile_row), patch_row < t.rows.patches ? patch_row : 0),
        image(tile_row),
        corner(shared_memory<Classes>() + rows.cell * t.cols.logits + cols.cell) {
    if (patch_row >= t.rows.patches) rows.count = 0;
  }

  __device__ __forceinline__ bool has(int i, int j) const {
    return i < rows.count && j < cols.count;
  }

  // Returns where shared memory keeps a pixel's label.
  __device__ __forceinline__ int slot(const PatchTiling& t, int i, int j) const {
    return (rows.offset + i) * t.cols.pixels + cols.offset + j;
  }

  // Returns the index, in the whole tensor, of the label in a slot, or -1 if the slot is unused.
  __device__ __forceinline__ int64_t pixel(const PatchTiling& t, int slot) const {
    const int col = t.cols.pixels.peel(slot);
    const int64_t first = (int64_t{image} * t.rows.out + rows.tile_begin) * t.cols.out;
    return slot < rows.tile_size && col < cols.tile_size
               ? first + (slot * t.cols.out + cols.tile_begin + col)
               : -1;
  }

  // Loads the cell's four corners, row by row, for the classes from `first` on.
  template <int N>
  __device__ __forceinline__ void load_corners(const PatchTiling& t, unsigned first,
                                               Pack<float, N> (&values)[4]) const {
    const float* at =
        reinterpret_cast<const float*>(corner + first / kClasses * t.pack_pitch) + first % kClasses;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      values[k] = load_shared(as_pack<N>(at + (k / 2 * t.cols.logits + k % 2) * kClasses));
    }
  }

  template <int N>
  __device__ __forceinline__ float z(const Pack<float, N> (&corners)[4], int c, int i,
                                     int j) const {
    return rows.lerp[i].mix(cols.lerp[j].mix(corners[0][c], corners[1][c]),
                            cols.lerp[j].mix(corners[2][c], corners[3][c]));
  }

  // Calls visit(first class, corners, count) for whole packs of classes, and then for single ones.
  template <class Visitor>
  __device__ __forceinline__ void for_each_class(const PatchTiling& t, Visitor visit) const {
    int first = 0;
#pragma unroll 1
    for (Classes corners[4]; first + kClasses <= t.logits.channels; first += kClasses) {
      load_corners(t, first, corners);
      visit(first, corners, Constant<kClasses>{});
    }
#pragma unroll 1
    for (Pack<float, 1> corners[4]; first < t.logits.channels; ++first) {
      load_corners(t, first, corners);
      visit(first, corners, Constant<1>{});
    }
  }

  // Copies the block's tile to shared memory, with zeros outside the map.
  __device__ __forceinline__ void fetch(const PatchTiling& t, const void* logits) const {
    auto fetch_as = [&]<class T>(const T* first) {
      first += image * t.logits.image_stride;
      const int area = t.rows.logits * t.cols.logits;
#pragma unroll 2
      for (int item = threadIdx.x; item < area * t.packs; item += blockDim.x) {
        int rest = item, pack = 0;
        if (t.logits.nhwc) pack = t.packs.peel(rest);
        const int j = t.cols.logits.peel(rest), i = t.rows.logits.peel(rest);
        pack += rest;
        const int row = rows.first_cell - 1 + i, col = cols.first_cell - 1 + j;
        const bool inside = within(row, t.logits.height) && within(col, t.logits.width);
        const int count = inside ? t.logits.channels - pack * kClasses : 0;
        const T* at = first + t.logits.offset(pack * kClasses, row, col);
        store_shared(shared_memory<Classes>() + pack * t.pack_pitch + i * t.cols.logits + j,
                     upcast(t.packed ? load(as_pack<kClasses>(at), inside)
                                     : gather<kClasses>(at, t.logits.channel_stride, count)));
      }
    };
    switch (t.dtype) {
      case DType::f32:
        return fetch_as(static_cast<const float*>(logits));
      case DType::f16:
        return fetch_as(static_cast<const __half*>(logits));
      case DType::bf16:
        return fetch_as(static_cast<const __nv_bfloat16*>(logits));
      case DType::f64:
        return;  // the launcher leaves it to upsample.cu
    }
  }

  Span<P> cols, rows;
  int image;
  const Classes* corner;
};

template <class V>
__device__ __forceinline__ V* after_tile(const PatchTiling& t) {
  return reinterpret_cast<V*>(shared_memory<Classes>() + t.packs * t.pack_pitch);
}

}  // namespace mbaops::cuda
