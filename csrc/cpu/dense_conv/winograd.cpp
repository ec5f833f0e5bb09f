// The dense dilated 3x3 convolution and its weight gradient by Winograd's F(4x4, 3x3): 36 matrix
// products (tiles, in) x (in, out), which take a quarter of the direct multiplies where the tiles
// are full.
//
// In the forward pass a task owns a block of tiles and of output channels; in the weight gradient
// it owns a block of the filter. Operands are transformed one cache-sized slice at a time. That
// holds for the filter too, whose stored transform would be four times as large to read. The
// products limit the speed.
#include "cpu/dense_conv/winograd.h"

#include "cpu/dense_conv/taps.h"
#include "cpu/gemm/split_sum.h"

namespace mbaops::cpu {
namespace {

// The products' inner dimension advances by kSlice; a task spans at most kMostRows by kMostCols.
constexpr int64_t kSlice = kPanel < 64 ? 128 : 64, kMostRows = 132, kMostCols = 256;
alignas(64) constexpr float kZeros[kMostCols] = {};

// Holds one matrix for each of the 36 points. The gap between matrices spreads a transform's 36
// stores over the cache's sets.
struct PointMatrices {
  static constexpr int64_t stride_for(int64_t size) { return round_up(size, 32) + 16; }

  PointMatrices(Arena& arena, int64_t size)
      : stride(stride_for(size)), data(arena.take<float>(kPoints * stride)) {}

  float* at(int64_t point, int64_t offset = 0) const { return data + point * stride + offset; }

  int64_t stride;
  float* data;
};

// Transforms `count` channels of `tiles` tiles, starting with tile `first`. Each tile becomes one
// row of each of the matrices, which are `width` wide.
//
// Columns are transformed first, so that a tile can reuse two of its left neighbour's. That also
// reads only six pixels at a time, which matters where many channels put them all in one cache set.
void transform_inputs(const WinogradTiling& p, const float* x, int64_t first, int64_t tiles,
                      int64_t count, PointMatrices matrices, int64_t width) {
  Line<6> ring[6][kSlice / kFloats];
  Line<6>* columns[6] = {ring[0], ring[1], ring[2], ring[3], ring[4], ring[5]};
  const int64_t vectors = ceil_div(count, kFloats);
  for (int64_t t = 0; t < tiles; ++t) {
    const WinogradTile tile = p.tile(first + t);
    const TileSpan* cols = &tile.cols;
    const bool overlaps = t > 0 && cols != p.col_spans.data() && cols[-1].in[4] == cols->in[0] &&
                          cols[-1].in[5] == cols->in[1];
    std::swap(columns[0], columns[4]);
    std::swap(columns[1], columns[5]);
    for (int j = overlaps ? 2 : 0; j < 6; ++j) {
      const float* sources[6];
      MBAOPS_UNROLL
      for (int i = 0; i < 6; ++i) {
        const int64_t offset = p.in_offset(tile, i, j);
        sources[i] = offset < 0 ? kZeros : x + offset;
      }
      Line<6>* column = columns[j];
      for_vectors<float>(count, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
        Line<6> pixels;
        MBAOPS_UNROLL
        for (int i = 0; i < 6; ++i) pixels[i] = load(sources[i] + c, n);
        const Line<6> result = from_input(pixels);
        MBAOPS_UNROLL
        for (int i = 0; i < 6; ++i) (*column)[i] = result[i];
        ++column;
      });
    }
    for (int i = 0; i < 6; ++i) {
      float* to = matrices.at(i * 6, t * width);
      for (int64_t v = 0; v < vectors; ++v) {
        Line<6> row;
        MBAOPS_UNROLL
        for (int j = 0; j < 6; ++j) row[j] = columns[j][v][i];
        const Line<6> result = from_input(row);
        MBAOPS_UNROLL
        for (int j = 0; j < 6; ++j) store(to + j * matrices.stride + v * kFloats, result[j]);
      }
    }
  }
}

// Collects what the next slice's transforms will read, for the products to prefetch.
class UpcomingReads {
 public:
  explicit UpcomingReads(Arena& arena) : runs_(arena.take<const float*>(kMost)), end_(runs_) {}

  void add(const float* data, int64_t count) {
    for (int64_t c = 0; c < count && end_ != runs_ + kMost; c += kPanel) *end_++ = data + c;
  }

  // Adds only a tile's inner pixels, because its neighbours add the rest.
  void add_input(const WinogradTiling& p, const float* x, int64_t index, int64_t count) {
    const WinogradTile tile = p.tile(index);
    for (int i = 1; i < 5; ++i) {
      for (int j = 1; j < 5; ++j) {
        if (const int64_t offset = p.in_offset(tile, i, j); offset >= 0) add(x + offset, count);
      }
    }
  }

  // Spreads the collected runs over 36 products with `rows` rows, and starts a new collection.
  PrefetchRuns take(int64_t rows) {
    const int64_t count = std::exchange(end_, runs_) - runs_;
    return {runs_, runs_ + count, ceil_div(count, kPoints * ceil_div(rows, kTileRows))};
  }

 private:
  static constexpr int64_t kMost = 4096;
  const float **runs_, **end_;
};

// Splits the (rows, cols) of the 36 products into tasks, for `threads` of the device's threads.
struct Blocks {
  Blocks(int64_t rows, int64_t cols, int64_t threads, Device& device) {
    // Few columns leave room in the cache for more rows.
    int64_t most_rows = cols <= 32 ? kMostRows * 3 / 2 : kMostRows, most_cols = kMostCols;
    // With many threads the blocks shrink, so that all their operands and sums fit the budget.
    const int64_t room = scratch_budget(device, 0.25) / device.threads() / kPoints / sizeof(float);
    while (most_rows > 48 &&
           most_rows * (std::min(cols, most_cols) + kSlice) + kSlice * kPanel > room) {
      if (most_cols > most_rows && most_cols > 64) {
        most_cols /= 2;
      } else {
        most_rows = round_up(most_rows / 2, kTileRows);
      }
    }
    int64_t row_blocks = ceil_div(rows, most_rows);
    col_block = even_split(cols, most_cols, kPanel);
    // The tasks are then split until the threads get equal numbers. A short side means more
    // transforms for each multiply, so the longer side is split.
    while (row_blocks * ceil_div(cols, col_block) % threads != 0 &&
           row_blocks * ceil_div(cols, col_block) < 16 * threads) {
      if (col_block % (2 * kPanel) == 0 && cols % col_block == 0 && row_blocks < 3 &&
          col_block > rows / row_blocks) {
        col_block /= 2;
      } else if (rows / row_blocks > kTileRows) {
        ++row_blocks;
      } else {
        break;
      }
    }
    row_block = ceil_div(rows, row_blocks);
    col_blocks = ceil_div(cols, col_block);
    tasks = ceil_div(rows, row_block) * col_blocks;
  }

  int64_t row_block, col_block, col_blocks, tasks;
};

template <class Data>
struct Plan {
  const WinogradTiling& tiling;
  const Data& data;
  Blocks blocks;
  const SplitSum* sum = nullptr;  // set only in the forward pass
};

class Forward {
 public:
  Forward(const Plan<DenseConvForward>& plan, Arena& arena)
      : p_(plan.tiling),
        d_(plan.data),
        blocks_(plan.blocks),
        sum_(*plan.sum),
        taps_(arena, kSlice),
        inputs_(arena, blocks_.row_block * kSlice),
        filters_(arena, kSlice * kPanel),
        sums_(arena, blocks_.row_block * (p_.in_channels > kSlice ? blocks_.col_block : kPanel)),
        upcoming_(arena) {}

  void run(int64_t task) {
    const int64_t part = task / blocks_.tasks, begin = sum_.begin(part, p_.in_channels, kFloats);
    const int64_t end = sum_.begin(part + 1, p_.in_channels, kFloats);
    const int64_t first_tile = task % blocks_.tasks / blocks_.col_blocks * blocks_.row_block;
    const int64_t tiles = std::min(blocks_.row_block, p_.tiles - first_tile);
    const int64_t first_out = task % blocks_.col_blocks * blocks_.col_block;
    const int64_t outs = std::min(blocks_.col_block, p_.out_channels - first_out);
    const int64_t slice = even_split(end - begin, kSlice, kFloats);
    for (int64_t in = begin; in < end; in += slice) {
      const int64_t depth = std::min(slice, end - in);
      transform_inputs(p_, d_.x + in, first_tile, tiles, depth, inputs_, kSlice);
      for (int64_t o = 0; o < outs; o += kPanel) {
        const int64_t cols = std::min<int64_t>(kPanel, outs - o);
        transform_filters(in, depth, first_out + o, cols);
        const bool same_slice = o + kPanel < outs, last = in + slice >= end;
        if (same_slice || !last) {
          expect_filters(same_slice ? in : in + slice, first_out + (same_slice ? o + kPanel : 0),
                         std::min<int64_t>(outs, kPanel));
        }
        // After the last slice, this thread most likely starts on the next block of tiles.
        const int64_t next_tile = last ? first_tile + tiles : first_tile;
        for (int64_t t = tiles * o / outs; t < tiles * (o + cols) / outs; ++t) {
          if (next_tile + t >= p_.tiles) break;
          upcoming_.add_input(p_, d_.x + (last ? begin : in + slice), next_tile + t, slice);
        }
        // With a single slice, all panels can use the same place for their sums.
        const int64_t place = p_.in_channels > kSlice ? o * tiles : 0;
        PrefetchRuns ahead = upcoming_.take(tiles);
        for (int point = 0; point < kPoints; ++point) {
          multiply({tiles, round_up(cols, kFloats), depth, Matrix{inputs_.at(point), kSlice, 1},
                    Panels{filters_.at(point)}, sums_.at(point, place), kPanel, in > begin},
                   &ahead);
        }
        for (int64_t t = 0; last && t < tiles; ++t) {
          write_tile(part, first_tile + t, first_out + o, cols, place + t * kPanel);
        }
      }
    }
  }

 private:
  // Prefetches a slice of a filter that is packed, or dense in either layout, or the transpose of
  // a dense one.
  void expect_filters(int64_t in, int64_t out, int64_t cols) {
    const DenseFilter& f = d_.filter;
    for (int tap = 0; f.packed && tap < 9; ++tap) {
      upcoming_.add(f.tap(tap).packed + out * f.in + in * kPanel, kSlice * kPanel);
    }
    const float* first = f.data + in * f.in_stride + out * f.out_stride;
    const bool by_out = f.out_stride > f.in_stride;
    const int64_t lines = by_out ? cols : kSlice, length = by_out ? kSlice : cols;
    const auto [inner, outer] = std::minmax(f.in_stride, f.out_stride);
    for (int64_t line = 0; !f.packed && line < lines; ++line, first += outer) {
      if (inner == 9) upcoming_.add(first, 9 * length);
      for (int tap = 0; inner == 1 && tap < 9; ++tap) {
        upcoming_.add(first + tap / 3 * f.row_stride + tap % 3 * f.col_stride, length);
      }
    }
  }

  void transform_filters(int64_t in, int64_t depth, int64_t out, int64_t cols) {
    constexpr int64_t kStride = PointMatrices::stride_for(kSlice * kPanel);
    taps_.load(d_.filter, in, out, depth, cols);
    const TapPanels taps = taps_;
    float* filters = filters_.data;
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t at = k * kPanel; at < k * kPanel + cols; at += kFloats) {
        transform<3, 6, from_filter>(
            [&](int i, int j) { return load(taps.panels[i * 3 + j] + at); },
            [&](int i, int j, Floats value) {
              store(filters + (i * 6 + j) * kStride + at, value);
            });
      }
    }
  }

  void write_tile(int64_t part, int64_t index, int64_t first, int64_t count, int64_t place) {
    const WinogradTile tile = p_.tile(index);
    const BlockEpilogue e = sum_.epilogue(0, first);
    float* out = sum_.out(part) + first;
    Floats values[16][kTileVectors], slopes[kTileVectors];
    for (int64_t v = 0; v * kFloats < count; ++v) {
      const auto channels = e.channels.lanes(v * kFloats, count - v * kFloats);
      slopes[v] = channels.slope;
      transform<6, 4, to_output>(
          [&](int i, int j) { return load(sums_.at(i * 6 + j, place + v * kFloats)); },
          [&](int i, int j, Floats sum) { values[i * 4 + j][v] = channels.normalise(sum); });
    }
    with_activation(e.channels.activation, [&](Activation known) MBAOPS_LAMBDA {
      for (int pixel = 0; pixel < 16; ++pixel) {
        const int64_t offset = p_.out_offset(tile, pixel / 4, pixel % 4);
        if (offset < 0) continue;
        for_vectors<float>(count, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
          Floats value = values[pixel][c / kFloats];
          if (e.residual) value += load(e.residual + offset + c, n);
          store(out + offset + c, activate(known, value, slopes[c / kFloats]), n);
        });
      }
    });
  }

  const WinogradTiling& p_;
  const DenseConvForward& d_;
  const Blocks blocks_;
  const SplitSum& sum_;
  TapPanels taps_;
  PointMatrices inputs_, filters_, sums_;
  UpcomingReads upcoming_;
};

// In the weight gradient the products are (out, tiles) x (tiles, in).
class WeightGradient {
 public:
  WeightGradient(const Plan<DenseConvWeightGradient>& plan, Arena& arena)
      : p_(plan.tiling),
        d_(plan.data),
        blocks_(plan.blocks),
        grad_width_(round_up(blocks_.row_block, kFloats)),
        slice_(even_split(p_.tiles, kSlice)),
        grads_(arena, slice_ * grad_width_),
        inputs_(arena, slice_ * kPanel),
        sums_(arena, blocks_.row_block * (slice_ < p_.tiles ? blocks_.col_block : kPanel)),
        upcoming_(arena) {}

  void run(int64_t task) {
    const int64_t first_out = task / blocks_.col_blocks * blocks_.row_block;
    const int64_t outs = std::min(blocks_.row_block, p_.out_channels - first_out);
    const int64_t first_in = task % blocks_.col_blocks * blocks_.col_block;
    const int64_t ins = std::min(blocks_.col_block, p_.in_channels - first_in);
    for (int64_t first_tile = 0; first_tile < p_.tiles; first_tile += slice_) {
      const int64_t depth = std::min(slice_, p_.tiles - first_tile);
      for (int64_t t = 0; t < depth; ++t) transform_gradient(first_tile + t, first_out, outs, t);
      for (int64_t i = 0; i < ins; i += kPanel) {
        const int64_t cols = std::min<int64_t>(kPanel, ins - i);
        transform_inputs(p_, d_.x + first_in + i, first_tile, depth, cols, inputs_, kPanel);
        for (int64_t t = 0; t < depth; ++t) {
          const bool last = i + kPanel >= ins;
          if (const int64_t next = first_tile + t + (last ? slice_ : 0); next < p_.tiles) {
            upcoming_.add_input(p_, d_.x + first_in + (last ? 0 : i + kPanel), next, kPanel);
          }
        }
        // With a single slice, all panels can use the same place for their sums.
        const int64_t place = slice_ < p_.tiles ? i * outs : 0;
        PrefetchRuns ahead = upcoming_.take(outs);
        for (int point = 0; point < kPoints; ++point) {
          multiply({outs, round_up(cols, kFloats), depth, Matrix{grads_.at(point), 1, grad_width_},
                    Panels{inputs_.at(point)}, sums_.at(point, place), kPanel, first_tile > 0},
                   &ahead);
        }
        if (first_tile + depth < p_.tiles) continue;
        for (int64_t o = 0; o < outs; ++o) {
          for (int64_t c = 0; c < cols; c += kFloats) {
            write_filters(first_out + o, first_in + i + c, std::min<int64_t>(kFloats, cols - c),
                          place + o * kPanel + c);
          }
        }
      }
    }
  }

 private:
  void transform_gradient(int64_t index, int64_t first, int64_t count, int64_t row) {
    const WinogradTile tile = p_.tile(index);
    const float* sources[16];
    for (int pixel = 0; pixel < 16; ++pixel) {
      const int64_t offset = p_.out_offset(tile, pixel / 4, pixel % 4);
      sources[pixel] = offset < 0 ? kZeros : d_.grad_out + offset + first;
    }
    const PointMatrices matrices = grads_;
    for_vectors<float>(count, [&](int64_t c, int64_t n) MBAOPS_LAMBDA {
      float* to = matrices.at(0, row * grad_width_ + c);
      transform<4, 6, from_output>([&](int i, int j) { return load(sources[i * 4 + j] + c, n); },
                                   [&](int, int, Floats value) {
                                     store(to, value);
                                     to += matrices.stride;
                                   });
    });
  }

  void write_filters(int64_t out, int64_t in, int64_t count, int64_t place) {
    Floats taps[9];
    transform<6, 3, to_filter>([&](int i, int j) { return load(sums_.at(i * 6 + j, place)); },
                               [&](int i, int j, Floats value) { taps[i * 3 + j] = value; });
    float* filter = d_.grad_filter + out * 9 * p_.in_channels;
    for (int tap = 0; tap < 9; ++tap) {
      if (d_.layout == Layout::nhwc) {
        store(filter + tap * p_.in_channels + in, taps[tap], count);
      } else {
        for (int64_t c = 0; c < count; ++c) filter[(in + c) * 9 + tap] = taps[tap][c];
      }
    }
  }

  const WinogradTiling& p_;
  const DenseConvWeightGradient& d_;
  const Blocks blocks_;
  const int64_t grad_width_, slice_;
  PointMatrices grads_, inputs_, sums_;
  UpcomingReads upcoming_;
};

int64_t work_of(const WinogradTiling& p) {
  return kPoints * p.tiles * p.in_channels * p.out_channels / kFloats;
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::conv_winograd(const DenseConv& problem, const DenseConvForward& data, Device& device) {
  using namespace cpu;
  const WinogradTiling p(problem);
  const int64_t threads = device.threads(), outs = p.out_channels;
  const int64_t pixels = p.batch * p.rows.out * p.cols.out;
  // Where there are fewer whole blocks than threads, the input channels are split as well.
  const int64_t spare = threads / Blocks(p.tiles, outs, 1, device).tasks;
  const int64_t parts =
      sum_parts(device, std::min(spare, ceil_div(p.in_channels, 256)), pixels * outs);
  const SplitSum sum(device, parts, pixels, outs, data.epilogue, data.residual, data.out);
  const Plan<DenseConvForward> plan{p, data, Blocks(p.tiles, outs, threads / parts, device), &sum};
  run_workers<Forward>(device, plan, parts * plan.blocks.tasks, work_of(p));
  sum.finish(device);
}

void mbaops::conv_winograd_weight_gradient(const DenseConv& problem,
                                           const DenseConvWeightGradient& data, Device& device) {
  using namespace cpu;
  const WinogradTiling p(problem);
  const Plan<DenseConvWeightGradient> plan{
      p, data, Blocks(p.out_channels, p.in_channels, device.threads(), device)};
  run_workers<WeightGradient>(device, plan, plan.blocks.tasks, work_of(p));
}
