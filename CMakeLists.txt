cmake_minimum_required(VERSION 3.26)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(mbaops VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "mbaops needs GCC 11 or Clang 16, or later. On Windows, use WSL.")
endif()

set(MBAOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc exists")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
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
