#include "sharing/exports.h"

#include <cstdio>

#include "os/this_process.h"
#include "support/error.h"

namespace tessalloc {
namespace {

// An importer asks as soon as it has connected, and others wait behind it.
constexpr std::chrono::seconds kPatienceWithImporter{10};

}  // namespace

Exports::~Exports() {
  if (!server_.joinable()) return;
  stop_->raise();
  server_.join();
}

Ticket Exports::add(Address block, const std::vector<Extent>& pages) {
  const Nonce fresh = os::random_nonce();
  const MutexGuard guard(mutex_);
  if (!server_.joinable()) start_server();
  const Run run{pages.front().address, pages.back().end()};
  const Nonce& secret = by_run_.try_emplace(run, fresh).first->second;
  Entry& entry = by_secret_[secret];
  entry.pages = pages;
  if (by_block_.emplace(block, run).second) ++entry.blocks;
  return {kTicketMagic, name_, secret, run.second - run.first};
}

void Exports::remove(Address block) {
  const MutexGuard guard(mutex_);
  const auto exported = by_block_.extract(block);
  if (!exported) return;
  const auto run = by_run_.find(exported.mapped());
  if (--by_secret_.at(run->second).blocks > 0) return;
  by_secret_.erase(run->second);
  by_run_.erase(run);
}

void Exports::start_server() {
  stop_.emplace();
  name_ = os::random_nonce();
  listener_ = os::listen_at(name_);
  server_ = std::thread([this] { serve(); });
}

void Exports::serve() {
  os::block_signals_in_this_thread();
  while (stop_->wait_for_call(listener_)) {
    try {
      answer(os::accept_from(listener_, kPatienceWithImporter));
    } catch (const std::exception&) {
      // The importer reports it. The pause is for a call that cannot even be accepted.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void Exports::answer(const os::Descriptor& connection) {
  PageRequest request;
  os::receive_message(connection, &request, sizeof request);
  PageReply reply;
  std::vector<os::Descriptor> descriptors;
  try {
    descriptors = export_pages(request, reply);
  } catch (const Error& error) {
    static_cast<void>(std::snprintf(reply.error.data(), reply.error.size(), "%s", error.what()));
  }
  os::send_message(connection, &reply, sizeof reply, descriptors);
}

std::vector<os::Descriptor> Exports::export_pages(const PageRequest& request, PageReply& reply) {
  const MutexGuard guard(mutex_);
  const auto found = by_secret_.find(request.secret);
  if (found == by_secret_.end())
    throw Error(TESSALLOC_INVALID_ARGUMENT, "it has freed that memory");
  const std::vector<Extent>& pages = found->second.pages;
  std::vector<os::Descriptor> descriptors;
  for (size_t i = request.first_page; i < pages.size() && descriptors.size() < kPagesPerReply;
       ++i) {
    reply.sizes[descriptors.size()] = pages[i].size;
    descriptors.emplace_back(driver_.export_page(pages[i].handle));
  }
  return descriptors;
}

}  // namespace tessalloc
