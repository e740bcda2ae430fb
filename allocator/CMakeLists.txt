include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Objects of their own, so that tests can reach what the library hides.
add_library(tessalloc_objects OBJECT
  retry/wrappers.cpp
  src/allocator.cpp
  src/api/boundary.cpp
  src/api/host.cpp
  src/api/inspect.cpp
  src/api/pools.cpp
  src/api/replay.cpp
  src/api/sharing.cpp
  src/api/tessalloc.cpp
  src/api/training.cpp
  src/backing/loans.cpp
  src/backing/page_pool.cpp
  src/backing/paged_backing.cpp
  src/backing/plain_backing.cpp
  src/backing/segments.cpp
  src/backing/spill.cpp
  src/backing/survey.cpp
  src/backing/window_plan.cpp
  src/backing/window_search.cpp
  src/blocks/arenas.cpp
  src/blocks/deferred_frees.cpp
  src/blocks/heap.cpp
  src/device/access.cpp
  src/device/boundaries.cpp
  src/device/device.cpp
  src/device/growth.cpp
  src/device/ledger.cpp
  src/device/out_of_memory.cpp
  src/device/postponed_release.cpp
  src/device/release.cpp
  src/device/requests.cpp
  src/device/snapshot.cpp
  src/device/spill_return.cpp
  src/device/waits.cpp
  src/driver/capture_watch.cpp
  src/driver/cuda_driver.cpp
  src/host/pinned_allocator.cpp
  src/host/pinned_heap.cpp
  src/pools/mapped_ranges.cpp
  src/pools/pool_set.cpp
  src/pools/private_pool.cpp
  src/process.cpp
  src/settings.cpp
  src/sharing/exports.cpp
  src/sharing/imports.cpp
  src/sharing/socket.cpp
  src/streams/progress.cpp
  src/streams/stream.cpp
  src/streams/stream_set.cpp
  src/support/host_memory.cpp
  src/support/linkage.cpp
  src/support/other_threads.cpp
  src/support/recorder.cpp
  src/support/units.cpp
  src/training/step_history.cpp
  src/training/timeline.cpp
  src/training/verdict.cpp)
set_source_files_properties(src/api/tessalloc.cpp PROPERTIES
  COMPILE_DEFINITIONS TESSALLOC_VERSION="${PROJECT_VERSION}")
target_include_directories(tessalloc_objects PUBLIC include src PRIVATE retry)
target_link_libraries(tessalloc_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tessalloc_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

add_library(tessalloc SHARED $<TARGET_OBJECTS:tessalloc_objects>)
add_library(tessalloc::tessalloc ALIAS tessalloc)
target_link_libraries(tessalloc PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The fork handlers and the retry library keep pointers into it.
target_link_options(tessalloc PRIVATE LINKER:-z,nodelete)
target_include_directories(tessalloc INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Its dlsym relies on a tail call, so it is optimised and free of sanitizers in every build.
add_library(tessalloc_retry MODULE retry/retry.cpp retry/wrappers.cpp)
target_compile_options(tessalloc_retry PRIVATE -O2 -fno-sanitize=all -fno-exceptions)
target_link_options(tessalloc_retry PRIVATE -fno-sanitize=all LINKER:--as-needed)
target_link_libraries(tessalloc_retry PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(tessalloc_retry PROPERTIES CXX_VISIBILITY_PRESET hidden)
# In a folder of its own, which may have to go on LD_LIBRARY_PATH.
install(TARGETS tessalloc_retry DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc)

add_subdirectory(malloc)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tessalloc)
install(TARGETS tessalloc EXPORT tessalloc)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT tessalloc NAMESPACE tessalloc:: FILE tessallocConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tessallocConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tessallocConfigVersion.cmake DESTINATION ${package_dir})
