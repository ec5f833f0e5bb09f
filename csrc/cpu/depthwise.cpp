// Picks the depthwise kernel. Each vectorises along its layout's innermost dimension; where that is
// too short to fill a vector, the forward pass turns cache-sized pieces over and runs the other.
#include "cpu/depthwise.h"

#include <list>

#include "cpu/parallel.h"
#include "cpu/transpose.h"

namespace mbaops {
namespace cpu {
namespace {

// With one channel, or maps of one pixel, the two layouts are the same memory.
bool is_planar(const Depthwise& p) {
  if (p.channels == 1) return true;
  return p.layout == Layout::planar && p.rows.in * p.cols.in * p.rows.out * p.cols.out > 1;
}

bool other_layout_wins(const Depthwise& p) {
  constexpr int L = kLanes<float>;
  if (p.dtype == DType::f64 || p.rows.in * p.cols.in < L) return false;
  if (!is_planar(p)) return 4 * p.channels <= L && p.rows.kernel * p.cols.kernel >= 9;
  return p.channels >= L && (p.cols.out < L || p.cols.stride > 2);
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

// A task owns some channels of some images, or a band of one image's rows.
template <class T>
void forward_turned(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  constexpr int64_t kPieceElements = 1 << 15;
  const bool planar = is_planar(p);
  const int64_t taps = p.rows.kernel * p.cols.kernel, halo = (p.rows.kernel - 1) * p.rows.dilation;
  const int64_t width = std::min<int64_t>(p.channels, 64);
  const int64_t fitting =
      kPieceElements / (width * std::max(p.cols.in * p.rows.stride, p.cols.out));
  const int64_t height = std::min(p.rows.out, std::max(fitting, 4 * halo / p.rows.stride + 1));
  const int64_t images = std::clamp<int64_t>(fitting / p.rows.out, 1, p.batch);
  const int64_t bands = ceil_div(p.rows.out, height), groups = ceil_div(p.channels, width);
  const int64_t in_rows = std::min(p.rows.in, (height - 1) * p.rows.stride + halo + 1);
  const auto weight = widened<float>(p.dtype, data.weight, p.channels * taps);
  const auto bias = widened<float>(p.dtype, data.bias, p.channels);

  auto run = [&](int64_t task, float* in, float* out) {
    const int64_t c = task % groups * width, y = task / groups % bands * height;
    const int64_t n = task / groups / bands * images;
    Depthwise piece = p;
    piece.dtype = DType::f32;
    piece.batch = std::min(images, p.batch - n);
    piece.channels = std::min(width, p.channels - c);
    const int64_t top = std::clamp<int64_t>(p.rows.source(y, 0), 0, p.rows.in - in_rows);
    piece.rows.in = in_rows;
    piece.rows.out = std::min(height, p.rows.out - y);
    piece.rows.padding = top - p.rows.source(y, 0);

    // Calls f(offset in the tensor, its step, offset in the piece, pixels) for each image.
    auto each_image = [&](int64_t rows, int64_t columns, int64_t first, int64_t count, auto f) {
      for (int64_t i = 0, area = rows * columns; i < piece.batch; ++i) {
        const int64_t within = planar ? c * area + first * columns : first * columns * p.channels;
        f((n + i) * p.channels * area + within, planar ? area : p.channels,
          i * count * columns * piece.channels, count * columns);
      }
    };
    const int64_t k = piece.channels;
    each_image(p.rows.in, p.cols.in, top, in_rows,
               [&](int64_t at, int64_t step, int64_t to, int64_t pixels) {
                 const int64_t rows = planar ? k : pixels, columns = planar ? pixels : k;
                 transpose_matrix(static_cast<const T*>(data.x) + at, step, rows, columns, in + to,
                                  rows);
               });
    OneThread thread;
    (planar ? depthwise_interleaved_forward : depthwise_planar_forward)(
        piece, {in, &weight[c * taps], &bias[c], out, data.activation}, thread);
    each_image(p.rows.out, p.cols.out, y, piece.rows.out,
               [&](int64_t at, int64_t step, int64_t from, int64_t pixels) {
                 const int64_t rows = planar ? pixels : k, columns = planar ? k : pixels;
                 transpose_matrix(out + from, columns, rows, columns,
                                  static_cast<T*>(data.out) + at, step);
               });
  };
  parallel(
      device, ceil_div(p.batch, images) * bands * groups,
      p.batch * p.channels * p.rows.out * p.cols.out * taps / 2,
      [&](Arena& arena) {
        return std::pair{arena.take<float>(images * width * in_rows * p.cols.in),
                         arena.take<float>(images * width * height * p.cols.out)};
      },
      [&](int64_t begin, int64_t end, auto& buffers) {
        for (int64_t task = begin; task < end; ++task) run(task, buffers.first, buffers.second);
      });
}

}  // namespace
}  // namespace cpu

void depthwise_forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  if (cpu::other_layout_wins(p)) {
    cpu::with_storage<float>(p.dtype, [&]<class T>(T) { cpu::forward_turned<T>(p, data, device); });
  } else {
    cpu::is_planar(p) ? cpu::depthwise_planar_forward(p, data, device)
                      : cpu::depthwise_interleaved_forward(p, data, device);
  }
}

void depthwise_backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  cpu::is_planar(p) ? cpu::depthwise_planar_backward(p, data, device)
                    : cpu::depthwise_interleaved_backward(p, data, device);
}

}  // namespace mbaops
