# The CUDA kernels, compiled by the host compiler against the emulator. Of the CUDA toolkit only the
# headers are needed.
#   mbaops_emulator            a back end for torch's CPU dispatch key, with the planted bugs
#   mbaops_emulator_sanitized  the same under AddressSanitizer and UndefinedBehaviorSanitizer

find_program(nvcc_on_path nvcc NO_CACHE)
find_path(MBAOPS_CUDA_INCLUDE_DIR crt/host_defines.h
          HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda ${nvcc_on_path}/../..
          PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
if(NOT MBAOPS_CUDA_INCLUDE_DIR)
  return()
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu *.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

# The emulator itself is where the time goes, so it is optimised, and the same in both libraries.
add_library(emulator_headers INTERFACE)
target_include_directories(emulator_headers INTERFACE include)
target_include_directories(emulator_headers SYSTEM INTERFACE ${MBAOPS_CUDA_INCLUDE_DIR})
add_library(emulator_core OBJECT device.cpp memory.cpp scheduler.cpp
            ${PROJECT_SOURCE_DIR}/csrc/cuda/common/tunable.cpp)
target_link_libraries(emulator_core PRIVATE emulator_headers torch_stable)
target_compile_options(emulator_core PRIVATE -O2 -Wall)

function(add_emulator name)
  mbaops_add_backend(${name} DEVICE emulator SOURCES ${kernels} fiber.cpp)
  target_sources(${name} PRIVATE $<TARGET_OBJECTS:emulator_core>)
  target_link_libraries(${name} PRIVATE emulator_headers)
  # A duplicated or merged call site would miscount warp instructions; shadow stacks forbid fibers.
  target_compile_options(${name} PRIVATE -Og -fno-strict-aliasing -fcf-protection=none -Wall
                         -Wno-unknown-pragmas -Wno-psabi -Wno-maybe-uninitialized ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN} LINKER:--wrap=torch_get_mutable_data_ptr
                      LINKER:--wrap=torch_get_const_data_ptr)
endfunction()

add_emulator(mbaops_emulator)
add_emulator(mbaops_emulator_sanitized -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
