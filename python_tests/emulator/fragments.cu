// One warp's matrix instructions on registers that a test gives lane by lane, so that
// test_fragments.py can hold their host twins to the layouts in the PTX manual.
#include "cuda/common/ptx.h"

namespace mbaops::cuda {
namespace {

template <class T>
__global__ void mma_kernel(const Words* a, const Pack<uint32_t, 2>* b, Pack<float, 4>* sums) {
  Pack<float, 4>& d = sums[threadIdx.x];
  mma<T>(d[0], d[1], d[2], d[3], a[threadIdx.x], b[threadIdx.x]);
}

// Lane i names the row that rows[i] numbers.
__global__ void ldmatrix_kernel(const Words* memory, const int* rows, Words* fragments) {
  store_shared(shared_memory<Words>() + threadIdx.x, memory[threadIdx.x]);
  __syncthreads();
  fragments[threadIdx.x] = load_matrices(shared_memory<Words>() + rows[threadIdx.x]);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void run_mma(DType dtype, const Words* a, const Pack<uint32_t, 2>* b, Pack<float, 4>* sums) {
  visit_dtype<float>(
      dtype, [&]<class T>(T) { launch(mma_kernel<T>, {1, kWarpSize}, nullptr, a, b, sums); });
}

void run_ldmatrix(const Words* memory, const int* rows, Words* fragments) {
  launch(ldmatrix_kernel, {1, kWarpSize, kWarpSize * sizeof(Words)}, nullptr, memory, rows,
         fragments);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace mbaops::cuda
