// Changes what the libraries of this process are linked to, after they have been loaded.
#pragma once

namespace tessalloc::os {

struct Relinking {
  bool (*matches)(const char* name);
  void* (*replacement)(const char* name, void* function);
  // Libraries with this in their file's name give the replacements to all who look them up later.
  const char* providers;
  // Whether a provider's calls of its own functions are replaced too. `replacement` is then also
  // given the stubs of lazy imports, and must ignore them.
  bool includes_own_calls = false;
};

// Replaces the matching functions wherever a library has imported them, and in the providers'
// symbol tables. An address that dlsym has handed out already stays as it is. False if the system
// forbade some change.
bool relink(const Relinking& relinking);

// Replaces one import, only in the library that holds `address`. False if it has none of that name,
// or the system forbade the change.
bool relink_import(const void* address, const char* name, void* replacement);

}  // namespace tessalloc::os
