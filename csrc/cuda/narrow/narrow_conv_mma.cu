// The narrow convolution on tensor cores, from NCHW maps to NCHW maps:
//   out = epilogue(convolution + addends)
// The gradient of the input is the same kernel with the weight transposed. That launch also adds up
// the tables of the weight's gradient, so the backward pass takes two launches.
#include "cuda/common/reduce.h"
#include "cuda/narrow/convolve.h"

namespace mbaops::cuda {
namespace {

struct Job {
  NarrowProducts products;
  Parts addends;
  Epilogue epilogue;
  bool has_epilogue;
  WeightTables weight_tables;
  int table_blocks;  // these come first, and each adds up 32 entries
};

__device__ __forceinline__ void add_up(const WeightTables& p) {
  const int entry = blockIdx.x * kWarpSize + threadIdx.x % kWarpSize;
  float sum = 0;
#pragma unroll 8
  for (int64_t table = threadIdx.x / kWarpSize; table < p.tables; table += kNarrowWarps) {
    sum += load(p.data + table * p.entries + entry, entry < p.entries);
  }
  sum = block_sum<kWarpSize>(sum, shared_memory<float>());
  store(p.total + entry, sum, threadIdx.x < kWarpSize && entry < p.entries);
}

template <class T, class W>
__global__ void __launch_bounds__(kNarrowThreads, kResident<W>)
    narrow_conv_kernel(const __grid_constant__ Job job) {
  const int block = static_cast<int>(blockIdx.x) - job.table_blocks;
  if (block < 0) return add_up(job.weight_tables);
  const NarrowProducts& p = job.products;
  const int g = threadIdx.x % kWarpSize / 4;

  auto* coefficients = shared_memory<Coefficients<float>>();
  if (job.has_epilogue && threadIdx.x < kTiles<W> * kTileChannels<W>) {
    const auto out = p.output.from(block % p.groups * kTiles<W> * kTileChannels<W> + threadIdx.x);
    store_shared(coefficients + threadIdx.x, read<T>(job.epilogue, out.count > 0 ? out.index : 0));
  }

  const auto begin = [&](int first, int, const Place(&places)[2], TileSums& sums) {
    if (!std::is_same_v<W, Pointwise> || !job.addends.count) return;
    visit_flag(job.addends.packed, [&](auto packed) {
      Line<T, Pointwise> lines[2][4];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto added = job.addends.from(first, places[h].image);
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          lines[h][r].template fetch<packed()>(job.addends, added, 4 * g + r, places[h], 0);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i % 4][i / 4] = upcast(bit_cast<Pack<T, kRun>>(lines[i / 4][i % 4].body[0]));
      }
    });
  };

  const auto finish = [&](int first, int tile, const Place(&places)[2], TileSums& sums) {
    if (job.has_epilogue) {
      Pack<float, 8 * kRun> values, slopes;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const Coefficients<float> c =
            load_shared(coefficients + tile * kTileChannels<W> + (W::shuffled ? g : 4 * g + r));
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) {
          values[2 * kRun * r + i] = c.normalise(sums[r][i / kRun][i % kRun]);
          slopes[2 * kRun * r + i] = c.slope;
        }
      }
      values = activate(values, job.epilogue.activation, slopes);
#pragma unroll
      for (int i = 0; i < 8 * kRun; ++i) sums[i / (2 * kRun)][i / kRun % 2][i % kRun] = values[i];
    }
    const Parts::Channels outs[2] = {p.output.from(first, places[0].image),
                                     p.output.from(first, places[1].image)};
    visit_flag(p.output.packed, [&](auto packed) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto write = [&](int channel, int row, int col, const auto& values) {
          const int left = within(row, p.output.height) ? p.output.width - col : 0;
          store_run(p.output.address<T>(outs[h], channel, row, col),
                    channel < outs[h].count ? left : 0, packed(), downcast<T>(values));
        };
        if constexpr (W::shuffled) {
          // The lane's four rows are the 2x2 pixels of channel g.
          constexpr int N = kPackSize<T>;
#pragma unroll
          for (int i = 0; i < 4 * kRun; i += N) {
            const int down = i / (2 * kRun), across = i % (2 * kRun);
            write(g, 2 * places[h].row + down, 2 * places[h].col + across,
                  generate<N>([&](int j) { return sums[2 * down + j % 2][h][(across + j) / 2]; }));
          }
        } else {
#pragma unroll
          for (int r = 0; r < 4; ++r) write(4 * g + r, places[h].row, places[h].col, sums[r][h]);
        }
      }
    });
  };
  convolve<T, W>(p, block, begin, finish);
}

// Without `with_products` this only adds up the tables.
void run(const NarrowConv& p, const ConcatenatedMaps& addends, const Epilogue& epilogue,
         const WeightTables& tables, bool with_products, Device& device) {
  if (!addends.data.empty() && !p.is_pointwise()) {
    throw std::invalid_argument("mbaops: on CUDA only a 1x1 convolution takes addends");
  }
  const bool has_epilogue = epilogue.mean.data || epilogue.weight.data || epilogue.bias.data ||
                            epilogue.activation != Activation::none;
  const auto start = [&]<class W>(W window) {
    visit_dtype<float>(p.dtype, [&]<class T>(T type) {
      const Job job{NarrowProducts(p, type, window),
                    addends.data.empty() ? Parts() : Parts(addends, p.dtype, 32, true),
                    epilogue,
                    has_epilogue,
                    tables,
                    static_cast<int>(ceil_div(tables.entries, kWarpSize))};
      launch(narrow_conv_kernel<T, W>,
             {job.table_blocks + (with_products ? job.products.blocks() : 0), kNarrowThreads,
              job.products.shared_bytes},
             device.stream(), job);
    });
  };
  visit_window(p, [&]<class W>(W window) {
    if constexpr (W::stride == 2) {
      if (p.transposed) return start(Window<W::size - 1, 1, 0, true>{});
    }
    start(window);
  });
}

}  // namespace
}  // namespace mbaops::cuda

void mbaops::narrow_conv_mma_forward(const NarrowConv& p, const NarrowConvForward& data,
                                     Device& device) {
  cuda::run(p, data.addends, data.epilogue, {}, true, device);
}

void mbaops::narrow_conv_mma_backward(const NarrowConv& p, const NarrowConvBackward& data,
                                      Device& device) {
  using namespace cuda;
  WeightTables tables{};
  if (data.grad_weight) {
    tables = narrow_weight_tables(p, static_cast<float*>(data.grad_weight), device);
  }
  NarrowConv reversed = p.reversed();
  const bool want_input = !data.grad_input.data.empty();
  if (want_input) reversed.output = data.grad_input;
  run(reversed, data.addends, {}, tables, want_input, device);
}
