// The shape of a feature map, a dense (N, C, H, W) tensor in either layout, as a kernel parameter.
#pragma once

#include "cuda/common/divide.h"

namespace mbaops::cuda {

struct Position {
  int64_t image;
  int channel, row, col;
};

// `Index` holds an offset within one image.
template <class Index = int64_t>
struct Map {
  Map() = default;
  Map(Layout layout, int64_t batch, int64_t channels, int64_t height, int64_t width)
      : nhwc(layout == Layout::nhwc),
        channels(channels),
        height(height),
        width(width),
        size(batch * channels * height * width),
        image_stride(channels * height * width),
        channel_stride(nhwc ? 1 : height * width),
        row_stride(nhwc ? width * channels : width),
        col_stride(nhwc ? channels : 1) {}

  __device__ __forceinline__ Index offset(Index channel, Index row, Index col) const {
    return channel * channel_stride + row * row_stride + col * col_stride;
  }

  __device__ __forceinline__ int64_t offset(int64_t image, Index channel, Index row,
                                            Index col) const {
    return image * image_stride + offset(channel, row, col);
  }

  __device__ __forceinline__ Position position(int64_t offset) const {
    Position at;
    if (nhwc) at.channel = channels.peel(offset);
    at.col = width.peel(offset);
    at.row = height.peel(offset);
    if (!nhwc) at.channel = channels.peel(offset);
    at.image = offset;
    return at;
  }

  __device__ __forceinline__ bool contains(int64_t row, int64_t col) const {
    return row >= 0 && row < height && col >= 0 && col < width;
  }

  bool nhwc;
  Divisor channels, height, width;
  int64_t size, image_stride;
  Index channel_stride, row_stride, col_stride;
};

}  // namespace mbaops::cuda
