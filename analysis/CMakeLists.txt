find_package(Threads REQUIRED)

scalekeeper_library(
  scalekeeper_analysis analysis
  line_reader.cpp
  log/chart.cpp
  log/copies.cpp
  log/diagnosis.cpp
  log/explain.cpp
  log/follower.cpp
  log/follower_records.cpp
  log/pattern.cpp
  log/printed_config.cpp
  log/scanner.cpp
  plot.cpp
  simulate.cpp
  trace.cpp)
target_link_libraries(scalekeeper_analysis PUBLIC scalekeeper::scalekeeper fmt::fmt
                      PRIVATE Boost::headers Threads::Threads)
