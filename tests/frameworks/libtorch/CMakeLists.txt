# A user's project, which test_libtorch.py builds against the installed package.
cmake_minimum_required(VERSION 3.25)
project(scalekeeper_libtorch_tests LANGUAGES CXX)

add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(../../../examples/libtorch example)
find_package(GTest REQUIRED)
add_executable(grad_scaler_test grad_scaler_test.cpp)
target_link_libraries(grad_scaler_test PRIVATE libtorch_and_scalekeeper GTest::gmock)

# test_libtorch.py writes this around the manual's loop.
add_executable(manual ${CMAKE_BINARY_DIR}/manual.cpp)
target_link_libraries(manual PRIVATE libtorch_and_scalekeeper)
