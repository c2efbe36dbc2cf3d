# Finds the libraries that scalekeeper is built from, and fetches those that the machine lacks.
# Without a network, FETCHCONTENT_SOURCE_DIR_<NAME> names an unpacked copy, as in ..._HIGHWAY.
include(FetchContent)

# fetch(NAME TARGET URL SHA256 INCLUDE folder [SOURCES pattern...]): defines TARGET, unless it was
# found. The library's own build is not used, since that would add its tests and installed files.
function(scalekeeper_fetch name target url sha256)
  if(TARGET ${target})
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 4 arg "" INCLUDE SOURCES)
  message(STATUS "scalekeeper: building with its own copy of ${name}")
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} DOWNLOAD_EXTRACT_TIMESTAMP OFF
                       SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  set(root ${${name}_SOURCE_DIR})
  set(library scalekeeper_${name})
  if(arg_SOURCES)
    list(TRANSFORM arg_SOURCES PREPEND ${root}/)
    file(GLOB sources ${arg_SOURCES})
    add_library(${library} STATIC ${sources})
    set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON EXPORT_NAME ${name})
    target_compile_features(${library} PRIVATE cxx_std_17)
    target_include_directories(${library} PRIVATE ${root}/${arg_INCLUDE})
  else()
    add_library(${library} INTERFACE)
  endif()
  target_include_directories(${library} SYSTEM INTERFACE $<BUILD_INTERFACE:${root}/${arg_INCLUDE}>)
  add_library(${target} ALIAS ${library})
  if(SKBUILD)
    file(GLOB licences LIST_DIRECTORIES false ${root}/LICENSE*)
    install(FILES ${licences} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${name})
  endif()
endfunction()

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
if(NOT SCALEKEEPER_FETCH_ALL)
  find_package(Boost 1.81 QUIET CONFIG)
  find_package(fmt 9 QUIET)
  find_package(hwy 1.0.3 QUIET)
  find_package(nlohmann_json 3.11 QUIET)
  find_package(CLI11 2 QUIET)
  # Debian's RE2 comes without a CMake package.
  find_path(RE2_INCLUDE_DIR re2/re2.h)
  find_library(RE2_LIBRARY re2)
  if(RE2_INCLUDE_DIR AND RE2_LIBRARY AND NOT TARGET re2::re2)
    add_library(re2::re2 UNKNOWN IMPORTED)
    set_target_properties(re2::re2 PROPERTIES IMPORTED_LOCATION ${RE2_LIBRARY}
                                              INTERFACE_INCLUDE_DIRECTORIES ${RE2_INCLUDE_DIR})
  endif()
endif()

# These are Debian 12's versions.
scalekeeper_fetch(
  boost Boost::headers https://archives.boost.io/release/1.81.0/source/boost_1_81_0.tar.bz2
  71feeed900fbccca04a3b4f2f84a7c217186f28a940ed8b7ed4725986baf99fa INCLUDE .)
scalekeeper_fetch(
  fmt fmt::fmt https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
  5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2 INCLUDE include
  SOURCES src/format.cc src/os.cc)
scalekeeper_fetch(
  highway hwy::hwy https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
  566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e INCLUDE .
  SOURCES hwy/aligned_allocator.cc hwy/per_target.cc hwy/print.cc hwy/targets.cc)
scalekeeper_fetch(
  json nlohmann_json::nlohmann_json https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
  d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273 INCLUDE include)
if(SCALEKEEPER_CLI OR SCALEKEEPER_TESTS)
  scalekeeper_fetch(
    cli11 CLI11::CLI11 https://github.com/CLIUtils/CLI11/archive/v2.1.2.tar.gz
    26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb INCLUDE include)
  scalekeeper_fetch(
    re2 re2::re2 https://github.com/google/re2/archive/refs/tags/2022-06-01.tar.gz
    f89c61410a072e5cbcf8c27e3a778da7d6fd2f2b5b1445cd4f4508bee946ab0f INCLUDE .
    SOURCES re2/*.cc util/rune.cc util/strutil.cc)
endif()
