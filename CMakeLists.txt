cmake_minimum_required(VERSION 3.26)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(mbaops VERSION ${version} LANGUAGES NONE)

set(MBAOPS_KERNELS AUTO CACHE STRING "Build any kernels: ON, OFF, or AUTO for where a compiler exists")
set(MBAOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc exists")

include(cmake/compiler.cmake)
if(MBAOPS_OFF_REASON)
  # The package runs on its references. In place of the compiled module it gets one that says why.
  set(said "its kernels were not built, because ${MBAOPS_OFF_REASON}")
  message(WARNING "mbaops will run stock PyTorch: ${said}")
  file(WRITE ${PROJECT_BINARY_DIR}/_C.py "raise ImportError(\"${said}\")\n")
  install(FILES ${PROJECT_BINARY_DIR}/_C.py DESTINATION mbaops)
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

include(cmake/torch.cmake)
include(cmake/backend.cmake)
include(cmake/cpu.cmake)

# Sets MBAOPS_CUDA_VERSION and MBAOPS_CUDA_ARCHITECTURES, or else MBAOPS_CUDA_OFF_REASON.
include(cmake/cuda.cmake)

# The tests' CUDA emulator: built only when its target is named.
if(EXISTS ${PROJECT_SOURCE_DIR}/python_tests/emulator/CMakeLists.txt)
  add_subdirectory(python_tests/emulator EXCLUDE_FROM_ALL)
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/bindings/module.cpp)
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_C PRIVATE -O1)
target_compile_definitions(_C PRIVATE
  MBAOPS_VERSION="${PROJECT_VERSION}"
  MBAOPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  MBAOPS_TORCH_VERSION="${TORCH_VERSION}"
  MBAOPS_CUDA_VERSION="${MBAOPS_CUDA_VERSION}"
  MBAOPS_CUDA_ARCHITECTURES="${MBAOPS_CUDA_ARCHITECTURES}"
  MBAOPS_CUDA_OFF_REASON="${MBAOPS_CUDA_OFF_REASON}")
install(TARGETS _C LIBRARY DESTINATION mbaops)
