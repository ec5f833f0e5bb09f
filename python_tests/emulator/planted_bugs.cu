// A small kernel that uses everything the emulator checks, with one bug switched on at a time.
// Correct, it reverses each tile of 256 floats, and writes each tile's sum.
#include <string>

#include "cuda/common/ptx.h"
#include "cuda/common/reduce.h"

namespace mbaops::cuda {
namespace {

constexpr int kThreads = 64, kTile = 4 * kThreads;

std::string planted;
bool has(const char* bug) { return planted == bug; }

__global__ void reverse_tiles_kernel(const float* in, float* out, float* sums) {
  float *tile = shared_memory<float>(), *warp_sums = tile + kTile;
  const int first = 4 * threadIdx.x, start = blockIdx.x * kTile;
  const int source = start + first + has("misaligned pack") + 4 * has("read past the end") +
                     20000 * has("read far away");
  if (!has("unwritten shared memory") || threadIdx.x != 7) copy_async(tile + first, in + source);
  if (!has("missing commit")) commit_copies();
  has("early wait") ? wait_copies<1>() : wait_copies();
  if (has("early return") && threadIdx.x == 40) return;
  if (has("divergent barrier") && threadIdx.x < kWarpSize) __syncthreads();
  if (!has("missing barrier")) __syncthreads();

  const int mirror = kTile - 4 - first + (has("shared overrun") ? 8 : 0);
  const auto values = load_shared(as_pack<4>(tile + mirror));
  const Pack<float, 4> reversed{{values[3], values[2], values[1], values[0]}};
  store(as_pack<4>(out + start + first - 4 * has("write before the start")), reversed);
  commit_copies();
  wait_copies();

  float sum = values[0] + values[1] + values[2] + values[3];
  if (has("divergent shuffle") && threadIdx.x % 2) sum = __shfl_down_sync(kWholeWarp, sum, 1);
  sum = warp_sum(sum);
  store_shared(warp_sums + threadIdx.x / kWarpSize, sum, threadIdx.x % kWarpSize == 0);
  // Without this barrier, the last warp finds the first one's sum unless it runs first.
  if (!has("barrier that one order hides")) __syncthreads();
  if (threadIdx.x == kThreads - 1) {
    sum = load_shared(warp_sums) + load_shared(warp_sums + 1);
    store(sums + (has("race between blocks") ? 0 : blockIdx.x), sum);
  }

  // These two escape the emulator's own checks, and are left to the sanitizers.
  if (has("32-bit overflow")) store_shared(tile, float(int(blockIdx.x + 2) * (1 << 30)));
  if (has("unwrapped overrun")) sum += *const_cast<volatile float*>(in + start + first + 4);
}

// Loads one float for each lane, `stride` apart, from global memory and then from shared memory.
__global__ void strided_kernel(const float* in, int stride) {
  float* slot = shared_memory<float>() + threadIdx.x * stride;
  store_shared(slot, load(in + threadIdx.x * stride));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns the emulator's complaint, or an empty string.
const char* emulator_run_planted_bug(const char* bug, const float* in, float* out, float* sums,
                                     int tiles) {
  static std::string complaint;
  complaint.clear();
  planted = bug;
  emulator::forget_buffers();
  emulator::declare_buffer(in, tiles * kTile * sizeof(float));
  emulator::declare_buffer(out, tiles * kTile * sizeof(float));
  emulator::declare_buffer(sums, tiles * sizeof(float));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(tiles, has("tall grid") ? 65536 : 1);
  config.blockDim = dim3(has("too many threads") ? 1056 : kThreads);
  config.dynamicSmemBytes = has("no opt-in") ? 49 << 10 : (kTile + 2) * sizeof(float);
  try {
    if (has("too much shared memory")) {
      launch(reverse_tiles_kernel, {tiles, kThreads, 65 << 10}, nullptr, in, out, sums);
    } else {
      check(cudaLaunchKernelEx(&config, reverse_tiles_kernel, in, out, sums));
    }
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  return complaint.c_str();
}

void emulator_run_strided(const float* in, int stride) {
  const int bytes = kWarpSize * stride * sizeof(float);
  emulator::forget_buffers();
  emulator::declare_buffer(in, bytes);
  launch(strided_kernel, {1, kWarpSize, bytes}, nullptr, in, stride);
}
}
#pragma GCC visibility pop

}  // namespace mbaops::cuda
