option(SCALEKEEPER_PYTHON_EMULATED "Also build the extension on the CUDA emulator, for tests" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Distributions carry a DLPack that is too old to have the exchange API. The build requirement
# apache-tvm-ffi, which is installed beside nanobind, has the present one.
find_path(
  DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED NO_DEFAULT_PATH
  PATHS ${nanobind_DIR}/../../tvm_ffi/3rdparty/dlpack/include)

# The extension links no part of PyTorch, so one build serves all its versions.
# A second argument names the library that has the CUDA code.
function(extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN scalekeeper
                      native/engine.cpp native/gradients.cpp native/module.cpp native/origin.cpp
                      native/torch.cpp)
  scalekeeper_target(${name})
  # GCC 12 takes the empty std::optional in nanobind's casters for an unset string.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_compile_definitions(${name} PRIVATE SCALEKEEPER_MODULE=${name})
  target_link_libraries(${name} PRIVATE scalekeeper::scalekeeper ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(ARGN)
    target_compile_definitions(${name} PRIVATE SCALEKEEPER_WITH_CUDA)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION scalekeeper)
endfunction()

if(SCALEKEEPER_WITH_CUDA)
  extension(_native scalekeeper::cuda)
else()
  extension(_native)
endif()

if(SCALEKEEPER_PYTHON_EMULATED)
  if(NOT SCALEKEEPER_TESTS)
    add_subdirectory(../kernels/emulator emulator)
  endif()
  extension(_native_emulated scalekeeper::emulated)
endif()

install(TARGETS scalekeeper_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
