# Libraries that the Python tests load, each built when first needed.
function(add_probe name source)
  add_library(${name} MODULE EXCLUDE_FROM_ALL ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${TESSALLOC_CUDA_INCLUDE})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} ${ARGN})
endfunction()

# Its runtime is whichever the process has loaded.
add_probe(neighbour neighbour.cpp)

add_probe(quota quota.cpp)

# The library that `tessalloc run` preloads, from a compiler that makes no tail call.
set(preload ../../allocator/src/os/preload)
add_probe(unoptimised_retry "${preload}/retry.cpp;${preload}/wrappers.cpp")
target_compile_options(unoptimised_retry PRIVATE -O0)
set_target_properties(unoptimised_retry PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)

# Linked as NCCL is: with a runtime of its own, which no other library can see or replace.
list(TRANSFORM TESSALLOC_CUDA_INCLUDE APPEND /../lib OUTPUT_VARIABLE beside_headers)
find_library(STATIC_RUNTIME libcudart_static.a HINTS ${beside_headers} /usr/local/cuda/lib64)
if(STATIC_RUNTIME)
  add_probe(static_neighbour neighbour.cpp ${STATIC_RUNTIME} Threads::Threads rt)
  target_link_options(static_neighbour PRIVATE LINKER:--exclude-libs,ALL)
endif()

add_probe(c10_probe c10_probe.cpp c10 c10_cuda)
target_compile_options(c10_probe PRIVATE ${TESSALLOC_SHIM_FLAGS} -O0)
target_include_directories(c10_probe SYSTEM PRIVATE ${TESSALLOC_TORCH_INCLUDE})
target_link_directories(c10_probe PRIVATE ${TESSALLOC_TORCH_LIB})
