// The convolution of core/narrow_conv.h, its transpose and its weight gradient.
//
// A task owns a tile of the output. It stages the input under the tile in its L2 cache:
// concatenated, upcast, zero-padded, and with even and odd columns apart for stride 2. It runs the
// products of microkernel.h on that, and writes each output once, through the epilogue. The
// transpose at stride 2 is four convolutions at stride 1, one for each phase of the output. Where
// both gradients have the same tiles, one task computes both.
// The FMA rate limits deep products, and the caches' bandwidth shallow ones.
#include "cpu/narrow_conv/narrow_conv.h"

#include <optional>

#include "cpu/common/streaming.h"

namespace mbaops::cpu::narrow {
namespace {

// Writes epilogue(results + addends) to a group of a tile's vectors. A row of `results` holds the
// group's vectors for each of the `Phases` column phases, which alternate in the output.
template <class T, int Phases>
struct GroupWriter final : RowSink {
  using A = Acc<T>;
  static constexpr int L = kLanes<T>, kVectors = kGroup * Phases;

  GroupWriter(const Destination<A>& output, bool streamed, int64_t image, const A* results)
      : output(output), streamed(streamed), image(image), results(results) {}

  void move_to(const PixelTile& tile, int first) {
    whole = true;
    for (int i = 0; i < kVectors; ++i) {
      const int v = first + i / Phases, skipped = i % Phases * L;
      lanes[i] = v < tile.count ? std::clamp(tile.lanes[v] - skipped, 0, L) : 0;
      pixels[i] = lanes[i] ? tile.pixels[v] + skipped : 0;
      whole &= lanes[i] == L;
    }
  }

  void prefetch(int64_t first, int count) const override {
    // With addends, their loads already keep the memory system busy.
    if (streamed || output.addends.channels()) return;
    for (int64_t c = first; c < first + count; ++c) {
      const T* plane = output.maps.template at<T>(image, c);
      MBAOPS_UNROLL
      for (int i = 0; i < kVectors; ++i) prefetch_for_store(plane + pixels[i]);
    }
  }

  void write(int64_t first, int count) const override {
    if (!whole) return write_rows<false, false>(first, first + count);
    plain ? write_rows<true, true>(first, first + count)
          : write_rows<true, false>(first, first + count);
  }

  // `Whole` promises that all vectors exist and are full, and `Plain` that there are neither
  // addends nor an epilogue.
  template <bool Whole, bool Plain>
  MBAOPS_INLINE void write_rows(int64_t first, int64_t end) const {
    const bool streams = Whole && kStreams<T, kGroup> && streamed;
    const EpilogueView<A> epilogue = Plain ? EpilogueView<A>{} : EpilogueView<A>(output.epilogue);
    int64_t at[kVectors];
    std::copy_n(pixels, kVectors, at);
    for (int64_t c = first; c < end; ++c) {
      const VectorEpilogue<A> own = epilogue.broadcast(c);
      const A* row = results + c * kVectors * L;
      const T* addend = Plain ? nullptr : output.template addend<T>(image, c);
      T* plane = output.maps.template at<T>(image, c);
      Vec<A> values[kVectors];
      MBAOPS_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Vec<A> a = load(row + i / Phases * L),
                     b = load(row + (kVectors - kGroup + i / Phases) * L);
        Vec<A> sum = Phases == 1 ? a : i % 2 ? zip<1>(a, b) : zip<0>(a, b);
        if (addend) sum += load(addend + at[i], Whole ? L : lanes[i]);
        values[i] = Plain ? sum : own.normalise(sum);
      }
      activate_all(own.activation, values, own.slope);
      MBAOPS_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        streams ? stream(plane + at[i], values[i])
                : store(plane + at[i], values[i], Whole ? L : lanes[i]);
      }
    }
  }

  const Destination<A>& output;
  const bool streamed;
  const int64_t image;
  const A* const results;
  const bool plain = output.epilogue.is_identity() && !output.addends.channels();
  int64_t pixels[kVectors];
  int lanes[kVectors];
  bool whole;
};

// Computes and writes the output of a convolution, one tile at a time.
template <class A>
class TileWriter {
 public:
  TileWriter(const NarrowConv& p, const NarrowConvForward& data, int threads)
      : tiling(p, threads),
        output(p, data),
        dtype_(p.dtype),
        offsets_(tiling.phases * tiling.phases) {
    const int64_t channels = tiling.output.channels(), phases = tiling.phases;
    const Weights<A> weights(p.weight, channels * tiling.input.channels() * p.kernel * p.kernel);
    for (int64_t i = 0; i < phases * phases; ++i) {
      filters_.emplace_back(weights.data(), tiling.view(i / phases, i % phases, offsets_[i]));
    }
    const ChannelPlanes& target = output.maps;
    // Addends come with a weight gradient, which reads a third map of this size.
    const int64_t traffic = p.batch * channels * target.height * target.width *
                            target.element_bytes * (output.addends.channels() ? 3 : 1);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      streamed_ = !output.addends.channels() || output.addends.first != target.first;
      for (int64_t c = 0; c < channels; ++c) {
        streamed_ &= should_stream<kGroup>(traffic, target.at<T>(0, c), target.width);
      }
    });
  }

  // Returns the size of the array of results that `write` needs.
  int64_t results_size() const { return tiling.output.channels() * tiling.phases * kPhase; }

  // `source` and `in_place` come from Tiling::stage.
  void write(const TilePlace& at, const A* source, const std::vector<int64_t>& in_place, A* results,
             PrefetchQueue& prefetches) const {
    const int64_t phases = tiling.phases;
    const auto by_groups = [&](auto writer) {
      PixelTile tile;
      for (int64_t row_phase = 0; row_phase < phases; ++row_phase) {
        tiling.list(at, row_phase, tile);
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
    with_storage<A>(dtype_, [&]<class T>(T) {
      phases == 1 ? by_groups(GroupWriter<T, 1>(output, streamed_, at.image, results))
                  : by_groups(GroupWriter<T, 2>(output, streamed_, at.image, results));
    });
    if (streamed_) end_streaming();
  }

  const Tiling<A> tiling;
  const Destination<A> output;

 private:
  static constexpr int64_t kPhase = kGroup * kLanes<A>;
  const DType dtype_;
  std::vector<std::vector<int64_t>> offsets_;
  std::vector<PackedWeights<A>> filters_;
  bool streamed_;
};

template <class A>
void forward(const NarrowConv& p, const NarrowConvForward& data, Device& device) {
  const TileWriter<A> writer(p, data, device.threads());
  const Tiling<A>& tiling = writer.tiling;
  const auto run = [&](int64_t task, A* staged, PrefetchQueue& prefetches) {
    const TilePlace at = tiling.place(task);
    std::vector<int64_t> in_place;
    const A* source = tiling.stage(at, staged, in_place);
    prefetches.clear();
    tiling.prefetch_input(task + 1, prefetches);
    tiling.prefetch(writer.output.addends, task, prefetches);
    writer.write(at, source, in_place, staged + tiling.staged_size(), prefetches);
  };
  for_tasks<A>(device, tiling.tiles(), tiling.work(), tiling.staged_size() + writer.results_size(),
               run);
}

template <class A>
void backward(const NarrowConv& p, const NarrowConvBackward& data, Device& device) {
  const NarrowConv of_input = input_gradient_of(p, data);
  std::optional<TileWriter<A>> writer;  // of the input's gradient, on the weight gradient's tiles
  if (!data.grad_input.data.empty()) {
    if (data.grad_weight && (p.transposed || p.is_pointwise())) {
      writer.emplace(of_input, NarrowConvForward{data.addends, {}}, device.threads());
    } else {
      forward<A>(of_input, {data.addends, {}}, device);
    }
  }
  if (!data.grad_weight) return;

  // A convolution and its transpose have the same weight gradient, with the two maps exchanged.
  const NarrowConv untransposed = p.transposed ? p.reversed() : p;
  const Tiling<A> tiling(untransposed, device.threads());
  const int64_t channels = tiling.output.channels(), stride = tiling.stride();
  const PreparedEpilogue<A> epilogue(data.input_epilogue, tiling.input.channels());
  std::vector<int64_t> offsets;
  const WeightView view = tiling.view(0, 0, offsets);
  const std::vector<int64_t> dense_offsets = multiples(channels, stride);
  const auto run = [&](int64_t task, A* sums, A* staged, PrefetchQueue& prefetches) {
    A* dense = staged + tiling.staged_size();
    const TilePlace at = tiling.place(task);
    PixelTile tile;
    tiling.list(at, 0, tile);
    std::vector<int64_t> in_place;
    const A* source = epilogue.is_identity() ? tiling.stage(at, staged, in_place)
                                             : tiling.stage_through(epilogue, at, staged);
    with_storage<A>(p.dtype, [&]<class T>(T) {
      for (int64_t c = 0; c < channels; ++c) {
        read_channel<false>(tile, tiling.output.template at<T>(at.image, c), dense + c * stride);
      }
    });
    prefetches.clear();
    if (writer) tiling.prefetch(writer->output.addends, task, prefetches);
    tiling.prefetch_input(task + 1, prefetches);
    tiling.prefetch(tiling.output, task + 1, prefetches);
    const int64_t* steps = (in_place.empty() ? offsets : in_place).data();
    correlate<A>(dense, channels, stride, tile.count,
                 {source, tile.positions, steps, 0, view.depth()}, sums, prefetches);
    if (!writer) return;
    writer->write(at, p.transposed ? source : dense, p.transposed ? in_place : dense_offsets,
                  dense + channels * stride, prefetches);
  };
  const int64_t values =
      tiling.staged_size() + channels * stride + (writer ? writer->results_size() : 0);
  const A* total =
      sum_over_tiles<A>(device, tiling.tiles(), tiling.pixels(),
                        correlation_size<A>(channels, view.depth()), tiling.work(), values, run);
  unpack_correlation(total, view, static_cast<A*>(data.grad_weight));
}

}  // namespace
}  // namespace mbaops::cpu::narrow

void mbaops::narrow_conv_forward(const NarrowConv& p, const NarrowConvForward& data,
                                 Device& device) {
  cpu::with_accumulator(p.dtype, [&]<class A>(A) { cpu::narrow::forward<A>(p, data, device); });
}

void mbaops::narrow_conv_backward(const NarrowConv& p, const NarrowConvBackward& data,
                                  Device& device) {
  cpu::with_accumulator(p.dtype, [&]<class A>(A) { cpu::narrow::backward<A>(p, data, device); });
}
