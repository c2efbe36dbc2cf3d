enable_language(C)
find_program(SPIN spin REQUIRED)

# Generates and compiles Spin's verifier for a model, with one of its switches on.
function(verifier target model switch)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target})
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${folder}/pan.c
    COMMAND ${SPIN} -D${switch} -o2 -a ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml > spin.log
    DEPENDS ${model}.pml machine.pml observers.pml lockstep.pml
    WORKING_DIRECTORY ${folder})
  add_executable(${target} ${folder}/pan.c)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -w -O2)
  target_compile_definitions(${target} PRIVATE NOREDUCE ${ARGN})
endfunction()

# The verifier exits with 0 whatever it finds, so its words decide. -b makes a cut an error.
function(search name target passes)
  add_test(NAME spec.${name} COMMAND ${target} -b -n -m3000000 -w22 ${ARGN})
  set_tests_properties(
    spec.${name}
    PROPERTIES LABELS spec
               PASS_REGULAR_EXPRESSION ${passes}
               FAIL_REGULAR_EXPRESSION
               "errors: [1-9];too small;Search not completed;out of memory;ROWS MISSED")
endfunction()

scalekeeper_library(spec_bridge spec_bridge bridge.cpp)
target_link_libraries(spec_bridge PRIVATE scalekeeper::scalekeeper Boost::headers)

verifier(pan_lockstep scaler LOCKSTEP SAFETY NOCLAIM)
target_link_libraries(pan_lockstep PRIVATE spec_bridge)
search(safety_in_lockstep pan_lockstep "errors: 0.*every row")

verifier(pan_liveness scaler LIVENESS)
foreach(rule no_endless_skipping rescue_ends finds_a_scale failed_is_final)
  search(${rule} pan_liveness "never claim[^\n]*${rule}.*errors: 0" -a -N ${rule})
endforeach()

add_test(NAME spec.liveness_needs_its_assumption
         COMMAND pan_liveness -n -m3000000 -a -N finds_a_scale_unaided)
set_tests_properties(spec.liveness_needs_its_assumption
                     PROPERTIES LABELS spec PASS_REGULAR_EXPRESSION "acceptance cycle \\(at depth")

verifier(pan_ranks ranks DECLARED SAFETY COLLAPSE)
search(ranks_agree pan_ranks "errors: 0")

verifier(pan_ranks_undeclared ranks UNDECLARED SAFETY)
add_test(NAME spec.ranks_need_a_local_loss COMMAND pan_ranks_undeclared -n -m3000000)
set_tests_properties(spec.ranks_need_a_local_loss
                     PROPERTIES LABELS spec PASS_REGULAR_EXPRESSION "assertion violated")

scalekeeper_executable(diagram diagram.cpp)
target_link_libraries(diagram PRIVATE scalekeeper::scalekeeper Boost::headers fmt::fmt)
add_test(NAME spec.diagram_is_current
         COMMAND sh -c "$<TARGET_FILE:diagram> | diff - docs/state-machine.md"
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(spec.diagram_is_current PROPERTIES LABELS spec)
