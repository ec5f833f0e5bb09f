// Depthwise convolution on NHWC, vectorised over channels, straight from the tensors.
//
// A task owns a group of channels in a run of output rows. In the backward pass it owns that group
// in a slice of the runs, with its partial sum of the weight gradient. Cache and memory bandwidth
// bound 3x3 kernels, and the FMA rate larger ones.
#include "cpu/depthwise/nhwc_tiles.h"

namespace mbaops::cpu {
namespace {

// Line tiles go down a band of rows before they take the next channel block, so that the L1 cache
// holds their samples and weights. The L2 cache holds one band while the next is prefetched.
constexpr int64_t kMostBandRows = 16;

// A hardware prefetcher loses track of a tile's many short streams. Maps that may have left the
// last-level cache are prefetched one tile ahead, which costs little if they have not. Maps that
// cannot be in it are prefetched one band ahead.
enum class Ahead { nothing, tile, band };

Ahead ahead_for(int64_t traffic) {
  if (traffic > last_level_budget()) return Ahead::band;
  return traffic > last_level_budget() / 2 ? Ahead::tile : Ahead::nothing;
}

// The channel blocks [first, end).
struct BlockRange {
  int64_t first, end;
};

// Tasks take channels in groups of 16, so that two threads seldom write to one cache line. The last
// group also takes what is left, since the last block overlaps the one before it.
constexpr int64_t kGroupChannels = 16;
int64_t groups_of(const Depthwise& p) { return std::max<int64_t>(p.channels / kGroupChannels, 1); }

// Tasks count the groups of each run or slice in turn. This calls f(first, end, their blocks) on
// the runs or slices that the tasks [begin, end) cover.
template <class A, class F>
void for_each_range(const Depthwise& p, int64_t begin, int64_t end, const F& f) {
  constexpr int64_t kBlocks = kGroupChannels / kLanes<A>;
  const int64_t groups = groups_of(p), all = ceil_div(p.channels, kLanes<A>);
  while (begin < end) {
    const int64_t first = begin % groups, last = std::min(groups, first + end - begin);
    const int64_t count = last - first == groups ? (end - begin) / groups : 1;
    f(begin / groups, begin / groups + count,
      BlockRange{first * kBlocks, last == groups ? all : last * kBlocks});
    begin += count * (last - first);
  }
}

// One correlation over the batch, whose runs of rows are counted through all images.
template <class T>
class Correlation {
 public:
  using A = Acc<T>;

  // `traffic` is the bytes that the whole pass touches.
  Correlation(const Depthwise& p, const CorrelationAxis& vertical,
              const CorrelationAxis& horizontal, int64_t traffic)
      : blocks(p),
        tables_(vertical, horizontal, p.channels, fits_squares(vertical, horizontal, p.dtype),
                most_group_taps(sizeof(T), p.channels >= kLanes<T>)),
        in_row_(horizontal.in * p.channels),
        out_row_(horizontal.out * p.channels),
        fresh_rows_(vertical.stride / std::gcd(vertical.stride, vertical.dilation)),
        ahead_(ahead_for(traffic / ceil_div(horizontal.stride, horizontal.kernel))) {
    tables_.add_rows(0, vertical.out, 0);
    runs = p.batch * tables_.runs();
    const int64_t fitting = cache_sizes().l2 / 4 / sizeof(T) / (fresh_rows_ * in_row_ + out_row_);
    // A small filter has few weights and samples to reuse, so it gets a short band.
    band =
        tables_.square ? 1 : std::clamp<int64_t>(fitting, 1, std::min(kMostBandRows, blocks.taps));
  }

  void correlate(int64_t begin, int64_t end, BlockRange own, const T* in, const Vec<A>* weights,
                 Activation activation, bool streamed, T* out) const {
    for_each_tile(
        begin, end, own, in, streamed ? nullptr : out,
        [=, size = blocks.size](const auto& tile, int64_t block, int64_t c) MBAOPS_LAMBDA {
          correlate_tile(tile, in + c, weights + block * size, activation, streamed, out + c);
        });
    if (streamed) end_streaming();
  }

  void accumulate(int64_t begin, int64_t end, BlockRange own, const T* in, const T* grad,
                  Vec<A>* sums) const {
    for_each_tile(
        begin, end, own, in, grad,
        [=, size = blocks.size](const auto& tile, int64_t block, int64_t c)
            MBAOPS_LAMBDA { accumulate_tile(tile, in + c, grad + c, sums + block * size); });
  }

  ChannelBlocks<A> blocks;
  int64_t runs, band;

 private:
  // Calls f(tile, block, its first channel). It prefetches `in`, and `out` unless that is null.
  template <class F>
  void for_each_tile(int64_t begin, int64_t end, BlockRange own, const T* in, const T* out,
                     const F& f) const {
    if constexpr (std::is_same_v<A, float>) {
      for (; tables_.square && begin < end; ++begin) {
        tables_.cols.axis.stride == 1 ? along_squares<1>(begin, own, in, out, f)
                                      : along_squares<2>(begin, own, in, out, f);
      }
    }
    for (int64_t count; begin < end; begin += count) {
      count = even_split(end - begin, band);
      blocks.channels >= kLanes<T> ? along_lines<true>(begin, count, own, in, out, f)
                                   : along_lines<false>(begin, count, own, in, out, f);
    }
  }

  // `f` is passed by value, so that the compiler knows that no store changes its captures.
  template <int Stride, class F>
  __attribute__((noinline)) void along_squares(int64_t index, BlockRange own, const T* in,
                                               const T* out, const F f) const {
    const ChannelBlocks<A> blocks = this->blocks;
    const int64_t n = index / tables_.runs(), channels = blocks.channels;
    const Run down = tables_.rows.list[index % tables_.runs()];
    const int64_t* rows = tables_.rows.table.data() + down.table;
    // The tiles after a dilated one lie far ahead, so it prefetches only maps that are surely in
    // DRAM.
    const bool prefetch = tables_.cols.step == 1
                              ? ahead_ != Ahead::nothing
                              : ahead_ == Ahead::band && tables_.cols.step * channels <= 512;
    for (const Run& across : tables_.cols.list) {
      const int64_t* columns = tables_.cols.table.data() + across.table;
      auto visit = [&]<bool Full, bool Whole>() MBAOPS_LAMBDA {
        const SquareTile<T, Stride, Full, Whole> tile{
            .height = down.count,
            .width = across.count,
            .rows = rows,
            .columns = columns,
            .image = n * tables_.rows.axis.in * in_row_,
            .first_sample = rows[0] + columns[0],
            .sample_step = rows[1] - rows[0],
            .first = (n * tables_.rows.axis.out + down.first) * out_row_ + across.first * channels,
            .row_step = tables_.rows.step * out_row_,
            .column_step = tables_.cols.step * channels,
            .channels = channels};
        for (int64_t block = own.first; block < own.end; ++block) {
          const int64_t c = blocks.first_channel(block);
          if (Whole && prefetch) prefetch_square<Stride>(tile, in + c, out ? out + c : nullptr);
          f(tile, block, c);
        }
      };
      using Tile = SquareTile<T, Stride, true, true>;
      const bool whole = (rows[0] | rows[Tile::kSampleRows - 1] | columns[0] |
                          columns[Tile::kSampleColumns - 1]) >= 0;
      if (channels < kLanes<T>) {
        visit.template operator()<false, false>();
      } else {
        whole ? visit.template operator()<true, true>() : visit.template operator()<true, false>();
      }
    }
  }

  // Prefetches the outputs and the new samples of the tile after the next one.
  template <int Stride, class Tile>
  static MBAOPS_INLINE void prefetch_square(const Tile& tile, const T* in, const T* out) {
    const int64_t ahead = 2 * kSquareColumns * tile.column_step;
    if (out) {
      tile.for_each_pixel(
          out + ahead, [](int, const T* pixel) MBAOPS_LAMBDA { __builtin_prefetch(pixel, 0, 2); });
    }
    const T* row =
        in + tile.image + tile.first_sample + (3 - Stride) * tile.sample_step + Stride * ahead;
    MBAOPS_UNROLL
    for (int r = 0; r < Stride * kSquareRows; ++r, row = stepped(row + tile.sample_step)) {
      MBAOPS_UNROLL
      for (int x = 1; x <= Stride * kSquareColumns; ++x)
        __builtin_prefetch(row + x * tile.column_step, 0, 2);
    }
  }

  OutputRow row_at(int64_t index) const {
    const int64_t n = index / tables_.runs();
    const Run& run = tables_.rows.list[index % tables_.runs()];
    return {tables_, run, n * tables_.rows.axis.in * in_row_,
            (n * tables_.rows.axis.out + run.first) * out_row_};
  }

  template <bool Full, class F>
  __attribute__((noinline)) void along_lines(int64_t begin, int64_t count, BlockRange own,
                                             const T* in, const T* out, const F f) const {
    const ChannelBlocks<A> blocks = this->blocks;
    // The channels of a wide pixel are a stream that is long enough for the hardware's prefetcher.
    const bool near = ahead_ == Ahead::tile && blocks.channels * sizeof(T) < 2048;
    const bool far = ahead_ == Ahead::band;
    OutputRow rows[2 * kMostBandRows];  // this band's and the next one's
    for (int64_t i = 0; i < count << far; ++i) rows[i] = row_at(begin + i);
    // Each tile prefetches an equal share of the rows ahead, in memory order.
    const int64_t tiles = std::ssize(tables_.cols.list) * blocks.count;
    const int64_t in_share = round_up(ceil_div(in_row_, tiles), kLineValues);
    const int64_t out_share = round_up(ceil_div(out_row_, tiles), kLineValues);
    for (const Run& across : tables_.cols.list) {
      LineTile<T, Full> tile(tables_, across);
      int64_t done = (&across - tables_.cols.list.data() + near) * blocks.count + own.first;
      for (int64_t block = own.first; block < own.end; ++block, ++done) {
        for (int64_t i = 0; i < count; ++i) {
          if (near || far) {
            const OutputRow& next = rows[far ? count + i : i];
            const int64_t fresh = std::min<int64_t>(2 * fresh_rows_, next.end - next.taps);
            for (const int64_t* live = next.end - fresh; live < next.end; live += 2) {
              const T* share = in + next.image + live[1] + done * in_share;
              far ? prefetch<2>(share, in_share) : prefetch<3>(share, in_share);
            }
            if (far && out) prefetch<2>(out + next.first + done * out_share, out_share);
          }
          tile.row = rows[i];
          f(tile, block, blocks.first_channel(block));
        }
      }
    }
  }

  template <int Locality>
  static MBAOPS_INLINE void prefetch(const T* values, int64_t count) {
    for (int64_t i = 0; i < count; i += 4 * kLineValues) {
      MBAOPS_UNROLL
      for (int k = 0; k < 4; ++k) __builtin_prefetch(values + i + k * kLineValues, 0, Locality);
    }
  }

  static constexpr int kLineValues = kCacheLineBytes / sizeof(T);
  TileTables tables_;
  int64_t in_row_, out_row_;
  int64_t fresh_rows_;  // the input rows that an output row reads and the one before it does not
  Ahead ahead_;
};

template <class A>
const Vec<A>* packed_weights(const ChannelBlocks<A>& blocks, const void* weight,
                             const EpilogueView<A>& epilogue, bool flip, Device& device) {
  Vec<A>* packed = device.scratch_array<Vec<A>>(blocks.count * blocks.size);
  for (int64_t block = 0; block < blocks.count; ++block) {
    blocks.pack(block, weight, epilogue, flip, packed + block * blocks.size);
  }
  return packed;
}

template <class T, class A = Acc<T>>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const int64_t traffic = traffic_bytes(p, 1);
  const Correlation<T> correlation(p, {p.rows}, {p.cols}, traffic);
  const PreparedEpilogue<A> epilogue(data.epilogue, p.channels);
  const Vec<A>* weights = packed_weights(correlation.blocks, data.weight, epilogue, false, device);
  T* out = static_cast<T*>(data.out);
  const bool streamed = should_stream(traffic, out, p.channels);
  const int64_t vectors = p.batch * p.rows.out * p.cols.out * correlation.blocks.count;
  const int64_t work = vectors * (correlation.blocks.taps + 1) * kLanes<A> / 4;
  parallel(device, correlation.runs * groups_of(p), work, [&](int64_t begin, int64_t end) {
    for_each_range<A>(p, begin, end, [&](int64_t first, int64_t last, BlockRange own) {
      correlation.correlate(first, last, own, static_cast<const T*>(data.x), weights,
                            epilogue.activation, streamed, out);
    });
  });
}

template <class T, class A = Acc<T>>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const int64_t traffic = traffic_bytes(p, !!data.grad_x + !!data.grad_weight);
  const Correlation<T> of_x(p, {p.rows}, {p.cols}, traffic);
  const Correlation<T> of_grad(p, CorrelationAxis::transposed(p.rows),
                               CorrelationAxis::transposed(p.cols), traffic);
  const ChannelBlocks<A>& blocks = of_x.blocks;
  const Vec<A>* flipped = packed_weights(blocks, data.weight, {}, true, device);
  const T *x = static_cast<const T*>(data.x), *grad = static_cast<const T*>(data.grad_out);
  T* grad_x = static_cast<T*>(data.grad_x);
  const bool streamed = should_stream(traffic, grad_x, p.channels);

  // The runs are cut into slices. There are enough to occupy many threads and for float sums to
  // stay accurate, but so few that adding them up remains a small part of the work.
  const int64_t runs = of_grad.runs, pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t groups = groups_of(p), cheap = pixels / (32 * (blocks.taps + 1));
  const int64_t for_threads = std::min(ceil_div(256, groups), pixels / 128);
  const int64_t wanted = std::bit_floor<uint64_t>(std::max<int64_t>({cheap, for_threads, 2}));
  const int64_t slices = std::min(runs, std::max(std::min<int64_t>(wanted, 64), pixels >> 15));
  const int64_t slice_size = blocks.count * blocks.size;
  Vec<A>* partial = data.grad_weight ? device.scratch_array<Vec<A>>(slices * slice_size) : nullptr;

  const auto run_slices = [&](int64_t begin, int64_t end, BlockRange own) {
    for (int64_t slice = begin; slice < end; ++slice) {
      Vec<A>* sums = partial ? partial + slice * slice_size : nullptr;
      if (sums) std::fill(sums + own.first * blocks.size, sums + own.end * blocks.size, Vec<A>{});
      const int64_t last = runs * (slice + 1) / slices;
      for (int64_t i = runs * slice / slices, next; i < last; i = next) {
        // Both gradients walk the batch together, so the second finds grad_out in cache.
        next = std::min(i + of_grad.band, last);
        if (grad_x) {
          of_grad.correlate(i, next, own, grad, flipped, Activation::none, streamed, grad_x);
        }
        if (sums) {
          of_x.accumulate(i * of_x.runs / runs, next * of_x.runs / runs, own, x, grad, sums);
        }
      }
    }
  };
  parallel(device, slices * groups, pixels * slice_size * kLanes<A> / 2,
           [&](int64_t begin, int64_t end) { for_each_range<A>(p, begin, end, run_slices); });
  if (partial) blocks.store_gradients(partial, slices, data, device);
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::depthwise_nhwc_forward(const Depthwise& p, const DepthwiseForward& data,
                                    Device& device) {
  cpu::require_layout(p, Layout::nhwc);
  cpu::with_type(p.dtype, [&]<class T>(T) { cpu::forward<T>(p, data, device); });
}

void mbaops::depthwise_nhwc_backward(const Depthwise& p, const DepthwiseBackward& data,
                                     Device& device) {
  cpu::require_layout(p, Layout::nhwc);
  cpu::with_type(p.dtype, [&]<class T>(T) { cpu::backward<T>(p, data, device); });
}
