#include "driver/cuda_driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <string>
#include <thread>
#include <utility>

#include "driver/capture_watch.h"
#include "driver/cuda_abi.h"
#include "support/error.h"
#include "support/host_memory.h"

namespace tessalloc {
namespace {

using cuda::Context;
using cuda::DevicePointer;
using cuda::Result;

void* library() {
  static void* const handle = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (opened) return opened;
    throw Error(TESSALLOC_DRIVER_ERROR,
                std::string("cannot load the NVIDIA driver: ") + dlerror());  // NOLINT(*-mt-unsafe)
  }();
  return handle;
}

[[noreturn]] void fail(const char* call, Result result);

// An entry point that is looked up when first called, so that a driver need only have those used.
template <class... Arguments>
class Entry {
 public:
  constexpr explicit Entry(const char* name) noexcept : name_(name) {}

  bool exists() const { return dlsym(library(), name_) != nullptr; }

  Result unchecked(Arguments... arguments) {
    void* symbol = symbol_.load(std::memory_order_relaxed);
    if (!symbol) {
      symbol = dlsym(library(), name_);
      if (!symbol) throw Error(TESSALLOC_DRIVER_ERROR, std::string("the driver lacks ") + name_);
      symbol_.store(symbol, std::memory_order_relaxed);
    }
    return reinterpret_cast<Result (*)(Arguments...)>(symbol)(arguments...);
  }

  // False if the call returned `tolerated`.
  bool unless(Result tolerated, Arguments... arguments) {
    return accept(unchecked(arguments...), tolerated);
  }
  bool accept(Result result, Result tolerated) const {
    if (result != cuda::kSuccess && result != tolerated) fail(name_, result);
    return result == cuda::kSuccess;
  }

  void operator()(Arguments... arguments) { unless(cuda::kSuccess, arguments...); }

 private:
  const char* name_;
  std::atomic<void*> symbol_{nullptr};
};

namespace cu {
using Properties = const cuda::AllocationProperties*;
Entry<unsigned> init("cuInit");
Entry<Result, const char**> error_name("cuGetErrorName");
Entry<int*> version("cuDriverGetVersion");
Entry<int*> device_count("cuDeviceGetCount");
Entry<int*, int> device_get("cuDeviceGet");
Entry<int*, int, int> attribute("cuDeviceGetAttribute");
Entry<Context*, int> context_retain("cuDevicePrimaryCtxRetain");
Entry<int> context_release("cuDevicePrimaryCtxRelease_v2");
Entry<Context*> context_current("cuCtxGetCurrent");
Entry<Context> context_push("cuCtxPushCurrent_v2");
Entry<Context*> context_pop("cuCtxPopCurrent_v2");
Entry<int*> context_device("cuCtxGetDevice");
Entry<Context, EventHandle> context_record("cuCtxRecordEvent");
Entry<> context_synchronize("cuCtxSynchronize");
Entry<size_t*, size_t*> memory_info("cuMemGetInfo_v2");
Entry<size_t*, Properties, int> granularity("cuMemGetAllocationGranularity");
Entry<DevicePointer*, size_t, size_t, DevicePointer, uint64_t> reserve("cuMemAddressReserve");
Entry<DevicePointer, size_t> address_free("cuMemAddressFree");
Entry<PageHandle*, size_t, Properties, uint64_t> create("cuMemCreate");
Entry<PageHandle> release("cuMemRelease");
Entry<DevicePointer, size_t, size_t, PageHandle, uint64_t> map("cuMemMap");
Entry<DevicePointer, size_t, const cuda::Access*, size_t> set_access("cuMemSetAccess");
Entry<DevicePointer, size_t> unmap("cuMemUnmap");
Entry<int*, PageHandle, int, uint64_t> export_page("cuMemExportToShareableHandle");
Entry<PageHandle*, intptr_t, int> import_page("cuMemImportFromShareableHandle");
Entry<DevicePointer*, size_t> allocate("cuMemAlloc_v2");
Entry<DevicePointer> free("cuMemFree_v2");
Entry<void**, size_t, unsigned> host_allocate("cuMemHostAlloc");
Entry<void*> host_free("cuMemFreeHost");
Entry<DevicePointer, DevicePointer, size_t> copy("cuMemcpyDtoD_v2");
Entry<DevicePointer, DevicePointer, size_t, int> runtime_copy("cudaMemcpy");
Entry<EventHandle*, unsigned> event_create("cuEventCreate");
Entry<EventHandle> event_destroy("cuEventDestroy_v2");
Entry<EventHandle, StreamHandle> event_record("cuEventRecord");
Entry<EventHandle> event_query("cuEventQuery");
Entry<EventHandle> event_synchronize("cuEventSynchronize");
Entry<StreamHandle> stream_query("cuStreamQuery");
Entry<StreamHandle, int*> stream_capturing("cuStreamIsCapturing");
Entry<int*> exchange_capture_mode("cuThreadExchangeStreamCaptureMode");
}  // namespace cu

void fail(const char* call, Result result) {
  const char* name = nullptr;
  cu::error_name.unchecked(result, &name);
  const std::string message = std::string(call) + " failed with " +
                              (name ? name : "an unknown error") + " (" + std::to_string(result) +
                              ")";
  // Under WSL2, NOT_READY from cuMemSetAccess means that Windows could not make a page resident.
  if (result == cuda::kOutOfMemory || result == cuda::kNotReady) throw DriverShortage(message);
  throw Error(TESSALLOC_DRIVER_ERROR, message);
}

bool is_unsupported(Result result) {
  return result == cuda::kNotSupported || result == cuda::kNotPermitted ||
         result == cuda::kInvalidValue;
}

bool has_context_events() {
  int version = 0;
  cu::version(&version);
  return version >= cuda::kFirstVersionWithContextEvents && cu::context_record.exists();
}

// By default, a capture anywhere in the process forbids this thread to allocate memory or query an
// event, and is invalidated if it does. None of our calls is meant to be part of a graph.
class OutsideCapture {
 public:
  OutsideCapture() { cu::exchange_capture_mode(&mode_); }
  ~OutsideCapture() {
    succeeds([&] { cu::exchange_capture_mode(&mode_); });
  }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  int mode_ = cuda::kRelaxedCapture;
};

// The null stream names the current context's, and callers may have any context current, or none.
class InContext {
 public:
  explicit InContext(Context wanted) {
    Context current = nullptr;
    cu::context_current(&current);
    if (current == wanted) return;
    cu::context_push(wanted);
    pushed_ = true;
  }
  ~InContext() {
    Context popped = nullptr;
    if (pushed_) succeeds([&] { cu::context_pop(&popped); });
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  OutsideCapture relaxed_;
  bool pushed_ = false;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int ordinal) {
    check_cuda_device(ordinal);
    cu::device_get(&device_, ordinal);
    page_properties_.location.id = ordinal;
    if (has(cuda::kFileHandleAttribute)) page_properties_.handle_types = cuda::kFileHandle;
    if (has_fabric_handles()) page_properties_.handle_types |= cuda::kFabricHandle;
    // Under WSL, older drivers advertise RDMA and then refuse access to such pages.
    page_properties_.rdma_capable = has(cuda::kRdmaAttribute) && access("/dev/dxg", F_OK) != 0;
    integrated_ = has(cuda::kIntegratedAttribute);
    has_context_events_ = has_context_events();
    gate_ = capture_gate();
    cu::context_retain(&context_, device_);
  }
  ~CudaDriver() override {
    succeeds([&] { cu::context_release(device_); });
  }
  CudaDriver(const CudaDriver&) = delete;
  CudaDriver& operator=(const CudaDriver&) = delete;

  DeviceTraits traits() override {
    const InContext scope(context_);
    DeviceTraits traits;
    size_t available = 0;
    cu::memory_info(&available, &traits.total_bytes);
    if (has(cuda::kVirtualMemoryAttribute)) traits.granularity = try_a_page(traits.trial_calls);
    traits.exportable = traits.granularity != 0 && page_properties_.handle_types != 0;
    return traits;
  }

  size_t available_bytes() override {
    size_t available = 0;
    size_t total = 0;
    in_context(cu::memory_info, &available, &total);
    // Where the GPU shares the host's memory, the figure leaves out what the kernel can reclaim.
    return integrated_ ? total : available;
  }

  bool is_current() override {
    Context current = nullptr;
    cu::context_current(&current);
    return current == context_;
  }

  Address reserve_addresses(size_t bytes) override {
    DevicePointer base = 0;
    in_context(cu::reserve, &base, bytes, 0U, 0U, 0U);
    return base;
  }
  void free_addresses(Address base, size_t bytes) override {
    in_context(cu::address_free, base, bytes);
  }

  std::optional<PageHandle> create_page(size_t bytes) override {
    const InContext scope(context_);
    PageHandle page = 0;
    if (!cu::create.accept(create_with_fewer_flags(page, bytes), cuda::kOutOfMemory)) return {};
    return page;
  }
  std::optional<PageHandle> create_host_page(size_t bytes) override {
    if (integrated_) throw Error(TESSALLOC_UNSUPPORTED, "this GPU's memory is the host's already");
    const InContext scope(context_);
    int node = 0;  // stays so on an old driver, and is -1 on a machine without NUMA
    cu::attribute.unchecked(&node, cuda::kHostNodeAttribute, device_);
    if (bytes > host_memory_to_spare(std::max(node, 0))) return {};
    cuda::AllocationProperties properties;
    properties.location = {cuda::kHostNodeLocation, std::max(node, 0)};
    PageHandle page = 0;
    const Result result = cu::create.unchecked(&page, bytes, &properties, 0);
    if (is_unsupported(result)) {
      throw Error(TESSALLOC_UNSUPPORTED,
                  "the driver refuses host-located pages. They need CUDA 12.2 or later, and in "
                  "Docker the option --cap-add SYS_NICE");
    }
    if (!cu::create.accept(result, cuda::kOutOfMemory)) return {};
    return page;
  }
  void release_page(PageHandle page) override { in_context(cu::release, page); }

  int export_page(PageHandle page) override {
    int descriptor = -1;
    in_context(cu::export_page, &descriptor, page, cuda::kFileHandle, 0U);
    return descriptor;
  }
  PageHandle import_page(int descriptor) override {
    PageHandle page = 0;
    in_context(cu::import_page, &page, descriptor, cuda::kFileHandle);
    return page;
  }

  void map(Address at, size_t bytes, PageHandle page) override {
    in_context(cu::map, at, bytes, 0U, page, 0U);
  }
  void grant_access(Address at, size_t bytes, const std::vector<int>& devices) override {
    std::vector<cuda::Access> grants(devices.size());
    for (size_t i = 0; i < devices.size(); ++i) grants[i].location.id = devices[i];
    const InContext scope(context_);
    // NOT_READY often passes by itself. If it lasts, the request waits for the device and repeats.
    for (int tries = 1; tries < kTriesWhenNotReady; ++tries) {
      if (cu::set_access.unless(cuda::kNotReady, at, bytes, grants.data(), grants.size())) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(tries));
    }
    cu::set_access(at, bytes, grants.data(), grants.size());
  }
  void unmap(Address at, size_t bytes) override { in_context(cu::unmap, at, bytes); }

  std::optional<Address> allocate_plain(size_t bytes) override {
    const InContext scope(context_);
    DevicePointer base = 0;
    if (!cu::allocate.unless(cuda::kOutOfMemory, &base, bytes)) return {};
    return base;
  }
  void free_plain(Address base) override { in_context(cu::free, base); }

  std::optional<Address> allocate_pinned(size_t bytes) override {
    const InContext scope(context_);
    void* base = nullptr;
    // With unified addressing, which every 64-bit process has, it is portable and mapped anyway.
    if (!cu::host_allocate.unless(cuda::kOutOfMemory, &base, bytes, 0)) return {};
    return reinterpret_cast<Address>(base);
  }
  void free_pinned(Address base) override {
    in_context(cu::host_free, reinterpret_cast<void*>(base));
  }

  EventHandle create_event() override {
    EventHandle event = nullptr;
    in_context(cu::event_create, &event, cuda::kEventWithoutTiming);
    return event;
  }
  void destroy_event(EventHandle event) override { in_context(cu::event_destroy, event); }
  void record_event(EventHandle event, StreamHandle stream) override {
    const InContext scope(stream ? context_ : context_of_null_stream());
    cu::event_record(event, stream);
  }
  bool record_device_event(EventHandle event) override {
    if (!has_context_events_ || !gate_) return false;
    const InContext scope(context_);
    if (!gate_->try_shut()) return false;
    const Result result = cu::context_record.unchecked(context_, event);
    gate_->open();
    return cu::context_record.accept(result, cuda::kNotSupported);
  }
  bool event_finished(EventHandle event) override {
    const InContext scope(context_);
    return cu::event_query.unless(cuda::kNotReady, event);
  }
  void synchronize_event(EventHandle event) override { in_context(cu::event_synchronize, event); }
  bool stream_idle(StreamHandle stream) override {
    const InContext scope(context_);
    return cu::stream_query.unless(cuda::kNotReady, stream);
  }
  bool stream_capturing(StreamHandle stream) override {
    const InContext scope(context_);
    int status = cuda::kNotCapturing;
    return !cu::stream_capturing.unless(cuda::kImplicitCapture, stream, &status) ||
           status != cuda::kNotCapturing;
  }
  bool is_any_capture_seen() const override { return gate_ && gate_->is_any_inside(); }
  uint64_t captures_ever_seen() const override { return gate_ ? gate_->entries() : 0; }
  void synchronize() override { in_context(cu::context_synchronize); }
  void copy(Address to, Address from, size_t bytes) override {
    // Stand-ins for the driver that were made for PyTorch have only the runtime's copy.
    if (cu::copy.exists()) {
      in_context(cu::copy, to, from, bytes);
    } else {
      in_context(cu::runtime_copy, to, from, bytes, cuda::kDeviceToDevice);
    }
    insist([&] { synchronize(); });
  }

 private:
  static constexpr int kTriesWhenNotReady = 4;

  // The attributes promise more than some virtual GPUs deliver. Returns the granularity, or 0 if
  // mapping does not work after all. It maps nothing, since unmapping may wait for the device.
  size_t try_a_page(size_t& calls) {
    cuda::AllocationProperties properties = page_properties_;
    properties.handle_types &= ~cuda::kFabricHandle;  // which may turn out to be forbidden
    size_t granularity = 0;
    Result result = cu::granularity.unchecked(&granularity, &properties, cuda::kMinimumGranularity);
    if (is_unsupported(result)) return 0;
    cu::granularity.accept(result, cuda::kSuccess);

    DevicePointer base = 0;
    result = cu::reserve.unchecked(&base, granularity, 0, 0, 0);
    if (is_unsupported(result) || !cu::reserve.accept(result, cuda::kOutOfMemory)) return 0;
    insist([&] { cu::address_free(base, granularity); });
    calls += 2;

    PageHandle page = 0;
    result = create_with_fewer_flags(page, granularity);
    if (is_unsupported(result)) return 0;
    if (!cu::create.accept(result, cuda::kOutOfMemory)) return granularity;
    insist([&] { cu::release(page); });
    calls += 2;
    return granularity;
  }

  // Fabric handles, for NVLink between machines, also need an IMEX channel, and a virtual GPU may
  // forbid RDMA or export. Only trying tells.
  Result create_with_fewer_flags(PageHandle& page, size_t bytes) {
    cuda::AllocationProperties& wanted = page_properties_;
    for (;;) {
      const Result result = cu::create.unchecked(&page, bytes, &wanted, 0);
      if (!is_unsupported(result)) return result;
      if (wanted.handle_types & cuda::kFabricHandle) {
        wanted.handle_types &= ~cuda::kFabricHandle;
      } else if (!std::exchange(wanted.rdma_capable, 0) && !std::exchange(wanted.handle_types, 0)) {
        return result;
      }
    }
  }

  // Under a green context, the null stream is that context's, as it is for PyTorch's own events.
  Context context_of_null_stream() const {
    Context current = nullptr;
    cu::context_current(&current);
    if (!current || current == context_) return context_;
    int device = -1;
    cu::context_device(&device);
    return device == device_ ? current : context_;
  }

  // For a call that nothing keeps a record of, so a passing failure must not leave it undone.
  template <class Action>
  static void insist(Action&& action) {
    for (int tries = 0; tries < 8; ++tries) {
      if (succeeds(action)) return;
    }
    action();
  }

  template <class Call, class... Arguments>
  void in_context(Call& call, Arguments... arguments) const {
    const InContext scope(context_);
    call(arguments...);
  }

  bool has(int attribute) const {
    int value = 0;
    cu::attribute(&value, attribute, device_);
    return value != 0;
  }

  bool has_fabric_handles() const {
    int value = 0;  // and so it stays if the driver is too old to know the attribute
    cu::attribute.unchecked(&value, cuda::kFabricHandleAttribute, device_);
    return value != 0;
  }

  int device_ = 0;
  Context context_ = nullptr;
  bool integrated_ = false;
  bool has_context_events_ = false;
  CaptureGate* gate_ = nullptr;
  cuda::AllocationProperties page_properties_;
};

}  // namespace

void check_cuda_device(int device) {
  cu::init(0);
  int count = 0;
  cu::device_count(&count);
  if (device < count) return;
  throw Error(TESSALLOC_INVALID_ARGUMENT, "there is no device " + std::to_string(device) +
                                              "; the driver shows " + std::to_string(count));
}

std::unique_ptr<Driver> open_cuda_device(int device) {
  return std::make_unique<CudaDriver>(device);
}

}  // namespace tessalloc
