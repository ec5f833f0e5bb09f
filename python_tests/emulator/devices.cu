// The part of CUDA's runtime that tells which code a device runs. Like the real library, the
// emulated one has none for architectures before sm_75.
#include <cuda_runtime.h>

#include "state.h"

cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = emulator::settings.architecture;
  return attributes->ptxVersion < 75 ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}
