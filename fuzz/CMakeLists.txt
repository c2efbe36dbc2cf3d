set(SCALEKEEPER_FUZZ_ENGINE -fsanitize=fuzzer CACHE STRING "What the fuzz targets are linked with")

# A target NAME.cpp, with its corpus in corpus/NAME.
function(fuzz_target name)
  scalekeeper_executable(fuzz_${name} entry.cpp ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN} ${SCALEKEEPER_FUZZ_ENGINE})
  # libFuzzer replays both folders, then fuzzes briefly and writes only to the first.
  set(scratch ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(MAKE_DIRECTORY ${scratch})
  add_test(NAME fuzz.${name} COMMAND fuzz_${name} -seed=1 -max_total_time=4 -verbosity=0 ${scratch}
                                     ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${name})
  set_tests_properties(fuzz.${name} PROPERTIES LABELS fuzz)
endfunction()

fuzz_target(checkpoint scalekeeper::scalekeeper Boost::headers nlohmann_json::nlohmann_json)
fuzz_target(config scalekeeper::properties)
fuzz_target(cpu_kernels kernel_checks)
fuzz_target(cuda_kernels kernel_checks scalekeeper::emulated)
target_sources(fuzz_cuda_kernels PRIVATE ../properties/kernels/cuda_backend.cpp)
fuzz_target(deepspeed_config scalekeeper::properties)
fuzz_target(events scalekeeper::properties)
fuzz_target(log scalekeeper::analysis Boost::headers)
fuzz_target(regret regret_checks)
fuzz_target(trace scalekeeper::analysis)

# A user's own target, which finds a fault in the example scaler within moments.
scalekeeper_executable(fuzz_example ../examples/audit/fuzz_target.cpp)
target_link_libraries(fuzz_example PRIVATE scalekeeper::properties ${SCALEKEEPER_FUZZ_ENGINE})
add_test(NAME fuzz.example_finds_a_fault COMMAND sh -c "$<TARGET_FILE:fuzz_example> -seed=1 -runs=100000")
set_tests_properties(fuzz.example_finds_a_fault
                     PROPERTIES LABELS fuzz PASS_REGULAR_EXPRESSION "[a-z]+_[a-z_]+: step [0-9]+: ")
