# Builds as part of scalekeeper, or on its own against the installed package.
cmake_minimum_required(VERSION 3.25)
project(scalekeeper_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(scalekeeper REQUIRED)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
endif()

find_package(Eigen3 3.4 REQUIRED NO_MODULE)
add_executable(language_model language_model/main.cpp language_model/model.cpp)
target_compile_definitions(
  language_model PRIVATE DEFAULT_TEXT="${CMAKE_CURRENT_SOURCE_DIR}/language_model/default.txt")
target_link_libraries(language_model PRIVATE scalekeeper::scalekeeper Eigen3::Eigen)

include(CheckLanguage)
if(TARGET scalekeeper::cuda)
  check_language(CUDA)
endif()
if(TARGET scalekeeper::cuda AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_executable(device_step device_step.cu)
  target_compile_options(device_step PRIVATE -std=c++20)
  target_link_libraries(device_step PRIVATE scalekeeper::cuda)
endif()

find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(mpi_ranks mpi_ranks.cpp)
  target_compile_definitions(mpi_ranks PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(mpi_ranks PRIVATE scalekeeper::scalekeeper MPI::MPI_CXX)
endif()
