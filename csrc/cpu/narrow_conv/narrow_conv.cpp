// The convolution of core/narrow_conv.h, its transpose and its weight gradient.
//
// All three sweep a grid of coarse pixels. A task owns a tile of it: it stages the source under the
// tile in its L2 cache (concatenated, widened, zero-padded, and with even and odd columns apart for
// stride 2), runs pixel_gemm.h on that, and writes each output once, through the fused tail. The
// transpose at stride 2 is four stride-1 convolutions, one for each phase of the output.
// A 1x1 reads its source in place where it can. Where both gradients sweep the same tiles, a task
// makes both.
// The FMA rate limits deep products, and the caches' bandwidth shallow ones.
#include "cpu/narrow_conv/narrow_conv.h"

#include <optional>

#include "cpu/common/streaming.h"

namespace mbaops {
namespace cpu::narrow {
namespace {

// Writes tail(results + addends) to a group of a tile's vectors. A row of `results` holds the
// group's vectors for each of the target's Phases columns, which are interleaved.
template <class T, int Phases>
struct GroupWriter final : RowSink {
  using A = Acc<T>;
  static constexpr int L = kLanes<T>;

  GroupWriter(const Output<A>& output, bool streamed, int64_t image, const A* results)
      : output(output), streamed(streamed), image(image), results(results) {}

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
    if (streamed || output.addends.channels()) return;  // their loads leave no room for requests
    for (int64_t c = first; c < first + count; ++c) {
      const T* plane = output.target.template at<T>(image, c);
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
    const bool streams = kStreams<T> && streamed;
    int64_t at[kGroup];
    std::copy_n(pixels, kGroup, at);
    for (int64_t c = first; c < end; ++c) {
      const ChannelTail<A> tail(output.coefficients, c);
      const A* row = results + c * Phases * kGroup * L;
      const T* addend = output.template addend<T>(image, c);
      T* plane = output.target.template at<T>(image, c);
      const auto put = [&](int64_t pixel, Vec<A> value, int valid) MBAOPS_LAMBDA {
        if (addend) value += load(addend + pixel, valid);
        Whole&& streams ? stream(plane + pixel, tail(value))
                        : store(plane + pixel, tail(value), valid);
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

  const Output<A>& output;
  const bool streamed;
  const int64_t image;
  const A* const results;
  int64_t pixels[kGroup];
  int lanes[kGroup];
  bool whole;
};

// Makes the target of a sweep, tile by tile.
template <class A>
class Products {
 public:
  Products(const NarrowConv& p, bool transposed, Parameter weight, const Output<A>& output)
      : sweep(p, transposed), p_(p), output_(output), offsets_(sweep.phases * sweep.phases) {
    const int64_t channels = sweep.target.channels(), phases = sweep.phases;
    const auto weights =
        upcast<A>(weight, channels * sweep.source.channels() * p.kernel * p.kernel);
    for (int64_t i = 0; i < phases * phases; ++i) {
      filters_.emplace_back(weights.data(), sweep.view(i / phases, i % phases, offsets_[i]));
    }
    const Planes& target = output.target;
    // Addends come with a weight gradient, which reads a third map of this size.
    const int64_t traffic = p.batch * channels * target.height * target.width * target.item *
                            (output.addends.channels() ? 3 : 1);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      streamed_ = !output.addends.channels() || output.addends.first != target.first;
      for (int64_t c = 0; c < channels; ++c) {
        streamed_ &= should_stream(traffic, target.at<T>(0, c), target.width);
      }
    });
  }

  // The values of `results` that `write` needs.
  int64_t results_size() const { return sweep.target.channels() * sweep.phases * kPhase; }

  // `source` and `in_place` are as the sweep staged them.
  void write(const Corner& at, const A* source, const std::vector<int64_t>& in_place, A* results,
             Prefetches& prefetches) const {
    const int64_t phases = sweep.phases;
    const auto by_groups = [&](auto writer) {
      Tile tile;
      for (int64_t row_phase = 0; row_phase < phases; ++row_phase) {
        sweep.list(at, row_phase, tile);
        for (int v = 0; v < tile.count; v += kGroup) {
          writer.move_to(tile, v);
          for (int64_t phase = 0; phase < phases; ++phase) {
            const int64_t i = row_phase * phases + phase;
            const int64_t* offsets = (in_place.empty() ? offsets_[i] : in_place).data();
            multiply(filters_[i], {source, tile.positions + v, offsets, 0, filters_[i].depth},
                     results + phase * kPhase, phases * kPhase, false, prefetches,
                     phase == phases - 1 ? &writer : nullptr);
          }
        }
      }
    };
    with_storage<A>(p_.dtype, [&]<class T>(T) {
      phases == 1 ? by_groups(GroupWriter<T, 1>(output_, streamed_, at.image, results))
                  : by_groups(GroupWriter<T, 2>(output_, streamed_, at.image, results));
    });
    if (streamed_) end_streaming();
  }

  const Sweep<A> sweep;

 private:
  static constexpr int64_t kPhase = kGroup * kLanes<A>;
  const NarrowConv& p_;
  const Output<A>& output_;
  std::vector<std::vector<int64_t>> offsets_;
  std::vector<Filter<A>> filters_;
  bool streamed_;
};

void touch_maps(const NarrowConv& p, const Maps& maps, Device& device) {
  for (size_t i = 0; i < maps.data.size(); ++i) {
    const int64_t values = p.batch * maps.channels[i] * maps.height * maps.width;
    touch_pages(device, maps.data[i], values * bytes_of(p.dtype));
  }
}

template <class A>
void forward(const NarrowConv& p, bool transposed, Parameter weight, const Output<A>& output,
             Device& device) {
  if constexpr (std::is_same_v<A, float>) {
    if (winograd_pays(p) && winograd_forward(p, transposed, weight, output, device)) return;
  }
  const Products<A> products(p, transposed, weight, output);
  const Sweep<A>& sweep = products.sweep;
  const auto run = [&](int64_t task, void* space, Prefetches& prefetches) {
    A* staged = static_cast<A*>(space);
    const Corner at = sweep.corner(task);
    std::vector<int64_t> in_place;
    const A* source = sweep.stage(at, staged, in_place);
    prefetches.clear();
    sweep.prefetch_source(task + 1, prefetches);
    sweep.prefetch(output.addends, task, prefetches);
    products.write(at, source, in_place, staged + sweep.staged_size(), prefetches);
  };
  for_tasks(device, sweep.tiles(), sweep.work(),
            (sweep.staged_size() + products.results_size()) * sizeof(A), run);
}

template <class A>
void backward(const NarrowConv& p, bool transposed, const NarrowConvBackward& data,
              Device& device) {
  const Output<A> output(p, data.grad_input, data.addends, {});
  A* grad_weight = static_cast<A*>(data.grad_weight);
  if constexpr (std::is_same_v<A, float>) {
    if (grad_weight && winograd_pays(p) && winograd_weight_gradient(p, grad_weight, device)) {
      grad_weight = nullptr;
    }
  }
  std::optional<Products<A>> products;  // of the input's gradient, on the weight gradient's tiles
  if (output.target.channels()) {
    if (grad_weight && (transposed || p.is_pointwise())) {
      products.emplace(p, !transposed, data.weight, output);
    } else {
      forward(p, !transposed, data.weight, output, device);
    }
  }
  if (!grad_weight) return;

  const Sweep<A> sweep(p, false);
  const int64_t channels = sweep.target.channels(), stride = sweep.stride();
  const Epilogue& transform = data.input_transform;
  std::optional<Coefficients<A>> of_input;
  if (transform.mean.data || transform.weight.data || transform.bias.data || transform.slope.data) {
    of_input.emplace(transform, sweep.source.channels());
  }
  std::vector<int64_t> offsets;
  const WeightView view = sweep.view(0, 0, offsets);
  const std::vector<int64_t> coarse_offsets = multiples(channels, stride);
  const auto run = [&](int64_t task, A* sums, void* space, Prefetches& prefetches) {
    A *staged = static_cast<A*>(space), *coarse = staged + sweep.staged_size();
    const Corner at = sweep.corner(task);
    Tile tile;
    sweep.list(at, 0, tile);
    std::vector<int64_t> in_place;
    const A* fine = of_input ? sweep.stage_transformed(at, *of_input, staged)
                             : sweep.stage(at, staged, in_place);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      for (int64_t c = 0; c < channels; ++c) {
        read_channel<false>(tile, sweep.target.template at<T>(at.image, c), coarse + c * stride);
      }
    });
    prefetches.clear();
    if (products) sweep.prefetch(output.addends, task, prefetches);
    sweep.prefetch_source(task + 1, prefetches);
    sweep.prefetch(sweep.target, task + 1, prefetches);
    correlate<A>(
        coarse, channels, stride, tile.count,
        {fine, tile.positions, (in_place.empty() ? offsets : in_place).data(), 0, view.depth()},
        sums, prefetches);
    if (!products) return;
    products->write(at, transposed ? fine : coarse, transposed ? in_place : coarse_offsets,
                    coarse + channels * stride, prefetches);
  };
  const int64_t values =
      sweep.staged_size() + channels * stride + (products ? products->results_size() : 0);
  SlicedSums<A> slices(device, sweep.tiles(), sweep.pixels(),
                       correlation_size<A>(channels, view.depth()));
  unpack_correlation(slices.run(device, sweep.work(), values * sizeof(A), run), view, grad_weight);
}

}  // namespace
}  // namespace cpu::narrow

void narrow_conv_forward(const NarrowConv& problem, bool transposed, Parameter weight,
                         const Maps& addends, const Epilogue& transform, Device& device) {
  using namespace cpu::narrow;
  const Maps& target = transposed ? problem.fine : problem.coarse;
  touch_maps(problem, target, device);
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    forward(problem, transposed, weight, Output<A>(problem, target, addends, transform), device);
  });
}

void narrow_conv_backward(const NarrowConv& problem, bool transposed,
                          const NarrowConvBackward& data, Device& device) {
  cpu::narrow::touch_maps(problem, data.grad_input, device);
  cpu::with_accumulator(problem.dtype, [&]<class A>(A) {
    cpu::narrow::backward<A>(problem, transposed, data, device);
  });
}

}  // namespace mbaops
