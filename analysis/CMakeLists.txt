find_package(Threads REQUIRED)
# Debian's RE2 comes without a CMake package.
find_path(RE2_INCLUDE_DIR re2/re2.h REQUIRED)
find_library(RE2_LIBRARY re2 REQUIRED)

scalekeeper_library(
  scalekeeper_analysis analysis
  line_reader.cpp
  log/chart.cpp
  log/combine.cpp
  log/copies.cpp
  log/diagnosis.cpp
  log/explain.cpp
  log/findings.cpp
  log/follower.cpp
  log/follower_records.cpp
  log/followers.cpp
  log/json_lines.cpp
  log/layout.cpp
  log/matches.cpp
  log/pairs.cpp
  log/printed_config.cpp
  log/quotes.cpp
  log/recent.cpp
  log/scanner.cpp
  log/table.cpp
  log/vocabulary.cpp
  log/would_stop.cpp
  plot.cpp
  simulate.cpp
  trace.cpp)
target_include_directories(scalekeeper_analysis SYSTEM PRIVATE ${RE2_INCLUDE_DIR})
target_link_libraries(scalekeeper_analysis PUBLIC scalekeeper::scalekeeper fmt::fmt
                      PRIVATE Boost::headers nlohmann_json::nlohmann_json Threads::Threads ${RE2_LIBRARY})
