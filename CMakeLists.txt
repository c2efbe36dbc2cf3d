cmake_minimum_required(VERSION 3.25)
project(
  scalekeeper
  VERSION 0.1.0
  DESCRIPTION "A verified loss scaler for mixed-precision training"
  LANGUAGES CXX)

set(SCALEKEEPER_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
option(SCALEKEEPER_CLI "Build the command-line tool" ${PROJECT_IS_TOP_LEVEL})
option(SCALEKEEPER_TESTS "Build the tests, the spec and the properties" OFF)
option(SCALEKEEPER_EXAMPLES "Build the examples" OFF)
option(SCALEKEEPER_BENCH "Build the benchmarks" OFF)
option(SCALEKEEPER_SANITIZE "Build with ASan and UBSan, and build the fuzzers (needs Clang)" OFF)
option(SCALEKEEPER_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

include(GNUInstallDirs)
include(cmake/cuda.cmake)
include(cmake/targets.cmake)

find_package(Boost 1.81 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(hwy 1.0.3 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_subdirectory(kernels)
add_subdirectory(scaler)
include(cmake/install.cmake)

if(SCALEKEEPER_TESTS)
  enable_testing()
  add_subdirectory(kernels/emulator)
  add_subdirectory(tests)
endif()
if(SCALEKEEPER_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SCALEKEEPER_BENCH)
  add_subdirectory(bench)
endif()
