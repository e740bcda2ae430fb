#include "blocks/deferred_frees.h"

#include <algorithm>
#include <utility>

namespace tessalloc {
namespace {

bool can_wait_for(const Block& block, const Stream& waiter) {
  // A cell goes back to its slab, which cannot change streams.
  if (block.slab && block.mark.stream != &waiter) return false;
  // A graph may be replayed on any stream, where a wait queued now means nothing.
  if (!block.slab && block.segment->heap >= kHeaps) return false;
  const auto reachable = [&](Mark mark) { return mark.stream == &waiter || mark.awaitable(); };
  for (const StreamUse* use = block.uses; use; use = use->next) {
    if (!reachable(use->mark)) return false;
  }
  return reachable(block.mark);
}

}  // namespace

void DeferredFrees::record_use(Block* block, Stream& stream) {
  if (block->mark.stream == &stream) return;
  for (const StreamUse* use = block->uses; use; use = use->next) {
    if (use->mark.stream == &stream) return;
  }
  StreamUse* use = uses_.take();
  *use = {{&stream, 0}, block->uses};
  block->uses = use;
}

bool DeferredFrees::used_in_capture(const Block& block) {
  for (const StreamUse* use = block.uses; use; use = use->next) {
    if (use->mark.stream->capturing()) return true;
  }
  return block.mark.stream->persistent() && block.mark.stream->capturing();
}

void DeferredFrees::mark_uses(Block* block) {
  for (StreamUse* use = block->uses; use; use = use->next) {
    use->mark = use->mark.stream->mark();
    use->mark.stream->fence();
  }
}

Block* DeferredFrees::pop_finished() {
  for (size_t i = 0; i < queues_.size();) {
    Queue& queue = queues_[i];
    const Mark awaited = queue.oldest->uses->mark;
    if (!awaited.finished()) queue.stream->poll();
    if (!awaited.finished()) {
      ++i;
      continue;
    }
    Block* block = unlink(queue, nullptr);
    drop_first_use(block);
    if (!block->uses) return block;
    enqueue(block);
  }
  return nullptr;
}

Block* DeferredFrees::pop_for(Stream& waiter, size_t& stream_waits) {
  for (Queue& queue : queues_) {
    Block* before = nullptr;
    Block* block = queue.oldest;
    while (block && !can_wait_for(*block, waiter)) before = std::exchange(block, block->next);
    if (!block) continue;

    Prerequisites prerequisites(waiter);
    prerequisites.add(block->mark);
    for (const StreamUse* use = block->uses; use; use = use->next) prerequisites.add(use->mark);
    stream_waits += prerequisites.enforce();

    unlink(queue, before);
    while (block->uses) drop_first_use(block);
    block->mark = waiter.mark();
    return block;
  }
  return nullptr;
}

void DeferredFrees::enqueue(Block* block) {
  Stream* stream = block->uses->mark.stream;
  block->next = nullptr;
  const auto queue = std::find_if(queues_.begin(), queues_.end(),
                                  [&](const Queue& other) { return other.stream == stream; });
  if (queue == queues_.end()) {
    queues_.push_back({stream, block, block});
  } else {
    queue->newest = queue->newest->next = block;
  }
}

Block* DeferredFrees::unlink(Queue& queue, Block* before) {
  Block*& link = before ? before->next : queue.oldest;
  Block* block = std::exchange(link, link->next);
  if (queue.newest == block) queue.newest = before;
  if (!queue.oldest) queues_.erase(queues_.begin() + (&queue - queues_.data()));
  return block;
}

void DeferredFrees::drop_first_use(Block* block) {
  uses_.give(std::exchange(block->uses, block->uses->next));
}

}  // namespace tessalloc
