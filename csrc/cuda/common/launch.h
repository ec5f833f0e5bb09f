// Launching a kernel, and the facts about the GPU that launchers size their tiles by.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace mbaops::cuda {

constexpr int kWarpSize = 32;
constexpr int kDefaultSharedBytes = 48 << 10;  // what a block gets without opting in

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("mbaops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Install mbaops again on this machine, or name this GPU in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

// The current device. Each call reads a table in the runtime and does not reach the GPU.
namespace gpu {

inline int attribute(cudaDeviceAttr name) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

inline int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }
inline int max_shared_bytes() { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }
inline int architecture() {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
         attribute(cudaDevAttrComputeCapabilityMinor);
}

}  // namespace gpu

// Grids are one-dimensional, because y and z stop at 65,535.
struct Grid {
  int64_t blocks;
  dim3 threads;
  int64_t shared_bytes = 0;
};

// Queues the kernel on `stream`; an empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, void* stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::length_error("mbaops: too many blocks for one launch");
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the device's limit, so that host threads with different tiles do not undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               gpu::max_shared_bytes()));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The index of this thread in the whole grid.
__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace mbaops::cuda
