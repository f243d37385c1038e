# Suits the compiler and its targets to the driver and the cards of the machine that builds.

# The oldest that the sources have been compiled with.
set(OLDEST_TOOLKIT 12.4)
# Asynchronous copies to shared memory came with Ampere.
set(OLDEST_ARCHITECTURE 80)

# Sets `result` to one value for each of the machine's GPUs, of which there may be none.
function(query_cards result field)
  execute_process(COMMAND nvidia-smi --query-gpu=${field} --format=csv,noheader
    OUTPUT_VARIABLE lines RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  set(values "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9.]+" values "${lines}")
  endif()
  set(${result} "${values}" PARENT_SCOPE)
endfunction()

# Sets `result` to the first of the given compilers that works and whose output the driver can run.
# Failing that it is the first of all: the package then warns on a GPU that it cannot use.
function(choose_compiler result)
  query_cards(drivers driver_version)
  string(REGEX MATCH "^[0-9]+" driver "${drivers}")
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host_compiler "-ccbin=$ENV{CUDAHOSTCXX}")
  endif()
  set(others "")
  foreach(nvcc IN LISTS ARGN)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
    string(REGEX REPLACE ".*release ([0-9]+\\.[0-9]+).*" "\\1" toolkit "${banner}")
    if(NOT toolkit VERSION_GREATER_EQUAL OLDEST_TOOLKIT)
      continue()
    endif()
    list(APPEND others "${nvcc}")
    if(driver AND driver LESS 580 AND toolkit VERSION_GREATER_EQUAL 13)
      continue()
    endif()
    # A toolkit rejects a host compiler that is newer than itself.
    execute_process(COMMAND "${nvcc}" ${host_compiler} -E -x cu /dev/null
      RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      set(${result} "${nvcc}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  if(driver AND driver LESS 580)
    message(WARNING "Driver ${driver} cannot run the output of CUDA 13, and no working CUDA 12 "
      "toolkit from ${OLDEST_TOOLKIT} on was found. Name one in CUDACXX, or use `make wheel`.")
  endif()
  list(POP_FRONT others first)
  set(${result} "${first}" PARENT_SCOPE)
endfunction()

function(list_known_architectures result nvcc)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  set(${result} "${known}" PARENT_SCOPE)
endfunction()

# Ada runs Ampere's machine code. Any other card that is left out compiles Ampere's PTX.
function(list_all_architectures result nvcc)
  list_known_architectures(known "${nvcc}")
  set(chosen ${OLDEST_ARCHITECTURE})
  foreach(architecture 90 100 120)
    if(architecture IN_LIST known)
      list(APPEND chosen ${architecture}-real)
    endif()
  endforeach()
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# Sets `result` to the architectures of the cards present, or to all if none can run the kernels.
function(choose_architectures result nvcc)
  list_known_architectures(known "${nvcc}")
  query_cards(capabilities compute_cap)
  string(REPLACE "." "" cards "${capabilities}")
  set(chosen "")
  foreach(card IN LISTS cards)
    if(card LESS OLDEST_ARCHITECTURE)
      continue()
    elseif(card IN_LIST known)
      list(APPEND chosen ${card})
    else()
      list(APPEND chosen ${OLDEST_ARCHITECTURE}-virtual)
    endif()
  endforeach()
  if(NOT chosen)
    list_all_architectures(chosen "${nvcc}")
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# Hopper's fastest products need machine code that is for it alone. Its PTX stays portable.
function(add_warpgroups result)
  list(TRANSFORM ARGN REPLACE "^90-real$" "90a-real")
  list(TRANSFORM ARGN REPLACE "^90$" "90a-real;90-virtual")
  set(${result} "${ARGN}" PARENT_SCOPE)
endfunction()
