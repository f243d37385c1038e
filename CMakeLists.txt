cmake_minimum_required(VERSION 3.26)
project(jax_cudnn_bn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# The extension must import on a machine with no CUDA libraries at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
include(cmake/machine.cmake)
include(cmake/dependencies.cmake)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  choose_architectures(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_COMPILER}")
elseif("$ENV{CUDAARCHS}" STREQUAL "portable")
  list_all_architectures(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_COMPILER}")
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
add_warpgroups(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
enable_language(CUDA)
message(STATUS "Building the kernels for ${CMAKE_CUDA_ARCHITECTURES}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cc/*.cc cc/*.cu)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE cc)
target_include_directories(_native SYSTEM PRIVATE
  ${XLA_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_native PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;--expt-relaxed-constexpr>")
set_target_properties(_native PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} pthread)
# Keeps our copies of the CUDA runtime, and in a portable wheel of the C++ one, apart from JAX's.
target_link_options(_native PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cmake/exports.map")

option(MANYLINUX "Depend on nothing of the toolchain's, for `make wheel`")
if(MANYLINUX)
  # manylinux_2_28 has an older C++ runtime than the compiler needs.
  target_link_options(_native PRIVATE -static-libstdc++ -static-libgcc)
  # conda-forge's compiler adds its own folder to the search path of all that it links.
  add_custom_command(TARGET _native POST_BUILD COMMAND patchelf --remove-rpath $<TARGET_FILE:_native>)
endif()

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_bn)
