// A whole inverted residual block in fp32 on NHWC maps (see core/mrb.h).
//
// A task owns a tile of the output's pixels and a part of the hidden channels. For each slice of
// those it moves down the tile. Each step expands a few rows into a ring, filters them, and adds
// their projection to the output, so the hidden maps stay in the cache. Only the pixels around a
// tile are expanded twice. The two products limit the speed.
//
// Squeeze-and-excitation needs the mean of the whole filtered map. The tasks then run twice: first
// to store that map and its sums, and then to scale and project it.
#include "core/mrb.h"

#include "cpu/common/transpose.h"
#include "cpu/gemm/blocks.h"
#include "cpu/gemm/split_sum.h"
#include "cpu/mrb/mrb_filter.h"

namespace mbaops::cpu {
namespace {

int64_t extent(const ConvAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

// The input positions [begin, end) that the outputs [first, last] read. The rows of a batch are
// counted through all its images.
struct Reach {
  Reach(const ConvAxis& axis, int64_t first, int64_t last)
      : begin(first / axis.out * axis.in + std::max<int64_t>(axis.source(first % axis.out, 0), 0)),
        end(last / axis.out * axis.in +
            std::min(axis.source(last % axis.out, axis.kernel - 1) + 1, axis.in)) {}
  int64_t begin, end;
};

// How the work is cut into tasks: the rows into bands, the columns into strips, and the hidden
// channels into parts.
struct Cuts {
  int64_t bands, strips, parts;
};

int64_t work_of(const Mrb& p, const MrbForward& d) {
  const int64_t each = d.w_expand.depth * d.rows.stride * d.cols.stride +
                       d.rows.kernel * d.cols.kernel + p.out_channels;
  return p.batch * d.rows.out * d.cols.out * ceil_div(p.hidden_channels, kFloats) * each;
}

// The cuts that give each thread the least work, counted in multiply-adds.
Cuts cheapest_cuts(const Mrb& p, const MrbForward& d, Device& device) {
  const int64_t rows = p.batch * d.rows.out, width = d.cols.out;
  const int64_t threads = threads_for(work_of(p, d), device);
  const int64_t in = d.w_expand.depth, out = p.out_channels;
  // A ring of wider rows would leave the L2 cache, and a taller tile, which is swept once for each
  // slice, would leave the L3 cache.
  const int64_t least_strips =
      ceil_div(width, std::max<int64_t>(128 / d.cols.stride, extent(d.cols)));
  const int64_t pixel_bytes = (p.in_channels * d.rows.stride * d.cols.stride + out) * sizeof(float);
  const int64_t most_pixels = std::max<int64_t>(2048, cache_sizes().l3 / 8 / pixel_bytes);
  const int64_t most_parts = std::min(threads, affordable_parts(device, rows * width * out));
  Cuts best{};
  double least = INFINITY;
  for (int64_t parts = 1; parts <= std::min(most_parts, ceil_div(p.hidden_channels, kPanel));
       ++parts) {
    const int64_t channels = ceil_div(ceil_div(p.hidden_channels, kPanel), parts) * kPanel;
    for (int64_t strips = least_strips;
         strips <= std::min(width, least_strips + threads / parts - 1); ++strips) {
      const int64_t across = ceil_div(width, strips), fewest = ceil_div(rows * across, most_pixels);
      const int64_t rounds = ceil_div(fewest * strips * parts, threads);
      const int64_t bands = std::min(rows, rounds * threads / (strips * parts));
      const int64_t down = ceil_div(rows, bands), pixels = down * across;
      const double expanded =
          std::min((down - 1) * d.rows.stride + extent(d.rows), p.batch * p.height) *
          std::min((across - 1) * d.cols.stride + extent(d.cols), p.width);
      // Fetching a weight takes as long as about 16 uses of it, and so does adding a part's output.
      const double each =
          expanded * in + pixels * (d.rows.kernel * d.cols.kernel + out) + 16 * (in + out);
      const double cost =
          ceil_div(bands * strips * parts, threads) *
          (std::min(channels, p.hidden_channels) * each + (parts > 1) * 32. * pixels * out);
      if (cost < least) least = cost, best = {bands, strips, parts};
    }
  }
  return best;
}

// The number of rows, at least two and about 60 to 160 pixels in all, that leaves the least of a
// product's tiles empty.
int64_t fullest_step(int64_t width, int64_t tile_rows) {
  auto waste = [&](int64_t step) { return 1. * round_up(step * width, tile_rows) / step; };
  int64_t best = std::max<int64_t>(2, ceil_div(60, width));
  for (int64_t step = best + 1; step * width <= 160; ++step) {
    if (waste(step) < waste(best)) best = step;
  }
  return best;
}

// A 1x1's weight, packed once here if many tiles would otherwise each pack it.
Weights shared(Weights w, int64_t cols, int64_t tiles, Device& device) {
  if (w.packed || !w.depth || tiles <= 2) return w;
  float* packed = device.scratch_array<float>(packed_size(w.depth, cols));
  pack_together({&w.matrix, 1}, w.depth, cols, packed, device);
  return {w.matrix, packed, w.depth};
}

struct Plan : Mrb, Cuts {
  Plan(const Mrb& problem, const MrbForward& d, Device& device)
      : Mrb(problem),
        Cuts(cheapest_cuts(problem, d, device)),
        data(d),
        rows(batch * d.rows.out),
        pixels(rows * d.cols.out),
        padded(round_up(hidden_channels, kFloats)),
        w_expand(shared(d.w_expand, hidden_channels, bands * strips, device)),
        w_project(shared(d.w_project, out_channels, bands * strips, device)),
        sum(device, parts, pixels, out_channels, d.project, d.residual, d.out),
        expand(d.expand, hidden_channels),
        depthwise(d.depthwise, hidden_channels) {
    across = ceil_div(d.cols.out, strips);
    in_across = std::min((across - 1) * d.cols.stride + extent(d.cols), width);
    const int64_t tile_rows = microkernel == Microkernel::paired ? kPairedRows : kTileRows;
    step = std::min(ceil_div(rows, bands), fullest_step(across, tile_rows));
    // The step from an image's last row to the next image's first may be longer than the stride.
    const int64_t advance = std::max(d.rows.stride, height - (d.rows.out - 1) * d.rows.stride);
    slots = round_up((step - 1) * advance + extent(d.rows), step * d.rows.stride);
    // A slice's weights and buffered pixels share the L2 cache, and the thread's scratch memory.
    const int64_t weights = w_expand.depth + out_channels;
    const int64_t each = (weights + slots * in_across + step * across) * sizeof(float);
    const int64_t all_rooms = std::max<int64_t>(device.tensor_bytes, 4 << 20);
    const int64_t room = std::min(cache_sizes().l2, all_rooms / device.threads());
    const int64_t fitting = std::min(packed_budget() / weights, room / each);
    slice = even_split(ceil_div(hidden_channels, parts),
                       std::clamp<int64_t>(fitting / kPanel * kPanel, 64, kPairedDepth), kPanel);
    pitch = std::min(slice, padded) | kLineFloats;
    if (d.gate.w_squeeze.depth) {
      filtered = device.scratch_array<float>(pixels * padded);
      totals = device.scratch_array<float>(rows * strips * padded);
    }
  }

  const MrbForward& data;
  int64_t rows, pixels;  // of the output
  int64_t padded;        // the hidden channels, in whole vectors
  Weights w_expand, w_project;
  SplitSum sum;
  PreparedEpilogue<float> expand, depthwise;
  int64_t across, in_across;  // the most output and input columns of a tile
  int64_t step, slots;        // the output rows of a step, and the input rows of the ring
  int64_t slice, pitch;       // the channels of a slice, and the floats that buffers give a pixel

  // Squeeze-and-excitation keeps the filtered map, a slice after the other, and its sums along each
  // row of each strip. The gates (batch, hidden) are null until the second run.
  float *filtered = nullptr, *totals = nullptr;
  const float* gates = nullptr;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        d_(plan.data),
        expand_(arena, room(p_.w_expand, p_.w_expand.depth), p_.slice, p_.microkernel),
        project_(arena, room(p_.w_project, p_.slice), p_.out_channels, p_.microkernel),
        filter_(arena.take<float>((d_.rows.kernel * d_.cols.kernel + 2) * p_.pitch)),
        staged_(arena.take<float>(p_.step * p_.across * p_.pitch)),
        ring_(arena.take<float>(p_.slots * p_.in_across * p_.pitch)) {}

  void run(int64_t task) {
    const int64_t band = task / p_.strips % p_.bands, part = task / p_.strips / p_.bands;
    strip_ = task % p_.strips;
    top_ = p_.rows * band / p_.bands, bottom_ = p_.rows * (band + 1) / p_.bands;
    left_ = d_.cols.out * strip_ / p_.strips, right_ = d_.cols.out * (strip_ + 1) / p_.strips;
    const Reach columns(d_.cols, left_, right_ - 1);
    in_left_ = columns.begin, in_right_ = columns.end;
    const int64_t from = p_.sum.begin(part, p_.hidden_channels, kPanel);
    const int64_t to = p_.sum.begin(part + 1, p_.hidden_channels, kPanel);
    const bool filters = !p_.gates, projects = p_.gates || !p_.filtered;
    for (first_ = from; first_ < to; first_ += p_.slice) {
      count_ = std::min(p_.slice, to - first_);
      Panels expansion{}, projection{};
      if (filters) load_filter();
      if (filters && p_.w_expand.depth)
        expansion = expand_.load(p_.w_expand, 0, first_, p_.in_channels, count_);
      if (projects) projection = project_.load(p_.w_project, first_, 0, count_, p_.out_channels);
      for (int64_t y = top_, expanded = 0; y < bottom_; y += p_.step) {
        const int64_t next = std::min(y + p_.step, bottom_);
        if (filters) {
          const Reach needed(d_.rows, y, next - 1);
          // The first rows fill the end of the ring, so that later steps do not wrap around.
          if (y == top_) ring_origin_ = needed.end - p_.slots;
          expand(std::max(std::exchange(expanded, needed.end), needed.begin), needed.end,
                 expansion);
        }
        filters ? filter(y, next) : scale(y, next);
        if (projects) project(y, next, projection, part, first_ > from, first_ + count_ == to);
      }
    }
  }

 private:
  // The plain microkernel reads a packed weight in place.
  int64_t room(const Weights& w, int64_t depth) const {
    return w.packed && p_.microkernel == Microkernel::plain ? 0 : depth;
  }

  // The norm after the depthwise convolution is folded into its taps and its bias.
  void load_filter() {
    const int64_t taps = d_.rows.kernel * d_.cols.kernel;
    transpose_matrix(d_.w_depthwise + first_ * taps, taps, count_, taps, filter_, p_.pitch);
    for (int64_t c = 0; c < count_; c += kFloats) {
      const auto norm = p_.depthwise.lanes(first_ + c, count_ - c);
      float* tap = filter_ + c;
      for (int i = 0; i < taps; ++i, tap += p_.pitch)
        store(tap, load(tap, count_ - c) * norm.scale);
      store(tap, norm.normalise(Floats{}));
      store(tap + p_.pitch, norm.slope);
    }
  }

  int64_t slot(int64_t y) const { return (y - ring_origin_) % p_.slots; }
  float* ring_row(int64_t y) const { return ring_ + slot(y) * (in_right_ - in_left_) * p_.pitch; }

  // Fills the ring with the input rows [begin, end), as many at a time as are contiguous.
  void expand(int64_t begin, int64_t end, Panels weights) const {
    const int64_t span = in_right_ - in_left_, in = p_.in_channels, pitch = p_.pitch,
                  count = count_;
    for (int64_t y = begin, rows; y < end; y += rows) {
      rows = span == p_.width ? std::min(end - y, p_.slots - slot(y)) : 1;
      const float* x = d_.x + (y * p_.width + in_left_) * in;
      float* const to = ring_row(y);
      const int64_t pixels = rows * span, last = (count - 1) / kFloats * kFloats;
      // Stale values in the lanes past the last channel could be subnormal, which is slow.
      for (int64_t i = 0; count % kFloats && i < pixels; ++i)
        store(to + i * pitch + last, Floats{});
      if (!p_.w_expand.depth) {
        for (int64_t i = 0; i < pixels; ++i) convert(x + i * in + first_, to + i * pitch, count);
        continue;
      }
      BlockEpilogue epilogue{p_.expand.from(first_)};
      if (d_.hidden) epilogue.channels.activation = Activation::none;
      multiply({pixels, count, in, Matrix{x, in, 1}, weights, to, pitch, false, epilogue});
      if (d_.hidden) save_and_activate(y, y + rows);
    }
  }

  // Training takes only filters that keep the size, so a tile saves the pixels that it owns.
  void save_and_activate(int64_t begin, int64_t end) const {
    for (int64_t y = std::max(begin, top_); y < std::min(end, bottom_); ++y) {
      const float* from = ring_row(y) + (left_ - in_left_) * p_.pitch;
      for (int64_t x = left_; x < right_; ++x, from += p_.pitch) {
        convert(from, d_.hidden + (y * p_.width + x) * p_.hidden_channels + first_, count_);
      }
    }
    const BlockEpilogue activation{
        {.slope = p_.expand.from(first_).slope, .activation = p_.expand.activation}};
    activation.apply(ring_row(begin), p_.pitch, 0, 0, (end - begin) * (in_right_ - in_left_),
                     count_);
  }

  // Where the stored map holds this tile's part of an output row.
  float* filtered_row(int64_t y) const {
    return p_.filtered + first_ * p_.pixels + (y * d_.cols.out + left_) * round_up(count_, kFloats);
  }

  void filter(int64_t begin, int64_t end) const {
    const int64_t pitch = p_.pitch, tap_row = d_.cols.kernel * pitch,
                  whole = round_up(count_, kFloats);
    const float* bias = filter_ + d_.rows.kernel * tap_row;
    FilterRows f{{},
                 0,
                 in_left_,
                 left_,
                 count_,
                 pitch,
                 p_.filtered ? whole : pitch,
                 bias,
                 bias + pitch,
                 p_.depthwise.activation};
    count_work((end - begin) * (right_ - left_) * whole / kFloats * d_.rows.kernel *
               d_.cols.kernel);
    for (int64_t y = begin; y < end; ++y) {
      FilterRows::Row& row = f.rows[f.row_count++];
      row = {{}, 0, filter_, staged_ + (y - begin) * (right_ - left_) * pitch, nullptr};
      for (int64_t tap = 0, image = y / d_.rows.out; tap < d_.rows.kernel; ++tap) {
        const int64_t line = d_.rows.source(y - image * d_.rows.out, tap);
        if (line < 0) row.taps += tap_row;
        if (line >= 0 && line < p_.height)
          row.lines[row.line_count++] = ring_row(image * p_.height + line);
      }
      if (p_.filtered) {
        row.out = filtered_row(y);
        row.totals = p_.totals + (y * p_.strips + strip_) * p_.padded + first_;
        std::fill_n(row.totals, whole, 0.f);
      }
      if (f.row_count < kFilterRows && y + 1 < end) continue;
      filter_columns(f, d_.cols, right_);
      f.row_count = 0;
    }
  }

  // Multiplies rows of the stored map by their gates.
  void scale(int64_t begin, int64_t end) const {
    const int64_t pitch = p_.pitch, whole = round_up(count_, kFloats);
    float* to = staged_;
    for (int64_t y = begin; y < end; ++y) {
      const float* gates = p_.gates + y / d_.rows.out * p_.hidden_channels + first_;
      const float* from = filtered_row(y);
      for (int64_t left = right_ - left_; left > 0; --left, from += whole, to += pitch) {
        for (int64_t c = 0; c < whole; c += kFloats)
          store(to + c, load(from + c) * load(gates + c));
      }
    }
  }

  void project(int64_t begin, int64_t end, Panels weights, int64_t part, bool adds,
               bool ends) const {
    const int64_t span = right_ - left_, outs = p_.out_channels,
                  rows = p_.strips == 1 ? end - begin : 1;
    for (int64_t y = begin; y < end; y += rows) {
      const int64_t pixel = y * d_.cols.out + left_;
      const Matrix filtered{staged_ + (y - begin) * span * p_.pitch, p_.pitch, 1};
      multiply({rows * span, outs, count_, filtered, weights, p_.sum.out(part) + pixel * outs, outs,
                adds, ends ? p_.sum.epilogue(pixel) : BlockEpilogue{}});
    }
  }

  const Plan& p_;
  const MrbForward& d_;
  PanelBuffer expand_, project_;
  float *filter_, *staged_, *ring_;
  int64_t top_ = 0, bottom_ = 0, left_ = 0, right_ = 0, strip_ = 0;  // the task's outputs
  int64_t in_left_ = 0, in_right_ = 0;                               // the columns that they read
  int64_t first_ = 0, count_ = 0;                                    // the current slice
  int64_t ring_origin_ = 0;                                          // a row that takes slot 0
};

// The gates of squeeze-and-excitation, with room to load a vector at any of them.
const float* gates_of(const Plan& p, Device& device) {
  const Gate& gate = p.data.gate;
  const int64_t lines = p.data.rows.out * p.strips, squeezed = gate.w_excite.depth;
  const int64_t hidden = p.hidden_channels, size = p.batch * hidden;
  float* const gates = device.scratch_array<float>(size + kFloats + p.batch * squeezed);
  float* const narrow = gates + size + kFloats;
  const float share = static_cast<float>(p.batch) / p.pixels;
  parallel(device, p.batch, size * lines, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t c = 0; c < hidden; c += kFloats) {
        Floats total{};
        for (int64_t i = 0; i < lines; ++i)
          total += load(p.totals + (n * lines + i) * p.padded + c);
        store(gates + n * hidden + c, total * share, hidden - c);
      }
    }
  });
  constexpr Microkernel kPlain = Microkernel::plain;
  gemm({kPlain, p.batch, squeezed, hidden, Matrix{gates, hidden, 1}, gate.w_squeeze, gate.squeeze,
        nullptr, narrow},
       device);
  gemm({kPlain,
        p.batch,
        hidden,
        squeezed,
        Matrix{narrow, squeezed, 1},
        gate.w_excite,
        {.bias = gate.b_excite},
        nullptr,
        gates},
       device);
  store(gates + size, Floats{});
  for (int64_t i = 0; i < size; i += kFloats) {
    const Floats v = load(gates + i);
    store(gates + i,
          gate.hard ? activate(Activation::relu6, v + 3) * (1.f / 6) : 1 / (1 + exp(-v)));
  }
  return gates;
}

}  // namespace
}  // namespace mbaops::cpu

void mbaops::mrb_forward(const Mrb& problem, const MrbForward& data, Device& device) {
  cpu::Plan plan(problem, data, device);
  const int64_t tasks = plan.bands * plan.strips * plan.parts;
  const int64_t work = cpu::work_of(problem, data);
  cpu::run_workers<cpu::Worker>(device, plan, tasks, work);
  if (plan.filtered) {
    plan.gates = cpu::gates_of(plan, device);
    cpu::run_workers<cpu::Worker>(device, plan, tasks, work);
  }
  plan.sum.finish(device);
}
