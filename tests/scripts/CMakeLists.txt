# Tests of whole programs and of the installed package. Each script gets the source and build trees.
function(script_test name label)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${PROJECT_SOURCE_DIR}
                                ${PROJECT_BINARY_DIR} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77)
endfunction()

script_test(audit unit)
script_test(demo unit)
script_test(command_line unit)
script_test(mpi unit)
script_test(installed_package unit)
script_test(subproject unit)
script_test(fetched_libraries unit)
script_test(python_package python)
if(SCALEKEEPER_WITH_CUDA)
  script_test(compiled_cuda unit ${CMAKE_CUDA_COMPILER})
  script_test(device_example gpu)
endif()
