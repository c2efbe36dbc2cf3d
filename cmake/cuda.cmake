# Sets SCALEKEEPER_WITH_CUDA, and enables the language if it is true.
set(SCALEKEEPER_WITH_CUDA ${SCALEKEEPER_CUDA})
if(SCALEKEEPER_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(SCALEKEEPER_WITH_CUDA OFF)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12 QUIET)
    set(SCALEKEEPER_WITH_CUDA ${CUDAToolkit_FOUND})
  endif()
  if(NOT SCALEKEEPER_WITH_CUDA)
    # pip shows no warnings, so a package that could not use this machine's card is refused.
    execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    set(severity WARNING)
    if(SKBUILD AND status EQUAL 0)
      set(severity FATAL_ERROR)
    endif()
    unset(CMAKE_CUDA_COMPILER CACHE)  # So that the next run looks again.
    message(
      ${severity}
      "There is no nvcc of CUDA 12 or later, so scalekeeper would have no kernels for a GPU. "
      "Install a wheel, or put nvcc on PATH. To build without them, set SCALEKEEPER_CUDA=OFF: as "
      "an environment variable for pip, or with -D for CMake.")
  endif()
endif()

if(SCALEKEEPER_WITH_CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for the oldest card of each generation from sm_60 on that this nvcc knows, which
    # the rest of the generation also runs, and PTX for later ones.
    execute_process(
      COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code
      OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    set(architectures "")
    foreach(generation RANGE 6 12)
      if(known MATCHES "sm_(${generation}[0-9])\n")
        set(newest ${CMAKE_MATCH_1})
        list(APPEND architectures ${newest}-real)
      endif()
    endforeach()
    set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual CACHE STRING "")
  endif()
  enable_language(CUDA)
endif()
message(STATUS "scalekeeper: CUDA back end: ${SCALEKEEPER_WITH_CUDA} ${CMAKE_CUDA_ARCHITECTURES}")
