# mbaops_add_backend(<name> DEVICE <cpu|cuda> SOURCES <kernel files>...)
#
# Makes the library lib<name>.so from the kernels and the bindings of the ops that they implement:
# csrc/bindings/<op>.cpp joins where a source file or its folder is named <op>. A binding is
# compiled once, however many back ends use it. One that registers different variants for the CPU
# and for CUDA tests the macro MBAOPS_FOR_CPU, and is compiled once for each.

function(mbaops_link_binding backend stem device)
  set(source ${PROJECT_SOURCE_DIR}/csrc/bindings/${stem}.cpp)
  set(target binding_${stem})
  file(STRINGS ${source} tests_device REGEX MBAOPS_FOR_CPU)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  if(tests_device AND device STREQUAL cpu)
    set(target binding_${stem}_cpu)
    set(definitions MBAOPS_FOR_CPU)
  endif()
  if(NOT TARGET ${target})
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${target} PRIVATE torch_stable)
    target_compile_options(${target} PRIVATE -O1 -Werror=switch)
    target_compile_definitions(${target} PRIVATE ${definitions})
  endif()
  target_sources(${backend} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(mbaops_add_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" DEVICE SOURCES)
  add_library(${name} MODULE ${arg_SOURCES})
  set(stems binding library device_${arg_DEVICE})
  foreach(file IN LISTS arg_SOURCES)
    string(REGEX MATCH "([^/]*)/?([^/.]*)\\.[a-z]+$" folder_and_stem ${file})
    list(APPEND stems ${CMAKE_MATCH_1} ${CMAKE_MATCH_2})
  endforeach()
  list(REMOVE_DUPLICATES stems)
  foreach(stem IN LISTS stems)
    if(EXISTS ${PROJECT_SOURCE_DIR}/csrc/bindings/${stem}.cpp)
      mbaops_link_binding(${name} ${stem} ${arg_DEVICE})
    endif()
  endforeach()
  # No run path: `import torch` has loaded libtorch_cpu by the time that this library opens.
  target_link_directories(${name} PRIVATE "${TORCH_DIR}/lib")
  target_link_libraries(${name} PRIVATE torch_cpu ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()
