scalekeeper_executable(scalekeeper_cli audit.cpp child.cpp explain.cpp files.cpp main.cpp simulate.cpp)
set_target_properties(scalekeeper_cli PROPERTIES OUTPUT_NAME scalekeeper)
target_compile_definitions(scalekeeper_cli PRIVATE SCALEKEEPER_VERSION="${PROJECT_VERSION}")
target_link_libraries(scalekeeper_cli PRIVATE scalekeeper::analysis scalekeeper::properties
                                              Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json)
