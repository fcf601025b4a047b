#include "tcp_link.h"

#include "tcp_socket.h"

namespace ibsync::collective {
namespace {

constexpr size_t kBufferBytes = 256 << 10;    // Stays in the second-level cache.
constexpr size_t kReadAheadBytes = 16 << 10;  // One system call fetches a head and a small body.
constexpr size_t kLineBytes = 64;

}  // namespace

TcpLink::TcpLink(int fd) : socket_(fd), storage_(new uint8_t[kBufferBytes + kLineBytes]) {
  buffer_ = storage_.get() + -uintptr_t(storage_.get()) % kLineBytes;
  disable_nagle(socket_);
}

size_t TcpLink::send(Bytes head, Bytes body) { return send_some(socket_, head, body); }

Bytes TcpLink::peek(size_t wanted, size_t element_bytes) {
  if (end_ - start_ < element_bytes) {
    std::memmove(buffer_, buffer_ + start_, end_ - start_);
    end_ -= std::exchange(start_, 0);
    const size_t room = std::clamp(wanted, kReadAheadBytes, kBufferBytes) - end_;
    end_ += receive_some(socket_, buffer_ + end_, room);
  }
  const size_t bytes = std::min(wanted, end_ - start_);
  return {buffer_ + start_, bytes - bytes % element_bytes};
}

size_t TcpLink::read(std::span<uint8_t> target) {
  if (start_ < end_ || target.size() < kReadAheadBytes) return Link::read(target);
  return receive_some(socket_, target.data(), target.size());
}

pollfd TcpLink::arm(Direction direction) {
  return {socket_, short(direction == Direction::kSend ? POLLOUT : POLLIN), 0};
}

}  // namespace ibsync::collective
