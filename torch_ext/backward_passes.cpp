// Note [Backward passes]
// Autograd frees saved tensors and replaces gradients without the GIL, and one of its threads
// serves the passes of all of the program's. So we wrap Engine::execute, in which a thread waits
// for its pass. That tells which threads wait, and lets a reader of graphs keep new passes from
// starting.
#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <vector>

#include "cold.h"
#include "offload.h"

namespace tessalloc::cold {
namespace {

struct Passes {
  std::mutex mutex;
  std::condition_variable reading_ended;
  std::vector<std::thread::id> waiting;
  std::optional<std::thread::id> reader;
};
Passes& passes() {
  static auto* const all = new Passes;
  return *all;
}

class Waiting {
 public:
  Waiting() {
    std::unique_lock lock(passes().mutex);
    passes().reading_ended.wait(lock, [&] { return passes().reader.value_or(thread_) == thread_; });
    passes().waiting.push_back(thread_);
  }
  ~Waiting() {
    const std::lock_guard lock(passes().mutex);
    auto& waiting = passes().waiting;
    const auto found = std::find(waiting.begin(), waiting.end(), thread_);
    if (found != waiting.end()) waiting.erase(found);  // or it has forked since
  }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

 private:
  std::thread::id thread_ = std::this_thread::get_id();
};

// It has six parameters, and from 2.16 a seventh. Passing one too many is harmless.
using Word = uintptr_t;
Returned (*original_execute)(void*, Word, Word, Word, Word, Word, Word, Word) = nullptr;

Returned execute(void* engine, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  const Waiting waiting;
  return original_execute(engine, a, b, c, d, e, f, g);
}

bool watch_backward(const char* torch_library) {
  const std::string name =
      "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_"
      "EEbbbS7_";
  if (!tessalloc_find_symbol(torch_library, name.c_str()) &&
      !tessalloc_find_symbol(torch_library, (name + 'b').c_str())) {
    return false;
  }
  tessalloc_call_at_fork(nullptr, nullptr, [] { new (&passes()) Passes; });
  const tessalloc_redirection wrap = redirection(name.c_str(), execute, original_execute);
  return tessalloc_redirect("libtorch_cpu", &wrap, 1) == TESSALLOC_OK && original_execute;
}

}  // namespace

bool waits_for_backward(std::thread::id thread) {
  const std::lock_guard lock(passes().mutex);
  return std::count(passes().waiting.begin(), passes().waiting.end(), thread) > 0;
}

}  // namespace tessalloc::cold

int tessalloc_torch_watch_backward(const char* torch_library) {
  static const bool is_watching = tessalloc::cold::watch_backward(torch_library);
  return is_watching ? 1 : 0;
}

int tessalloc_torch_begin_reading() {
  auto& passes = tessalloc::cold::passes();
  const std::lock_guard lock(passes.mutex);
  const std::thread::id thread = std::this_thread::get_id();
  if (!passes.waiting.empty() || passes.reader.value_or(thread) != thread) return 0;
  passes.reader = thread;
  return 1;
}

void tessalloc_torch_end_reading() {
  auto& passes = tessalloc::cold::passes();
  const std::lock_guard lock(passes.mutex);
  if (passes.reader != std::this_thread::get_id()) return;
  passes.reader.reset();
  passes.reading_ended.notify_all();
}
