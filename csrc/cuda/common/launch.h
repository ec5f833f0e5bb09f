// Launching a kernel, and the facts about the GPU that launchers size their tiles by.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/types.h"

namespace mbaops::cuda {

constexpr int kWarpSize = 32;
constexpr int kDefaultSharedBytes = 48 << 10;  // what a block gets without opting in

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("mbaops: CUDA error: ") + cudaGetErrorString(status));
}

// These describe the current device. Each call reads a table in the runtime, and is cheap.
namespace gpu {

inline int attribute(cudaDeviceAttr name) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

inline int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }
inline int max_shared_bytes() { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }
// Two blocks of this size share a multiprocessor, and leave some of its memory to the L1 cache.
inline int shared_bytes_for_two_blocks() {
  return std::max(max_shared_bytes() * 7 / 16, kDefaultSharedBytes);
}
// The architecture of the code that it runs, such as 80 for sm_80. The card's own may be later.
int architecture();

}  // namespace gpu

// Grids are one-dimensional, because y and z stop at 65,535.
struct Grid {
  // Returns the grid that has one thread for each of `count` items.
  static Grid covering(int64_t count, int threads) { return {ceil_div(count, threads), threads}; }

  int64_t blocks;
  dim3 threads;
  int64_t shared_bytes = 0;
};

// Gives a void pointer the type of the kernel's parameter. Other arguments convert as usual.
template <class Parameter, class Argument>
Parameter as_parameter(const Argument& argument) {
  if constexpr (std::is_void_v<std::remove_pointer_t<Argument>>) {
    return static_cast<Parameter>(argument);
  } else {
    return argument;
  }
}

// Queues the kernel on `stream`. An empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, void* stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::length_error("mbaops: too many blocks for one launch");
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Every launch asks for the limit, so host threads cannot lower each other's setting.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               gpu::max_shared_bytes()));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, as_parameter<Parameters>(arguments)...));
}

// Returns the index of this thread in the whole grid.
__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace mbaops::cuda
