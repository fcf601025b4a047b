#include "tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <stdexcept>

namespace ibsync::collective {
namespace {

constexpr size_t kBufferBytes = 256 << 10;    // Stays in the second-level cache.
constexpr size_t kReadAheadBytes = 16 << 10;  // One system call fetches a head and a small body.
constexpr size_t kLineBytes = 64;

size_t moved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw std::runtime_error(std::strerror(errno));
}

}  // namespace

TcpLink::TcpLink(int fd) : socket_(fd), storage_(new uint8_t[kBufferBytes + kLineBytes]) {
  buffer_ = storage_.get() + -uintptr_t(storage_.get()) % kLineBytes;
  const int on = 1;
  setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

size_t TcpLink::send(Bytes head, Bytes body) {
  iovec parts[] = {{const_cast<uint8_t*>(head.data()), head.size()},
                   {const_cast<uint8_t*>(body.data()), body.size()}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = 2;
  return moved(sendmsg(socket_, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t TcpLink::receive(uint8_t* target, size_t bytes) {
  const ssize_t result = recv(socket_, target, bytes, MSG_DONTWAIT);
  if (result == 0) throw std::runtime_error("the connection was closed");
  return moved(result);
}

Bytes TcpLink::peek(size_t wanted, size_t element_bytes) {
  if (end_ - start_ < element_bytes) {
    std::memmove(buffer_, buffer_ + start_, end_ - start_);
    end_ -= std::exchange(start_, 0);
    end_ += receive(buffer_ + end_, std::clamp(wanted, kReadAheadBytes, kBufferBytes) - end_);
  }
  const size_t bytes = std::min(wanted, end_ - start_);
  return {buffer_ + start_, bytes - bytes % element_bytes};
}

size_t TcpLink::read(std::span<uint8_t> target) {
  if (start_ < end_ || target.size() < kReadAheadBytes) return Link::read(target);
  return receive(target.data(), target.size());
}

pollfd TcpLink::arm(Direction direction) {
  return {socket_, short(direction == Direction::kSend ? POLLOUT : POLLIN), 0};
}

}  // namespace ibsync::collective
