// A whole ESP block in inference, in two launches. The first is the block's reducing convolution,
// which writes the pyramid's operands (esp_pyramid.h) in place of an NCHW map. Further blocks of
// that launch lay out the pyramid's weights meanwhile. The second launch is the pyramid.
#include "cuda/esp_pyramid/esp_pyramid.h"
#include "cuda/narrow/convolve.h"

namespace mbaops::cuda {
namespace {

template <class T, class W>
__global__ void __launch_bounds__(kNarrowThreads, kResident<W>)
    esp_reduce_kernel(const __grid_constant__ NarrowProducts p,
                      const __grid_constant__ Preparation job) {
  const int spare = static_cast<int>(blockIdx.x) - p.blocks();
  if (spare >= 0) return lay_out_weights<T, true>(job, spare * kNarrowThreads + threadIdx.x);
  const auto finish = [&](int first, int, const Place(&places)[2], TileSums& sums) {
    const int channel = first + threadIdx.x % kWarpSize / 4 * 4;
    const int64_t tile = job.plan.tile, in_tile = channel & (tile - 1);
    T* operands = static_cast<T*>(job.reduced) + (channel - in_tile) * job.plan.pixels + in_tile;
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const Place& place = places[i / kRun];
      const int col = place.col + i % kRun;
      const int64_t pixel =
          int64_t{place.image} * job.plan.plane + place.row * p.output.width + col;
      const auto values = generate<4>([&](int r) { return sums[r][i / kRun][i % kRun]; });
      store(as_pack<4>(operands + pixel * tile), to_operands<T, true>(values),
            channel < job.plan.reduced_depth && place.row >= 0 && col < p.output.width);
    }
  };
  convolve<T, W>(p, blockIdx.x, [](int, int, const Place(&)[2], TileSums&) {}, finish);
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::esp_block(const NarrowConv& reduce, const EspPyramid& pyramid,
                       const EspPyramidForward& data, Device& device) {
  using namespace cuda;
  const Preparation job(pyramid, &data.epilogue, device);
  if (!job.plan.tensor) throw std::invalid_argument("mbaops: esp_block needs tensor cores");
  const auto start = [&]<class W>(W window) {
    visit_dtype<float>(reduce.dtype, [&]<class T>(T type) {
      const NarrowProducts products(reduce, type, window);
      launch(esp_reduce_kernel<T, W>,
             {products.blocks() + job.weight_count / kNarrowThreads, kNarrowThreads,
              products.shared_bytes},
             device.stream(), products, job);
    });
  };
  reduce.kernel == 1 ? start(Pointwise{}) : start(Window<3, 2, 1>{});
  pyramid_products(job, data.residual, data.out, device);
}
