scalekeeper_library(
  scalekeeper scalekeeper
  accumulator.cpp
  call_order.cpp
  checkpoint.cpp
  checkpoint_migration.cpp
  deepspeed.cpp
  engine/engine.cpp
  engine/gradients.cpp
  engine/state_store.cpp
  evidence.cpp
  machine/msm.cpp
  origin.cpp
  policy.cpp
  relaxed_json.cpp
  reports/journal.cpp
  reports/log.cpp
  reports/messages.cpp
  reports/names.cpp
  reports/skip_tally.cpp
  reports/trend.cpp
  scaler.cpp)
target_link_libraries(
  scalekeeper
  PUBLIC scalekeeper::kernels
  PRIVATE fmt::fmt $<BUILD_INTERFACE:Boost::headers>
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

if(SCALEKEEPER_WITH_CUDA)
  scalekeeper_library(scalekeeper_cuda cuda ../kernels/cuda/tensor_list.cu
                      cuda/device_ledger.cu cuda/gpus.cu cuda/scaler.cu)
  set_target_properties(scalekeeper_cuda PROPERTIES LINKER_LANGUAGE CXX)
  target_compile_definitions(scalekeeper_cuda INTERFACE SCALEKEEPER_LINKS_CUDA)
  target_link_libraries(
    scalekeeper_cuda
    PUBLIC scalekeeper::scalekeeper CUDA::cudart_static
    PRIVATE $<BUILD_INTERFACE:Boost::headers>)
endif()
