# The settings that every target of this project is compiled with.
function(scalekeeper_target target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${scalekeeper_SOURCE_DIR})
  # Results must equal the reference, so a product and a sum are never fused behind our back.
  set(cxx -Wall -Wextra -Wshadow -ffp-contract=off -fno-fast-math)
  # CMake 3.25 does not know CUDA C++20.
  set(cuda -std=c++20 --fmad=false -Xcompiler=-Wall -Wno-deprecated-gpu-targets)
  if(SCALEKEEPER_WERROR)
    list(APPEND cxx -Werror)
    list(APPEND cuda -Werror=all-warnings -Xptxas=--warn-on-spills)
  endif()
  target_compile_options(${target} BEFORE PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cxx}>"
                                           "$<$<COMPILE_LANGUAGE:CUDA>:${cuda}>")
  if(SCALEKEEPER_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${sanitizers} -D_GLIBCXX_ASSERTIONS)
    # Coverage feedback slows the kernels' loops tenfold if it traces comparisons too.
    if(target MATCHES "kernel|emulated")
      target_compile_options(${target} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
    elseif(NOT target MATCHES "_tests$|^scaler_properties$|^on_any_backend$|_cli$")
      target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
    endif()
    target_link_options(${target} PUBLIC ${sanitizers})
  endif()
endfunction()

# A static library with an alias scalekeeper::NAME, which is also its installed name.
function(scalekeeper_library target name)
  add_library(${target} STATIC ${ARGN})
  add_library(scalekeeper::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  scalekeeper_target(${target})
  if(IS_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(
      ${target} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                       $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  endif()
endfunction()

function(scalekeeper_executable target)
  add_executable(${target} ${ARGN})
  scalekeeper_target(${target})
endfunction()
