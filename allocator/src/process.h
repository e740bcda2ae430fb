// What concerns all allocators of a process: forks, and neighbours whom the device has refused.
#pragma once

namespace tessalloc {

class Allocator;

void enlist(Allocator& allocator);
void delist(Allocator& allocator);

}  // namespace tessalloc
