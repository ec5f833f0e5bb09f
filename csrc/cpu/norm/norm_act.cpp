// How threads share the passes of norm_act.h over (N, C, pixels) maps.
//
// Each pass sums over a channel and then writes it. In NCHW a task owns a channel, so it finds the
// values in its cache when it reads them again. In NHWC, and where the channels do not divide
// evenly among the threads, a task owns a run of pixels, and the sums of all runs are added up
// between the two readings. Memory bandwidth limits both.
#include "cpu/norm/norm_act.h"

#include <bit>
#include <numeric>

#include "cpu/common/partial_sums.h"

namespace mbaops::cpu::norm {
namespace {

template <class Pass>
void run_nchw(const NormAct& p, Pass& pass, Device& device) {
  // Sums move from vectors to doubles after this many values. It is also the least that a thread
  // takes of a large plane.
  constexpr int64_t kRun = 4096;
  const int64_t stride = p.channels * p.pixels, out_stride = p.out_channels * p.pixels;
  auto span = [&](int64_t c, int64_t image, int64_t images, int64_t pixel, int64_t length) {
    const int64_t start = c * p.pixels + pixel;
    return Span{
        image * stride + start, image * out_stride + start, images, stride, out_stride, length};
  };
  // A channel is summed in pieces, each of which is one run of a few images.
  const int64_t runs = ceil_div(p.pixels, kRun), group = std::max<int64_t>(kRun / p.pixels, 1);
  const int64_t pieces = ceil_div(p.batch, group) * runs, work = p.batch * stride;
  auto add_pieces = [&](int64_t c, int64_t begin, int64_t end) __attribute__((noinline)) {
    ChannelSums totals{};
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t image = piece / runs * group, images = std::min(group, p.batch - image);
      const int64_t pixel = piece % runs * kRun, length = std::min(kRun, p.pixels - pixel);
      const auto sums = pass.template reduce<Nchw>(span(c, image, images, pixel, length), c);
      for (int i = 0; i < kTotals; ++i) totals[i] += sum(sums[i]);
    }
    return totals;
  };
  const bool even = 5 * round_up(p.channels, device.threads()) <= 6 * p.channels;
  if (pass.reduces && (even || pieces == 1)) {
    return parallel(device, p.channels, work * (1 + pass.writes), [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; ++c) {
        pass.start(c, 1);
        for (int attempt = 0; attempt < kAttempts; ++attempt) {
          if (pass.finish(c, add_pieces(c, 0, pieces))) break;
        }
        if (pass.writes) pass.template write<Nchw>(span(c, 0, p.batch, 0, p.pixels), c);
      }
      if (pass.streamed) end_streaming();
    });
  }
  std::vector<int64_t> unsummed(pass.reduces ? p.channels : 0);
  std::iota(unsummed.begin(), unsummed.end(), 0);
  for (int64_t c : unsummed) pass.start(c, 1);
  for (int attempt = 0; attempt < kAttempts && !unsummed.empty(); ++attempt) {
    const int64_t count = std::ssize(unsummed);
    std::vector<ChannelSums> partial(count * pieces);
    parallel(device, count * pieces, count * p.batch * p.pixels, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        partial[task] = add_pieces(unsummed[task / pieces], task % pieces, task % pieces + 1);
      }
    });
    const ChannelSums* next = partial.data();
    for (int64_t c : std::exchange(unsummed, {})) {
      ChannelSums totals{};
      for (int64_t piece = 0; piece < pieces; ++piece, ++next) {
        for (int i = 0; i < kTotals; ++i) totals[i] += (*next)[i];
      }
      if (!pass.finish(c, totals)) unsummed.push_back(c);
    }
  }
  if (!pass.writes) return;
  parallel(device, p.batch * p.channels * runs, work, [&](int64_t begin, int64_t end) {
    int64_t image = begin / runs / p.channels, c = begin / runs % p.channels;
    for (int64_t first_run = begin / runs * runs; first_run < end; first_run += runs) {
      const int64_t first = std::max<int64_t>(begin - first_run, 0) * kRun;
      const int64_t length = std::min((end - first_run) * kRun, p.pixels) - first;
      pass.template write<Nchw>(span(c, image, 1, first, length), c);
      if (++c == p.channels) c = 0, ++image;
    }
    if (pass.streamed) end_streaming();
  });
}

template <class Pass>
void run_nhwc(const NormAct& p, Pass& pass, Device& device) {
  using A = typename Pass::A;
  constexpr int64_t L = kLanes<A>, kSpanPixels = Nhwc::kSpanPixels;
  const int64_t pixels = p.batch * p.pixels, work = pixels * p.channels;
  // Calls f(span, its first channel) over the pixels [begin, end) of the channels [first, last).
  auto for_each_span = [&](int64_t begin, int64_t end, int64_t first, int64_t last,
                           const auto& f) MBAOPS_LAMBDA {
    for (int64_t pixel = begin; pixel < end; pixel += kSpanPixels) {
      const int64_t rows = std::min(kSpanPixels, end - pixel);
      for (int64_t c = first; c < last; c += L) {
        const int64_t in = pixel * p.channels + c, out = pixel * p.out_channels + c;
        auto visit = [&](int64_t lanes) MBAOPS_LAMBDA {
          f(Span{in, out, rows, p.channels, p.out_channels, lanes}, c);
        };
        c + L <= p.channels ? visit(L) : visit(p.channels - c);  // Full vectors are compiled apart.
      }
    }
  };
  if (pass.reduces) {
    // A slice has under 1024 pixels, so that its float sums stay accurate. A smaller map has
    // shorter slices, to occupy many threads.
    const int64_t most = std::max(std::clamp<int64_t>(pixels / 64, 1, 128), pixels / 512);
    const int64_t slices = std::bit_floor<uint64_t>(most);
    const int64_t pitch = round_up(p.channels, L), size = kTotals * pitch;
    A* partial = device.scratch_array<A>(slices * size);
    for (int64_t c = 0; c < p.channels; c += L) pass.start(c, p.channels - c);
    int64_t first = 0, last = p.channels;  // the channels that are still to be summed
    for (int attempt = 0; attempt < kAttempts && first < last; ++attempt) {
      parallel(device, slices, pixels * (last - first), [&](int64_t begin, int64_t end) {
        for (int64_t slice = begin; slice < end; ++slice) {
          A* own = partial + slice * size;
          std::fill_n(own, size, A{});
          auto add = [&](const Span& span, int64_t c) MBAOPS_LAMBDA {
            const auto sums = pass.template reduce<Nhwc>(span, c);
            MBAOPS_UNROLL
            for (int i = 0; i < kTotals; ++i)
              store(own + i * pitch + c, load(own + i * pitch + c) + sums[i]);
          };
          for_each_span(pixels * slice / slices, pixels * (slice + 1) / slices, first, last, add);
        }
      });
      add_slices(device, partial, slices, size);
      for (int64_t c = std::exchange(first, last), end = std::exchange(last, 0); c < end; ++c) {
        if (pass.finish(c, {partial[c], partial[pitch + c], partial[2 * pitch + c]})) continue;
        first = std::min(first, c / L * L), last = c + 1;
      }
    }
  }
  if (!pass.writes) return;
  parallel(device, pixels, work, [&](int64_t begin, int64_t end) {
    for_each_span(begin, end, 0, p.channels, [&](const Span& span, int64_t c) MBAOPS_LAMBDA {
      pass.template write<Nhwc>(span, c);
    });
  });
}

template <template <class> class Pass, class Data>
void run(NormAct problem, const Data& data, Device& device) {
  // With one pixel the layouts are the same memory, and NHWC fills the vectors.
  if (problem.pixels == 1) problem.layout = Layout::nhwc;
  with_type(problem.dtype, [&]<class T>(T) {
    Pass<T> pass(problem, data);
    problem.layout == Layout::nchw ? run_nchw(problem, pass, device)
                                   : run_nhwc(problem, pass, device);
  });
}

// Updates the running statistics from those that the forward pass has written.
void track(int64_t channels, const NormActForward& data) {
  const RunningStatistics& running = data.running;
  if (running.batches) ++*running.batches;
  if (!running.mean) return;
  with_type(running.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const auto update = [&](void* kept, const void* batch, double factor) {
      const A keep = 1 - running.momentum, take = running.momentum * factor;
      for (int64_t c = 0; c < channels; c += kLanes<A>) {
        T* target = static_cast<T*>(kept) + c;
        const int64_t lanes = channels - c;
        const auto found = load(static_cast<const A*>(batch) + c, lanes);
        store(target, load(target, lanes) * keep + found * take, lanes);
      }
    };
    update(running.mean, data.batch_mean, 1);
    update(running.variance, data.batch_variance, running.unbias);
  });
}

}  // namespace
}  // namespace mbaops::cpu::norm

void mbaops::norm_act_forward(const std::vector<NormActMap<NormActForward>>& maps, Device& device) {
  for (const auto& [problem, data] : maps) {
    cpu::norm::run<cpu::norm::Forward>(problem, data, device);
    cpu::norm::track(problem.channels, data);
  }
}

void mbaops::norm_act_backward(const std::vector<NormActMap<NormActBackward>>& maps,
                               Device& device) {
  for (const auto& [problem, data] : maps)
    cpu::norm::run<cpu::norm::Backward>(problem, data, device);
}
