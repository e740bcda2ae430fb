# Our part of the two jemalloc libraries is compiled in every build, so that it is always checked.
add_library(malloc_preload OBJECT preload.cpp)
add_library(malloc_late OBJECT late.cpp idle_trim.cpp)
foreach(kind preload late)
  target_compile_options(malloc_${kind} PRIVATE -fno-exceptions -fno-sanitize=all)
  set_target_properties(malloc_${kind} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endforeach()

if(TESSALLOC_BUILD_JEMALLOC)
  include(${PROJECT_SOURCE_DIR}/cmake/Jemalloc.cmake)
endif()
if(JEMALLOC_SOURCE)
  add_jemalloc(jemalloc_preload)
elseif(JEMALLOC_SYSTEM_LIBRARY)
  link_jemalloc(jemalloc_preload ${JEMALLOC_SYSTEM_LIBRARY})
else()
  return()
endif()
add_library(tessalloc_jemalloc MODULE $<TARGET_OBJECTS:malloc_preload>)
target_link_libraries(tessalloc_jemalloc PRIVATE jemalloc_preload)
target_link_options(tessalloc_jemalloc PRIVATE LINKER:--as-needed)
install(TARGETS tessalloc_jemalloc DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc)

# The second library needs other names for its functions, so only the source can give it.
if(NOT JEMALLOC_SOURCE)
  return()
endif()
# A library that is loaded late gets no static thread-local storage.
add_jemalloc(jemalloc_late --with-jemalloc-prefix=tessalloc_je_ --disable-initial-exec-tls
             "CFLAGS=-O1 -fno-unroll-loops")
add_library(tessalloc_late SHARED $<TARGET_OBJECTS:malloc_late>)
target_link_libraries(tessalloc_late PRIVATE jemalloc_late)
target_link_options(tessalloc_late PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic LINKER:--as-needed)
install(TARGETS tessalloc_late DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc)
install(FILES late.h DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc)
install(FILES ${JEMALLOC_SOURCE}/COPYING DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessalloc
        RENAME jemalloc-COPYING)
