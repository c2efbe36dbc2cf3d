scalekeeper_library(
  scalekeeper_properties properties
  audit.cpp
  choose.cpp
  play.cpp
  print.cpp
  report_rule.cpp
  rules.cpp
  scenario.cpp
  shrink.cpp)
target_link_libraries(scalekeeper_properties PUBLIC scalekeeper::scalekeeper PRIVATE fmt::fmt)

if(SCALEKEEPER_TESTS)
  add_library(kernel_checks STATIC kernels/generate.cpp kernels/host_backends.cpp
                                   kernels/kernel_case.cpp)
  scalekeeper_target(kernel_checks)
  target_link_libraries(kernel_checks PUBLIC scalekeeper::properties fmt::fmt hwy::hwy)

  add_library(regret_checks STATIC regret/regret.cpp regret/workload.cpp)
  scalekeeper_target(regret_checks)
  target_link_libraries(regret_checks PUBLIC scalekeeper::properties fmt::fmt Boost::headers)
endif()
