# Builds jemalloc from its makers' release. Leaves JEMALLOC_SOURCE unset if that cannot be had.
include(ExternalProject)

set(TESSALLOC_JEMALLOC_ARCHIVE "$ENV{TESSALLOC_JEMALLOC_ARCHIVE}" CACHE FILEPATH
  "jemalloc-5.3.0.tar.bz2, for a machine that cannot download it")
set(jemalloc_version 5.3.0)
set(jemalloc_sha256 2db82d1e7119df3e71b7640219b6dfe84789bc0537983c3b7ac4f7189aecfeaa)

function(is_jemalloc_release file result)
  set(found "")
  if(EXISTS "${file}")
    file(SHA256 "${file}" found)
  endif()
  string(COMPARE EQUAL "${found}" ${jemalloc_sha256} same)
  set(${result} ${same} PARENT_SCOPE)
endfunction()

# Clusters often reach nothing but their distribution's mirror, which holds the same file.
function(download_jemalloc file)
  set(v ${jemalloc_version})
  set(urls https://github.com/jemalloc/jemalloc/releases/download/${v}/jemalloc-${v}.tar.bz2)
  execute_process(COMMAND apt-get indextargets --no-release-info --format "$(REPO_URI)"
    OUTPUT_VARIABLE mirrors ERROR_QUIET)
  string(REGEX MATCHALL "http[^\n]+/(debian|ubuntu)/" mirrors "${mirrors}")
  list(REMOVE_DUPLICATES mirrors)
  foreach(area main universe)
    list(TRANSFORM mirrors APPEND pool/${area}/j/jemalloc/jemalloc_${v}.orig.tar.bz2
      OUTPUT_VARIABLE copies)
    list(APPEND urls ${copies})
  endforeach()
  foreach(url IN LISTS urls)
    is_jemalloc_release("${file}" done)
    if(NOT done)
      file(DOWNLOAD ${url} "${file}" TIMEOUT 60 INACTIVITY_TIMEOUT 15 STATUS ignored)
    endif()
  endforeach()
endfunction()

set(archive "${TESSALLOC_JEMALLOC_ARCHIVE}")
if(NOT archive)
  set(archive ${PROJECT_BINARY_DIR}/jemalloc.tar.bz2)
  download_jemalloc("${archive}")
endif()
is_jemalloc_release("${archive}" have_jemalloc)
find_program(GNU_MAKE NAMES gmake make)
if(TESSALLOC_JEMALLOC_ARCHIVE AND NOT have_jemalloc)
  message(FATAL_ERROR "${archive} is not the release archive of jemalloc ${jemalloc_version}")
elseif(NOT have_jemalloc OR NOT GNU_MAKE)
  message(WARNING "Building without jemalloc, which needs make, and a network or its archive in "
                  "TESSALLOC_JEMALLOC_ARCHIVE")
  return()
endif()

set(JEMALLOC_SOURCE ${PROJECT_BINARY_DIR}/jemalloc-${jemalloc_version})
if(NOT EXISTS ${JEMALLOC_SOURCE}/configure)
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION ${PROJECT_BINARY_DIR})
endif()

# jemalloc refuses to start on pages larger than those it was built for, and by default takes the
# build machine's. ARM and POWER kernels come with pages of up to 64 KiB, as on Grace Hopper. The
# default huge page varies too, by the kernel's command line.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(jemalloc_lg_page 12)
else()
  set(jemalloc_lg_page 16)
endif()

# A static library NAME, configured with the remaining arguments.
function(add_jemalloc name)
  set(folder ${PROJECT_BINARY_DIR}/${name})
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  # By a relative path, since configure refuses one with a space.
  ExternalProject_Add(${name}_build SOURCE_DIR ${JEMALLOC_SOURCE} BINARY_DIR ${folder}
    CONFIGURE_COMMAND sh ../jemalloc-${jemalloc_version}/configure --quiet --disable-cxx
                      --disable-doc --with-lg-page=${jemalloc_lg_page} --with-lg-hugepage=21
                      "EXTRA_CFLAGS=-g0 -w" ${ARGN}
    BUILD_COMMAND ${GNU_MAKE} --silent -j${cores} lib/libjemalloc_pic.a
    BUILD_BYPRODUCTS ${folder}/lib/libjemalloc_pic.a
    INSTALL_COMMAND "")
  add_library(${name} INTERFACE)
  add_dependencies(${name} ${name}_build)
  target_link_libraries(${name} INTERFACE
    -Wl,--whole-archive ${folder}/lib/libjemalloc_pic.a -Wl,--no-whole-archive
    Threads::Threads ${CMAKE_DL_LIBS} m)
endfunction()
