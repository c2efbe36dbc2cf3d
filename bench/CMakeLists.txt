find_package(benchmark REQUIRED)

scalekeeper_executable(cpu_bench cpu_bench.cpp)
target_link_libraries(cpu_bench PRIVATE scalekeeper::scalekeeper benchmark::benchmark
                                        OpenMP::OpenMP_CXX)

if(TARGET scalekeeper::analysis)
  scalekeeper_executable(cross_validate cross_validate.cpp)
  target_link_libraries(cross_validate PRIVATE scalekeeper::analysis)
endif()

if(SCALEKEEPER_WITH_CUDA)
  scalekeeper_executable(gpu_bench gpu_bench.cu)
  target_link_libraries(gpu_bench PRIVATE scalekeeper::cuda benchmark::benchmark)
endif()
