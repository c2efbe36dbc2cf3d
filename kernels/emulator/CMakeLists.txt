# The real .cu sources, compiled as C++ against stand-ins for CUDA's headers.
find_package(Boost 1.81 REQUIRED COMPONENTS context)

set(sources ../cuda/tensor_list.cu ../../scaler/cuda/device_ledger.cu
            ../../scaler/cuda/gpus.cu ../../scaler/cuda/scaler.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
scalekeeper_library(scalekeeper_emulated emulated grid.cpp runtime.cpp ${sources})
target_compile_definitions(scalekeeper_emulated PUBLIC SCALEKEEPER_EMULATED_CUDA)
# CUDA code reads an array of 16-bit values through uint4, which nvcc allows.
target_compile_options(scalekeeper_emulated PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas
                                                    $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
target_link_libraries(scalekeeper_emulated PUBLIC scalekeeper::scalekeeper PRIVATE Boost::context)
