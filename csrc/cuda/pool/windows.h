// The windows of adaptive pooling, seen from a cell of the result or from a pixel of the input.
#pragma once

#include "cuda/common/divide.h"

namespace mbaops::cuda {

// Cell i of `cells` covers [floor(i * size / cells), ceil((i + 1) * size / cells)). The same
// formula with the two counts exchanged gives the cells that cover a position.
struct WindowAxis {
  struct Span {
    int begin, end;
    __device__ __forceinline__ int length() const { return end - begin; }
  };

  WindowAxis() = default;
  WindowAxis(int64_t size, int64_t cells) : size(size), cells(cells) {
    checked_int((size + 8) * (cells + 1));
  }

  __device__ __forceinline__ Span window(int cell) const { return span(cell, size, cells); }
  __device__ __forceinline__ Span cells_over(int position) const {
    const Span found = span(position, cells, size);
    return {found.begin, min(found.end, int{cells})};
  }

  Divisor size, cells;

 private:
  static __device__ __forceinline__ Span span(int index, int times, const Divisor& over) {
    return {over.quotient(index * times), over.quotient((index + 1) * times + over - 1)};
  }
};

// Pixels, cells and a window's taps are all numbered row by row. The map has `height` and `width`.
// Where an axis has another size, the map is padded or cropped at its end, by less than 8.
struct Windows {
  Windows() = default;
  Windows(int64_t height, int64_t width, const WindowAxis& rows, const WindowAxis& cols)
      : rows(rows), cols(cols), height(height), width(width) {
    checked_int(int64_t{rows.size} * cols.size), checked_int(height * width, 1 << 10);
  }

  __host__ __device__ int pixels() const { return height * width; }
  __host__ __device__ int cells() const { return rows.cells * cols.cells; }

  // Calls use(pixel, tap, inside) for each tap of a cell's window, and returns their number.
  template <class Use>
  __device__ __forceinline__ int for_pixels(int cell, Use use) const {
    const auto across = cols.window(cols.cells.peel(cell)), down = rows.window(cell);
    const int area = down.length() * across.length();
    int row = down.begin, col = across.begin;
#pragma unroll 4
    for (int tap = 0; tap < area; ++tap) {
      use(row * width + col, tap, row < height && col < width);
      const bool wraps = ++col == across.end;
      row += wraps, col = wraps ? across.begin : col;
    }
    return area;
  }

  // Calls use(cell, tap, area) for each window that holds a pixel.
  template <class Use>
  __device__ __forceinline__ void for_cells(int pixel, Use use) const {
    const int col = width.peel(pixel), row = pixel;
    const auto cell_rows = rows.cells_over(row), cell_cols = cols.cells_over(col);
#pragma unroll 1
    for (int i = cell_rows.begin; i < cell_rows.end; ++i) {
      const auto down = rows.window(i);
#pragma unroll 1
      for (int j = cell_cols.begin; j < cell_cols.end; ++j) {
        const auto across = cols.window(j);
        use(i * cols.cells + j, (row - down.begin) * across.length() + col - across.begin,
            down.length() * across.length());
      }
    }
  }

  WindowAxis rows, cols;
  Divisor height, width;
};

}  // namespace mbaops::cuda
