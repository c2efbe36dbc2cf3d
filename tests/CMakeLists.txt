find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

add_library(test_support INTERFACE)
target_link_libraries(test_support INTERFACE GTest::gmock_main kernel_checks rapidcheck)
target_compile_definitions(test_support INTERFACE SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# Registers the tests that match FILTER, under one label.
function(register target label filter)
  gtest_discover_tests(
    ${target}
    TEST_FILTER ${filter}
    NO_PRETTY_VALUES
    DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${label})
endfunction()

# The time goes into compiling tests, not into running them.
function(add_tests target)
  scalekeeper_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE test_support)
  target_compile_options(${target} PRIVATE -O0)
endfunction()

# These run on whichever back ends an executable has.
add_library(on_any_backend OBJECT kernels/adversarial_test.cpp
                                  ../properties/suites/kernel_properties.cpp)
scalekeeper_target(on_any_backend)
target_link_libraries(on_any_backend PUBLIC test_support)

add_tests(cpu_tests kernels/cpu_test.cpp kernels/reference_test.cpp)
target_link_libraries(cpu_tests PRIVATE on_any_backend OpenMP::OpenMP_CXX)
register(cpu_tests unit "-Properties/*")
register(cpu_tests properties "Properties/*")

set(cuda_sources kernels/cuda_test.cpp scaler/cuda_scaler_test.cpp ../properties/kernels/cuda_backend.cpp)
add_tests(emulated_tests ${cuda_sources})
target_link_libraries(emulated_tests PRIVATE on_any_backend scalekeeper::emulated)
register(emulated_tests unit "-Properties/*")
register(emulated_tests properties "Properties/*")

if(SCALEKEEPER_WITH_CUDA)
  add_tests(gpu_tests ${cuda_sources})
  target_link_libraries(gpu_tests PRIVATE on_any_backend scalekeeper::cuda)
  register(gpu_tests gpu "*")
endif()

add_tests(scaler_properties ../properties/suites/audit_test.cpp
          ../properties/suites/estimator_properties.cpp
          ../properties/suites/scaler_properties.cpp
          ../properties/suites/regret_properties.cpp)
target_link_libraries(scaler_properties PRIVATE regret_checks)
register(scaler_properties properties "*")

add_tests(
  scaler_tests
  scaler/api_test.cpp
  scaler/checkpoint_test.cpp
  scaler/classic_test.cpp
  scaler/config_test.cpp
  scaler/deepspeed_test.cpp
  scaler/measured_parts_test.cpp
  scaler/measured_test.cpp
  scaler/origin_test.cpp
  scaler/situations_test.cpp
  scaler/warnings_test.cpp)
target_link_libraries(scaler_tests PRIVATE nlohmann_json::nlohmann_json)
register(scaler_tests unit "*")

add_tests(analysis_tests analysis/log_test.cpp analysis/log_forms_test.cpp analysis/log_verdict_test.cpp
          analysis/log_files_test.cpp analysis/log_ours_test.cpp analysis/simulate_test.cpp
          analysis/trace_test.cpp)
target_link_libraries(analysis_tests PRIVATE scalekeeper::analysis)
register(analysis_tests unit "*")

if(NOT SCALEKEEPER_SANITIZE)
  # It replaces operator new, as the sanitizers do.
  add_tests(allocation_tests scaler/allocation_test.cpp)
  register(allocation_tests unit "*")
endif()
