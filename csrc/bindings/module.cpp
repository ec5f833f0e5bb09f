// mbaops._C: facts about the build and the machine. It includes no torch header.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "core/hardware.h"

namespace {

std::vector<std::string> instruction_sets() {
#if defined(__x86_64__)
  std::vector<std::string> sets;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back("avx512");
  }
  if (avx2) sets.push_back("avx2");
  sets.push_back("baseline");
  return sets;
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"baseline"};
#endif
}

std::tuple<int64_t, int64_t, int64_t> cache_sizes() {
  const auto [l1, l2, l3] = mbaops::cache_sizes();
  return {l1, l2, l3};
}

int driver_version() {
  int version = 0;
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY)) {
    if (void* query = dlsym(driver, "cuDriverGetVersion")) {
      reinterpret_cast<int (*)(int*)>(query)(&version);
    }
  }
  return version;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("instruction_sets", instruction_sets, "The sets that this processor runs, fastest first.");
  m.def("cache_sizes", cache_sizes, "The bytes of the L1 data, L2 and last-level caches.");
  m.def("vendor", mbaops::vendor, "The processor's maker: amd, intel, arm or other.");
  m.def("has_spare_adders", mbaops::has_spare_adders, "Whether the paired product can gain here.");
  m.def("driver_version", driver_version, "The driver's CUDA version, as 13000; 0 with no driver.");
  m.attr("version") = MBAOPS_VERSION;
  m.attr("compiler") = MBAOPS_COMPILER;
  m.attr("torch_version") = MBAOPS_TORCH_VERSION;
  m.attr("cuda_version") = MBAOPS_CUDA_VERSION;
  m.attr("cuda_architectures") = MBAOPS_CUDA_ARCHITECTURES;
  m.attr("cuda_off_reason") = MBAOPS_CUDA_OFF_REASON;
}
