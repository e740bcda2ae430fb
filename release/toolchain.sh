# Sourced by scripts/wheel: a compiler whose output runs wherever manylinux_2_28 does.
WORK=$PWD/build/manylinux
TOOLCHAIN=$WORK/toolchain-1  # count up when its recipe changes
GNU=$TOOLCHAIN/gcc/bin/x86_64-conda-linux-gnu

# The libraries pass exceptions and types to and from torch and Paddle, so they use the process's
# own libstdc++. They are linked against GCC 7's, whose symbols manylinux_2_28 promises. What GCC 13's
# headers need beyond those comes from these members of its archive, which must hold no state that
# the process shares. So cow-string-inst.o, with its empty string, may never be among them.
NEWER_MEMBERS='eh_ptr|fs_dir|fs_ops|fs_path|functexcept|futex|snprintf_lite|sstream-inst|string-inst'

make_cxx_library() (
  mkdir "$TOOLCHAIN/link" && cd "$TOOLCHAIN/link"
  archive=$("$GNU-g++" -print-file-name=libstdc++.a)
  "$GNU-ar" t "$archive" | grep -Ex "(lt[0-9]+-)?($NEWER_MEMBERS)\.o" | xargs "$GNU-ar" x "$archive"
  # The handler for std::terminate is state, so the process's own function calls it.
  "$GNU-objcopy" --redefine-sym _ZN10__cxxabiv111__terminateEPFvvE=_ZSt9terminatev eh_ptr.o
  "$GNU-ar" rcs libstdc++_newer.a ./*.o
  cp -L ../old/lib/libstdc++.so.6 .
  echo 'GROUP(libstdc++.so.6 libstdc++_newer.a)' >libstdc++.so
)

make_toolchain() {
  echo "setting up GCC 13 for glibc 2.28 in build/" >&2
  rm -rf "$TOOLCHAIN" "$WORK/cmake" "$WORK/shims"
  from_conda_forge "$TOOLCHAIN/gcc" gxx_linux-64=13 sysroot_linux-64=2.28
  from_conda_forge "$TOOLCHAIN/old" --no-deps libstdcxx-ng=7.3.0
  # Or each library would look for others in this folder. With -i, conda's cache keeps its copy.
  sed -i 's/%{!static:-rpath [^}]*}//' "$TOOLCHAIN"/gcc/lib/gcc/*/*/specs
  make_cxx_library
  touch "$TOOLCHAIN/done"
}

use_toolchain() {
  [[ -f $TOOLCHAIN/done ]] || make_toolchain
  # Flags such as -march=native would tie the wheel to this machine.
  unset CFLAGS CPPFLAGS CXXFLAGS CPATH LIBRARY_PATH LD_RUN_PATH CMAKE_ARGS
  export CC=$GNU-gcc CXX=$GNU-g++ AR=$GNU-ar NM=$GNU-nm
  export LDFLAGS="-L$TOOLCHAIN/link -Wl,--exclude-libs,libstdc++_newer.a -Wl,--gc-sections"
}
