# mbaops_add_backend(<name> DEVICE <cpu|cuda> SOURCES <kernel files>...)
#
# Makes the library lib<name>.so from the kernels and the bindings of the ops that they implement:
# csrc/bindings/<op>.cpp joins where a source file or its folder is named <op>. Bindings are compiled
# once, however many back ends use them.

function(mbaops_link_binding backend stem)
  if(NOT TARGET binding_${stem})
    add_library(binding_${stem} OBJECT EXCLUDE_FROM_ALL
                ${PROJECT_SOURCE_DIR}/csrc/bindings/${stem}.cpp)
    target_link_libraries(binding_${stem} PRIVATE torch_stable)
    target_compile_options(binding_${stem} PRIVATE -O1)
  endif()
  target_sources(${backend} PRIVATE $<TARGET_OBJECTS:binding_${stem}>)
endfunction()

function(mbaops_add_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" DEVICE SOURCES)
  add_library(${name} MODULE ${arg_SOURCES})
  set(stems binding host_memory library device_${arg_DEVICE})
  foreach(file IN LISTS arg_SOURCES)
    string(REGEX MATCH "([^/]*)/?([^/.]*)\\.[a-z]+$" folder_and_stem ${file})
    list(APPEND stems ${CMAKE_MATCH_1} ${CMAKE_MATCH_2})
  endforeach()
  list(REMOVE_DUPLICATES stems)
  foreach(stem IN LISTS stems)
    if(EXISTS ${PROJECT_SOURCE_DIR}/csrc/bindings/${stem}.cpp)
      mbaops_link_binding(${name} ${stem})
    endif()
  endforeach()
  # No run path: `import torch` has loaded libtorch_cpu by the time that this library opens.
  target_link_directories(${name} PRIVATE "${TORCH_DIR}/lib")
  target_link_libraries(${name} PRIVATE torch_cpu ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()
