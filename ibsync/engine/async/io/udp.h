// UDP as a channel, with segmentation and receive offload where the kernel has them.
#pragma once

#include <sys/socket.h>

#include <vector>

#include "channel.h"

namespace ibsync {

class UdpChannel : public Channel {
 public:
  // Works on copies of bound sockets. Addresses are "HOST PORT", both numeric. Without multicast,
  // `mcast_fd` is -1. `slot` is this rank's, whose own multicasts the kernel then discards.
  UdpChannel(int ucast_fd, int mcast_fd, const std::string& group, uint16_t slot);
  ~UdpChannel() override;

  void set_peer(int slot, const std::string& address) override;
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override;
  void confirm_sender(int slot) override;

 private:
  struct Address {
    sockaddr_storage storage{};
    socklen_t bytes = 0;
  };
  struct Peer {
    std::string given;
    Address address;  // Where it was last heard from, which behind NAT is not what was given.
  };
  struct alignas(cmsghdr) Ancillary {
    char bytes[CMSG_SPACE(sizeof(int))];
  };

  static Address parse(const std::string& address);
  size_t batchable(std::span<const Datagram> datagrams) const;
  void gather(std::span<const Datagram> batch);  // Fills `vectors_`.
  bool receive_from(int fd, Receiver& receiver);

  Address group_;
  int ucast_fd_;
  int mcast_fd_;
  bool segmenting_;
  std::vector<Peer> peers_;
  const msghdr* arrival_ = nullptr;  // Of the datagram that is being delivered.
  std::vector<iovec> vectors_;
  std::vector<uint8_t> inbox_;
  std::vector<uint8_t> sealed_;  // One batch.
};

}  // namespace ibsync
