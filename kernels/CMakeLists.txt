scalekeeper_library(scalekeeper_kernels kernels arguments.cpp reference.cpp cpu/checksums.cpp cpu/helpers.cpp
                    cpu/slice.cpp cpu/threads.cpp)
target_link_libraries(scalekeeper_kernels PRIVATE fmt::fmt hwy::hwy OpenMP::OpenMP_CXX Threads::Threads)
