// A UDP channel that sends by TCP to the peers which its datagrams do not reach.
//
// On a stream each datagram follows its 16-bit size. While this end sends by a stream, it also
// sends a trial datagram of full size by UDP now and then. A peer that gets one says so with a size
// of 0, and this end goes back to UDP.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "channel.h"

namespace ibsync {

class TcpFallback final : public Channel, private Receiver {
 public:
  explicit TcpFallback(std::shared_ptr<Channel> udp);
  ~TcpFallback() override;

  // These three are for any thread. The descriptor is taken over. A mark begins each end's trials.
  void add_stream(int slot, int fd, std::string_view own_mark, std::string_view peer_mark,
                  size_t trial_bytes);
  void close_streams(int slot);
  std::map<int, bool> streams();  // The slots that have one, and whether this end sends by it.

  void set_peer(int slot, const std::string& address) override { udp_->set_peer(slot, address); }
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override;
  void confirm_sender(int slot) override;

 private:
  struct Stream {
    int slot;
    int fd;
    Key own_mark, peer_mark;
    size_t trial_bytes;
    bool broken = false;
    bool awaits_room = false;
    Nanoseconds trial_due_ns = 0;
    Nanoseconds trial_pause_ns = 0;
    std::vector<uint8_t> unsent{}, inbox{};
    size_t received = 0;  // Bytes in `inbox`.
  };

  void deliver(Bytes datagram) override;
  Stream* stream_to(int slot);
  void flush(Stream& stream);
  bool read(Stream& stream, Receiver& receiver);
  void send_trial_if_due(Stream& stream);
  void close_broken();

  const std::shared_ptr<Channel> udp_;
  const int epoll_fd_;  // Of the streams and the doorbell, as `udp_` waits on one descriptor more.
  std::mutex mutex_;
  std::list<Stream> streams_;  // Oldest first. Two ranks that call each other at once have two.
  std::map<int, Stream*> in_use_;
  Receiver* udp_receiver_ = nullptr;  // Set while datagrams come by UDP.
};

}  // namespace ibsync
