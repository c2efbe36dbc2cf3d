scalekeeper_library(
  scalekeeper_analysis analysis
  line_reader.cpp
  log/chart.cpp
  log/combine.cpp
  log/copies.cpp
  log/diagnosis.cpp
  log/entries.cpp
  log/evaluations.cpp
  log/explain.cpp
  log/findings.cpp
  log/follower.cpp
  log/follower_losses.cpp
  log/follower_ours.cpp
  log/follower_records.cpp
  log/followers.cpp
  log/layout.cpp
  log/layouts.cpp
  log/matches.cpp
  log/outline.cpp
  log/pairs.cpp
  log/printed_config.cpp
  log/quotes.cpp
  log/recent.cpp
  log/scanner.cpp
  log/stencil.cpp
  log/table.cpp
  log/vocabulary.cpp
  log/would_stop.cpp
  plot.cpp
  simulate.cpp
  text_reader.cpp
  trace.cpp)
target_link_libraries(scalekeeper_analysis PUBLIC scalekeeper::scalekeeper fmt::fmt
                      PRIVATE Boost::headers nlohmann_json::nlohmann_json re2::re2)
