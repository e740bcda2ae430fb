// Note [Numbered refusals]
// Autograd's thread may be refused while the main thread has yet to raise an earlier error, and an
// error's text is all that travels with it. So each refusal gets a numbered record, its text has
// that number, and an adapter finds the record by the text. The record holds figures and no
// sentences. Its verdict goes by sizes and steps, and stands unless the adapter, which knows who
// keeps the memory, settles on another. The statistics and the trace then give that one too.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "insight/job_history.h"
#include "insight/recorder.h"
#include "support/error.h"

namespace tessalloc {

struct Situation {
  tessalloc_situation figures = {};
  std::vector<tessalloc_live_block> blocks;
  std::string message;  // of the error, if a request was refused
};

class Refused : public Error {
 public:
  explicit Refused(const Situation& record)
      : Error(TESSALLOC_OUT_OF_MEMORY, record.message), figures_(record.figures) {}

  const tessalloc_situation& figures() const { return figures_; }

 private:
  tessalloc_situation figures_;
};

// The records of one device's latest refusals.
class RefusalLog {
 public:
  RefusalLog(Blocks& blocks, Recorder& recorder, JobHistory& history)
      : blocks_(blocks), recorder_(recorder), history_(history) {}

  // Returns the error to throw, whose text begins with `opening`.
  Refused add(const Refusal& refusal, const std::string& opening) EXCLUDES(block_lock, mutex_);
  // The record of the error whose text this begins with, or null.
  std::shared_ptr<const Situation> find(std::string_view text) EXCLUDES(mutex_);
  void settle(uint64_t number, tessalloc_verdict verdict) EXCLUDES(block_lock, mutex_);
  tessalloc_verdict latest_verdict() const { return latest_verdict_; }

  // The same figures for a device that has refused nothing.
  Situation describe(const Refusal& facts, bool with_blocks) EXCLUDES(block_lock);

 private:
  void copy_blocks(Situation& situation) EXCLUDES(block_lock);

  Blocks& blocks_;
  Recorder& recorder_;
  JobHistory& history_;
  Mutex mutex_;
  uint64_t count_ GUARDED_BY(mutex_) = 0;
  std::deque<std::shared_ptr<const Situation>> records_ GUARDED_BY(mutex_);
  std::atomic<tessalloc_verdict> latest_verdict_{TESSALLOC_NO_VERDICT};
};

}  // namespace tessalloc
