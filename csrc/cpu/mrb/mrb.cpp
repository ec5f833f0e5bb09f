// The whole MRB in fp32 on NHWC maps (see core/mrb.h), with the hidden tensor only ever in cache.
//
// A task owns a band of rows. For each slice of the hidden channels it packs both weights and rolls
// down the band: expand a few rows, filter those before them, and add their projection to the
// output. Only the row on each side of a band is expanded twice. The two products limit the speed.
#include "core/mrb.h"

#include <stdexcept>

#include "cpu/gemm/paired.h"
#include "cpu/gemm/split_sum.h"
#include "cpu/mrb/mrb_hidden.h"

namespace mbaops::cpu {
namespace {

const float* floats(const void* data, int64_t offset = 0) {
  return data ? static_cast<const float*>(data) + offset : nullptr;
}

// Threads share out the hidden channels instead of the rows where bands would be small.
int64_t parts_of(const Mrb& p, int64_t threads) {
  int64_t parts = threads;
  while (parts > 1 && (threads % parts || p.hidden_channels < 128 * parts ||
                       p.batch * p.height * p.width * parts > 2048 * threads)) {
    --parts;
  }
  return parts;
}

// How many rows of a map, of 60 to 160 pixels together, leave the least of their last tile empty.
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
        sum(device, parts_of(problem, device.threads()), static_cast<float*>(data.out),
            rows * width * out_channels, {floats(data.b_project), floats(data.residual)}) {
    const int64_t fitting = kPackedFloats / (in_channels + out_channels) / kPanel * kPanel;
    pairs = pairing_pays(rows * width, out_channels, in_channels);
    // Paired products gain from wider slices, where weights and buffered rows leave room.
    const int64_t widest = pairs && fitting >= 128 && width <= 64 ? 2 : 1;
    slice = even_split(ceil_div(hidden_channels, sum.parts),
                       widest * std::clamp<int64_t>(fitting, 64, 128), kPanel);
    pitch = slice | 16;
    step = std::min(rows, pairs ? fullest_step(width) : ceil_div(60, width));
    // A band's input and output are swept once for each slice, so they should stay in the L3 cache.
    const int64_t most_rows =
        std::max<int64_t>(64, (1 << 20) / (width * (in_channels + out_channels)));
    bands = round_up(ceil_div(rows, most_rows), device.threads() / sum.parts);
    bands = std::min(bands, ceil_div(rows, 2));
  }

  const MrbForward& data;
  int64_t rows;
  SplitSum sum;
  bool pairs;
  int64_t slice, pitch, step, bands;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : p_(plan),
        d_(plan.data),
        expand_(arena.take<float>(packed_size(p_.in_channels, p_.slice))),
        project_(arena.take<float>(packed_size(p_.slice, p_.out_channels))),
        filter_(arena.take<float>(10 * p_.pitch)),
        staged_(arena.take<float>((p_.step + 2) * p_.width * p_.pitch)),
        activated_(arena, p_.step + 2, p_.height, p_.width, p_.pitch),
        expand_balances_(arena.take<Balance>(p_.slice / kPanel)),
        project_balances_(arena.take<Balance>(ceil_div(p_.out_channels, kPanel))) {}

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
    for (int64_t first = from_; first < to_; first += p_.slice) {
      const int64_t count = std::min(p_.slice, to_ - first);
      pack({floats(d_.w_expand, first * p_.in_channels), 1, p_.in_channels}, p_.in_channels, count,
           expand_);
      pack({floats(d_.w_project, first), 1, p_.hidden_channels}, count, p_.out_channels, project_);
      const int64_t pixels = p_.pairs ? (bottom_ - top_) * p_.width : 1;
      of_expand_ = balance(expand_, pixels, count, p_.in_channels, expand_balances_);
      of_project_ = balance(project_, pixels, p_.out_channels, count, project_balances_);
      gather_filter(floats(d_.w_depthwise), floats(d_.b_depthwise), first, count, p_.pitch,
                    filter_);
      for (int64_t y = top_, expanded = begin; y < bottom_; y += p_.step) {
        const int64_t next = std::min(y + p_.step, bottom_), needed = std::min(next + 1, end);
        expand(expanded, needed, first, count);
        expanded = needed;
        project(y, next, first, count);
      }
    }
  }

 private:
  void expand(int64_t begin, int64_t end, int64_t first, int64_t count) {
    const int64_t width = p_.width, pitch = p_.pitch;
    const Matrix x{floats(d_.x, begin * width * p_.in_channels), p_.in_channels, 1};
    multiply({(end - begin) * width, count, p_.in_channels, x, expand_, staged_, pitch, false,
              GemmEnding{floats(d_.b_expand, first)}, of_expand_});
    for (int64_t y = begin; y < end; ++y) {
      const float* row = staged_ + (y - begin) * width * pitch;
      activate_row(row, pitch, width, pitch, count, activated_.row(y));
      if (!d_.hidden || y < top_ || y >= bottom_) continue;
      float* saved = static_cast<float*>(d_.hidden) + y * width * p_.hidden_channels + first;
      for (int64_t i = 0; i < width; ++i) {
        convert(row + i * pitch, saved + i * p_.hidden_channels, count);
      }
    }
  }

  void project(int64_t begin, int64_t end, int64_t first, int64_t count) {
    const int64_t width = p_.width, pitch = p_.pitch, at = begin * width * p_.out_channels;
    for (int64_t y = begin; y < end; ++y) {
      filter_row(activated_.around(y).data(), filter_, width, pitch, count,
                 staged_ + (y - begin) * width * pitch, pitch);
    }
    multiply({(end - begin) * width, p_.out_channels, count, Matrix{staged_, pitch, 1}, project_,
              p_.sum.out(part_) + at, p_.out_channels, first > from_,
              first + count == to_ ? p_.sum.epilogue(part_, at) : GemmEnding{}, of_project_});
  }

  const Plan& p_;
  const MrbForward& d_;
  float *expand_, *project_, *filter_, *staged_;
  RowRing<float> activated_;
  Balance *expand_balances_, *project_balances_;
  const Balance *of_expand_ = nullptr, *of_project_ = nullptr;
  int64_t top_ = 0, bottom_ = 0;          // the task's rows
  int64_t part_ = 0, from_ = 0, to_ = 0;  // and its hidden channels
};

}  // namespace
}  // namespace mbaops::cpu

void mbaops::mrb_forward(const Mrb& problem, const MrbForward& data, Device& device) {
  if (problem.dtype != DType::f32) throw std::invalid_argument("mrb: this kernel takes float32");
  const cpu::Plan plan(problem, data, device);
  const int64_t work = plan.rows * plan.width * plan.hidden_channels *
                       ceil_div(plan.in_channels + plan.out_channels, cpu::kFloats);
  cpu::run_workers<cpu::Worker>(device, plan, plan.sum.parts * plan.bands, work);
  plan.sum.finish(device);
}
