#pragma once

#include <vector>

#include "blocks/block.h"
#include "streams/stream_set.h"
#include "support/object_pool.h"

namespace tessalloc {

// A stream other than the owner that uses a block. Its tick is set when the block is freed.
struct StreamUse {
  Mark mark;
  StreamUse* next = nullptr;
};

// Freed blocks that other streams may still be using. Each waits in the queue of its first
// unfinished use, so that a stuck stream delays only its own blocks.
class DeferredFrees {
 public:
  bool empty() const { return queues_.empty(); }

  template <class Visit>
  void for_each(Visit&& visit) const {
    for (const Queue& queue : queues_) {
      for (const Block* block = queue.oldest; block; block = block->next) visit(*block);
    }
  }

  void record_use(Block* block, Stream& stream);

  // Whether the owner of a block being freed, or one of its other users, is capturing.
  static bool used_in_capture(const Block& block);

  // Notes how far the other users of a block have got, as it is freed.
  static void mark_uses(Block* block);

  // Takes a freed block whose uses have been marked.
  void enqueue(Block* block);

  // A block whose uses have all finished, or null.
  Block* pop_finished();

  // The oldest block of some queue that `waiter` can be ordered behind on the device, or null.
  // It then belongs to `waiter`. Adds the waits it queues to `stream_waits`.
  Block* pop_for(Stream& waiter, size_t& stream_waits);

 private:
  struct Queue {
    Stream* stream = nullptr;
    Block* oldest = nullptr;
    Block* newest = nullptr;
  };

  Block* unlink(Queue& queue, Block* before);
  void drop_first_use(Block* block);

  std::vector<Queue> queues_;  // only those that hold blocks, and so few
  ObjectPool<StreamUse> uses_;
};

}  // namespace tessalloc
