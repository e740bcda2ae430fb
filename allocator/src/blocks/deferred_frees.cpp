#include "blocks/deferred_frees.h"

#include <algorithm>
#include <utility>

namespace tessalloc {

void DeferredFrees::record_use(Block* block, Stream& stream) {
  if (block->mark.stream == &stream) return;
  for (const StreamUse* use = block->uses; use; use = use->next) {
    if (use->stream == &stream) return;
  }
  if (stream.index() >= queues_.size()) queues_.resize(stream.index() + 1);
  StreamUse* use = uses_.take();
  *use = {&stream, 0, block->uses};
  block->uses = use;
}

bool DeferredFrees::used_in_capture(const Block& block) {
  for (const StreamUse* use = block.uses; use; use = use->next) {
    if (use->stream->capturing()) return true;
  }
  return block.mark.stream->persistent() && block.mark.stream->capturing();
}

void DeferredFrees::mark_uses(Block* block) {
  for (StreamUse* use = block->uses; use; use = use->next) {
    use->tick = use->stream->uses().tick();
    use->stream->fence_uses();
  }
}

void DeferredFrees::enqueue(Block* block) {
  Stream* stream = block->uses->stream;
  Queue& queue = queues_[stream->index()];
  if (!queue.oldest) waiting_.push_back(stream);
  block->next = nullptr;
  (queue.oldest ? queue.newest->next : queue.oldest) = block;
  queue.newest = block;
}

Block* DeferredFrees::pop_finished(size_t& streams) {
  streams = std::min(streams, waiting_.size());
  while (streams > 0 && !waiting_.empty()) {
    if (next_asked_ >= waiting_.size()) next_asked_ = 0;
    Stream& stream = *waiting_[next_asked_];
    Queue& queue = queues_[stream.index()];
    Block* block = queue.oldest;
    if (!block->uses->finished()) {
      if (stream.persistent()) stream.fence_uses();  // if that failed, or a capture ruled it out
      stream.uses().poll();
    }
    if (!block->uses->finished()) {
      ++next_asked_;
      --streams;
      continue;
    }
    queue.oldest = block->next;
    if (!queue.oldest) waiting_.erase(waiting_.begin() + static_cast<ptrdiff_t>(next_asked_));
    uses_.give(std::exchange(block->uses, block->uses->next));
    if (!block->uses) return block;
    enqueue(block);
    streams = std::min(streams + 1, waiting_.size());  // its next stream may have been asked
  }
  return nullptr;
}

std::vector<Progress*> DeferredFrees::unfinished() const {
  std::vector<Progress*> found;
  for_each([&](const Block& block) REQUIRES(block_lock) {
    for (const StreamUse* use = block.uses; use; use = use->next) {
      if (!use->finished()) found.push_back(&use->stream->uses());
    }
  });
  return found;
}

std::optional<DeferredFrees::Oldest> DeferredFrees::oldest_fence() const {
  std::optional<Oldest> oldest;
  for (Stream* stream : waiting_) {
    const Tick freed = queue_of(*stream).oldest->mark.tick;
    const auto fence = stream->uses().oldest_fence();
    if (fence && (!oldest || freed < oldest->freed)) oldest = {*fence, freed};
  }
  return oldest;
}

}  // namespace tessalloc
