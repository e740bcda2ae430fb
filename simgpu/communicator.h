// Moves bytes between ranks, through files in a folder that they share.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "queues.h"
#include "reductions.h"

namespace simgpu {

// One rank's part in a collective, a send or a receive.
struct Exchange {
  struct Part {
    int peer;
    const void* buffer;
  };

  std::string_view name;
  size_t count;  // of each part's elements
  int type;
  std::vector<Part> sends = {}, receives = {};
  std::optional<ReduceOp> reduction = {};  // of all that is received, into one buffer
  bool collective = true;
  Bytes factor = {};  // if there is one, this rank multiplies what it sends
};

class Communicator {
 public:
  Communicator(std::filesystem::path shared_folder, int rank_count, int own_rank, int own_device)
      : folder(std::move(shared_folder)), ranks(rank_count), rank(own_rank), device(own_device) {}
  ~Communicator() { *closed_ = true; }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Sends at once. The stream is then blocked until all that it receives has come.
  Status queue(const Exchange& exchange, void* stream);

  // Gives each rank's bytes to every rank, on the host. Empty if they could not be written.
  std::vector<Bytes> gather(const Bytes& mine);
  // Waits for all that has been queued.
  void finish();

  const std::filesystem::path folder;
  const int ranks, rank, device;
  unsigned long long buffer = 0;  // the handle of the device memory that it takes for itself
  std::vector<Bytes> factors;     // of the reductions that ncclRedOpCreatePreMulSum has made
  size_t splits = 0;

 private:
  std::filesystem::path next_file(int from, int to, bool collective, bool sending);

  std::map<std::tuple<int, int, bool, bool>, size_t> messages_;
  std::map<Stream*, uint64_t> last_operations_;
  // Closing it lets the streams go on without what they waited for, as ncclCommAbort does.
  std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace simgpu
