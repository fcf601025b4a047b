#include "datagram_mux.h"

#include <stdexcept>

#include "helper_thread.h"

namespace ibsync::collective {
namespace {

constexpr Nanoseconds kSpin = 100'000;  // After any work, so that an answer finds the thread awake.
constexpr size_t kMinDatagramBytes = 256;

}  // namespace

DatagramMux::DatagramMux(std::shared_ptr<Channel> channel, uint64_t tag, int rank,
                         Nanoseconds timeout_ns)
    : channel_(std::move(channel)), tag_(tag), rank_(rank), timeout_ns_(timeout_ns) {
  thread_ = start_helper_thread("ibsync-mux", [this] { run(); });
}

std::shared_ptr<Link> DatagramMux::open_link(int peer, const std::string& route, size_t datagram_bytes,
                                         size_t peer_capacity) {
  if (datagram_bytes < kMinDatagramBytes) throw std::invalid_argument("datagrams are too small");
  const auto link = std::make_shared<DatagramLink>(
      DatagramLink::Settings{tag_, rank_, peer, datagram_bytes, peer_capacity, timeout_ns_},
      doorbell_);
  const std::lock_guard lock(mutex_);
  pending_links_.push_back({peer, route, link});
  doorbell_->ring();
  return link;
}

void DatagramMux::stop() {
  stopping_ = true;
  doorbell_->ring();
  if (thread_.joinable()) thread_.join();
}

void DatagramMux::run() {
  Nanoseconds worked_ns = 0, next_ns;
  while (!stopping_) {
    try {
      if (poll_once(next_ns)) {
        worked_ns = now_ns_;
      } else if (now_ns_ < worked_ns + kSpin) {
        sched_yield();
      } else {
        const int doorbell_fd = doorbell_->arm();
        if (poll_once(next_ns)) {
          worked_ns = now_ns_;
        } else if (!stopping_) {
          channel_->wait(doorbell_fd, std::clamp<Nanoseconds>(next_ns - now_ns_, 0, kSecond));
        }
        doorbell_->disarm();
      }
    } catch (const std::exception& error) {
      // The thread lives on, to tell links that are opened later.
      for (const auto& entry : links_) entry.second->fail(error.what());
      wait_for({}, 10 * kMillisecond);
    }
  }
}

void DatagramMux::add_pending_links() {
  std::vector<PendingLink> pending;
  {
    const std::lock_guard lock(mutex_);
    pending.swap(pending_links_);
  }
  for (const PendingLink& each : pending) links_[each.peer] = each.link;
  for (const PendingLink& each : pending) channel_->set_peer(each.peer, each.route);
}

// Returns whether anything came or went.
bool DatagramMux::poll_once(Nanoseconds& next_ns) {
  add_pending_links();
  now_ns_ = monotonic_ns();
  const bool received = channel_->receive(*this);
  outbox_.clear();
  next_ns = kNever;
  for (const auto& entry : links_) {
    next_ns = std::min(next_ns, entry.second->collect(outbox_, now_ns_));
  }
  if (!outbox_.empty()) channel_->send(outbox_);
  return received || !outbox_.empty();
}

void DatagramMux::deliver(Bytes datagram) {
  DatagramLink::Header head;
  if (datagram.size() < sizeof head) return;
  std::memcpy(&head, datagram.data(), sizeof head);
  const auto entry = links_.find(head.sender);
  if (head.tag != tag_ || entry == links_.end()) return;
  entry->second->on_datagram(head, datagram.subspan(sizeof head), now_ns_);
}

}  // namespace ibsync::collective
