// cold.h, at offsets that Python has measured.
//
// Up to torch 2.9 a Python wrapper gives up its reference when the program drops it, and its object
// marks that in the low bit of its pointer to the wrapper. From 2.10 the wrapper keeps it.
#include "cold.h"
#include "methods.h"
#include "pluggable.h"
#include "tessalloc/inspect.h"

namespace tessalloc::cold {
namespace {

constexpr size_t kStrongCount = sizeof(void*);  // after the virtual table's pointer
constexpr uint32_t kCountBits = 0x7fffffff;     // from 2.10 the top one says that it has a wrapper
constexpr uintptr_t kOwnsWrapper = 1;

tessalloc_torch_layout layout;
int (*current_graph_task)() = nullptr;
bool (*is_view)(Tensor* const* tensor) = nullptr;
Tensor* const* (*base_of_view)(Tensor* const* tensor) = nullptr;

template <class Field>
Field* field(void* object, size_t offset) {
  return reinterpret_cast<Field*>(static_cast<char*>(object) + offset);
}

template <class Field>
Field read(void* object, size_t offset) {
  return __atomic_load_n(field<Field>(object, offset), __ATOMIC_ACQUIRE);
}

class Wrapper {
 public:
  Wrapper(void* object, size_t offset) : word_(offset ? read<uintptr_t>(object, offset) : 0) {}

  const void* address() const { return reinterpret_cast<void*>(word_ & ~kOwnsWrapper); }
  bool holds_its_object() const { return word_ != 0 && (word_ & kOwnsWrapper) == 0; }

  bool can_be_reached(const WrapperClass& kind) const {
    if (holds_its_object() && !layout.wrappers_keep_their_reference) return true;
    return address() && !kind.is_out_of_reach(address());
  }

 private:
  uintptr_t word_;
};

// All strong references together count as one weak one.
bool has_counts(void* object, size_t wrapper_offset, References expected) {
  const uint32_t of_wrapper = Wrapper(object, wrapper_offset).holds_its_object() ? 1 : 0;
  return read<uint32_t>(object, kStrongCount) == expected.strong + of_wrapper &&
         (read<uint32_t>(object, layout.weak_count) & kCountBits) == expected.weak + 1;
}

// The counts are read again, since another thread may have swapped its Python reference for one in
// C++ meanwhile.
bool is_unreachable(void* object, size_t wrapper_offset, const WrapperClass& kind,
                    References expected) {
  return has_counts(object, wrapper_offset, expected) &&
         !Wrapper(object, wrapper_offset).can_be_reached(kind) &&
         has_counts(object, wrapper_offset, expected);
}

pluggable::DataPtr& data_of(Storage* storage) {
  return *field<pluggable::DataPtr>(storage, layout.data_in_storage);
}

}  // namespace

tessalloc_allocator* allocator() { return pluggable::core; }
void throw_unless_ok(tessalloc_status status) { pluggable::check(status); }
tessalloc_stream computing_stream(int device) { return pluggable::current_stream(device); }
bool is_in_backward() { return current_graph_task() != -1; }
bool knows_saved_variable() { return true; }  // or Python would not have described the layout
Tensor* base_of(Tensor* const* tensor) { return is_view(tensor) ? *base_of_view(tensor) : nullptr; }

bool is_held_only_by(Tensor* tensor, References expected) {
  return is_unreachable(tensor, layout.wrapper_in_tensor, tensor_class, expected);
}

bool is_held_only_by(Storage* storage, References expected) {
  return is_unreachable(storage, layout.wrapper_in_storage, storage_class, expected);
}

bool is_held_by_python(Tensor* tensor) {
  return Wrapper(tensor, layout.wrapper_in_tensor).can_be_reached(tensor_class);
}

bool is_held_once_by_python(Tensor* tensor) {
  const Wrapper wrapper(tensor, layout.wrapper_in_tensor);
  return has_counts(tensor, layout.wrapper_in_tensor, {}) && wrapper.holds_its_object() &&
         WrapperClass::has_one_reference(wrapper.address());
}

void add_weak_reference(Tensor* tensor) {
  __atomic_add_fetch(field<uint32_t>(tensor, layout.weak_count), 1, __ATOMIC_ACQ_REL);
}

void drop_weak_reference(Tensor* tensor) {
  auto* count = field<uint32_t>(tensor, layout.weak_count);
  if ((__atomic_sub_fetch(count, 1, __ATOMIC_ACQ_REL) & kCountBits) != 0) return;
  constexpr size_t kDeletingDestructor = 1;
  read<void (**)(Tensor*)>(tensor, 0)[kDeletingDestructor](tensor);
}

Storage* plain_storage_of(Tensor* tensor) {
  if (read<void*>(tensor, 0) != layout.plain_tensor_table) return nullptr;
  const void* wrapper = Wrapper(tensor, layout.wrapper_in_tensor).address();
  if (wrapper && !tensor_class.has(wrapper)) return nullptr;
  return read<Storage*>(tensor, layout.storage_in_tensor);
}

int device_of(Storage* storage) { return data_of(storage).device.index; }
Deleter block_deleter() { return &pluggable::free_block; }

void* address_under(Deleter deleter, Storage* storage) {
  const pluggable::DataPtr& data = data_of(storage);
  return data.deleter == deleter && data.data == data.context ? data.data : nullptr;
}

size_t movable_bytes(Storage* storage) {
  void* address = address_under(block_deleter(), storage);
  tessalloc_location block;
  if (!address || tessalloc_locate(allocator(), address, &block, sizeof block) != TESSALLOC_OK) {
    return 0;
  }
  return block.requested_bytes >= kLeastMovedBytes ? block.requested_bytes : 0;
}

void repoint(Storage* storage, void* address, Deleter deleter) {
  pluggable::DataPtr& data = data_of(storage);
  data.data = data.context = address;
  data.deleter = deleter;
}

}  // namespace tessalloc::cold

int tessalloc_pluggable_describe_layout(const tessalloc_torch_layout* layout) {
  namespace cold = tessalloc::cold;
  using tessalloc::pluggable::look_up;
  cold::layout = *layout;
  return look_up(cold::current_graph_task, "_ZN5torch8autograd25get_current_graph_task_idEv") &&
                 look_up(cold::is_view, "_ZNK2at10TensorBase7is_viewEv") &&
                 look_up(cold::base_of_view, "_ZNK2at10TensorBase5_baseEv")
             ? 1
             : 0;
}
