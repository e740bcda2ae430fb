// Shared libraries and their symbols.
#pragma once

namespace tessalloc::os {

// Returns null on failure, and then `last_loader_error` says why.
void* open_library(const char* name);
const char* last_loader_error();

// Each of these returns null for a symbol that is not there.
void* find_symbol(void* library, const char* name);
void* find_global_symbol(const char* name);
// Searches that library and its dependencies, if the process has loaded it.
void* find_symbol_in_loaded(const char* path, const char* name);

}  // namespace tessalloc::os
