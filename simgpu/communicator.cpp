#include "communicator.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <utility>

#include "calls.h"

namespace simgpu {
namespace {

namespace fs = std::filesystem;

bool write_whole(const fs::path& file, const Bytes& bytes) {
  const fs::path partial = fs::path(file).concat(".partial");
  std::ofstream stream(partial, std::ios::binary);
  stream.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  stream.close();
  if (stream) fs::rename(partial, file);
  return !stream.fail();
}

Bytes take(const fs::path& file) {
  Bytes bytes(fs::file_size(file));
  std::ifstream(file, std::ios::binary)
      .read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  fs::remove(file);
  return bytes;
}

void deliver(Machine& machine, int device, const Exchange& exchange,
             const std::vector<fs::path>& files, size_t size) {
  std::vector<Bytes> parts(files.size());
  std::transform(files.begin(), files.end(), parts.begin(), take);
  if (std::any_of(parts.begin(), parts.end(), [&](auto& part) { return part.size() != size; })) {
    return machine.violate(std::string(exchange.name) + " has another size on another rank");
  }
  if (size == 0 || parts.empty()) return;
  if (exchange.reduction) parts = {reduce(std::move(parts), exchange.type, *exchange.reduction)};
  for (size_t i = 0; i < parts.size(); ++i) {
    const void* to = exchange.receives[i].buffer;
    // If it is gone, the unmapping has been reported.
    if (!machine.memory.translate({address_of(to), size}, device)) continue;
    std::memcpy(const_cast<void*>(to), parts[i].data(), size);
  }
}

}  // namespace

Status Communicator::queue(const Exchange& exchange, void* stream) {
  return enter("ncclKernel", [&](Machine& machine) {
    const size_t size = exchange.count * item_size(exchange.type);
    if (size == 0) return kOk;
    const size_t moved = size <= machine.copy_limit ? size : 0;
    const auto operation_on = [&](const std::vector<Exchange::Part>& parts, bool writes) {
      Operation operation;
      operation.name = exchange.name;
      for (const auto& part : parts) {
        operation.accesses.push_back({{address_of(part.buffer), size}, {}, writes});
      }
      return operation;
    };
    // Unless values are computed as work is queued, they are there only once the stream has run.
    const auto catch_up = [&] {
      return machine.computing || !exchange.collective ? kOk
                                                       : machine.synchronize_stream(device, stream);
    };

    Stream* queue = machine.queues.find_stream(device, stream);
    if (queue && machine.captures.of(*queue)) {
      return machine.refuse_in_capture("NCCL is not simulated");
    }
    Status status = catch_up();
    if (status == kOk) status = machine.submit(device, stream, operation_on(exchange.sends, false));
    for (const auto& part : exchange.sends) {
      const fs::path file = next_file(rank, part.peer, exchange.collective, true);
      if (status != kOk) return status;
      const auto* first = static_cast<const char*>(part.buffer);
      Bytes bytes(first, first + moved);
      if (!exchange.factor.empty()) bytes = scale(std::move(bytes), exchange.factor, exchange.type);
      if (!write_whole(file, bytes)) status = kUnknown;
    }
    if (status != kOk) return status;

    std::vector<fs::path> files;
    for (const auto& part : exchange.receives) {
      files.push_back(next_file(part.peer, rank, exchange.collective, false));
    }
    // A kernel reads its input until it ends, which is when the other ranks have taken part.
    Operation operation = operation_on(exchange.receives, true);
    for (Access& read : operation_on(exchange.sends, false).accesses) {
      operation.accesses.push_back(std::move(read));
    }
    operation.arrival = std::make_shared<Arrival>();
    operation.arrival->deliver = [&machine, exchange, files, moved, own = device,
                                  closed = closed_] {
      if (*closed) return true;
      if (!std::all_of(files.begin(), files.end(), [](auto& file) { return fs::exists(file); })) {
        return false;
      }
      deliver(machine, own, exchange, files, moved);
      return true;
    };
    status = machine.submit(device, stream, std::move(operation));
    last_operations_[queue] = queue->queued;
    return status == kOk ? catch_up() : status;
  });
}

std::vector<Bytes> Communicator::gather(const Bytes& mine) {
  for (int peer = 0; peer < ranks; ++peer) {
    if (!write_whole(next_file(rank, peer, true, true), mine)) return {};
  }
  std::vector<Bytes> gathered;
  for (int peer = 0; peer < ranks; ++peer) {
    const fs::path file = next_file(peer, rank, true, false);
    while (!fs::exists(file)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    gathered.push_back(take(file));
  }
  return gathered;
}

void Communicator::finish() {
  const std::lock_guard lock(Machine::mutex());
  for (const auto& [stream, number] : last_operations_) {
    Machine::instance()->block_until({stream, number});
  }
}

std::filesystem::path Communicator::next_file(int from, int to, bool collective, bool sending) {
  const size_t number = messages_[{from, to, collective, sending}]++;
  return folder / ((collective ? "collective." : "message.") + std::to_string(number) + "." +
                   std::to_string(from) + "." + std::to_string(to));
}

}  // namespace simgpu
