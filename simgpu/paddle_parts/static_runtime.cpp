// Paddle 2.6 has the CUDA runtime linked into its libraries, where preloading cannot replace it,
// and NVIDIA's runtime cannot start on the simulated driver. So in this process's memory each of
// its entry points becomes a jump to the simulator's. static_runtime.py says where they are.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

void write_jump(char* from, void* to) {
  std::array<unsigned char, 14> code = {0xff, 0x25};  // x86-64: jump to the address that follows
  std::memcpy(&code[6], &to, sizeof to);
  const size_t into_page = reinterpret_cast<uintptr_t>(from) % static_cast<size_t>(getpagesize());
  const auto protect = [&](int access) {
    if (mprotect(from - into_page, into_page + code.size(), access) == 0) return;
    std::perror("simgpu: cannot redirect a static runtime");
    std::abort();
  };
  protect(PROT_READ | PROT_WRITE);
  std::memcpy(from, code.data(), code.size());
  protect(PROT_READ | PROT_EXEC);
}

void* simulated(const char* name) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&write_jump), &self);
  return dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

}  // namespace

// The profiler's hook, which each library calls before its constructors. Those of iostreams may
// not have run either.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern "C" void __gmon_start__() {
  const char* tables = std::getenv("SIMGPU_STATIC_RUNTIMES");  // NOLINT(concurrency-mt-unsafe)
  Dl_info library;
  if (!tables || !dladdr(__builtin_return_address(0), &library)) return;
  const std::string file = library.dli_fname;
  const std::string path = std::string(tables) + '/' + file.substr(file.rfind('/') + 1) + ".txt";
  std::FILE* table = std::fopen(path.c_str(), "re");
  if (!table) return;
  std::array<char, 128> line = {};
  while (std::fgets(line.data(), line.size(), table)) {
    line[std::strcspn(line.data(), "\n")] = '\0';
    char* space = nullptr;
    const size_t offset = std::strtoul(line.data(), &space, 16);
    // One that is not simulated stays NVIDIA's, and fails.
    if (void* function = simulated(space + 1)) {
      write_jump(static_cast<char*>(library.dli_fbase) + offset, function);
    }
  }
  static_cast<void>(std::fclose(table));
}
