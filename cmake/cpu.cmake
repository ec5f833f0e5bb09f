# One CPU library for each instruction set, from the same sources. mbaops.native loads the best one
# that the processor runs, so no code of a wider set can leak into a narrower one.

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets avx512 avx2 baseline)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets neon)
else()
  set(instruction_sets baseline)
endif()
set(flags_avx2 -mavx2 -mfma -mf16c -mtune=haswell)
set(flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=icelake-server)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cpu/*.cpp)
foreach(set IN LISTS instruction_sets)
  mbaops_add_backend(mbaops_cpu_${set} DEVICE cpu SOURCES ${cpu_sources})
  # The kernels vectorise and unroll explicitly, so -O3 would only add build time.
  target_compile_options(mbaops_cpu_${set} PRIVATE ${flags_${set}} -O2 -ffp-contract=fast
                         -fno-math-errno -fno-trapping-math -Wall -Wno-psabi
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized
                         -Werror=switch)
  install(TARGETS mbaops_cpu_${set} LIBRARY DESTINATION mbaops)
endforeach()
