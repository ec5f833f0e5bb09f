// How threads share the passes of cpu/norm/norm_act.h over (N, C, pixels) maps.
//
// Each direction sums over a channel and then maps it. In a large NCHW map a task owns a channel,
// so the second pass finds it in the cache. In channels_last a task owns a run of pixels, and the
// sums of all runs meet between the passes. Memory bandwidth limits both.
#include "cpu/norm/norm_act.h"

#include <bit>

#include "cpu/common/parallel.h"

namespace mbaops {
namespace cpu::norm {
namespace {

// Sums move from vectors to doubles after this many planar values.
constexpr int64_t kRun = 4096;
// With nothing to sum, threads share out a plane of at least kLeastSharedPlane values in runs.
constexpr int64_t kLeastSharedPlane = 2048, kLeastRun = 128;
// The largest map that is read whole twice.
constexpr int64_t kRereadBytes = 8 << 20;
// Interleaved pixels that share one load of the coefficients; each is a stream to prefetch.
constexpr int64_t kStripPixels = 8;
constexpr int64_t kMostChunks = 128, kLeastChunkPixels = 64;

template <class Pass>
void run_planar(const NormAct& p, Pass& pass, Device& device) {
  const int64_t stride = p.channels * p.pixels, out_stride = p.out_channels * p.pixels;
  auto strip = [&](int64_t c, int64_t image, int64_t images, int64_t pixel, int64_t length) {
    const int64_t start = c * p.pixels + pixel;
    return Strip{
        image * stride + start, image * out_stride + start, images, stride, out_stride, length};
  };
  const auto in_ranges = [&](int64_t items, const auto& body) {
    parallel(device, items, p.batch * stride, [&](int64_t begin, int64_t end) {
      body(begin, end);
      if (pass.streamed) end_streaming();
    });
  };
  if (!pass.reduces && p.pixels < kLeastSharedPlane) {
    return in_ranges(p.batch * p.channels, [&](int64_t begin, int64_t end) {
      for (int64_t left = end - begin, image = begin / p.channels, c = begin % p.channels; left > 0;
           --left) {
        pass.template map<Planar>(strip(c, image, 1, 0, p.pixels), c);
        if (++c == p.channels) c = 0, ++image;
      }
    });
  }
  if (!pass.reduces) {
    // A thread takes the same pixels of every channel, as it does in the convolutions around this
    // op.
    const int64_t runs = ceil_div(p.pixels, kLeastRun);
    return in_ranges(p.batch * runs, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin / runs; image * runs < end; ++image) {
        const int64_t first = std::max<int64_t>(begin - image * runs, 0) * kLeastRun;
        const int64_t length = std::min((end - image * runs) * kLeastRun, p.pixels) - first;
        for (int64_t c = 0; c < p.channels; ++c) {
          pass.template map<Planar>(strip(c, image, 1, first, length), c);
        }
      }
    });
  }
  if (p.pixels >= kLeastSharedPlane && p.batch * stride * bytes_of(p.dtype) <= kRereadBytes) {
    // The map stays in the shared cache between the passes, so threads can keep to their pixels.
    const int64_t runs = ceil_div(p.pixels, kRun), tasks = p.batch * runs * p.channels;
    const int64_t length = round_up(ceil_div(p.pixels, runs), kLanes<float>);
    const auto for_each_run = [&](const auto& f) {
      in_ranges(tasks, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t c = task % p.channels, run = task / p.channels, pixel = run % runs * length;
          f(task, strip(c, run / runs, 1, pixel, std::clamp<int64_t>(p.pixels - pixel, 0, length)),
            c);
        }
      });
    };
    Totals* partial = device.scratch_array<Totals>(tasks);
    for_each_run([&](int64_t task, const Strip& run, int64_t c) {
      const auto sums = pass.template reduce<Planar>(run, c);
      for (int i = 0; i < kSums; ++i) partial[task][i] = sum(sums[i]);
    });
    for (int64_t c = 0; c < p.channels; ++c) {
      Totals totals{};
      for (int64_t task = c; task < tasks; task += p.channels) {
        for (int i = 0; i < kSums; ++i) totals[i] += partial[task][i];
      }
      pass.finish(c, totals);
    }
    return for_each_run(
        [&](int64_t, const Strip& run, int64_t c) { pass.template map<Planar>(run, c); });
  }
  const int64_t group = std::max<int64_t>(kRun / p.pixels, 1);
  in_ranges(p.channels, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      Totals totals{};
      for (int64_t image = 0; image < p.batch; image += group) {
        for (int64_t pixel = 0; pixel < p.pixels; pixel += kRun) {
          const int64_t images = std::min(group, p.batch - image);
          const int64_t length = std::min(kRun, p.pixels - pixel);
          const auto sums = pass.template reduce<Planar>(strip(c, image, images, pixel, length), c);
          for (int i = 0; i < kSums; ++i) totals[i] += sum(sums[i]);
        }
      }
      pass.finish(c, totals);
      pass.template map<Planar>(strip(c, 0, p.batch, 0, p.pixels), c);
    }
  });
}

template <class Pass>
void run_interleaved(const NormAct& p, Pass& pass, Device& device) {
  using A = typename Pass::A;
  constexpr int64_t L = kLanes<A>;
  const int64_t pixels = p.batch * p.pixels, work = pixels * p.channels;
  auto for_each_strip = [&](int64_t begin, int64_t end, const auto& f) MBAOPS_LAMBDA {
    for (int64_t pixel = begin; pixel < end; pixel += kStripPixels) {
      for (int64_t c = 0; c < p.channels; c += L) {
        f(Strip{pixel * p.channels + c, pixel * p.out_channels + c,
                std::min(kStripPixels, end - pixel), p.channels, p.out_channels,
                std::min(L, p.channels - c)},
          c);
      }
    }
  };
  if (pass.reduces) {
    const int64_t most = std::clamp<int64_t>(pixels / kLeastChunkPixels, 1, kMostChunks);
    const int64_t chunks = std::bit_floor(static_cast<uint64_t>(most));
    const int64_t pitch = round_up(p.channels, L), size = kSums * pitch;
    A* partial = device.scratch_array<A>(chunks * size);
    parallel(device, chunks, work, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        A* own = partial + chunk * size;
        std::fill_n(own, size, A{});
        for_each_strip(pixels * chunk / chunks, pixels * (chunk + 1) / chunks,
                       [&](const Strip& strip, int64_t c) MBAOPS_LAMBDA {
                         const auto sums = pass.template reduce<Interleaved>(strip, c);
                         MBAOPS_UNROLL
                         for (int i = 0; i < kSums; ++i) {
                           store(own + i * pitch + c, load(own + i * pitch + c) + sums[i]);
                         }
                       });
      }
    });
    for (int64_t half = chunks / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half * size; i += L) {
        store(partial + i, load(partial + i) + load(partial + half * size + i));
      }
    }
    for (int64_t c = 0; c < p.channels; ++c) {
      pass.finish(c, {partial[c], partial[pitch + c], partial[2 * pitch + c]});
    }
  }
  parallel(device, pixels, work, [&](int64_t begin, int64_t end) {
    for_each_strip(begin, end, [&](const Strip& strip, int64_t c) MBAOPS_LAMBDA {
      pass.template map<Interleaved>(strip, c);
    });
  });
}

template <template <class> class Pass, class Data>
void run(NormAct problem, const Data& data, Device& device) {
  if (problem.pixels == 1) problem.layout = Layout::nhwc;  // the same memory, fuller vectors
  with_type(problem.dtype, [&]<class T>(T) {
    Pass<T> pass(problem, data);
    problem.layout == Layout::nchw ? run_planar(problem, pass, device)
                                   : run_interleaved(problem, pass, device);
  });
}

}  // namespace
}  // namespace cpu::norm

void norm_act_forward(const NormAct& problem, const NormActForward& data, Device& device) {
  cpu::norm::run<cpu::norm::Forward>(problem, data, device);
}

void norm_act_backward(const NormAct& problem, const NormActBackward& data, Device& device) {
  cpu::norm::run<cpu::norm::Backward>(problem, data, device);
}

}  // namespace mbaops
