// Staging for the NCHW depthwise kernel. A band of a plane's rows is copied into a buffer that
// stays in the cache. The copy is upcast, has zero margins, and keeps the columns of each phase of
// the stride together. Every tap of every geometry is then a plain vector load at a fixed offset.
#pragma once

#include "cpu/depthwise/depthwise.h"

namespace mbaops::cpu {

struct Band {
  int64_t first_source, sources;  // the input rows to stage
  int64_t end_row;                // of the output
  int64_t first_run, end_run;
};

// The bands of a plane. The buffer's first row is all zeros. Neighbouring rows share the margin
// between them.
template <class A>
struct Bands {
  static constexpr int L = kLanes<A>;

  // Larger windows need more accumulators to hide the latency of their FMAs. A 3x3 stays at four
  // rows, because the hardware prefetches more output rows than that poorly.
  static constexpr int run_length(int window) { return window > 3 ? 7 : 4; }

  // Calls f(the sliding window's size) with a std::integral_constant.
  template <class F>
  MBAOPS_INLINE void with_window(const F& f) const {
    if constexpr (std::is_same_v<A, float>) {
      if (runs.window == 3) return f(std::integral_constant<int, 3>{});
      if (runs.window == 5) return f(std::integral_constant<int, 5>{});
      if (runs.window == 7) return f(std::integral_constant<int, 7>{});
    }
    f(std::integral_constant<int, 0>{});
  }

  Bands(const CorrelationAxis& rows, const CorrelationAxis& cols, DType dtype)
      : cols(cols), dtype(dtype), runs(rows, sliding_window(rows, cols, dtype), 0) {
    runs.length = run_length(runs.window);
    lay_out_row();
    // A band fills half of the L1 cache. It is at least four halos high, because neighbouring bands
    // both stage their halo.
    const int64_t halo = (rows.kernel - 1) * rows.dilation / rows.stride;
    const int64_t fitting =
        cache_sizes().l1 / 2 / (pitch * sizeof(A)) * rows.in_dilation / rows.stride;
    const int64_t wanted = std::max({fitting, 4 * std::min(halo, rows.out), int64_t{1}});
    const int64_t height = round_up(ceil_div(rows.out, std::max<int64_t>(rows.out / wanted, 1)),
                                    runs.step * runs.length);
    for (int64_t y = 0; y < rows.out; y += height)
      add_band(rows, y, std::min(y + height, rows.out));
  }

  int64_t buffer_size() const { return margin + (most_sources + 1) * pitch + L; }

  // Copies a band of `plane` into a buffer that started as zeros.
  void stage(const Band& band, const void* plane, A* buffer) const {
    with_storage<A>(dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(plane) + band.first_source * cols.in;
      A* to = buffer + margin + pitch;
      const int64_t n = cols.in, step = pitch, second = phase_pitch;
      auto each_row = [&](const auto& copy) {
        for (int64_t y = 0; y < band.sources; ++y, from += n, to += step) copy();
      };
      if (cols.stride == 1 && cols.in_dilation == 1) {
        each_row([&] {
          int64_t x = 0;
          for (; x + L <= n; x += L) store(to + x, load(from + x));
          if (x < n) store(to + x, load(from + x, n - x));
        });
      } else if (cols.stride == 2 && n > 1) {
        each_row([&] {
          for (int64_t x = 0; x < n; x += 2 * L) {
            const Vec<A> a = load(from + x, n - x);
            const Vec<A> b = n - x > L ? load(from + x + L, n - x - L) : Vec<A>{};
            store(to + x / 2, unzip<0>(a, b));
            store(to + x / 2 + second, unzip<1>(a, b));
          }
        });
      } else if (cols.in_dilation == 2) {
        each_row([&] {
          for (int64_t x = 0; x < n; x += L) {
            const Vec<A> a = load(from + x, n - x);
            store(to + 2 * x, zip<0>(a, Vec<A>{}));
            if (n - x > L / 2) store(to + 2 * x + L, zip<1>(a, Vec<A>{}));
          }
        });
      } else {
        each_row([&] {
          for (int64_t phase = 0; phase < std::min(cols.stride, n); ++phase) {
            A* place = to + phase * second;
            for (int64_t x = phase; x < n; x += cols.stride, place += cols.in_dilation) {
              *place = load_scalar(from + x);
            }
          }
        });
      }
    });
  }

  CorrelationAxis cols;
  DType dtype;
  Runs runs;  // over rows; the table holds offsets in the buffer
  std::vector<Band> list;
  std::vector<int64_t> shifts;  // of each column tap, within a staged row
  int64_t margin = 0, phase_pitch = 0, pitch = 0, most_sources = 0;

 private:
  // Tap j of output x reads position x + shift of one phase. A tap that meets no sample is moved to
  // the nearest zeros, so the margins never exceed the output's width, whatever the dilation.
  void lay_out_row() {
    const int64_t width = (cols.in - 1) * cols.in_dilation + 1,
                  phases = std::min(cols.stride, width);
    const int64_t length = ceil_div(width, cols.stride), span = round_up(cols.out, L);
    std::vector<int64_t> phase_of;
    int64_t gap = 0;
    for (int64_t j = 0; j < cols.kernel; ++j) {
      const int64_t shift = floor_div(cols.source(0, j), cols.stride);
      const int64_t phase = cols.source(0, j) - shift * cols.stride;
      shifts.push_back(phase < phases ? std::clamp(shift, -span, length) : length);
      phase_of.push_back(phase < phases ? phase : 0);
      gap = std::max({gap, -shifts[j], shifts[j] + span - length});
    }
    margin = round_up(gap, L);
    phase_pitch = round_up(length + gap, L);
    pitch = phases * phase_pitch;
    for (int64_t j = 0; j < cols.kernel; ++j) shifts[j] += phase_of[j] * phase_pitch;
  }

  void add_band(const CorrelationAxis& rows, int64_t begin, int64_t end) {
    const int64_t first = rows.sources(begin, end).first;
    Band band{first, rows.sources(begin, end).second, end, std::ssize(runs.list), 0};
    runs.add(begin, end, [&](int64_t y) { return margin + (y < 0 ? 0 : (y - first + 1) * pitch); });
    band.end_run = std::ssize(runs.list);
    most_sources = std::max(most_sources, band.sources);
    list.push_back(band);
  }
};

}  // namespace mbaops::cpu
