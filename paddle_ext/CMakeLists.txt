# It needs nothing of Paddle's or Python's to build. Their symbols are there when it is loaded.
add_library(tessalloc_paddle MODULE
  attach.cpp captures.cpp current_streams.cpp errors.cpp requests.cpp statistics.cpp)
target_link_libraries(tessalloc_paddle PRIVATE tessalloc)
set_target_properties(tessalloc_paddle PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON INSTALL_RPATH $ORIGIN)
if(SKBUILD)
  install(TARGETS tessalloc_paddle DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
