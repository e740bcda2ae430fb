find_package(benchmark CONFIG REQUIRED)

# Optimised like the shim that Python compiles for users, but with its classes visible to C++.
file(GLOB shim_sources CONFIGURE_DEPENDS ../../torch_ext/*.cpp)
add_library(torch_shim SHARED ${shim_sources})
target_compile_options(torch_shim PUBLIC ${TESSALLOC_SHIM_FLAGS} -fno-semantic-interposition)
target_include_directories(torch_shim INTERFACE ../../torch_ext)
target_include_directories(torch_shim SYSTEM PUBLIC
  ${TESSALLOC_TORCH_INCLUDE} ${TESSALLOC_CUDA_INCLUDE})
target_link_directories(torch_shim PUBLIC ${TESSALLOC_TORCH_LIB})
target_link_libraries(torch_shim PUBLIC tessalloc c10 c10_cuda PRIVATE torch_cpu torch_cuda)

# Only compiled, so that it is checked like the rest.
add_library(cpu_shim OBJECT EXCLUDE_FROM_ALL ../../torch_ext/cpu/cpu_allocator.cpp)
target_compile_options(cpu_shim PRIVATE ${TESSALLOC_SHIM_FLAGS})
target_include_directories(cpu_shim PRIVATE ../../allocator/src/os/malloc)
target_include_directories(cpu_shim SYSTEM PRIVATE ${TESSALLOC_TORCH_INCLUDE})

execute_process(
  COMMAND ${TESSALLOC_PYTHON} -c "import importlib.util as u
print(*u.find_spec('librmm').submodule_search_locations, end='/include')"
  OUTPUT_VARIABLE rmm COMMAND_ERROR_IS_FATAL ANY)
add_library(peers OBJECT peer.cpp rmm_peer.cpp)
target_link_libraries(peers PUBLIC torch_shim Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(peers SYSTEM BEFORE PRIVATE ${rmm} ${rmm}/rapids ${rmm}/rapids/libcudacxx)
target_compile_definitions(peers PRIVATE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
                           FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL SPDLOG_ACTIVE_LEVEL=6)
list(TRANSFORM TESSALLOC_CUDA_INCLUDE APPEND /../lib*/libcudart.so.* OUTPUT_VARIABLE patterns)
file(GLOB runtimes ${patterns})
list(GET runtimes 0 runtime)

foreach(program latency replay)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE ../..)
  target_link_libraries(${program} PRIVATE peers ${runtime})
  # torch's libraries find the rest of CUDA themselves, when they are loaded.
  target_link_options(${program} PRIVATE LINKER:--allow-shlib-undefined)
endforeach()
target_link_libraries(latency PRIVATE benchmark::benchmark)
