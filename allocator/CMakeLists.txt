include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Objects of their own, so that tests can reach what the library hides.
if(WIN32)
  file(GLOB core_sources CONFIGURE_DEPENDS src/*.cpp src/*/*.cpp)
  # Last in their batch, which keeps the macros of windows.h from the other sources.
  file(GLOB last_sources CONFIGURE_DEPENDS src/os/windows/*.cpp)
else()
  file(GLOB core_sources CONFIGURE_DEPENDS src/*.cpp src/*/*.cpp src/os/linux/*.cpp)
  set(last_sources src/os/preload/wrappers.cpp)
endif()
add_library(tessalloc_objects OBJECT ${core_sources} ${last_sources})
target_compile_definitions(tessalloc_objects PRIVATE TESSALLOC_VERSION="${PROJECT_VERSION}")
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

if(WIN32)
  include(src/os/windows/Library.cmake)
  return()
endif()

# The fork handlers and the retry library keep pointers into it.
target_link_options(tessalloc PRIVATE LINKER:-z,nodelete)

# Every child process loads it, so it needs no sanitizer's runtime. LTO would not see its dlsym.
add_library(tessalloc_retry MODULE src/os/preload/retry.cpp src/os/preload/wrappers.cpp)
target_compile_options(tessalloc_retry PRIVATE -O2 -fno-lto -fno-sanitize=all -fno-exceptions)
target_link_options(tessalloc_retry PRIVATE -fno-sanitize=all LINKER:--as-needed)
target_link_libraries(tessalloc_retry PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(tessalloc_retry PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
# In a folder of its own, which may have to go on LD_LIBRARY_PATH.
install(TARGETS tessalloc_retry DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc)

add_subdirectory(src/os/malloc)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tessalloc)
install(TARGETS tessalloc EXPORT tessalloc)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT tessalloc NAMESPACE tessalloc:: FILE tessallocConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tessallocConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tessallocConfigVersion.cmake DESTINATION ${package_dir})
