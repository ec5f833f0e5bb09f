# The CUDA library, built wherever nvcc exists; neither a GPU nor a CUDA build of torch is needed.
# Sets MBAOPS_CUDA_VERSION and MBAOPS_CUDA_ARCHITECTURES, or else MBAOPS_CUDA_OFF_REASON.

macro(mbaops_without_cuda reason)
  if(NOT MBAOPS_CUDA STREQUAL "AUTO" AND MBAOPS_CUDA)
    message(FATAL_ERROR "MBAOPS_CUDA is ${MBAOPS_CUDA}, but ${reason}")
  endif()
  set(MBAOPS_CUDA_OFF_REASON "${reason}")
  message(STATUS "mbaops: building for the CPU only, because ${reason}")
  return()
endmacro()

# Turns a list in torch's notation, such as "7.5 8.0;9.0+PTX" or "Ampere", into CMake's. Drops what
# is older than the kernels' minimum. A card that is newer than this nvcc gets the PTX of nvcc's
# newest architecture before it, which the card's driver compiles.
function(mbaops_cuda_architectures torch_list result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  set(Turing 7.5)
  set(Ampere "8.0 8.6")
  set(Ada 8.9)
  set(Hopper 9.0)
  set(Blackwell "10.0 12.0")
  # One for each family that cannot run an older one's code, with PTX for the rest.
  set(All "7.5 8.0 9.0+PTX 10.0 12.0")
  foreach(name Turing Ampere Ada Hopper Blackwell All)
    string(REPLACE ${name} "${${name}}" torch_list "${torch_list}")
  endforeach()
  string(REGEX MATCHALL "[^ ;,\n]+" entries "${torch_list}")
  set(architectures)
  foreach(entry IN LISTS entries)
    # The kernels use no instruction of the "a" and "f" variants.
    string(REGEX REPLACE "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$" "\\1\\2" number "${entry}")
    if(NOT number MATCHES "^[0-9]+$" OR number LESS 75)
      message(STATUS "mbaops: skipping the CUDA architecture ${entry}")
    elseif(NOT number IN_LIST known)
      foreach(candidate IN LISTS known)
        if(candidate LESS number)
          set(older ${candidate})
        endif()
      endforeach()
      message(STATUS "mbaops: this nvcc lacks ${entry}, which will run the PTX of sm_${older}")
      list(APPEND architectures ${older})
    elseif(entry MATCHES "PTX")
      list(APPEND architectures ${number})
    else()
      list(APPEND architectures ${number}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  foreach(with_ptx IN LISTS architectures)
    list(REMOVE_ITEM architectures ${with_ptx}-real)
  endforeach()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

if(NOT MBAOPS_CUDA)
  mbaops_without_cuda("the build was configured with MBAOPS_CUDA=OFF")
endif()

find_program(MBAOPS_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER AND NOT MBAOPS_NVCC)
  mbaops_without_cuda("nvcc was not found on PATH or under CUDA_HOME when mbaops was built")
endif()
set(CMAKE_CUDA_COMPILER ${MBAOPS_NVCC} CACHE FILEPATH "The CUDA compiler")

# An nvcc that is too old, or that refuses the host compiler, must not cost the user the CPU build.
file(WRITE ${PROJECT_BINARY_DIR}/probe.cu "__global__ void probe() {}\n")
execute_process(
  COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -ccbin ${CMAKE_CXX_COMPILER} -arch=sm_75 -c probe.cu
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE complaint)
if(failed)
  message(WARNING "nvcc said: ${complaint}")
  mbaops_without_cuda("nvcc could not compile C++20: it needs CUDA 12 and a host compiler it knows")
endif()

# The architectures: the user's, else those of the GPUs present, else all.
set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT wanted)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  if(failed OR NOT present MATCHES "^[0-9]+\\.[0-9]")
    set(wanted All)
  else()
    string(REGEX REPLACE "([0-9]+\\.[0-9])" "\\1+PTX" wanted "${present}")
  endif()
endif()
mbaops_cuda_architectures("${wanted}" CMAKE_CUDA_ARCHITECTURES)
if(NOT CMAKE_CUDA_ARCHITECTURES)
  string(REGEX REPLACE "[ ;\n]+" " " wanted "${wanted}")
  mbaops_without_cuda("no architecture in '${wanted}' is 7.5 or later")
endif()

set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
enable_language(CUDA)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu
     ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cpp)
mbaops_add_backend(mbaops_cuda DEVICE cuda SOURCES ${cuda_sources})
set_target_properties(mbaops_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# Host code only plans launches.
target_compile_options(mbaops_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-O1;-Xptxas=-warn-spills>")
target_link_options(mbaops_cuda PRIVATE LINKER:--exclude-libs,ALL)

# The library must ask for libtorch_cuda.so by name. Where torch has none, an empty one stands in
# for it at link time, so that the build still serves a CUDA torch installed later.
if(EXISTS "${TORCH_DIR}/lib/libtorch_cuda.so")
  target_link_libraries(mbaops_cuda PRIVATE torch_cuda)
else()
  file(CONFIGURE OUTPUT stand_in/empty.cpp CONTENT "")
  add_library(torch_cuda_stand_in SHARED ${PROJECT_BINARY_DIR}/stand_in/empty.cpp)
  set_target_properties(torch_cuda_stand_in PROPERTIES OUTPUT_NAME torch_cuda
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
  target_link_options(mbaops_cuda PRIVATE LINKER:--no-as-needed)
  target_link_libraries(mbaops_cuda PRIVATE torch_cuda_stand_in)
endif()
install(TARGETS mbaops_cuda LIBRARY DESTINATION mbaops)

set(MBAOPS_CUDA_VERSION ${CMAKE_CUDA_COMPILER_VERSION})
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+)$" "\\1+PTX" OUTPUT_VARIABLE names)
list(TRANSFORM names REPLACE "^([0-9]+)(-real)?" "sm_\\1")
list(JOIN names " " MBAOPS_CUDA_ARCHITECTURES)
