// The convolution of core/narrow_conv.h, its transpose and its weight gradient.
//
// All three sweep a grid of coarse pixels. A task owns a tile of it: it stages the source under the
// tile in its L2 cache (concatenated, widened, zero-padded, and with even and odd columns apart for
// stride 2), runs pixel_gemm.h on that, and writes each output once, through the fused tail. The
// transpose at stride 2 is four stride-1 convolutions, one for each phase of the output.
// A 3x3 at stride 1 goes through pixel_pairs.h, and a 1x1 reads its source in place where it can.
// The FMA rate limits deep products, and the caches' bandwidth shallow ones.
#include "cpu/narrow_conv.h"

#include <optional>

namespace mbaops {
namespace cpu::narrow {
namespace {

// Writes tail(results + addends) to a group of a tile's vectors. A row of `results` holds the
// group's vectors for each of the target's Phases columns, which are interleaved.
template <class T, int Phases>
struct GroupWriter final : RowSink {
  using A = Acc<T>;
  static constexpr int L = kLanes<T>;

  GroupWriter(const Sweep<A>& sweep, const Coefficients<A>& coefficients, int64_t image,
              const A* results)
      : sweep(sweep), coefficients(coefficients), image(image), results(results) {}

  void move_to(const Tile& tile, int first) {
    whole = true;
    for (int v = 0; v < kGroup; ++v) {
      const bool exists = first + v < tile.count;
      pixels[v] = exists ? tile.pixels[first + v] : 0;
      lanes[v] = exists ? tile.lanes[first + v] : 0;
      whole &= lanes[v] == Phases * L;
    }
  }

  void expect(int64_t first, int count) const override {
    if (sweep.addends.channels()) return;  // their loads leave no room for more requests
    for (int64_t c = first; c < first + count; ++c) {
      const T* plane = sweep.target.template at<T>(image, c);
      MBAOPS_UNROLL
      for (int i = 0; i < kGroup * Phases; ++i)
        __builtin_prefetch(plane + pixels[i / Phases] + i % Phases * L, 1);
    }
  }

  void take(int64_t first, int count) const override {
    whole ? write<true>(first, first + count) : write<false>(first, first + count);
  }

  template <bool Whole>
  MBAOPS_INLINE void write(int64_t first, int64_t end) const {
    int64_t at[kGroup];
    std::copy_n(pixels, kGroup, at);
    for (int64_t c = first; c < end; ++c) {
      const ChannelTail<A> tail(coefficients, c);
      const A* row = results + c * Phases * kGroup * L;
      const T* addend = sweep.addends.channels() ? sweep.addends.template at<T>(image, c) : nullptr;
      T* plane = sweep.target.template at<T>(image, c);
      const auto put = [&](int64_t pixel, Vec<A> value, int valid) MBAOPS_LAMBDA {
        if (addend) value += load(addend + pixel, valid);
        store(plane + pixel, tail(value), valid);
      };
      MBAOPS_UNROLL
      for (int v = 0; v < kGroup; ++v) {
        const int valid = Whole ? Phases * L : lanes[v];
        const Vec<A> a = load(row + v * L), b = load(row + ((Phases - 1) * kGroup + v) * L);
        put(at[v], Phases == 1 ? a : zip<0>(a, b), valid);
        if (valid > L) put(at[v] + L, zip<1>(a, b), valid - L);
      }
    }
  }

  const Sweep<A>& sweep;
  const Coefficients<A>& coefficients;
  const int64_t image;
  const A* const results;
  int64_t pixels[kGroup];
  int lanes[kGroup];
  bool whole;
};

template <class A>
void forward(const NarrowConv& p, bool transposed, Parameter weight, const Maps& addends,
             const ChannelTransform& transform, Device& device) {
  const Sweep<A> sweep(p, transposed, addends);
  const int64_t channels = sweep.target.channels(), phases = sweep.phases, stride = sweep.stride();
  const Coefficients<A> coefficients(transform, channels);
  const auto weights = widened<A>(weight, channels * sweep.source.channels() * p.kernel * p.kernel);
  std::vector<std::vector<int64_t>> offsets(phases * phases);
  std::vector<Filter<A>> filters;
  std::optional<PairedFilter<A>> paired;
  if (sweep.paired) paired.emplace(weights.data(), sweep.kernel_rows(offsets[0]));
  for (int64_t i = 0; i < phases * phases && !paired; ++i) {
    filters.emplace_back(weights.data(), sweep.view(i / phases, i % phases, offsets[i]));
  }

  const int64_t bytes =
      (sweep.staged_size() + phases * channels * stride + sweep.scratch_size()) * sizeof(A);
  const auto run = [&](int64_t task, void* space, Prefetches& prefetches) {
    A *staged = static_cast<A*>(space), *results = staged + sweep.staged_size();
    const Corner at = sweep.corner(task);
    std::vector<int64_t> in_place;
    const A* source = sweep.stage(at, staged, in_place);
    sweep.prefetch(sweep.addends, task, task + 1, prefetches);
    Tile tile;
    const auto by_pairs = [&]<class T>(T) {
      sweep.list(at, 0, tile);
      multiply_pairs(*paired, source, offsets[0].data(), sweep.pairs(at), results, stride, false,
                     results + channels * stride, prefetches);
      for (int64_t c = 0; c < channels; ++c) {
        const T* addend =
            addends.data.empty() ? nullptr : sweep.addends.template at<T>(at.image, c);
        write_channel<T>(tile, results + c * stride, addend, {coefficients, c},
                         sweep.target.template at<T>(at.image, c),
                         sweep.target.height * sweep.target.width);
      }
    };
    const auto by_groups = [&](auto writer) {
      constexpr int64_t kPhase = kGroup * kLanes<A>;
      for (int64_t row_phase = 0; row_phase < phases; ++row_phase) {
        sweep.list(at, row_phase, tile);
        for (int v = 0; v < tile.count; v += kGroup) {
          writer.move_to(tile, v);
          for (int64_t phase = 0; phase < phases; ++phase) {
            const int64_t i = row_phase * phases + phase;
            const int64_t* channel_offsets = (in_place.empty() ? offsets[i] : in_place).data();
            multiply(filters[i], {source, tile.positions + v, channel_offsets, 0, filters[i].depth},
                     results + phase * kPhase, phases * kPhase, false, prefetches,
                     phase == phases - 1 ? &writer : nullptr);
          }
        }
      }
    };
    with_storage<A>(p.dtype, [&]<class T>(T) {
      if (paired) return by_pairs(T{});
      phases == 1 ? by_groups(GroupWriter<T, 1>(sweep, coefficients, at.image, results))
                  : by_groups(GroupWriter<T, 2>(sweep, coefficients, at.image, results));
    });
  };
  const Maps& out = transposed ? p.fine : p.coarse;
  for (size_t i = 0; i < out.data.size(); ++i) {
    touch_pages(device, out.data[i],
                p.batch * out.channels[i] * out.height * out.width * bytes_of(p.dtype));
  }
  for_tasks(device, sweep.tiles(), sweep.work(), bytes, run);
}

template <class A>
void weight_gradient(const NarrowConv& p, A* grad_weight, Device& device) {
  const Sweep<A> sweep(p, false);
  const int64_t channels = sweep.target.channels(), stride = sweep.stride();
  std::vector<int64_t> offsets;
  const KernelRows kernel = sweep.kernel_rows(offsets);
  const WeightView& view = kernel.top;  // all of it, unless the sweep is paired
  SlicedSums<A> slices(device, sweep.tiles(), sweep.pixels(),
                       (sweep.paired ? kParts : 1) * correlation_size<A>(channels, view.depth()));
  const int64_t bytes =
      (sweep.staged_size() + channels * stride + sweep.scratch_size()) * sizeof(A);
  const auto run = [&](int64_t task, A* sums, void* space, Prefetches& prefetches) {
    A *staged = static_cast<A*>(space), *coarse = staged + sweep.staged_size();
    const Corner at = sweep.corner(task);
    Tile tile;
    sweep.list(at, 0, tile);
    std::vector<int64_t> in_place;
    const A* source = sweep.stage(at, staged, in_place);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      for (int64_t c = 0; c < channels; ++c) {
        read_channel<false>(tile, sweep.target.template at<T>(at.image, c), coarse + c * stride);
      }
    });
    sweep.prefetch(sweep.target, task + 1, task + 1, prefetches);
    if (sweep.paired) {
      return correlate_pairs(coarse, channels, stride, staged, offsets, sweep.pairs(at), sums,
                             coarse + channels * stride, prefetches);
    }
    correlate<A>(
        coarse, channels, stride, tile.count,
        {source, tile.positions, (in_place.empty() ? offsets : in_place).data(), 0, view.depth()},
        sums, prefetches);
  };
  const A* total = slices.run(device, sweep.work(), bytes, run);
  sweep.paired ? unpack_pairs(total, kernel, grad_weight)
               : unpack_correlation(total, view, grad_weight);
}

}  // namespace
}  // namespace cpu::narrow

void narrow_conv_forward(const NarrowConv& problem, bool transposed, Parameter weight,
                         const Maps& addends, const ChannelTransform& transform, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::forward<A>(problem, transposed, weight, addends, transform, device);
  });
}

void narrow_conv_weight_gradient(const NarrowConv& problem, void* grad_weight, Device& device) {
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::weight_gradient(problem, static_cast<A*>(grad_weight), device);
  });
}

}  // namespace mbaops
