#include "sealed_tcp_link.h"

#include "tcp_socket.h"

namespace ibsync::collective {
namespace {

constexpr size_t kPlainBytes = 128 << 10;  // A multiple of any element, that stays in the cache.
constexpr size_t kSizeBytes = sizeof(uint32_t);
constexpr size_t kReadAheadBytes = 4 << 10;  // One system call fetches a size and a small record.
constexpr size_t kFrameBytes = kSizeBytes + kPlainBytes + kTagBytes;

}  // namespace

SealedTcpLink::SealedTcpLink(int fd, std::shared_ptr<Records> records)
    : socket_(fd),
      records_(std::move(records)),
      outgoing_(new uint8_t[kFrameBytes]),
      incoming_(new uint8_t[kFrameBytes + kSizeBytes]),
      opened_(new uint8_t[kPlainBytes]) {
  disable_nagle(socket_);
}

size_t SealedTcpLink::send(Bytes head, Bytes body) {
  if (unsent_.empty()) {
    body = body.first(std::min(body.size(), kPlainBytes - head.size()));
    taken_ = head.size() + body.size();
    const uint32_t size = taken_ + kTagBytes;
    std::memcpy(outgoing_.get(), &size, kSizeBytes);
    records_->seal(&outgoing_[kSizeBytes], head, body);
    unsent_ = {outgoing_.get(), kSizeBytes + size};
  }
  unsent_ = unsent_.subspan(send_some(socket_, {}, unsent_));
  return unsent_.empty() ? taken_ : 0;
}

Bytes SealedTcpLink::next_record() {
  while (true) {
    size_t wanted = kReadAheadBytes;
    if (received_ >= kSizeBytes) {
      uint32_t size;
      std::memcpy(&size, incoming_.get(), kSizeBytes);
      if (size <= kTagBytes || size > kPlainBytes + kTagBytes) Records::reject();
      if (received_ >= kSizeBytes + size) return {&incoming_[kSizeBytes], size};
      wanted = size + 2 * kSizeBytes;  // With the next one's size.
    }
    const size_t bytes = receive_some(socket_, &incoming_[received_], wanted - received_);
    if (!bytes) return {};
    received_ += bytes;
  }
}

size_t SealedTcpLink::open(uint8_t* out, Bytes record) {
  const size_t bytes = records_->open(out, record);
  received_ -= kSizeBytes + record.size();
  std::memmove(incoming_.get(), record.data() + record.size(), received_);
  return bytes;
}

Bytes SealedTcpLink::peek(size_t wanted, size_t) {
  if (unread_.empty()) {
    const Bytes record = next_record();
    if (!record.empty()) unread_ = {opened_.get(), open(opened_.get(), record)};
  }
  return unread_.first(std::min(wanted, unread_.size()));
}

size_t SealedTcpLink::read(std::span<uint8_t> target) {
  if (unread_.empty()) {
    const Bytes record = next_record();
    if (record.empty()) return 0;
    if (record.size() - kTagBytes <= target.size()) return open(target.data(), record);
  }
  return Link::read(target);
}

pollfd SealedTcpLink::arm(Direction direction) {
  return {socket_, short(direction == Direction::kSend ? POLLOUT : POLLIN), 0};
}

}  // namespace ibsync::collective
