#include "async/io/udp.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "async/io/sealed_channel.h"

namespace ibsync {
namespace {

constexpr size_t kMaxBatchBytes = 65000;
constexpr size_t kMaxSegments = 64;
constexpr size_t kInboxSlotBytes = 1 << 16;
constexpr size_t kInboxSlots = 16;
// Receiving stops after this much, so that replies are made while it is still in the cache.
constexpr size_t kReceiveBudgetBytes = 256 << 10;

void discard_from_slot(int fd, uint16_t slot) {
  sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_H | BPF_ABS, sizeof(udphdr) + offsetof(Envelope, sender)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, htons(slot), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, 0),
      BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
  };
  const sock_fprog program{std::size(code), code};
  // If this fails they are discarded later, at the cost of a copy.
  setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program);
}

}  // namespace

UdpChannel::UdpChannel(int ucast_fd, int mcast_fd, const std::string& group, uint16_t slot)
    : group_(mcast_fd < 0 ? Address() : parse(group)),
      ucast_fd_(fcntl(ucast_fd, F_DUPFD_CLOEXEC, 0)),
      mcast_fd_(mcast_fd < 0 ? -1 : fcntl(mcast_fd, F_DUPFD_CLOEXEC, 0)),
      inbox_(kInboxSlots * kInboxSlotBytes),
      sealed_(kInboxSlotBytes) {
  if (ucast_fd_ < 0) throw std::system_error(errno, std::generic_category(), "UDP socket");
  const int off = 0, on = 1;
  segmenting_ = setsockopt(ucast_fd_, SOL_UDP, UDP_SEGMENT, &off, sizeof off) == 0;
  // A full send buffer makes send() wait for the link, but not for ever.
  const timeval patience{0, 50'000};
  setsockopt(ucast_fd_, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  for (int fd : {ucast_fd_, mcast_fd_}) setsockopt(fd, SOL_UDP, UDP_GRO, &on, sizeof on);
  discard_from_slot(mcast_fd_, slot);
}

UdpChannel::~UdpChannel() {
  close(ucast_fd_);
  if (mcast_fd_ >= 0) close(mcast_fd_);
}

UdpChannel::Address UdpChannel::parse(const std::string& address) {
  const size_t space = address.find(' ');
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (space == std::string::npos ||
      getaddrinfo(address.substr(0, space).c_str(), address.c_str() + space + 1, &hints, &found)) {
    throw std::invalid_argument("not a UDP address: " + address);
  }
  Address parsed;
  parsed.bytes = found->ai_addrlen;
  std::memcpy(&parsed.storage, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return parsed;
}

void UdpChannel::set_peer(int slot, const std::string& address) {
  if (size_t(slot) >= peers_.size()) peers_.resize(slot + 1);
  if (peers_[slot].given != address) peers_[slot] = {address, parse(address)};
}

void UdpChannel::confirm_sender(int slot) {
  if (size_t(slot) >= peers_.size()) return;
  Address& address = peers_[slot].address;
  address.bytes = arrival_->msg_namelen;
  std::memcpy(&address.storage, arrival_->msg_name, address.bytes);
}

size_t UdpChannel::batchable(std::span<const Datagram> datagrams) const {
  const Datagram& first = datagrams.front();
  const size_t most = std::min({datagrams.size(), kMaxSegments, kMaxBatchBytes / first.size()});
  size_t count = 1;
  while (segmenting_ && count < most && datagrams[count].to == first.to &&
         datagrams[count].size() == first.size()) {
    ++count;
  }
  return count;
}

void UdpChannel::gather(std::span<const Datagram> batch) {
  vectors_.clear();
  if (batch[0].sealer) {
    const size_t bytes = batch[0].size();
    for (size_t i = 0; i < batch.size(); ++i) batch[i].write(&sealed_[i * bytes]);
    return vectors_.push_back({sealed_.data(), batch.size() * bytes});
  }
  for (const Datagram& datagram : batch) {
    for (Bytes part : {datagram.head, datagram.body}) {
      vectors_.push_back({const_cast<uint8_t*>(part.data()), part.size()});
    }
  }
}

void UdpChannel::send(std::span<const Datagram> datagrams) {
  while (!datagrams.empty()) {
    const size_t count = batchable(datagrams);
    gather(datagrams.first(count));
    Address& address = datagrams[0].to == kEveryone ? group_ : peers_.at(datagrams[0].to).address;
    msghdr message{};
    message.msg_name = &address.storage;
    message.msg_namelen = address.bytes;
    message.msg_iov = vectors_.data();
    message.msg_iovlen = vectors_.size();
    Ancillary ancillary{};
    if (count > 1) {
      const uint16_t segment_bytes = datagrams[0].size();
      message.msg_control = ancillary.bytes;
      message.msg_controllen = CMSG_SPACE(sizeof segment_bytes);
      cmsghdr* option = CMSG_FIRSTHDR(&message);
      option->cmsg_level = SOL_UDP;
      option->cmsg_type = UDP_SEGMENT;
      option->cmsg_len = CMSG_LEN(sizeof segment_bytes);
      std::memcpy(CMSG_DATA(option), &segment_bytes, sizeof segment_bytes);
    }
    if (sendmsg(ucast_fd_, &message, 0) < 0) {
      if (errno == EINTR) continue;
      if (errno == EAGAIN) return;  // The link has stalled.
      if (count > 1 && (errno == EIO || errno == EINVAL || errno == EMSGSIZE)) {
        segmenting_ = false;  // This device or route cannot take batches.
        continue;
      }
      // Anything else is a loss like any other: feedback repairs it, or silence reports it.
    }
    datagrams = datagrams.subspan(count);
  }
}

bool UdpChannel::receive(Receiver& receiver) {
  const bool positions = mcast_fd_ >= 0 && receive_from(mcast_fd_, receiver);
  return receive_from(ucast_fd_, receiver) || positions;
}

bool UdpChannel::receive_from(int fd, Receiver& receiver) {
  size_t total_bytes = 0;
  // A slot may be filled by a whole batch, so ask for many only when they prove to be small.
  for (size_t slots = 2, calls = 0; total_bytes < kReceiveBudgetBytes && calls < 16; ++calls) {
    mmsghdr messages[kInboxSlots]{};
    iovec vectors[kInboxSlots];
    Ancillary ancillaries[kInboxSlots];
    sockaddr_in6 sources[kInboxSlots];
    for (size_t i = 0; i < slots; ++i) {
      vectors[i] = {&inbox_[i * kInboxSlotBytes], kInboxSlotBytes};
      messages[i].msg_hdr.msg_name = &sources[i];
      messages[i].msg_hdr.msg_namelen = sizeof sources[i];
      messages[i].msg_hdr.msg_iov = &vectors[i];
      messages[i].msg_hdr.msg_iovlen = 1;
      messages[i].msg_hdr.msg_control = ancillaries[i].bytes;
      messages[i].msg_hdr.msg_controllen = sizeof ancillaries[i].bytes;
    }
    const int count = recvmmsg(fd, messages, slots, MSG_DONTWAIT, nullptr);
    size_t call_bytes = 0;
    for (int i = 0; i < count; ++i) {
      Bytes batch(&inbox_[i * kInboxSlotBytes], messages[i].msg_len);
      call_bytes += batch.size();
      arrival_ = &messages[i].msg_hdr;
      int segment_bytes = batch.size();
      const cmsghdr* option = CMSG_FIRSTHDR(&messages[i].msg_hdr);
      if (option && option->cmsg_level == SOL_UDP && option->cmsg_type == UDP_GRO) {
        std::memcpy(&segment_bytes, CMSG_DATA(option), sizeof segment_bytes);
      }
      while (!batch.empty()) {
        const size_t bytes = std::min<size_t>(segment_bytes, batch.size());
        receiver.deliver(batch.first(bytes));
        batch = batch.subspan(bytes);
      }
    }
    total_bytes += call_bytes;
    if (count < int(slots)) break;
    slots = call_bytes > slots * kInboxSlotBytes / 4 ? 2 : kInboxSlots;
  }
  return total_bytes > 0;
}

void UdpChannel::wait(int doorbell_fd, Nanoseconds timeout_ns) {
  pollfd fds[] = {{ucast_fd_, POLLIN, 0}, {mcast_fd_, POLLIN, 0}, {doorbell_fd, POLLIN, 0}};
  wait_for(fds, timeout_ns);
}

}  // namespace ibsync
