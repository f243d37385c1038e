cmake_minimum_required(VERSION 3.24)
project(jax_cudnn_bn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# The extension must import on a machine with no CUDA libraries at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Ada runs Ampere's code. Any other card compiles the newest PTX that it understands.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 100-real 120-real)
endif()

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
include(cmake/dependencies.cmake)
enable_language(CUDA)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cc/*.cc cc/*.cu)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE cc)
target_include_directories(_native SYSTEM PRIVATE
  ${XLA_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_native PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;--expt-relaxed-constexpr>")
set_target_properties(_native PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
# Keeps our copy of the CUDA runtime apart from JAX's.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_bn)
