// Picks the depthwise kernel. Each layout has one that vectorises along its innermost dimension,
// and a way to turn cache-sized pieces over where the other dimension serves better.
#include "cpu/depthwise/depthwise.h"

#include <list>

#include "cpu/common/parallel.h"
#include "cpu/common/streaming.h"
#include "cpu/common/transpose.h"

namespace mbaops {
namespace cpu {
namespace {

// With one channel, or maps of one pixel, the two layouts are the same memory.
bool is_planar(const Depthwise& p) {
  if (p.channels == 1) return true;
  return p.layout == Layout::nchw && p.rows.in * p.cols.in * p.rows.out * p.cols.out > 1;
}

constexpr int L = kLanes<float>;

bool has_few_channels(const Depthwise& p) {
  return p.dtype != DType::f64 && 4 * p.channels <= L && p.rows.in * p.cols.in >= L &&
         p.rows.kernel * p.cols.kernel >= 9 * p.rows.stride * p.cols.stride;
}

// The flat kernel shares out whole planes, and counts within them in 32 bits. In the forward pass
// on wide rows, the planar one reads dilated samples with fewer loads.
bool flat_wins(const Depthwise& p, bool backward) {
  auto keeps_size = [](const ConvAxis& a) {
    return a.kernel == 3 && a.stride == 1 && a.padding == a.dilation;
  };
  if (!kHasFlat || p.dtype == DType::f64 || !keeps_size(p.rows) || !keeps_size(p.cols))
    return false;
  const int64_t area = p.rows.in * p.cols.in;
  if (p.batch * p.channels < 32 || area < 8 * L || area > 1 << 18) return false;
  return backward || p.dtype != DType::f32 || p.cols.dilation == 1 || p.cols.in < 4 * L;
}

// The planar kernel needs rows that fill its vectors, and is at its best on small windows that it
// has chains for. Otherwise the turned one wins, unless a dilation makes its bands too tall.
bool turning_wins(const Depthwise& p, bool backward) {
  if (p.dtype == DType::f64) return false;
  if (p.cols.out < std::min<int64_t>(p.channels, L)) return true;
  if (p.cols.stride > 2) return 4 * p.channels >= L;
  const int64_t taps = p.rows.kernel * p.cols.kernel, lanes = round_up(p.channels, L);
  if (taps > 9 && !chain_of({p.rows}, {p.cols}, p.dtype)) {
    return p.rows.dilation <= 6 &&
           (taps < 25 ? 4 * p.channels >= 3 * lanes : 2 * p.channels > lanes);
  }
  if (p.rows.dilation > 2 || 4 * p.channels < 3 * lanes) return false;
  if (p.dtype != DType::f32 && p.cols.out < 4 * L) return true;
  if (taps <= 9) return backward && p.cols.stride == 2;
  // From memory, the planar kernel's one stream is the faster.
  return p.rows.dilation == 1 && (backward || traffic_of(p, 1) <= last_level_budget() / 2);
}

// The rowwise kernel needs long rows. The tiles prefetch, and serve maps that are not in cache.
bool rowwise_wins(const Depthwise& p) {
  const int64_t taps = p.rows.kernel * p.cols.kernel;
  if (p.dtype == DType::f64 || taps > kRowwiseTaps) return false;
  const bool flat = p.cols.stride == 1, cached = traffic_of(p, 1) <= last_level_budget();
  if (pixels_collide(p)) return cached && p.cols.out >= 7 && (taps <= 4 || !flat);
  if (p.cols.out < (taps == 1 ? 8 : flat ? 48 : 24)) return false;
  if (flat && 2 * p.channels <= L) return true;
  return cached && (taps <= 4 || (!flat && p.channels >= L && p.channels < 256));
}

// Runs a kernel on the calling thread.
class OneThread final : public Device {
 public:
  void* scratch(int64_t bytes) override { return held_.emplace_back(ceil_div(bytes, 64)).data(); }
  void* stream() override { return nullptr; }
  int threads() override { return 1; }
  void run(int64_t count, Task task, void* state) override { task(0, count, state); }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::list<std::vector<Line>> held_;
};

// Runs the planar kernel on NHWC. A task owns some images, or a band of one image's rows.
template <class T>
void forward_as_planes(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  constexpr int64_t kPieceElements = 1 << 15;
  const int64_t taps = p.rows.kernel * p.cols.kernel, halo = (p.rows.kernel - 1) * p.rows.dilation;
  const int64_t channels = p.channels;
  const int64_t fitting =
      kPieceElements / (channels * std::max(p.cols.in * p.rows.stride, p.cols.out));
  const int64_t height = std::min(p.rows.out, std::max(fitting, 4 * halo / p.rows.stride + 1));
  const int64_t images = std::clamp<int64_t>(fitting / p.rows.out, 1, p.batch);
  const int64_t bands = ceil_div(p.rows.out, height);
  const int64_t in_rows = std::min(p.rows.in, (height - 1) * p.rows.stride + halo + 1);
  const auto weight = upcast<float>({data.weight, p.dtype}, channels * taps);
  const auto bias = upcast<float>({data.bias, p.dtype}, channels);

  auto run = [&](int64_t task, float* in, float* out) {
    const int64_t y = task % bands * height, n = task / bands * images;
    const int64_t top = std::clamp<int64_t>(p.rows.source(y, 0), 0, p.rows.in - in_rows);
    Depthwise piece = p;
    piece.dtype = DType::f32;
    piece.batch = std::min(images, p.batch - n);
    piece.rows.in = in_rows;
    piece.rows.out = std::min(height, p.rows.out - y);
    piece.rows.padding = top - p.rows.source(y, 0);

    for (int64_t i = 0, pixels = in_rows * p.cols.in; i < piece.batch; ++i) {
      const int64_t first = ((n + i) * p.rows.in + top) * p.cols.in * channels;
      transpose_matrix(static_cast<const T*>(data.x) + first, channels, pixels, channels,
                       in + i * channels * pixels, pixels);
    }
    OneThread thread;
    depthwise_nchw_forward(piece, {in, weight.data(), bias.data(), out, data.activation}, thread);
    for (int64_t i = 0, pixels = piece.rows.out * p.cols.out; i < piece.batch; ++i) {
      const int64_t first = ((n + i) * p.rows.out + y) * p.cols.out * channels;
      transpose_matrix(out + i * channels * pixels, pixels, channels, pixels,
                       static_cast<T*>(data.out) + first, channels);
    }
  };
  parallel(
      device, ceil_div(p.batch, images) * bands,
      p.batch * channels * p.rows.out * p.cols.out * taps / 2,
      [&](Arena& arena) {
        return std::pair{arena.take<float>(images * channels * in_rows * p.cols.in),
                         arena.take<float>(images * channels * height * p.cols.out)};
      },
      [&](int64_t begin, int64_t end, auto& buffers) {
        for (int64_t task = begin; task < end; ++task) run(task, buffers.first, buffers.second);
      });
}

}  // namespace
}  // namespace cpu

void depthwise_forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  using namespace cpu;
  if (is_planar(p) && flat_wins(p, false)) {
    depthwise_masked_forward(p, data, device);
  } else if (is_planar(p)) {
    (turning_wins(p, false) ? depthwise_transposed_forward : depthwise_nchw_forward)(p, data,
                                                                                     device);
  } else if (rowwise_wins(p)) {
    depthwise_rowwise_forward(p, data, device);
  } else if (has_few_channels(p)) {
    with_storage<float>(p.dtype, [&]<class T>(T) { forward_as_planes<T>(p, data, device); });
  } else {
    depthwise_nhwc_forward(p, data, device);
  }
}

void depthwise_backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  using namespace cpu;
  if (!is_planar(p)) return depthwise_nhwc_backward(p, data, device);
  if (flat_wins(p, true)) return depthwise_masked_backward(p, data, device);
  const bool fits = std::max(p.rows.in * p.cols.in, p.rows.out * p.cols.out) <= kTurnedPixels;
  (fits && turning_wins(p, true) ? depthwise_transposed_backward : depthwise_nchw_backward)(p, data,
                                                                                            device);
}

}  // namespace mbaops
