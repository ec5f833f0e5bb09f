// Depthwise convolution on NCHW, vectorised over channels. It suits rows that are too short to fill
// vectors, and large filters and strides. The planes of a channel block are transposed into an NHWC
// buffer that stays in the cache, the NHWC tiles run on that, and the results are transposed back.
//
// A task owns one channel block of a band of one image. In the backward pass it owns a block of
// whole images, and one partial sum of the weight gradient. The transpositions bound 3x3 kernels,
// and the FMA rate larger ones.
#include "cpu/depthwise/nhwc_tiles.h"

namespace mbaops::cpu {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;

// The rows [top, top + count) of a channel block's planes, in a map of `rows` x `columns`.
struct PlaneRows {
  PlaneRows(const Depthwise& p, const void* tensor, int64_t plane, int64_t rows, int64_t columns,
            std::pair<int64_t, int64_t> top_and_count)
      : dtype(p.dtype),
        tensor(tensor),
        first((plane * rows + top_and_count.first) * columns),
        planes(std::min<int64_t>(p.channels, L)),
        area(rows * columns),
        pixels(top_and_count.second * columns) {}

  void read(V* buffer) const {
    with_storage<float>(dtype, [&]<class T>(T) {
      transpose_matrix(static_cast<const T*>(tensor) + first, area, planes, pixels,
                       reinterpret_cast<float*>(buffer), L);
    });
  }

  void write(const V* buffer) const {
    with_storage<float>(dtype, [&]<class T>(T) {
      transpose_matrix(reinterpret_cast<const float*>(buffer), L, pixels, planes,
                       static_cast<T*>(const_cast<void*>(tensor)) + first, area);
    });
  }

  // Returns the whole planes that lie `distance` planes on, or nothing if that is 0.
  PrefetchRange ahead(int64_t distance) const {
    const char* next =
        static_cast<const char*>(tensor) + (first + distance * area) * bytes_of(dtype);
    return {next, distance ? next + planes * area * bytes_of(dtype) : next};
  }

  DType dtype;
  const void* tensor;
  int64_t first, planes, area, pixels;
};

// Returns the distance from a block's planes in image n to the planes that its task takes next, or
// 0 if the maps are likely to be in the cache already.
int64_t planes_ahead(const Depthwise& p, int64_t inputs, int64_t n) {
  if (traffic_bytes(p, inputs) <= last_level_budget() / 2) return 0;
  return n + 1 < p.batch ? p.channels : L - n * p.channels;
}

// One correlation on buffers, in bands of `height` output rows.
struct BufferCorrelation {
  BufferCorrelation(const CorrelationAxis& rows, const CorrelationAxis& cols, int64_t height)
      : tables(rows, cols, L, false, kGroupTaps), height(height) {
    for (int64_t y = 0; y < rows.out; y += height) {
      const int64_t end = std::min(y + height, rows.out);
      const auto [top, sources] = rows.sources(y, end);
      tables.add_rows(y, end, top);
      most_sources = std::max(most_sources, sources);
    }
  }

  // Returns the cache lines of a range that each tile of a band prefetches.
  int64_t share_of(PrefetchRange range) const {
    return ceil_div(range.end - range.next,
                    kCacheLineBytes * height * std::ssize(tables.cols.list));
  }

  // Calls f(tile) over the band that starts at row y.
  template <class F>
  MBAOPS_INLINE void for_each_tile(int64_t y, const F& f) const {
    const Run *begin = &tables.rows.list[y], *end = begin + std::min(height, tables.runs() - y);
    const int64_t row = tables.cols.axis.out * L;
    for (const Run& across : tables.cols.list) {
      LineTile<float, true> tile(tables, across);
      for (const Run* run = begin; run < end; ++run) {
        tile.row = {tables, *run, 0, (run->first - y) * row};
        f(tile);
      }
    }
  }

  __attribute__((noinline)) void correlate(int64_t y, const V* in, const V* weight,
                                           Activation activation, V* out, PrefetchRange input,
                                           PrefetchRange output) const {
    const int64_t input_lines = share_of(input), output_lines = share_of(output);
    for_each_tile(y, [&](const auto& tile) MBAOPS_LAMBDA {
      input.advance(input_lines), output.advance(output_lines);
      correlate_tile(tile, reinterpret_cast<const float*>(in), weight, activation, false,
                     reinterpret_cast<float*>(out));
    });
  }

  __attribute__((noinline)) void accumulate(const V* in, const V* grad, V* sums,
                                            PrefetchRange input) const {
    const int64_t input_lines = share_of(input);
    for_each_tile(0, [&](const auto& tile) MBAOPS_LAMBDA {
      input.advance(input_lines);
      accumulate_tile(tile, reinterpret_cast<const float*>(in),
                      reinterpret_cast<const float*>(grad), sums);
    });
  }

  TileTables tables;
  int64_t height, most_sources = 0;
};

// One thread's weights for two channel blocks, and its pixels.
struct Buffers {
  Buffers(Arena& arena, int64_t block_size, int64_t inputs, int64_t outputs)
      : weight(arena.take<V>(2 * block_size)),
        in(arena.take<V>(inputs + outputs)),
        out(in ? in + inputs : nullptr),
        size(inputs + outputs) {}

  // Lanes that no channel fills are zeroed, because leftover subnormal values would slow the FMAs.
  void prepare(int64_t channels) const { std::fill_n(in, channels < L ? size : 0, V{}); }

  V *weight, *in, *out;
  int64_t size;
};

// A last block that overlaps the one before it writes the same outputs, so the two have one owner.
int64_t owners_of(const ChannelBlocks<float>& blocks) {
  return std::max<int64_t>(blocks.channels / L, 1);
}
int64_t end_block(const ChannelBlocks<float>& blocks, int64_t owner) {
  return owner + 1 < owners_of(blocks) ? owner + 1 : blocks.count;
}

void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const PreparedEpilogue<float> epilogue(data.epilogue, p.channels);
  const ChannelBlocks<float> blocks(p);
  const CorrelationAxis rows{p.rows};
  const int64_t halo = (rows.kernel - 1) * rows.dilation / rows.stride;
  const int64_t fitting =
      cache_sizes().l2 / 4 / kVectorBytes / std::max(p.cols.in * rows.stride, p.cols.out);
  const BufferCorrelation correlation(rows, {p.cols},
                                      even_split(rows.out, std::max(fitting, 4 * halo + 1)));
  const int64_t per_image = ceil_div(rows.out, correlation.height), per_block = p.batch * per_image;

  parallel(
      device, owners_of(blocks) * per_block,
      p.batch * p.channels * rows.out * p.cols.out * (blocks.taps + 1) / 2,
      [&](Arena& arena) {
        return Buffers(arena, blocks.size, correlation.most_sources * p.cols.in,
                       correlation.height * p.cols.out);
      },
      [&](int64_t begin, int64_t end, Buffers& buffers) {
        buffers.prepare(p.channels);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t owner = task / per_block, unit = task % per_block;
          const int64_t y = unit % per_image * correlation.height;
          const int64_t count = std::min(correlation.height, rows.out - y);
          for (int64_t block = owner; block < end_block(blocks, owner); ++block) {
            V* weight = buffers.weight + (block - owner) * blocks.size;
            if (task == begin || unit == 0)
              blocks.pack(block, data.weight, epilogue, false, weight);
            const int64_t plane = unit / per_image * p.channels + blocks.first_channel(block);
            const PlaneRows in(p, data.x, plane, rows.in, p.cols.in, rows.sources(y, y + count));
            const PlaneRows out(p, data.out, plane, rows.out, p.cols.out, {y, count});
            in.read(buffers.in);
            const int64_t distance = per_image == 1 ? planes_ahead(p, 1, unit) : 0;
            correlation.correlate(y, buffers.in, weight, epilogue.activation, buffers.out,
                                  in.ahead(distance), out.ahead(distance));
            out.write(buffers.out);
          }
        }
      });
}

void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const ChannelBlocks<float> blocks(p);
  const CorrelationAxis rows{p.rows}, transposed = CorrelationAxis::transposed(p.rows);
  const BufferCorrelation of_x(rows, {p.cols}, rows.out);
  const BufferCorrelation of_grad(transposed, CorrelationAxis::transposed(p.cols), rows.in);
  const auto x_rows = rows.sources(0, rows.out);
  const int64_t grad_top = transposed.sources(0, rows.in).first;

  // The batch is cut into slices. There are enough to occupy many threads, and each is short enough
  // for float sums to stay accurate.
  const int64_t owners = owners_of(blocks), pixels = p.batch * rows.out * p.cols.out;
  const int64_t for_threads = std::bit_ceil<uint64_t>(ceil_div(128, owners));
  const int64_t slices = std::min(p.batch, std::max(for_threads, pixels >> 15));
  V* partial =
      data.grad_weight ? device.scratch_array<V>(slices * blocks.count * blocks.size) : nullptr;
  parallel(
      device, owners * slices, pixels * p.channels * (blocks.taps + 1),
      [&](Arena& arena) {
        return Buffers(arena, blocks.size, rows.in * p.cols.in, rows.out * p.cols.out);
      },
      [&](int64_t begin, int64_t end, Buffers& buffers) {
        buffers.prepare(p.channels);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t owner = task / slices, slice = task % slices;
          for (int64_t block = owner; block < end_block(blocks, owner); ++block) {
            V* sums = partial ? partial + (slice * blocks.count + block) * blocks.size : nullptr;
            if (sums) std::fill_n(sums, blocks.size, V{});
            blocks.pack(block, data.weight, {}, true, buffers.weight);
            for (int64_t n = p.batch * slice / slices; n < p.batch * (slice + 1) / slices; ++n) {
              const int64_t plane = n * p.channels + blocks.first_channel(block);
              const int64_t distance = planes_ahead(p, 2, n);
              const PlaneRows grad(p, data.grad_out, plane, rows.out, p.cols.out, {0, rows.out});
              grad.read(buffers.out);
              if (sums) {
                const PlaneRows x(p, data.x, plane, rows.in, p.cols.in, x_rows);
                x.read(buffers.in);
                of_x.accumulate(buffers.in, buffers.out, sums, x.ahead(distance));
              }
              if (!data.grad_x) continue;
              const PlaneRows grad_x(p, data.grad_x, plane, rows.in, p.cols.in, {0, rows.in});
              of_grad.correlate(0, buffers.out + grad_top * p.cols.out, buffers.weight,
                                Activation::none, buffers.in, grad.ahead(distance),
                                grad_x.ahead(distance));
              grad_x.write(buffers.in);
            }
          }
        }
      });
  if (partial) blocks.store_gradients(partial, slices, data, device);
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::depthwise_transposed_forward(const Depthwise& p, const DepthwiseForward& data,
                                          Device& device) {
  cpu::require_nchw_floats(p);
  cpu::forward(p, data, device);
}

void mbaops::depthwise_transposed_backward(const Depthwise& p, const DepthwiseBackward& data,
                                           Device& device) {
  cpu::require_nchw_floats(p);
  cpu::backward(p, data, device);
}
