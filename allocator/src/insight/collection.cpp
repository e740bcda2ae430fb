#include "insight/collection.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "os/background_call.h"
#include "os/this_process.h"

namespace tessalloc {
namespace {

constexpr std::chrono::milliseconds kLongestWaitForGil{250};

// Only the main thread uses it.
class CollectionBudget {
 public:
  using Clock = std::chrono::steady_clock;

  bool allows(double blocks) {
    const Clock::time_point now = Clock::now();
    const double earned = kShareOfTime * seconds(now - std::exchange(updated_, now));
    credit_ = std::min(kMostSeconds, credit_ + earned);
    return credit_ >= blocks * seconds_per_block_;
  }

  void note_collection(double blocks, bool is_charged) {
    const double taken = seconds(Clock::now() - updated_);
    if (is_charged) credit_ -= taken;
    if (blocks > 0) seconds_per_block_ = std::min(seconds_per_block_, taken / blocks);
  }

 private:
  static constexpr double kShareOfTime = 0.005, kMostSeconds = 10;
  static double seconds(Clock::duration time) {
    return std::chrono::duration<double>(time).count();
  }

  Clock::time_point updated_ = Clock::now();
  double credit_ = 0.5;  // a framework and a few large libraries
  double seconds_per_block_ = 1e-7;
};

// The requesting thread may hold a lock of the framework's, for which the GIL's holder waits. There
// is no wait for the GIL with a time limit, so another thread tries first. It runs no Python.
bool is_gil_to_be_had(const tessalloc_interpreter& python) {
  static auto* const trial = new BackgroundCall;
  return trial->ends_within(kLongestWaitForGil,
                            [take = python.take_gil, give = python.give_gil] { give(take()); });
}

// A signal's handler that ran inside a finaliser would lose its exception. So those that are due
// run first, and what they raise is raised again at the thread's next bytecode.
bool has_signal_raised(const tessalloc_interpreter& python) {
  if (python.check_signals() == 0) return false;
  static struct Raised {
    void (*restore)(void*, void*, void*);
    void *type, *value, *traceback;
  } raised;
  raised.restore = python.restore_error;
  python.fetch_error(&raised.type, &raised.value, &raised.traceback);
  const auto raise_again = [](void*) {
    if (!raised.type) return 0;
    raised.restore(std::exchange(raised.type, nullptr), raised.value, raised.traceback);
    return -1;
  };
  python.add_pending_call(raise_again, nullptr);
  return true;
}

double call_for_count(const tessalloc_interpreter& python, void* function) {
  void* result = python.call(function);
  if (!result) {
    python.restore_error(nullptr, nullptr, nullptr);
    return 0;
  }
  const double count = python.as_double(result);
  python.release(result);
  return count;
}

}  // namespace

bool collect_cycles(const tessalloc_interpreter& python, const std::function<bool()>& was_needed) {
  static CollectionBudget budget;
  static bool is_collecting = false;  // a finaliser may allocate
  if (!python.collect || python.this_thread() != python.main_thread || is_collecting) return false;
  if (!python.holds_gil() && !is_gil_to_be_had(python)) return false;
  const int gil = python.take_gil();
  const double blocks = python.error_occurred() ? -1 : call_for_count(python, python.count_blocks);
  bool collects = blocks >= 0 && budget.allows(blocks);
  if (collects) {
    const os::SignalsPutOff put_off;
    collects = is_collecting = !has_signal_raised(python);
    if (collects) call_for_count(python, python.collect);
    is_collecting = false;
  }
  python.give_gil(gil);
  if (collects) budget.note_collection(blocks, !was_needed());
  return collects;
}

}  // namespace tessalloc
