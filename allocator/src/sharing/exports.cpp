#include "sharing/exports.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <csignal>
#include <cstdio>

#include "support/error.h"

namespace tessalloc {
namespace {

// An importer asks as soon as it has connected, and others wait behind it.
constexpr std::chrono::seconds kPatience{10};

}  // namespace

Exports::~Exports() {
  if (!server_.joinable()) return;
  eventfd_write(stop_.number(), 1);
  server_.join();
}

Ticket Exports::add(Address block, const std::vector<Extent>& pages) {
  const Nonce fresh = random_nonce();
  const std::lock_guard lock(mutex_);
  if (!server_.joinable()) start_server();
  const Run run{pages.front().address, pages.back().end()};
  const Nonce& secret = by_run_.try_emplace(run, fresh).first->second;
  Entry& entry = by_secret_[secret];
  entry.pages = pages;
  if (by_block_.emplace(block, run).second) ++entry.blocks;
  return {kTicketMagic, name_, secret, run.second - run.first};
}

void Exports::remove(Address block) {
  const std::lock_guard lock(mutex_);
  const auto exported = by_block_.extract(block);
  if (!exported) return;
  const auto run = by_run_.find(exported.mapped());
  if (--by_secret_.at(run->second).blocks > 0) return;
  by_secret_.erase(run->second);
  by_run_.erase(run);
}

void Exports::start_server() {
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw Error(TESSALLOC_HOST_ERROR, "eventfd: too many open files");
  name_ = random_nonce();
  listener_ = listen_at(name_);
  server_ = std::thread([this] { serve(); });
}

void Exports::serve() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // they are meant for the program's own threads
  std::array<pollfd, 2> watched = {{{listener_.number(), POLLIN, 0}, {stop_.number(), POLLIN, 0}}};
  while (poll(watched.data(), watched.size(), -1) < 0 || !watched[1].revents) {
    try {
      answer(accept_from(listener_, kPatience));
    } catch (const std::exception&) {
      // The importer reports it. The pause is for a call that cannot even be accepted.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void Exports::answer(const Descriptor& connection) {
  PageRequest request;
  receive_message(connection, &request, sizeof request);
  PageReply reply;
  std::vector<Descriptor> descriptors;
  try {
    descriptors = export_pages(request, reply);
  } catch (const Error& error) {
    static_cast<void>(std::snprintf(reply.error.data(), reply.error.size(), "%s", error.what()));
  }
  send_message(connection, &reply, sizeof reply, descriptors);
}

std::vector<Descriptor> Exports::export_pages(const PageRequest& request, PageReply& reply) {
  const std::lock_guard lock(mutex_);
  const auto found = by_secret_.find(request.secret);
  if (found == by_secret_.end())
    throw Error(TESSALLOC_INVALID_ARGUMENT, "it has freed that memory");
  const std::vector<Extent>& pages = found->second.pages;
  std::vector<Descriptor> descriptors;
  for (size_t i = request.first_page; i < pages.size() && descriptors.size() < kPagesPerReply;
       ++i) {
    reply.sizes[descriptors.size()] = pages[i].size;
    descriptors.emplace_back(driver_.export_page(pages[i].handle));
  }
  return descriptors;
}

}  // namespace tessalloc
