// Carries all of a rank's DatagramLinks over one channel. It has a thread of its own, because a
// lost datagram must be repeated even if its sender has finished the call and computes.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "datagram_link.h"

namespace ibsync::collective {

class DatagramMux final : Receiver {
 public:
  DatagramMux(std::shared_ptr<Channel> channel, uint64_t tag, int rank, Nanoseconds timeout_ns);
  ~DatagramMux() override { stop(); }

  // `route` is the peer's address, as the channel takes it.
  std::shared_ptr<Link> open_link(int peer, const std::string& route, size_t datagram_bytes,
                                  size_t peer_capacity);
  void stop();

 private:
  struct PendingLink {
    int peer;
    std::string route;
    std::shared_ptr<DatagramLink> link;
  };

  void run();
  void add_pending_links();
  bool poll_once(Nanoseconds& next_ns);
  void deliver(Bytes datagram) override;

  const std::shared_ptr<Channel> channel_;
  const uint64_t tag_;
  const int rank_;
  const Nanoseconds timeout_ns_;
  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::mutex mutex_;
  std::vector<PendingLink> pending_links_;
  std::map<int, std::shared_ptr<DatagramLink>> links_;
  std::vector<Datagram> outbox_;
  Nanoseconds now_ns_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace ibsync::collective
