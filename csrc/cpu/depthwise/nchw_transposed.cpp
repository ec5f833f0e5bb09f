// Depthwise convolution on NCHW, vectorised over channels: for rows too short to fill vectors, and
// for large kernels and strides. A slot's planes are transposed into a buffer of one vector a
// pixel, which stays in cache, and the results are transposed back.
//
// A task owns one slot of a band of one image; in the backward pass, of whole images, and one
// partial sum of the weight gradient. The transpositions bound 3x3 kernels, and FMAs larger ones.
#include "cpu/common/parallel.h"
#include "cpu/depthwise/nhwc_tiles.h"

namespace mbaops::cpu {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;

// Some pixels of the planes of one slot in a tensor.
struct Piece {
  DType dtype;
  const void* tensor;
  int64_t first, planes, area, pixels;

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
};

// Asks for the whole planes that a slot takes next, a share with each tile. They are too far from
// these, and read in too many streams, for the hardware's prefetcher.
class Lookahead {
 public:
  // `planes` leads from the piece's first plane to the next piece's; 0 asks for nothing.
  Lookahead(const Piece& piece, int64_t planes, int64_t tiles)
      : next_(static_cast<const char*>(piece.tensor) +
              (piece.first + planes * piece.area) * bytes_of(piece.dtype)),
        share_(planes ? ceil_div(piece.planes * piece.area * bytes_of(piece.dtype), tiles) : 0) {}

  MBAOPS_INLINE void advance() {
    for (int64_t i = 0; i < share_; i += 64) __builtin_prefetch(next_ + i, 0, 2);
    next_ += share_;
  }

 private:
  const char* next_;
  int64_t share_;
};

// The planes from a slot's in image n to those taken after them; 0 if the maps are likely in cache.
int64_t planes_ahead(const Depthwise& p, int64_t inputs, int64_t n) {
  if (traffic_of(p, inputs) <= last_level_budget() / 2) return 0;
  return n + 1 < p.batch ? p.channels : L - n * p.channels;
}

// One correlation on buffers, in bands of `height` output rows.
struct Turned {
  Turned(const Stencil& rows, const Stencil& cols, int64_t height)
      : sweep(rows, cols, L, false, kChainTaps),
        taps(rows.kernel * cols.kernel + 1),
        height(height) {
    for (int64_t y = 0; y < rows.out; y += height) {
      const int64_t end = std::min(y + height, rows.out);
      const auto [top, sources] = rows.sources(y, end);
      sweep.add_rows(y, end, top);
      most_sources = std::max(most_sources, sources);
    }
  }

  int64_t tiles() const { return height * std::ssize(sweep.cols.list); }

  // Calls f(tile) over the band that starts at row y.
  template <class F>
  MBAOPS_INLINE void for_each_tile(int64_t y, const F& f) const {
    const Run *begin = &sweep.rows.list[y], *end = begin + std::min(height, sweep.runs() - y);
    const int64_t row = sweep.cols.axis.out * L;
    for (const Run& across : sweep.cols.list) {
      LineTile<float, Fill::all> tile(sweep, across);
      for (const Run* run = begin; run < end; ++run) {
        tile.row = {sweep, *run, 0, (run->first - y) * row};
        f(tile);
      }
    }
  }

  __attribute__((noinline)) void correlate(int64_t y, const V* in, const V* weight,
                                           Activation activation, V* out, Lookahead input,
                                           Lookahead output) const {
    for_each_tile(y, [&, taps = taps](const auto& tile) MBAOPS_LAMBDA {
      input.advance(), output.advance();
      correlate_tile(tile, reinterpret_cast<const float*>(in), weight, taps, activation, false,
                     reinterpret_cast<float*>(out));
    });
  }

  __attribute__((noinline)) void accumulate(const V* in, const V* grad, V* sums,
                                            Lookahead input) const {
    for_each_tile(0, [&, taps = taps](const auto& tile) MBAOPS_LAMBDA {
      input.advance();
      accumulate_tile(tile, reinterpret_cast<const float*>(in),
                      reinterpret_cast<const float*>(grad), sums, taps);
    });
  }

  Sweep sweep;
  int64_t taps, height, most_sources = 0;
};

// The rows [top, top + count) of the planes from `plane` on, in a map of `rows` x `columns`.
Piece piece_of(const Depthwise& p, const void* tensor, int64_t plane, int64_t rows, int64_t columns,
               std::pair<int64_t, int64_t> band) {
  const auto [top, count] = band;
  return {p.dtype,
          tensor,
          (plane * rows + top) * columns,
          std::min<int64_t>(p.channels, L),
          rows * columns,
          count * columns};
}

// One thread's weights for two slots, and its pixels.
struct Buffers {
  Buffers(Arena& arena, int64_t taps, int64_t inputs, int64_t outputs)
      : weight(arena.take<V>(2 * taps)),
        in(arena.take<V>(inputs + outputs)),
        out(in ? in + inputs : nullptr),
        size(inputs + outputs) {}

  // Lanes that no channel fills must not hold slow subnormals.
  void prepare(int64_t channels) const { std::fill_n(in, channels < L ? size : 0, V{}); }

  V *weight, *in, *out;
  int64_t size;
};

// A last slot that overlaps the one before it writes the same outputs, so the two have one owner.
int64_t owners_of(const Slots<float>& slots) { return std::max<int64_t>(slots.channels / L, 1); }
int64_t end_slot(const Slots<float>& slots, int64_t owner) {
  return owner + 1 < owners_of(slots) ? owner + 1 : slots.count;
}

}  // namespace

void depthwise_transposed_forward(const Depthwise& p, const DepthwiseForward& data,
                                  Device& device) {
  const Slots<float> slots(p);
  const Stencil rows{p.rows};
  const int64_t halo = (rows.kernel - 1) * rows.dilation / rows.stride;
  const int64_t fitting = kTurnedPixels / std::max(p.cols.in * rows.stride, p.cols.out);
  const int64_t bands = ceil_div(rows.out, std::max(fitting, 4 * halo + 1));
  const Turned turned(rows, {p.cols}, ceil_div(rows.out, bands));
  const int64_t per_image = ceil_div(rows.out, turned.height), per_slot = p.batch * per_image;

  parallel(
      device, owners_of(slots) * per_slot,
      p.batch * p.channels * rows.out * p.cols.out * slots.taps / 2,
      [&](Arena& arena) {
        return Buffers(arena, slots.taps, turned.most_sources * p.cols.in,
                       turned.height * p.cols.out);
      },
      [&](int64_t begin, int64_t end, Buffers& buffers) {
        buffers.prepare(p.channels);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t owner = task / per_slot, unit = task % per_slot;
          const int64_t y = unit % per_image * turned.height;
          const int64_t count = std::min(turned.height, rows.out - y);
          for (int64_t slot = owner; slot < end_slot(slots, owner); ++slot) {
            V* weight = buffers.weight + (slot - owner) * slots.taps;
            if (task == begin || unit == 0) slots.pack(slot, data.weight, data.bias, false, weight);
            const int64_t plane = unit / per_image * p.channels + slots.first_channel(slot);
            const Piece in =
                piece_of(p, data.x, plane, rows.in, p.cols.in, rows.sources(y, y + count));
            const Piece out = piece_of(p, data.out, plane, rows.out, p.cols.out, {y, count});
            in.read(buffers.in);
            const int64_t ahead = per_image == 1 ? planes_ahead(p, 1, unit) : 0;
            turned.correlate(y, buffers.in, weight, data.activation, buffers.out,
                             {in, ahead, turned.tiles()}, {out, ahead, turned.tiles()});
            out.write(buffers.out);
          }
        }
      });
}

void depthwise_transposed_backward(const Depthwise& p, const DepthwiseBackward& data,
                                   Device& device) {
  const Slots<float> slots(p);
  const Stencil rows{p.rows}, transposed = Stencil::transposed(p.rows);
  const Turned of_x(rows, {p.cols}, rows.out);
  const Turned of_grad(transposed, Stencil::transposed(p.cols), rows.in);
  const auto x_rows = rows.sources(0, rows.out);
  const int64_t grad_top = transposed.sources(0, rows.in).first;

  // The batch is cut into slices: enough to occupy many threads, and short enough for float sums
  // to stay accurate.
  const int64_t owners = owners_of(slots), pixels = p.batch * rows.out * p.cols.out;
  const int64_t slices = std::min(p.batch, std::max(ceil_div(32, owners), pixels >> 15));
  V* partial =
      data.grad_weight ? device.scratch_array<V>(slices * slots.count * slots.taps) : nullptr;
  parallel(
      device, owners * slices, pixels * p.channels * slots.taps,
      [&](Arena& arena) {
        return Buffers(arena, slots.taps, rows.in * p.cols.in, rows.out * p.cols.out);
      },
      [&](int64_t begin, int64_t end, Buffers& buffers) {
        buffers.prepare(p.channels);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t owner = task / slices, slice = task % slices;
          for (int64_t slot = owner; slot < end_slot(slots, owner); ++slot) {
            V* sums = partial ? partial + (slice * slots.count + slot) * slots.taps : nullptr;
            if (sums) std::fill_n(sums, slots.taps, V{});
            slots.pack(slot, data.weight, nullptr, true, buffers.weight);
            for (int64_t n = p.batch * slice / slices; n < p.batch * (slice + 1) / slices; ++n) {
              const int64_t plane = n * p.channels + slots.first_channel(slot);
              const int64_t ahead = planes_ahead(p, 2, n);
              const Piece grad =
                  piece_of(p, data.grad_out, plane, rows.out, p.cols.out, {0, rows.out});
              grad.read(buffers.out);
              if (sums) {
                const Piece x = piece_of(p, data.x, plane, rows.in, p.cols.in, x_rows);
                x.read(buffers.in);
                of_x.accumulate(buffers.in, buffers.out, sums, {x, ahead, of_x.tiles()});
              }
              if (!data.grad_x) continue;
              const Piece grad_x =
                  piece_of(p, data.grad_x, plane, rows.in, p.cols.in, {0, rows.in});
              of_grad.correlate(0, buffers.out + grad_top * p.cols.out, buffers.weight,
                                Activation::none, buffers.in, {grad, ahead, of_grad.tiles()},
                                {grad_x, ahead, of_grad.tiles()});
              grad_x.write(buffers.in);
            }
          }
        }
      });
  if (partial) slots.store_gradients(partial, slices, data);
}

}  // namespace mbaops::cpu
