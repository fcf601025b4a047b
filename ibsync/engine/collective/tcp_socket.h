// Calls on a TCP socket that never block. They throw if the connection has ended.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "channel.h"

namespace ibsync::collective {

inline void disable_nagle(int fd) {
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

inline size_t bytes_moved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw std::runtime_error(std::strerror(errno));
}

inline size_t send_some(int fd, Bytes head, Bytes body) {
  iovec parts[] = {{const_cast<uint8_t*>(head.data()), head.size()},
                   {const_cast<uint8_t*>(body.data()), body.size()}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = 2;
  return bytes_moved(sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

inline size_t receive_some(int fd, uint8_t* target, size_t bytes) {
  const ssize_t result = recv(fd, target, bytes, MSG_DONTWAIT);
  if (result == 0) throw std::runtime_error("the connection was closed");
  return bytes_moved(result);
}

}  // namespace ibsync::collective
