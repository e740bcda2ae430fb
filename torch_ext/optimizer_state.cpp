// An optimizer's state, which may be parked in pinned memory between its steps.
#include <atomic>
#include <thread>

#include "cold.h"
#include "offload.h"
#include "tessalloc/offload.h"

namespace tessalloc::cold {
namespace {

void release_parked(void* address) { tessalloc_free_parked(allocator(), address); }

class OfferedState {
 public:
  OfferedState(Tensor* tensor, int device) : tensor_(tensor), named_{this, &kAccess, device} {}

  const tessalloc_tensor* named() const { return &named_; }
  void set_insistent(bool on) { insistent_ = on ? std::this_thread::get_id() : std::thread::id(); }

 private:
  // A write during the copy would be lost. So the thread that steps the optimizer must be the one
  // that copies, or wait for a backward pass whose thread does.
  bool is_idle(Storage* storage) const {
    const std::thread::id thread = std::this_thread::get_id();
    if (thread == insistent_) return true;
    return (thread == owner_ || (is_in_backward() && waits_for_backward(owner_))) &&
           is_held_once_by_python(tensor_) && is_held_only_by(storage, {1, 0});
  }

  static void* idle_address(void* name) {
    const auto& self = *static_cast<OfferedState*>(name);
    Storage* storage = plain_storage_of(self.tensor_);
    if (!storage || !self.is_idle(storage)) return nullptr;
    void* on_host = address_under(&release_parked, storage);
    return on_host ? on_host : address_under(block_deleter(), storage);
  }

  static void set_address(void* name, void* address, int on_host) {
    Storage* storage = plain_storage_of(static_cast<OfferedState*>(name)->tensor_);
    repoint(storage, address, on_host ? &release_parked : block_deleter());
  }

  static constexpr tessalloc_tensor_access kAccess = {idle_address, set_address};

  Tensor* tensor_;
  tessalloc_tensor named_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<std::thread::id> insistent_{};
};

}  // namespace
}  // namespace tessalloc::cold

void tessalloc_torch_describe_wrapper(int kind, const void* type, ptrdiff_t weak_list_offset) {
  (kind == 0 ? tessalloc::cold::tensor_class : tessalloc::cold::storage_class)
      .describe(type, weak_list_offset);
}

void* tessalloc_torch_offer_state(void* tensor) {
  using namespace tessalloc::cold;
  Storage* storage = plain_storage_of(static_cast<Tensor*>(tensor));
  if (!storage || !(movable_bytes(storage) || tessalloc_torch_is_parked(storage))) return nullptr;
  auto* state = new OfferedState(static_cast<Tensor*>(tensor), device_of(storage));
  tessalloc_note_state(allocator(), state->named());  // if this fails, the tensor simply stays
  return state;
}

void tessalloc_torch_withdraw_state(void* handle) {
  const auto* state = static_cast<tessalloc::cold::OfferedState*>(handle);
  tessalloc_forget_tensor(tessalloc::cold::allocator(), state->named());
  delete state;
}

int tessalloc_torch_is_parked(void* storage) {
  using namespace tessalloc::cold;
  return address_under(&release_parked, static_cast<Storage*>(storage)) ? 1 : 0;
}

tessalloc_status tessalloc_torch_use_state(void* handle, size_t keep_free, int insists) {
  auto* state = static_cast<tessalloc::cold::OfferedState*>(handle);
  state->set_insistent(insists != 0);
  const tessalloc_status status =
      tessalloc_use_state(tessalloc::cold::allocator(), state->named(), 1, keep_free);
  state->set_insistent(false);
  return status;
}
