// Note [Watching autograd]
// Saved-tensor hooks would change what a program does: they turn off the check for in-place
// changes, drop a tensor's attributes, fail under torch.func, and hold for one thread. So we set
// none. We wrap four functions of SavedVariable instead, which still do all that they did, and only
// the storage's address changes underneath. A variable that has the program's own hooks is left
// alone, and so is one of a custom function in C++, which may keep the address beside it.
//
// Our record of a save must move and die with the variable. It rides in the shared_ptr for a
// forward gradient, as the deleter of a null pointer, which to PyTorch is no gradient.
#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cold.h"
#include "offload.h"
#include "tessalloc/offload.h"

namespace tessalloc::cold {
namespace {

// How PyTorch's class begins, which tests/compile_between.py checks.
struct SavedVariable {
  Tensor* data;
  std::shared_ptr<void> forward_grad;
};

class WeakTensor {
 public:
  explicit WeakTensor(Tensor* tensor) : tensor_(tensor) {  // which may be null
    if (tensor_) add_weak_reference(tensor_);
  }
  ~WeakTensor() {
    if (tensor_) drop_weak_reference(tensor_);
  }
  WeakTensor(const WeakTensor&) = delete;
  WeakTensor& operator=(const WeakTensor&) = delete;

  Tensor* get() const { return tensor_; }

 private:
  Tensor* tensor_;
};

class Save;

// All saves of one storage, through any of its views.
struct SavedStorage {
  Storage* storage = nullptr;
  tessalloc_tensor named{};
  std::vector<const Save*> saves;
  int uses = 0;  // that are under way
  std::atomic<bool> is_away{false};

  bool is_idle() const;
};

// The core calls us inside its lock, so it is never called inside this one.
struct SavedStorages {
  std::mutex mutex;
  std::unordered_map<Storage*, SavedStorage> by_storage;
};
SavedStorages& saved_storages() {
  static auto* const all = new SavedStorages;  // graphs are still freed while the process exits
  return *all;
}

void* idle_address_of_saved(void* name) {
  const auto& saved = *static_cast<SavedStorage*>(name);
  const std::lock_guard lock(saved_storages().mutex);
  return saved.is_idle() ? address_under(block_deleter(), saved.storage) : nullptr;
}

void set_address_of_saved(void* name, void* address, int /*on_host*/) {
  auto& saved = *static_cast<SavedStorage*>(name);
  repoint(saved.storage, address, block_deleter());
  saved.is_away = !address;
}

constexpr tessalloc_tensor_access kSavedAccess = {idle_address_of_saved, set_address_of_saved};

// One SavedVariable's part in a SavedStorage.
class Save {
 public:
  Save(Tensor* saved, Tensor* its_base, Storage* storage, size_t bytes)
      : tensor(saved), base(its_base), of_(join(storage)) {
    // If this fails, the tensor simply stays.
    tessalloc_note_saved(allocator(), &of_.named, bytes, computing_stream(of_.named.device),
                         is_in_backward() ? 1 : 0);
  }

  ~Save() {
    std::unique_lock lock(saved_storages().mutex);
    of_.saves.erase(std::prev(std::find(of_.saves.rbegin(), of_.saves.rend(), this).base()));
    if (!of_.saves.empty()) return;
    const auto last = saved_storages().by_storage.extract(of_.storage);
    lock.unlock();
    tessalloc_forget_tensor(allocator(), &last.mapped().named);
  }

  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;

  // The storage is on the device for as long as this lives.
  class Use {
   public:
    explicit Use(const Save& save) : of_(save.of_) {
      count(1);
      const tessalloc_status status = tessalloc_use_saved(
          allocator(), &of_.named, computing_stream(of_.named.device), is_in_backward() ? 1 : 0);
      if (status != TESSALLOC_OK) count(-1);
      throw_unless_ok(status);
    }
    ~Use() { count(-1); }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    void count(int change) {
      const std::lock_guard lock(saved_storages().mutex);
      of_.uses += change;
    }

    SavedStorage& of_;
  };

  const WeakTensor tensor, base;  // the second is null unless the first is a view

 private:
  SavedStorage& join(Storage* storage) {
    const std::lock_guard lock(saved_storages().mutex);
    SavedStorage& saved = saved_storages().by_storage[storage];
    if (saved.saves.empty()) {
      saved.storage = storage;
      saved.named = {&saved, &kSavedAccess, device_of(storage)};
    }
    saved.saves.push_back(this);
    return saved;
  }

  SavedStorage& of_;
};

bool SavedStorage::is_idle() const {
  if (uses > 0 || saves.empty()) return false;
  // A loop may save one tensor thousands of times, and this spares counting those.
  for (Tensor* newest : {saves.back()->tensor.get(), saves.back()->base.get()}) {
    if (newest && is_held_by_python(newest)) return false;
  }
  // Views are checked first, because a thread can get from a view to its base and not back.
  std::array<std::map<Tensor*, References>, 2> views_then_others;
  auto& [views, others] = views_then_others;
  for (const Save* save : saves) {
    Tensor* base = save->base.get();
    References& own = (base ? views : others)[save->tensor.get()];
    if (base) {
      others[base].strong += own.strong == 0 ? 1 : 0;  // each view holds its base once
      ++others[base].weak;
    }
    ++own.strong;
    ++own.weak;
  }
  for (const auto& tensors : views_then_others) {
    for (const auto& [tensor, expected] : tensors) {
      if (!is_held_only_by(tensor, expected) || plain_storage_of(tensor) != storage) return false;
    }
  }
  return is_held_only_by(storage, {static_cast<uint32_t>(views.size() + others.size()), 0});
}

struct Rider {
  std::unique_ptr<Save> save;
  void operator()(void* /*null*/) { save.reset(); }
};

Rider* rider_of(SavedVariable* variable) { return std::get_deleter<Rider>(variable->forward_grad); }

void offer(SavedVariable& variable) {
  Storage* storage = variable.forward_grad ? nullptr : plain_storage_of(variable.data);
  const size_t bytes = storage ? movable_bytes(storage) : 0;
  if (bytes == 0) return;
  Tensor* base = base_of(&variable.data);
  if (base && plain_storage_of(base) != storage) return;
  variable.forward_grad = std::shared_ptr<void>(
      nullptr, Rider{std::make_unique<Save>(variable.data, base, storage, bytes)});
}

std::atomic<bool> offers_saved{false}, has_seen_save{false}, has_seen_use{false};
thread_local int custom_functions_saving = 0;

// In the Itanium ABI `this` is the first argument, and a smart pointer is passed by its address.
void (*original_construct)(SavedVariable*, Tensor* const*, bool, bool) = nullptr;
Returned (*original_unpack)(SavedVariable*, void*) = nullptr;
void (*original_register_hooks)(SavedVariable*, void*) = nullptr;
void (*original_reset_data)(SavedVariable*) = nullptr;
void (*original_save_variables)(void*) = nullptr;

void construct(SavedVariable* variable, Tensor* const* tensor, bool is_output, bool on_view) {
  original_construct(variable, tensor, is_output, on_view);
  if (!has_seen_save && variable->data == *tensor && !variable->forward_grad) has_seen_save = true;
  if (offers_saved.load(std::memory_order_relaxed) && custom_functions_saving == 0)
    offer(*variable);
}

Returned unpack(SavedVariable* variable, void* saved_for) {
  if (!has_seen_use) has_seen_use = true;
  std::optional<Save::Use> use;
  if (const Rider* rider = rider_of(variable)) use.emplace(*rider->save);
  return original_unpack(variable, saved_for);
}

void register_hooks(SavedVariable* variable, void* hooks) {
  if (const Rider* rider = rider_of(variable)) {
    // A reference that is not accounted for keeps it in place until the save has ended.
    const WeakTensor stranger(variable->data);
    static_cast<void>(Save::Use(*rider->save));
    variable->forward_grad.reset();
  }
  original_register_hooks(variable, hooks);
}

void reset_data(SavedVariable* variable) {
  if (rider_of(variable)) variable->forward_grad.reset();
  original_reset_data(variable);
}

void save_variables(void* context) {
  const std::unique_ptr<int, void (*)(int*)> saving(&++custom_functions_saving,
                                                    [](int* count) { --*count; });
  original_save_variables(context);
}

bool watch_autograd() {
  const std::array all = {
      redirection("_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb", construct,
                  original_construct),
      redirection("_ZNK5torch8autograd13SavedVariable6unpackE", unpack, original_unpack),
      redirection("_ZN5torch8autograd13SavedVariable14register_hooksE", register_hooks,
                  original_register_hooks),
      redirection("_ZN5torch8autograd13SavedVariable10reset_dataEv", reset_data,
                  original_reset_data),
      redirection("_ZN5torch8autograd15AutogradContext14save_variablesEv", save_variables,
                  original_save_variables)};
  const auto unlock = [] { saved_storages().mutex.unlock(); };
  tessalloc_call_at_fork([] { saved_storages().mutex.lock(); }, unlock, unlock);
  return tessalloc_redirect("libtorch_cpu", all.data(), all.size()) == TESSALLOC_OK &&
         std::all_of(all.begin(), all.end(), [](const auto& each) { return *each.original; });
}

}  // namespace
}  // namespace tessalloc::cold

int tessalloc_torch_watch_autograd() {
  using namespace tessalloc::cold;
  static const bool is_watching = knows_saved_variable() && watch_autograd();
  return is_watching ? 1 : 0;
}

int tessalloc_torch_has_seen_autograd() {
  return tessalloc::cold::has_seen_save && tessalloc::cold::has_seen_use ? 1 : 0;
}

int tessalloc_torch_is_away(void* storage) {
  using namespace tessalloc::cold;
  auto* asked = static_cast<Storage*>(storage);
  const std::lock_guard lock(saved_storages().mutex);
  const auto saved = saved_storages().by_storage.find(asked);
  return saved != saved_storages().by_storage.end() && saved->second.is_away ? 1 : 0;
}

tessalloc_status tessalloc_torch_fetch(void* storage) {
  using namespace tessalloc::cold;
  std::unique_lock lock(saved_storages().mutex);
  const auto saved = saved_storages().by_storage.find(static_cast<Storage*>(storage));
  if (saved == saved_storages().by_storage.end()) return TESSALLOC_OK;
  const tessalloc_tensor named = saved->second.named;
  lock.unlock();
  return tessalloc_use_saved(allocator(), &named, computing_stream(named.device), 0);
}

void tessalloc_torch_offer_saved(int on) { tessalloc::cold::offers_saved = on != 0; }
