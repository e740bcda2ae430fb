// What only a job on a GPU needs, and Windows does not have yet. Each function gives the answer
// that its callers take for "the system does not allow it". docs/architecture.md lists the work.
#include "os/capture_watch.h"
#include "os/host_memory.h"
#include "os/library.h"
#include "os/preload/retry.h"
#include "os/relink.h"
#include "os/socket.h"
#include "os/this_process.h"
#include "support/error.h"

namespace tessalloc::os {
namespace {

[[noreturn]] void refuse_to_share() {
  throw Error(TESSALLOC_UNSUPPORTED, "processes cannot share a GPU's memory on Windows");
}

}  // namespace

// Only a program that wraps the calls itself has a gate.
CaptureWatch watch_captures() {
  void* own = find_global_symbol("tessalloc_capture_gate");
  if (!own) return {};
  return {reinterpret_cast<decltype(&tessalloc_capture_gate)>(own)(), true};
}

SignalsPutOff::SignalsPutOff() {}   // NOLINT(modernize-use-equals-default): as on Linux
SignalsPutOff::~SignalsPutOff() {}  // NOLINT(modernize-use-equals-default)
NodePreference::NodePreference(int /*node*/) {}
NodePreference::~NodePreference() {}  // NOLINT(modernize-use-equals-default)

void serve_wrappers(MakeRoom, ExplainIpc) {}
bool relink(const Relinking&) { return false; }
bool relink_import(const void*, const char*, void*) { return false; }

Nonce random_nonce() { refuse_to_share(); }
StopSignal::StopSignal() { refuse_to_share(); }
void StopSignal::raise() const { refuse_to_share(); }
bool StopSignal::wait_for_call(const Descriptor&) const { refuse_to_share(); }
Descriptor listen_at(const Nonce&) { refuse_to_share(); }
Descriptor accept_from(const Descriptor&, std::chrono::seconds) { refuse_to_share(); }
Descriptor connect_to(const Nonce&, std::chrono::seconds) { refuse_to_share(); }
void await_hang_up(const Descriptor&) { refuse_to_share(); }

void send_message(const Descriptor&, const void*, size_t, const std::vector<Descriptor>&) {
  refuse_to_share();
}

std::vector<Descriptor> receive_message(const Descriptor&, void*, size_t) { refuse_to_share(); }

}  // namespace tessalloc::os
