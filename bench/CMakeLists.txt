find_package(benchmark CONFIG REQUIRED)

# Optimised like the shim that Python compiles for users, but with its classes visible to C++.
file(GLOB shim_sources CONFIGURE_DEPENDS ../torch_ext/*.cpp)
add_library(torch_shim SHARED ${shim_sources})
target_compile_options(torch_shim PUBLIC ${TESSALLOC_SHIM_FLAGS} -fno-semantic-interposition)
target_include_directories(torch_shim INTERFACE ../torch_ext)
target_include_directories(torch_shim SYSTEM PUBLIC
  ${TESSALLOC_TORCH_INCLUDE} ${TESSALLOC_CUDA_INCLUDE})
target_link_directories(torch_shim PUBLIC ${TESSALLOC_TORCH_LIB})
target_link_libraries(torch_shim PUBLIC tessalloc c10 c10_cuda PRIVATE torch_cpu torch_cuda)

# Only compiled, so that it is checked like the rest.
add_library(cpu_shim OBJECT EXCLUDE_FROM_ALL ../torch_ext/cpu/cpu_allocator.cpp)
target_compile_options(cpu_shim PRIVATE ${TESSALLOC_SHIM_FLAGS})
target_include_directories(cpu_shim PRIVATE ../allocator/malloc)
target_include_directories(cpu_shim SYSTEM PRIVATE ${TESSALLOC_TORCH_INCLUDE})

add_executable(latency latency.cpp)
target_link_libraries(latency PRIVATE torch_shim benchmark::benchmark Threads::Threads)
# torch's libraries find the CUDA runtime themselves, when they are loaded.
target_link_options(latency PRIVATE LINKER:--allow-shlib-undefined)
