include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Objects of their own, so that tests can reach what the library hides.
add_library(tessalloc_objects OBJECT
  src/allocator.cpp
  src/api/boundary.cpp
  src/api/replay.cpp
  src/api/tessalloc.cpp
  src/backing/loans.cpp
  src/backing/page_pool.cpp
  src/backing/paged_backing.cpp
  src/backing/plain_backing.cpp
  src/backing/survey.cpp
  src/backing/window_plan.cpp
  src/backing/window_search.cpp
  src/blocks/arenas.cpp
  src/blocks/deferred_frees.cpp
  src/blocks/heap.cpp
  src/device_allocator.cpp
  src/driver/cuda_driver.cpp
  src/settings.cpp
  src/streams/stream.cpp
  src/streams/stream_set.cpp
  src/support/units.cpp)
set_source_files_properties(src/api/tessalloc.cpp PROPERTIES
  COMPILE_DEFINITIONS TESSALLOC_VERSION="${PROJECT_VERSION}")
target_include_directories(tessalloc_objects PUBLIC include src)
target_link_libraries(tessalloc_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tessalloc_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

add_library(tessalloc SHARED $<TARGET_OBJECTS:tessalloc_objects>)
add_library(tessalloc::tessalloc ALIAS tessalloc)
target_link_libraries(tessalloc PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(tessalloc INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tessalloc)
install(TARGETS tessalloc EXPORT tessalloc)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT tessalloc NAMESPACE tessalloc:: FILE tessallocConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tessallocConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tessallocConfigVersion.cmake DESTINATION ${package_dir})
