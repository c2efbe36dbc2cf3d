# cmake -S . -B build -DCMAKE_PREFIX_PATH="SCALEKEEPER_PREFIX;LIBTORCH"
#
# LIBTORCH is an unpacked LibTorch, or the `torch` folder of PyTorch's wheel.
cmake_minimum_required(VERSION 3.25)
project(scalekeeper_libtorch_example LANGUAGES CXX)

find_package(scalekeeper REQUIRED)

# find_package(Torch) serves too, but for a CUDA build of LibTorch it insists on a CUDA toolkit.
find_path(TORCH_INCLUDE torch/csrc/api/include/torch/torch.h REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(TORCH_C10 c10 REQUIRED)
find_library(TORCH_CUDA torch_cuda)
find_library(TORCH_C10_CUDA c10_cuda)

add_library(libtorch_and_scalekeeper INTERFACE)
target_include_directories(libtorch_and_scalekeeper SYSTEM
                           INTERFACE ${TORCH_INCLUDE} ${TORCH_INCLUDE}/torch/csrc/api/include)
target_link_libraries(libtorch_and_scalekeeper INTERFACE scalekeeper::scalekeeper ${TORCH_CPU}
                                                         ${TORCH_C10})
if(TORCH_CUDA AND TARGET scalekeeper::cuda AND TARGET CUDA::cudart_static)
  # Nothing names a symbol of torch_cuda, which registers its operations as it is loaded.
  target_link_libraries(
    libtorch_and_scalekeeper INTERFACE scalekeeper::cuda ${TORCH_C10_CUDA}
                                       -Wl,--push-state,--no-as-needed ${TORCH_CUDA} -Wl,--pop-state)
endif()

add_executable(libtorch_train train.cpp)
target_link_libraries(libtorch_train PRIVATE libtorch_and_scalekeeper)
