# Asks a Python that has torch and tessalloc where the headers and libraries are, so that tests and
# benchmarks are built against the same ones as the shim.
set(TESSALLOC_PYTHON python3 CACHE STRING "A Python with torch and tessalloc installed")

if(NOT TESSALLOC_SHIM_FLAGS)
  execute_process(
    COMMAND ${TESSALLOC_PYTHON} -c "from tessalloc._adapters.torch import toolchain as t
import torch
flags = t.compile_flags(torch.__version__)
for paths in t.cuda_include_dirs(), t.torch_include_dirs(), [t.torch_library_dir()], flags:
    print(*paths, sep=';')"
    OUTPUT_VARIABLE lines COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "([^\n]*)\n([^\n]*)\n([^\n]*)\n([^\n]*)\n$" lines "${lines}")
  set(TESSALLOC_CUDA_INCLUDE "${CMAKE_MATCH_1}" CACHE INTERNAL "")
  set(TESSALLOC_TORCH_INCLUDE "${CMAKE_MATCH_2}" CACHE INTERNAL "")
  set(TESSALLOC_TORCH_LIB "${CMAKE_MATCH_3}" CACHE INTERNAL "")
  set(TESSALLOC_SHIM_FLAGS "${CMAKE_MATCH_4}" CACHE INTERNAL "")
endif()
