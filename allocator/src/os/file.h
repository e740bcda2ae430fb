#pragma once

#include <cstddef>
#include <string>

#include "os/descriptor.h"

namespace tessalloc::os {

// False if something is at the path that is no regular file which we may read and write.
bool may_open_for_writing(const std::string& path);
// Whether the path names a device, a pipe or a socket.
bool is_special_file(const std::string& path);

// A file that is open for reading and writing. A failure throws std::system_error.
class File {
 public:
  File() = default;
  // Creates the file if it is missing.
  explicit File(const std::string& path);

  int descriptor() const { return descriptor_.number(); }

  // False if another process has locked the file. The lock lasts until the file is closed.
  bool try_lock() const;

  size_t size() const;
  // Returns how many bytes there were.
  size_t read_at(size_t offset, void* data, size_t bytes) const;
  void write_at(size_t offset, const void* data, size_t bytes) const;
  void clear() const;
  // Takes the disk's room now, while running out of it is still an error code.
  void extend(size_t from, size_t to) const;

 private:
  Descriptor descriptor_;
};

}  // namespace tessalloc::os
