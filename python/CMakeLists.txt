option(SCALEKEEPER_PYTHON_EMULATED "Also build the extension on the CUDA emulator, for tests" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The extension links no part of PyTorch, so one build serves all its versions.
function(extension name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN scalekeeper
                      native/gradients.cpp native/module.cpp native/view.cpp ${ARGN})
  scalekeeper_target(${name})
  target_compile_definitions(${name} PRIVATE SCALEKEEPER_MODULE=${name})
  target_link_libraries(${name} PRIVATE scalekeeper::scalekeeper)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(ARGN)
    target_compile_definitions(${name} PRIVATE SCALEKEEPER_WITH_CUDA)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION scalekeeper)
endfunction()

if(SCALEKEEPER_WITH_CUDA)
  extension(_native native/resident.cpp)
  scalekeeper_library(python_kernels python_kernels native/publish.cu)
  target_link_libraries(python_kernels PUBLIC scalekeeper::cuda)
  target_link_libraries(_native PRIVATE python_kernels)
else()
  extension(_native)
endif()

if(SCALEKEEPER_PYTHON_EMULATED)
  if(NOT SCALEKEEPER_TESTS)
    add_subdirectory(../kernels/emulator emulator)
  endif()
  extension(_native_emulated native/resident.cpp ../tests/python/publish_emulated.cpp)
  target_link_libraries(_native_emulated PRIVATE scalekeeper::emulated)
endif()

install(TARGETS scalekeeper_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
