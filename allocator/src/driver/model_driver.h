#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "driver/driver.h"
#include "support/error.h"

namespace tessalloc {

// A device that only keeps the books, for replays. For one thread.
class ModelDriver final : public Driver {
 public:
  ModelDriver(size_t capacity, size_t pending_steps)
      : capacity_(capacity), pending_steps_(pending_steps) {}

  // Work is queued on every stream.
  void submit() { ++submitted_; }

  void end_step() {
    step_ends_.push_back(submitted_);
    if (step_ends_.size() <= pending_steps_) return;
    finished_ = std::max(finished_, step_ends_.front());
    step_ends_.pop_front();
  }

  DeviceTraits traits() override { return {capacity_, 2 * kMiB}; }
  size_t available_bytes() override { return capacity_ - used_; }
  bool is_current() override { return true; }

  Address reserve_addresses(size_t bytes) override {
    return std::exchange(next_address_, next_address_ + bytes);
  }
  void free_addresses(Address, size_t) override {}
  std::optional<PageHandle> create_page(size_t bytes) override { return allocate_plain(bytes); }
  std::optional<PageHandle> create_host_page(size_t) override { return kHostPage; }
  std::optional<int> host_node() override { return std::nullopt; }
  void release_page(PageHandle page) override {
    if (page != kHostPage) free_plain(page);
  }
  void map(Address, size_t, PageHandle) override {}
  void grant_access(Address, size_t, const std::vector<int>&) override {}
  void unmap(Address, size_t) override {}
  int export_page(PageHandle) override { refuse_sharing(); }
  PageHandle import_page(int) override { refuse_sharing(); }

  std::optional<Address> allocate_plain(size_t bytes) override {
    if (bytes > available_bytes()) return std::nullopt;
    used_ += bytes;
    return sizes_.emplace(reserve_addresses(bytes), bytes).first->first;
  }
  void free_plain(Address base) override { used_ -= sizes_.extract(base).mapped(); }
  std::optional<Address> allocate_pinned(size_t bytes) override { return reserve_addresses(bytes); }
  void free_pinned(Address) override {}

  EventHandle create_event() override { return &events_.emplace_back(); }
  void destroy_event(EventHandle) override {}
  void record_event(EventHandle event, StreamHandle) override { *captured(event) = submitted_; }
  bool record_device_event(EventHandle event) override {
    record_event(event, nullptr);
    return true;
  }
  bool event_finished(EventHandle event) override { return reached(*captured(event)); }
  void synchronize_event(EventHandle event) override {
    finished_ = std::max(finished_, *captured(event));
  }
  bool stream_idle(StreamHandle) override { return reached(submitted_); }
  bool stream_capturing(StreamHandle) override { return false; }
  void synchronize() override { finished_ = submitted_; }
  void copy(Address, Address, size_t) override { synchronize(); }

 private:
  static constexpr PageHandle kHostPage = 1;

  [[noreturn]] static void refuse_sharing() {
    throw Error(TESSALLOC_UNSUPPORTED, "a replay has no memory to share");
  }
  static uint64_t* captured(EventHandle event) { return static_cast<uint64_t*>(event); }
  bool reached(uint64_t work) const { return pending_steps_ == 0 || work <= finished_; }

  size_t capacity_;
  size_t pending_steps_;
  size_t used_ = 0;
  Address next_address_ = kGiB;
  std::unordered_map<Address, size_t> sizes_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  std::deque<uint64_t> step_ends_;
  std::deque<uint64_t> events_;
};

}  // namespace tessalloc
