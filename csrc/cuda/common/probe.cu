// Finds out which of this library's code a GPU runs, if any. Every file is compiled for the same
// architectures, so what the driver does with one kernel holds for them all.
#include "cuda/common/launch.h"

namespace mbaops::cuda {
namespace {

__global__ void __launch_bounds__(kWarpSize, 1) probe_kernel() {}

cudaError_t find_architecture(int* architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe_kernel));
  *architecture = attributes.ptxVersion;
  return status;
}

}  // namespace

int gpu::architecture() {
  // Cards of one compute capability run the same code, and asking the driver takes microseconds.
  thread_local int known_capability = 0, known_architecture = 0;
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  if (capability != known_capability) {
    check(find_architecture(&known_architecture));
    known_capability = capability;
  }
  return known_architecture;
}

// Gives the architecture of the code that `device` runs, and returns null. If it can run none,
// returns the runtime's reason. It makes `device` the calling thread's current one.
extern "C" [[gnu::visibility("default")]] const char* mbaops_probe(int device, int* architecture) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = find_architecture(architecture);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace mbaops::cuda
