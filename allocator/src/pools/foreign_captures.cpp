#include "pools/foreign_captures.h"

namespace tessalloc {

bool ForeignCaptures::is_known(uint64_t capture) {
  const BlockGuard guard(locks_.blocks);
  return has_ended_.count(capture) > 0;
}

tessalloc_pool ForeignCaptures::pool_for(Gpu& gpu, StreamHandle stream) {
  const std::optional<uint64_t> capture = gpu.driver.capture_of(stream);
  if (!capture) return kNoPool;
  const tessalloc_pool id{kForeignPool, *capture};
  if (is_known(*capture)) return id;
  const GrowthGuard growing(locks_.growth);
  if (is_known(*capture)) return id;
  const Flag flag = std::make_shared<std::atomic<bool>>(false);
  // If this fails, the memory stays for good, which is safe.
  succeeds([&] { gpu.driver.call_at_end_of_graph(stream, [flag] { *flag = true; }); });
  const BlockGuard guard(locks_.blocks);
  PrivatePool& pool = pools_.retain(id, nullptr);
  pool.in_graph = true;
  pool.set(TESSALLOC_POOL_PLAIN_FIRST, true);
  has_ended_.emplace(*capture, flag);
  return id;
}

void ForeignCaptures::release_ended() {
  for (auto at = has_ended_.begin(); at != has_ended_.end();) {
    const bool has_ended = *at->second;
    if (has_ended) pools_.release({kForeignPool, at->first});
    at = has_ended ? has_ended_.erase(at) : std::next(at);
  }
}

}  // namespace tessalloc
