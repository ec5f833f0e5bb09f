// The whole MRB in fp32 on NHWC maps (see core/mrb.h), with the hidden tensor only ever in cache.
//
// A task owns a band of rows. For each slice of the hidden channels it packs both weights and moves
// down the band. Each step expands a few rows, filters the rows before them, and adds their
// projection to the output. Only the row on each side of a band is expanded twice. The two products
// limit the speed.
#include "core/mrb.h"

#include "cpu/gemm/split_sum.h"
#include "cpu/mrb/mrb_hidden.h"

namespace mbaops::cpu {
namespace {

const float* floats(const void* data) { return static_cast<const float*>(data); }

// Where bands would be small, the threads split the hidden channels instead of the rows.
int64_t parts_of(const Mrb& p, Device& device) {
  const int64_t pixels = p.batch * p.height * p.width;
  const int64_t most = std::min(p.hidden_channels / 128, 2048 * device.threads() / pixels);
  return sum_parts(device, most, pixels * p.out_channels);
}

// The number of rows, of 60 to 160 pixels in all, that leaves the least of a paired tile empty.
int64_t fullest_step(int64_t width) {
  auto waste = [&](int64_t step) { return 1. * round_up(step * width, kPairedRows) / step; };
  int64_t best = ceil_div(60, width);
  for (int64_t step = best + 1; step * width <= 160; ++step) {
    if (waste(step) < waste(best)) best = step;
  }
  return best;
}

struct Plan : Mrb {
  Plan(const Mrb& problem, const MrbForward& tensors, Device& device)
      : Mrb(problem),
        data(tensors),
        rows(batch * height),
        sum(device, parts_of(problem, device), rows * width, out_channels, data.project,
            floats(data.residual), static_cast<float*>(data.out)),
        expand(data.expand, hidden_channels),
        depthwise(data.depthwise, hidden_channels) {
    const bool paired = microkernel == Microkernel::paired;
    const int64_t fitting = packed_budget() / (in_channels + out_channels) / kPanel * kPanel;
    // Paired products gain from wider slices, where weights and buffered rows leave room.
    const int64_t widest = paired && fitting >= 128 && width <= 64 ? 2 : 1;
    slice = even_split(ceil_div(hidden_channels, sum.parts),
                       widest * std::clamp<int64_t>(fitting, 64, 128), kPanel);
    pitch = slice | kLineFloats;
    step = std::min(rows, paired ? fullest_step(width) : ceil_div(60, width));
    // A band's input and output are swept once for each slice, so they should stay in the L3 cache.
    const int64_t row_bytes = width * (in_channels + out_channels) * sizeof(float);
    const int64_t most_rows = std::max<int64_t>(64, cache_sizes().l3 / 8 / row_bytes);
    bands = round_up(ceil_div(rows, most_rows), device.threads() / sum.parts);
    bands = std::min(bands, ceil_div(rows, 2));
  }

  const MrbForward& data;
  int64_t rows;
  SplitSum sum;
  PreparedEpilogue<float> expand, depthwise;
  int64_t slice, pitch, step, bands;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        d_(plan.data),
        expand_(arena, p_.in_channels, p_.slice, p_.microkernel),
        project_(arena, p_.slice, p_.out_channels, p_.microkernel),
        filter_(arena.take<float>(10 * p_.pitch)),
        staged_(arena.take<float>((p_.step + 2) * p_.width * p_.pitch)),
        activated_(arena, p_.step + 2, p_.height, p_.width, p_.pitch) {}

  void prepare() { activated_.clear(); }

  void run(int64_t task) {
    const int64_t band = task % p_.bands;
    part_ = task / p_.bands;
    from_ = p_.sum.begin(part_, p_.hidden_channels, kPanel);
    to_ = p_.sum.begin(part_ + 1, p_.hidden_channels, kPanel);
    top_ = p_.rows * band / p_.bands;
    bottom_ = p_.rows * (band + 1) / p_.bands;
    const int64_t begin = top_ - (top_ % p_.height != 0),
                  end = bottom_ + (bottom_ % p_.height != 0);
    const int64_t in = p_.in_channels, hidden = p_.hidden_channels;
    const Weights w_expand{{floats(d_.w_expand), 1, in}, d_.packed_expand, in};
    const Weights w_project{{floats(d_.w_project), 1, hidden}, d_.packed_project, hidden};
    for (first_ = from_; first_ < to_; first_ += p_.slice) {
      count_ = std::min(p_.slice, to_ - first_);
      const Panels expansion = expand_.load(w_expand, 0, first_, in, count_);
      const Panels projection = project_.load(w_project, first_, 0, count_, p_.out_channels);
      load_filter();
      for (int64_t y = top_, expanded = begin; y < bottom_; y += p_.step) {
        const int64_t next = std::min(y + p_.step, bottom_), needed = std::min(next + 1, end);
        expand(std::exchange(expanded, needed), needed, expansion);
        project(y, next, projection);
      }
    }
  }

 private:
  // The norm after the depthwise convolution is folded into its taps and its bias.
  void load_filter() {
    gather_filter<float>(floats(d_.w_depthwise), nullptr, first_, count_, p_.pitch, filter_);
    for (int64_t c = 0; c < count_; c += kFloats) {
      const auto norm = p_.depthwise.lanes(first_ + c, count_ - c);
      float* tap = filter_ + c;
      for (int i = 0; i < 9; ++i, tap += p_.pitch) store(tap, load(tap) * norm.scale);
      store(tap, norm.normalise(Floats{}));
    }
  }

  void expand(int64_t begin, int64_t end, Panels weights) {
    const int64_t width = p_.width, pitch = p_.pitch, count = count_, in = p_.in_channels;
    const Matrix x{floats(d_.x) + begin * width * in, in, 1};
    multiply({(end - begin) * width, count, in, x, weights, staged_, pitch});
    for (int64_t y = begin; y < end; ++y) {
      float *const row = staged_ + (y - begin) * width * pitch, *const to =
                                                                    activated_.row(y) + pitch;
      const bool saves = d_.hidden && y >= top_ && y < bottom_;
      with_activation(p_.expand.activation, [&](Activation known) MBAOPS_LAMBDA {
        for (int64_t c = 0; c < count; c += kFloats) {
          const auto channels = p_.expand.lanes(first_ + c, count - c);
          for (int64_t at = c; at < width * pitch; at += pitch) {
            const Floats value = channels.normalise(load(row + at, count - c));
            if (saves) store(row + at, value);
            store(to + at, activate(known, value, channels.slope));
          }
        }
      });
      for (int64_t i = 0; saves && i < width; ++i) {
        float* saved = static_cast<float*>(d_.hidden) + (y * width + i) * p_.hidden_channels;
        convert(row + i * pitch, saved + first_, count);
      }
    }
  }

  void project(int64_t begin, int64_t end, Panels weights) {
    const int64_t width = p_.width, pitch = p_.pitch, outs = p_.out_channels;
    with_activation(p_.depthwise.activation, [&](Activation known) MBAOPS_LAMBDA {
      for (int64_t y = begin; y < end; ++y) {
        filter_row(activated_.around(y).data(), filter_, width, pitch, count_,
                   staged_ + (y - begin) * width * pitch, pitch, known,
                   p_.depthwise.from(first_).slope);
      }
    });
    multiply({(end - begin) * width, outs, count_, Matrix{staged_, pitch, 1}, weights,
              p_.sum.out(part_) + begin * width * outs, outs, first_ > from_,
              first_ + count_ == to_ ? p_.sum.epilogue(begin * width) : BlockEpilogue{}});
  }

  const Plan& p_;
  const MrbForward& d_;
  PanelBuffer expand_, project_;
  float *filter_, *staged_;
  RowRing<float> activated_;
  int64_t top_ = 0, bottom_ = 0;          // the task's rows
  int64_t part_ = 0, from_ = 0, to_ = 0;  // the task's hidden channels
  int64_t first_ = 0, count_ = 0;         // the current slice of those
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::mrb_forward(const Mrb& problem, const MrbForward& data, Device& device) {
  const cpu::Plan plan(problem, data, device);
  const int64_t work = plan.rows * plan.width * plan.hidden_channels *
                       ceil_div(plan.in_channels + plan.out_channels, cpu::kFloats);
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.bands, work);
  plan.sum.finish(device);
}
