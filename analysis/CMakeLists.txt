scalekeeper_library(scalekeeper_analysis analysis line_reader.cpp plot.cpp simulate.cpp trace.cpp)
target_link_libraries(scalekeeper_analysis PUBLIC scalekeeper::scalekeeper fmt::fmt
                      PRIVATE Boost::headers)
