// Note [Foreign captures]
// CuPy, Warp and others begin captures that no adapter announces, and a program may make tensors on
// such a stream. The graph keeps their addresses, so each capture gets a private pool of its own.
// The graph holds a CUDA user object, whose destructor tells when it and its instances are gone.
#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "pools/pool_set.h"

namespace tessalloc {

// The first half of such a pool's name. The second is the id of its capture.
constexpr uint64_t kForeignPool = UINT64_MAX;

class ForeignCaptures {
 public:
  ForeignCaptures(DeviceLocks& locks, PoolSet& pools) : locks_(locks), pools_(pools) {}

  // The pool of the capture that the stream is in, or kNoPool.
  tessalloc_pool pool_for(Gpu& gpu, StreamHandle stream) EXCLUDES(growth_lock, block_lock);
  // Ends the use of the pools whose graphs are gone.
  void release_ended() REQUIRES(block_lock);

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;

  bool is_known(uint64_t capture) EXCLUDES(block_lock);

  DeviceLocks& locks_;
  PoolSet& pools_;
  std::map<uint64_t, Flag> has_ended_ GUARDED_BY(block_lock);  // by capture
};

}  // namespace tessalloc
