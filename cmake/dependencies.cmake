# Finds the build's dependencies among the interpreter's packages first, then on the system.

# Sets `result` to the folders of a Python package, without importing it.
function(find_python_package result name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

function(require variable what remedy)
  if(NOT ${variable})
    message(FATAL_ERROR "Cannot find ${what}. ${remedy}, or set ${variable}. "
      "To install the xla backend alone, set JAX_CUDNN_BN_XLA_ONLY=1.")
  endif()
endfunction()

find_python_package(nanobind_package nanobind)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_package} PATH_SUFFIXES cmake)

find_python_package(jaxlib_package jaxlib)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${jaxlib_package} PATH_SUFFIXES include)
require(XLA_INCLUDE_DIR "XLA's FFI headers" "Install jaxlib")

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" REQUIRED)
elseif(NOT CMAKE_CUDA_COMPILER)
  find_python_package(folders nvidia.cu13)
  file(GLOB installed /usr/local/cuda*)
  list(SORT installed COMPARE NATURAL ORDER DESCENDING)
  list(APPEND folders $ENV{CUDA_HOME} $ENV{CUDA_PATH})
  list(TRANSFORM folders APPEND /bin/nvcc)
  list(TRANSFORM installed APPEND /bin/nvcc)
  find_program(on_path nvcc NO_CMAKE_PATH)
  choose_compiler(chosen ${folders} ${on_path} ${installed})
  set(CMAKE_CUDA_COMPILER "${chosen}" CACHE FILEPATH "nvcc" FORCE)
  require(CMAKE_CUDA_COMPILER "nvcc" "Install the CUDA packages that pyproject.toml lists")
endif()

# nvcc 13.0 looks for its libraries in lib64, but the PyPI package keeps them in lib.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a")
  set(ENV{LIBRARY_PATH} "${nvcc_folder}/../lib:$ENV{LIBRARY_PATH}")
  link_directories("${nvcc_folder}/../lib")
endif()
