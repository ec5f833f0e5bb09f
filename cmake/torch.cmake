# Finds torch's headers and libraries. find_package(Torch) is avoided: it demands a full CUDA toolkit.
# Defines TORCH_DIR, TORCH_VERSION and the target torch_stable.

set(TORCH_DIR "$ENV{MBAOPS_TORCH_DIR}")
if(NOT TORCH_DIR)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${TORCH_DIR}/version.py")
  message(FATAL_ERROR "mbaops needs PyTorch to build: pip install torch")
endif()

file(STRINGS "${TORCH_DIR}/version.py" version_line REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" TORCH_VERSION "${version_line}")
if(TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "mbaops needs torch 2.10 or later for its stable ABI, and found "
                      "${TORCH_VERSION}: pip install --upgrade torch")
endif()

add_library(torch_stable INTERFACE)
target_include_directories(torch_stable SYSTEM INTERFACE "${TORCH_DIR}/include")
target_compile_definitions(torch_stable INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
