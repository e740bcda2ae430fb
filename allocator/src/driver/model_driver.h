#pragma once

#include <algorithm>
#include <deque>
#include <iterator>
#include <set>
#include <unordered_map>
#include <utility>

#include "driver/driver.h"
#include "driver/model_clock.h"
#include "support/error.h"

namespace tessalloc {

// A device that only keeps the books, for replays. For one thread.
class ModelDriver final : public Driver {
 public:
  using Costs = tessalloc_replay_costs;

  ModelDriver(size_t capacity, size_t pending_steps, const Costs& costs = {})
      : capacity_(capacity), pending_steps_(pending_steps), costs_(costs) {}
  ModelDriver(const ModelDriver&) = delete;
  ModelDriver& operator=(const ModelDriver&) = delete;

  tessalloc_replay_times times() const { return {usual_.time(), pessimistic_.time()}; }

  // Work is queued on every stream.
  void submit(size_t output_bytes = 0) {
    ++submitted_;
    usual_.launch(output_bytes);
    pessimistic_.launch(output_bytes);
  }

  void end_step() {
    step_ends_.push_back(submitted_);
    if (step_ends_.size() <= pending_steps_) return;
    finished_ = std::max(finished_, step_ends_.front());
    step_ends_.pop_front();
  }

  DeviceTraits traits(bool wants_to_map) override {
    return {capacity_, wants_to_map ? 2 * kMiB : 0};
  }
  size_t available_bytes() override {
    charge(&Costs::get_info);
    return capacity_ - used_;
  }
  bool is_current() override { return true; }

  Address reserve_addresses(size_t bytes) override {
    charge(&Costs::reserve);
    return new_addresses(bytes);
  }
  void free_addresses(Address, size_t) override { charge(&Costs::reserve); }
  std::optional<PageHandle> create_page(size_t bytes) override {
    return take(&Costs::create, bytes);
  }
  std::optional<PageHandle> create_host_page(size_t bytes) override {
    charge(&Costs::create_on_host, bytes);
    return bytes | kOnHost;
  }
  std::optional<int> host_node() override { return std::nullopt; }
  void release_page(PageHandle page) override {
    if (page & kOnHost) return charge(&Costs::release_on_host, page & ~kOnHost);
    give_back(&Costs::release, page);
  }
  void map(Address at, size_t bytes, PageHandle) override {
    charge(&Costs::map, bytes);
    mappings_.insert(at);
  }
  void grant_access(Address at, size_t bytes, const std::vector<int>&) override {
    charge(&Costs::set_access, bytes, handles_in(at, bytes));
  }
  void unmap(Address at, size_t bytes) override {
    charge(&Costs::unmap, bytes, handles_in(at, bytes));
    mappings_.erase(mappings_.lower_bound(at), mappings_.lower_bound(at + bytes));
  }
  int export_page(PageHandle) override { refuse_sharing(); }
  PageHandle import_page(int) override { refuse_sharing(); }

  std::optional<Address> allocate_plain(size_t bytes) override {
    return take(&Costs::allocate_plain, bytes);
  }
  void free_plain(Address base) override { give_back(&Costs::free_plain, base); }
  std::optional<Address> allocate_pinned(size_t bytes) override { return new_addresses(bytes); }
  void free_pinned(Address) override {}

  EventHandle create_event() override { return &events_.emplace_back(); }
  void destroy_event(EventHandle) override {}
  void record_event(EventHandle event, StreamHandle) override {
    spend(costs_.record_event_seconds);
    *captured(event) = submitted_;
  }
  bool record_device_event(EventHandle event) override {
    record_event(event, nullptr);
    return true;
  }
  bool event_finished(EventHandle event) override { return query(*captured(event)); }
  void synchronize_event(EventHandle event) override { wait_for(*captured(event)); }
  bool stream_idle(StreamHandle) override { return query(submitted_); }
  bool stream_capturing(StreamHandle) override { return false; }
  void synchronize() override { wait_for(submitted_); }
  void copy(Address, Address, size_t bytes) override {
    synchronize();
    spend(costs_.bus_seconds_per_byte * static_cast<double>(bytes));
  }

 private:
  static constexpr PageHandle kOnHost = 1;  // the rest of such a handle is its size

  void charge(ModelClock::Call call, size_t bytes = 0, size_t handles = 1) {
    usual_.charge(call, bytes, handles);
    pessimistic_.charge(call, bytes, handles);
  }
  void spend(double seconds) {
    usual_.spend(seconds);
    pessimistic_.spend(seconds);
  }
  void wait_for(uint64_t work) {
    finished_ = std::max(finished_, work);
    usual_.wait_for(work);
    pessimistic_.wait_for(work);
  }
  bool query(uint64_t work) {
    spend(costs_.query_event_seconds);
    return reached(work);
  }
  size_t handles_in(Address at, size_t bytes) const {
    return static_cast<size_t>(
        std::distance(mappings_.lower_bound(at), mappings_.lower_bound(at + bytes)));
  }
  Address new_addresses(size_t bytes) {
    return std::exchange(next_address_, next_address_ + bytes);
  }
  std::optional<Address> take(ModelClock::Call call, size_t bytes) {
    const bool fits = bytes <= capacity_ - used_;
    charge(call, fits ? bytes : 0);
    if (!fits) return std::nullopt;
    used_ += bytes;
    return sizes_.emplace(new_addresses(bytes), bytes).first->first;
  }
  void give_back(ModelClock::Call call, Address base) {
    const size_t bytes = sizes_.extract(base).mapped();
    charge(call, bytes);
    used_ -= bytes;
  }

  [[noreturn]] static void refuse_sharing() {
    throw Error(TESSALLOC_UNSUPPORTED, "a replay has no memory to share");
  }
  static uint64_t* captured(EventHandle event) { return static_cast<uint64_t*>(event); }
  bool reached(uint64_t work) const { return pending_steps_ == 0 || work <= finished_; }

  size_t capacity_;
  size_t pending_steps_;
  Costs costs_;
  ModelClock usual_{costs_, false};
  ModelClock pessimistic_{costs_, true};
  std::set<Address> mappings_;
  size_t used_ = 0;
  Address next_address_ = kGiB;
  std::unordered_map<Address, size_t> sizes_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  std::deque<uint64_t> step_ends_;
  std::deque<uint64_t> events_;
};

}  // namespace tessalloc
