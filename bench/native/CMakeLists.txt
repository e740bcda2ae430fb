list(TRANSFORM TESSALLOC_CUDA_INCLUDE APPEND /../lib*/libcudart.so.* OUTPUT_VARIABLE patterns)
file(GLOB runtimes ${patterns})
list(POP_FRONT runtimes runtime)
add_library(bench_torch INTERFACE)
target_compile_options(bench_torch INTERFACE ${TESSALLOC_SHIM_FLAGS})
target_include_directories(bench_torch INTERFACE ../../allocator/include ../../torch_ext)
target_include_directories(bench_torch SYSTEM INTERFACE
  ${TESSALLOC_TORCH_INCLUDE} ${TESSALLOC_CUDA_INCLUDE})
target_link_directories(bench_torch INTERFACE ${TESSALLOC_TORCH_LIB})
target_link_libraries(bench_torch INTERFACE c10 c10_cuda ${runtime} Threads::Threads ${CMAKE_DL_LIBS})
# torch's libraries find the rest of CUDA themselves, when they are loaded.
target_link_options(bench_torch INTERFACE LINKER:--allow-shlib-undefined)

# It loads the installed Tessalloc when it starts, so a change of policy needs no new build.
add_executable(player EXCLUDE_FROM_ALL player.cpp peer.cpp)
target_include_directories(player PRIVATE ../..)
target_link_libraries(player PRIVATE bench_torch)

if(NOT TESSALLOC_BUILD_BENCH)
  return()
endif()
find_package(benchmark CONFIG REQUIRED)

# Optimised like the shim that Python compiles for users, but with its classes visible to C++.
file(GLOB shim_sources CONFIGURE_DEPENDS ../../torch_ext/*.cpp)
add_library(torch_shim SHARED ${shim_sources})
target_compile_options(torch_shim PUBLIC -fno-semantic-interposition)
target_link_libraries(torch_shim PUBLIC tessalloc bench_torch PRIVATE torch_cpu torch_cuda)

# Only compiled, so that it is checked like the rest.
add_library(cpu_shim OBJECT EXCLUDE_FROM_ALL ../../torch_ext/cpu/cpu_allocator.cpp)
target_include_directories(cpu_shim PRIVATE ../../allocator/src/os/malloc)
target_link_libraries(cpu_shim PRIVATE bench_torch)

execute_process(
  COMMAND ${TESSALLOC_PYTHON} -c "import importlib.util as u
print(*u.find_spec('librmm').submodule_search_locations, end='/include')"
  OUTPUT_VARIABLE rmm COMMAND_ERROR_IS_FATAL ANY)
add_library(rmm_peer SHARED rmm_peer.cpp)
target_link_libraries(rmm_peer PRIVATE bench_torch)
target_include_directories(rmm_peer SYSTEM BEFORE PRIVATE
  ${rmm} ${rmm}/rapids ${rmm}/rapids/libcudacxx)
target_compile_definitions(rmm_peer PRIVATE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
                           FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL SPDLOG_ACTIVE_LEVEL=6)
set_target_properties(rmm_peer PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_executable(latency latency.cpp peer.cpp)
target_link_libraries(latency PRIVATE torch_shim rmm_peer benchmark::benchmark)
target_link_options(latency PRIVATE LINKER:--no-as-needed)  # it finds RMM by name
