add_library(simgpu SHARED
  captures.cpp control.cpp driver_api.cpp graph_api.cpp libraries.cpp machine.cpp memory.cpp
  memory_sharing.cpp module_api.cpp nccl_api.cpp queues.cpp runtime_api.cpp sharing_api.cpp)
target_include_directories(simgpu SYSTEM PUBLIC ${TESSALLOC_CUDA_INCLUDE})
target_include_directories(simgpu INTERFACE ..)
target_link_libraries(simgpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(simgpu PRIVATE LINKER:-Bsymbolic)
set_target_properties(simgpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

# PyTorch opens NVML by this name.
add_custom_command(TARGET simgpu POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 libnvidia-ml.so.1)
