// glibc's malloc keeps every free page that lies below a live block, for good. So one thread gives
// those back when the process has fallen idle, as a loader's worker does between two passes.
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>

#include "late.h"

namespace {

constexpr double kIdleShare = 0.01;    // of one core
constexpr double kShareOfWork = 0.01;  // that trimming may take

double seconds_on(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

[[noreturn]] void* trim_when_idle(void* /*unused*/) {
  double earned = 0;  // by the work since the last trim, less what that one took
  for (double before = seconds_on(CLOCK_PROCESS_CPUTIME_ID);;) {
    sleep(1);  // NOLINT(concurrency-mt-unsafe): it uses no signal on Linux
    const double work = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - before;
    if (work >= kIdleShare) {
      earned += kShareOfWork * work;
    } else if (earned > 0) {
      const double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
      malloc_trim(0);
      earned = began - seconds_on(CLOCK_THREAD_CPUTIME_ID);
    }
    before = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  }
}

// Without tensors in its heap, nothing lies above a decoder's buffers. glibc would then give them
// back after each image, and fault them in for the next. It stops that for smaller blocks once it
// has seen a large one freed, as any large tensor would have been, unless the user has set a
// threshold.
void keep_freed_buffers_until_idle() {
  constexpr size_t kLargestThatCounts = (32 << 20) - (64 << 10);
  void* volatile untouched =
      std::malloc(kLargestThatCounts);  // NOLINT(cppcoreguidelines-no-malloc)
  std::free(untouched);                 // NOLINT(cppcoreguidelines-no-malloc)
}

void start_thread() {
  sigset_t all;
  sigset_t earlier;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &earlier);  // which the thread inherits
  if (pthread_t thread; pthread_create(&thread, nullptr, trim_when_idle, nullptr) == 0) {
    pthread_setname_np(thread, "tessalloc-trim");
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
}

}  // namespace

void tessalloc_late_trim_when_idle() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    keep_freed_buffers_until_idle();
    start_thread();
    pthread_atfork(nullptr, nullptr, start_thread);
  });
}
