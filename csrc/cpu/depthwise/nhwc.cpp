// Depthwise convolution on NHWC, vectorised over channels, straight from the tensors.
//
// A task owns runs of output rows; in the backward pass it also owns one partial sum of the weight
// gradient. Cache and memory bandwidth bound 3x3 kernels, and the FMA rate larger ones.
#include "cpu/common/parallel.h"
#include "cpu/depthwise/nhwc_tiles.h"

namespace mbaops::cpu {
namespace {

// Line tiles go down a block of rows before they take the next slot, so that the first-level cache
// holds their samples and weights. The second holds one block while the next is prefetched.
constexpr int64_t kBlockRows = 16, kBlockBytes = 256 << 10;

// The hardware's prefetcher loses track of a tile's many short streams. Maps that may have left the
// shared cache are prefetched a tile ahead, which costs little if they have not; maps that cannot
// be in it, a block ahead.
enum class Ahead { nothing, tile, block };

Ahead ahead_for(int64_t traffic) {
  return traffic > last_level_budget()       ? Ahead::block
         : traffic > last_level_budget() / 2 ? Ahead::tile
                                             : Ahead::nothing;
}

// One correlation over the batch, whose runs of rows are counted through all images.
template <class T>
class Walk {
 public:
  using A = Acc<T>;

  // `traffic` is the bytes that the whole pass touches.
  Walk(const Depthwise& p, const Stencil& vertical, const Stencil& horizontal, int64_t traffic)
      : slots(p),
        sweep_(vertical, horizontal, p.channels, chain_of(horizontal, vertical, p.dtype) == 3,
               longest_chain(sizeof(T), p.channels >= kLanes<T>)),
        in_row_(horizontal.in * p.channels),
        out_row_(horizontal.out * p.channels),
        fresh_rows_(vertical.stride / std::gcd(vertical.stride, vertical.dilation)),
        ahead_(ahead_for(traffic / ceil_div(horizontal.stride, horizontal.kernel))) {
    sweep_.add_rows(0, vertical.out, 0);
    runs = p.batch * sweep_.runs();
    const int64_t fitting = kBlockBytes / sizeof(T) / (fresh_rows_ * in_row_ + out_row_);
    // Small kernels have little to reuse.
    block =
        sweep_.square ? 1 : std::clamp<int64_t>(fitting, 1, std::min(kBlockRows, slots.taps - 1));
  }

  void correlate(int64_t begin, int64_t end, const T* in, const Vec<A>* weights,
                 Activation activation, bool streamed, T* out) const {
    for_each_tile(begin, end, in, streamed ? nullptr : out,
                  [=, taps = slots.taps](const auto& tile, int64_t slot, int64_t c) MBAOPS_LAMBDA {
                    correlate_tile(tile, in + c, weights + slot * taps, taps, activation, streamed,
                                   out + c);
                  });
    if (streamed) end_streaming();
  }

  void accumulate(int64_t begin, int64_t end, const T* in, const T* grad, Vec<A>* sums) const {
    for_each_tile(begin, end, in, grad,
                  [=, taps = slots.taps](const auto& tile, int64_t slot, int64_t c) MBAOPS_LAMBDA {
                    accumulate_tile(tile, in + c, grad + c, sums + slot * taps, taps);
                  });
  }

  Slots<A> slots;
  int64_t runs, block;

 private:
  // Calls f(tile, slot, its first channel). `in` and `out`, which may be null, are prefetched.
  template <class F>
  void for_each_tile(int64_t begin, int64_t end, const T* in, const T* out, const F& f) const {
    if constexpr (std::is_same_v<A, float>) {
      for (; sweep_.square && begin < end; ++begin) along_squares(begin, in, out, f);
    }
    for (int64_t count; begin < end; begin += count) {
      count = ceil_div(end - begin, ceil_div(end - begin, block));
      with_fill<T>(slots.channels, [&](auto fill) { along_lines<fill>(begin, count, in, out, f); });
    }
  }

  // `f` is a copy, which no store can alias.
  template <class F>
  __attribute__((noinline)) void along_squares(int64_t index, const T* in, const T* out,
                                               const F f) const {
    const Slots<A> slots = this->slots;
    const int64_t n = index / sweep_.runs(), channels = slots.channels;
    const Run down = sweep_.rows.list[index % sweep_.runs()];
    const int64_t* rows = sweep_.rows.table.data() + down.table;
    // A dilated tile's successors lie far ahead, so it prefetches only what is surely in memory.
    const bool prefetch = sweep_.cols.step == 1
                              ? ahead_ != Ahead::nothing
                              : ahead_ == Ahead::block && sweep_.cols.step * channels <= 512;
    for (const Run& across : sweep_.cols.list) {
      const int64_t* columns = sweep_.cols.table.data() + across.table;
      auto visit = [&]<Fill Filled, bool Whole>() MBAOPS_LAMBDA {
        const SquareTile<T, Filled, Whole> tile{
            .height = down.count,
            .width = across.count,
            .rows = rows,
            .columns = columns,
            .image = n * sweep_.rows.axis.in * in_row_,
            .first_sample = rows[0] + columns[0],
            .sample_step = rows[1] - rows[0],
            .first = (n * sweep_.rows.axis.out + down.first) * out_row_ + across.first * channels,
            .row_step = sweep_.rows.step * out_row_,
            .column_step = sweep_.cols.step * channels,
            .slot = {channels}};
        for (int64_t slot = 0; slot < slots.count; ++slot) {
          const int64_t c = slots.first_channel(slot);
          if (Whole && prefetch) prefetch_square(tile, in + c, out ? out + c : nullptr);
          f(tile, slot, c);
        }
      };
      const bool whole =
          (rows[0] | rows[kSquareRows + 1] | columns[0] | columns[kSquareColumns + 1]) >= 0;
      with_fill<T>(channels, [&](auto fill) MBAOPS_LAMBDA {
        whole ? visit.template operator()<fill, fill != Fill::some>()
              : visit.template operator()<fill, false>();
      });
    }
  }

  // Asks for what the tile after the next one adds to the samples and outputs.
  template <class Tile>
  static MBAOPS_INLINE void prefetch_square(const Tile& tile, const T* in, const T* out) {
    const int64_t ahead = 2 * kSquareColumns * tile.column_step;
    if (out) {
      tile.for_each_pixel(
          out + ahead, [](int, const T* pixel) MBAOPS_LAMBDA { __builtin_prefetch(pixel, 0, 2); });
    }
    const T* row = in + tile.image + tile.first_sample + 2 * tile.sample_step + ahead;
    MBAOPS_UNROLL
    for (int r = 0; r < kSquareRows; ++r, row = stepped(row + tile.sample_step)) {
      MBAOPS_UNROLL
      for (int x = 1; x <= kSquareColumns; ++x)
        __builtin_prefetch(row + x * tile.column_step, 0, 2);
    }
  }

  OutputRow row_at(int64_t index) const {
    const int64_t n = index / sweep_.runs();
    const Run& run = sweep_.rows.list[index % sweep_.runs()];
    return {sweep_, run, n * sweep_.rows.axis.in * in_row_,
            (n * sweep_.rows.axis.out + run.first) * out_row_};
  }

  template <Fill Filled, class F>
  __attribute__((noinline)) void along_lines(int64_t begin, int64_t count, const T* in,
                                             const T* out, const F f) const {
    const Slots<A> slots = this->slots;
    // Wide pixels are streams long enough for the hardware.
    const bool near = ahead_ == Ahead::tile && slots.channels * sizeof(T) < 2048;
    const bool far = ahead_ == Ahead::block;
    OutputRow rows[2 * kBlockRows];  // this block's and the next one's
    for (int64_t i = 0; i < count << far; ++i) rows[i] = row_at(begin + i);
    // Each tile asks for an equal share of the rows ahead, in memory order.
    const int64_t tiles = std::ssize(sweep_.cols.list) * slots.count;
    const int64_t in_share = round_up(ceil_div(in_row_, tiles), 64 / sizeof(T));
    const int64_t out_share = round_up(ceil_div(out_row_, tiles), 64 / sizeof(T));
    int64_t done = near ? slots.count : 0;
    for (const Run& across : sweep_.cols.list) {
      LineTile<T, Filled> tile(sweep_, across);
      for (int64_t slot = 0; slot < slots.count; ++slot, ++done) {
        for (int64_t i = 0; i < count; ++i) {
          if (near || far) {
            const OutputRow& next = rows[far ? count + i : i];
            const int64_t fresh = std::min(2 * fresh_rows_, next.end - next.taps);
            for (const int64_t* live = next.end - fresh; live < next.end; live += 2) {
              const T* share = in + next.image + live[1] + done * in_share;
              far ? prefetch<2>(share, in_share) : prefetch<3>(share, in_share);
            }
            if (far && out) prefetch<2>(out + next.first + done * out_share, out_share);
          }
          tile.row = rows[i];
          f(tile, slot, slots.first_channel(slot));
        }
      }
    }
  }

  template <int Locality>
  static MBAOPS_INLINE void prefetch(const T* values, int64_t count) {
    constexpr int kLine = 64 / sizeof(T);
    for (int64_t i = 0; i < count; i += 4 * kLine) {
      MBAOPS_UNROLL
      for (int k = 0; k < 4; ++k) __builtin_prefetch(values + i + k * kLine, 0, Locality);
    }
  }

  Sweep sweep_;
  int64_t in_row_, out_row_;
  int64_t fresh_rows_;  // the input rows that an output row reads and the one before it does not
  Ahead ahead_;
};

template <class A>
const Vec<A>* packed_weights(const Slots<A>& slots, const void* weight, const void* bias, bool flip,
                             Device& device) {
  Vec<A>* packed = device.scratch_array<Vec<A>>(slots.count * slots.taps);
  for (int64_t slot = 0; slot < slots.count; ++slot) {
    slots.pack(slot, weight, bias, flip, packed + slot * slots.taps);
  }
  return packed;
}

template <class T, class A = Acc<T>>
void forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  const int64_t traffic = traffic_of(p, 1);
  const Walk<T> walk(p, {p.rows}, {p.cols}, traffic);
  const Vec<A>* weights = packed_weights(walk.slots, data.weight, data.bias, false, device);
  T* out = static_cast<T*>(data.out);
  const bool streamed = should_stream(traffic, out, p.channels);
  const int64_t vectors = p.batch * p.rows.out * p.cols.out * walk.slots.count;
  parallel(device, walk.runs, vectors * walk.slots.taps * kLanes<A> / 4,
           [&](int64_t begin, int64_t end) {
             walk.correlate(begin, end, static_cast<const T*>(data.x), weights, data.activation,
                            streamed, out);
           });
}

template <class T, class A = Acc<T>>
void backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  const int64_t traffic = traffic_of(p, !!data.grad_x + !!data.grad_weight);
  const Walk<T> of_x(p, {p.rows}, {p.cols}, traffic);
  const Walk<T> of_grad(p, Stencil::transposed(p.rows), Stencil::transposed(p.cols), traffic);
  const Slots<A>& slots = of_x.slots;
  const Vec<A>* flipped = packed_weights(slots, data.weight, nullptr, true, device);
  const T *x = static_cast<const T*>(data.x), *grad = static_cast<const T*>(data.grad_out);
  T* grad_x = static_cast<T*>(data.grad_x);
  const bool streamed = should_stream(traffic, grad_x, p.channels);

  // The runs are cut into slices: enough to occupy many threads and for float sums to stay
  // accurate, while their partial sums remain a small part of the work.
  const int64_t runs = of_grad.runs, pixels = p.batch * p.rows.out * p.cols.out;
  const int64_t affordable =
      std::bit_floor<uint64_t>(std::max<int64_t>(pixels / (32 * slots.taps), 2));
  const int64_t slices = std::min(runs, std::max(std::min<int64_t>(affordable, 64), pixels >> 15));
  const int64_t slice_size = slots.count * slots.taps;
  Vec<A>* partial = data.grad_weight ? device.scratch_array<Vec<A>>(slices * slice_size) : nullptr;

  parallel(device, slices, pixels * slice_size * kLanes<A> / 2, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice) {
      Vec<A>* sums = partial ? partial + slice * slice_size : nullptr;
      if (sums) std::fill_n(sums, slice_size, Vec<A>{});
      const int64_t last = runs * (slice + 1) / slices;
      for (int64_t i = runs * slice / slices, next; i < last; i = next) {
        // Both gradients walk the batch together, so the second finds grad_out in cache.
        next = std::min(i + of_grad.block, last);
        if (grad_x) of_grad.correlate(i, next, grad, flipped, Activation::none, streamed, grad_x);
        if (sums) of_x.accumulate(i * of_x.runs / runs, next * of_x.runs / runs, x, grad, sums);
      }
    }
  });
  if (partial) slots.store_gradients(partial, slices, data);
}

}  // namespace

void depthwise_nhwc_forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  with_type(p.dtype, [&]<class T>(T) { forward<T>(p, data, device); });
}

void depthwise_nhwc_backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  with_type(p.dtype, [&]<class T>(T) { backward<T>(p, data, device); });
}

}  // namespace mbaops::cpu
