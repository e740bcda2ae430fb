#pragma once

#include "backing/backing.h"
#include "backing/device_state.h"

namespace tessalloc {

// Segments straight from cuMemAlloc, for devices without virtual memory management. They cannot be
// defragmented: a segment goes back to the device only when all of it is free.
class PlainBacking final : public Backing {
 public:
  explicit PlainBacking(DeviceState& state) : state_(state) {}
  ~PlainBacking() override;
  PlainBacking(const PlainBacking&) = delete;
  PlainBacking& operator=(const PlainBacking&) = delete;

  Block* supply(const Request& request) override;
  void abandon_request() override {}  // a segment is only taken when it serves the request
  void repay_loans() override {}      // it makes none
  Block* spill(const Request& request, size_t budget) override;
  void release_idle_spill() override {}
  size_t spilled_bytes_in_use() override { return 0; }
  void return_spilled(size_t /*limit*/) override {}
  size_t unit(size_t /*limit*/) override { return 2 * kMiB; }
  void release_idle(size_t bytes) override;
  void set_aside(size_t /*bytes*/) override {}  // cuMemFree needs an idle device anyway
  size_t largest_available(size_t limit) override;
  void allow_peer(int /*peer*/) override {}  // cuCtxEnablePeerAccess covers plain memory
  std::vector<Extent> extents(const Segment&, Address, Address) override { return {}; }
  size_t spare_bytes() override { return 0; }

 private:
  Block* reuse(const Request& request);
  Block* add_segment(const Request& request, size_t size);
  size_t release_largest_idle_segment(const Stream* caller);

  DeviceState& state_;
};

}  // namespace tessalloc
