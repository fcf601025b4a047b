#include "async/io/tcp_fallback.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

#include "close_on_fork.h"

namespace ibsync {
namespace {

constexpr size_t kSizeBytes = sizeof(uint16_t);
constexpr size_t kInboxBytes = 128 << 10;
constexpr size_t kMaxUnsentBytes = 4 << 20;  // What does not fit is lost, as a datagram may be.
constexpr Nanoseconds kFirstTrialPause = 100 * kMillisecond, kLongestTrialPause = 5 * kSecond;

bool must_wait() { return errno == EAGAIN || errno == EINTR; }

void watch(int epoll_fd, int operation, int fd, uint32_t events) {
  epoll_event event{events, {}};
  epoll_ctl(epoll_fd, operation, fd, &event);
}

}  // namespace

TcpFallback::TcpFallback(std::shared_ptr<Channel> udp)
    : udp_(std::move(udp)), epoll_fd_(close_on_fork(epoll_create1(EPOLL_CLOEXEC))) {
  if (epoll_fd_ < 0) throw std::system_error(errno, std::generic_category(), "epoll_create1");
}

TcpFallback::~TcpFallback() {
  for (const Stream& stream : streams_) close(stream.fd);
  close(epoll_fd_);
}

void TcpFallback::add_stream(int slot, int fd, std::string_view own_mark,
                             std::string_view peer_mark, size_t trial_bytes) {
  const std::lock_guard lock(mutex_);
  streams_.push_back({slot, fd, key_from(own_mark), key_from(peer_mark), trial_bytes});
  streams_.back().inbox.resize(kInboxBytes);
  in_use_.emplace(slot, &streams_.back());
  watch(epoll_fd_, EPOLL_CTL_ADD, fd, EPOLLIN);
}

void TcpFallback::close_streams(int slot) {
  const std::lock_guard lock(mutex_);
  for (Stream& stream : streams_) stream.broken |= stream.slot == slot;
  close_broken();
}

void TcpFallback::close_broken() {
  for (const auto& [slot, used] : in_use_) {  // A second stream would hide that a call is needed.
    if (!used->broken) continue;
    for (Stream& stream : streams_) stream.broken |= stream.slot == slot;
  }
  streams_.remove_if([&](Stream& stream) {
    if (!stream.broken) return false;
    if (stream_to(stream.slot) == &stream) in_use_.erase(stream.slot);
    watch(epoll_fd_, EPOLL_CTL_DEL, stream.fd, 0);
    close(stream.fd);
    return true;
  });
}

std::map<int, bool> TcpFallback::streams() {
  const std::lock_guard lock(mutex_);
  std::map<int, bool> found;
  for (const Stream& stream : streams_) found[stream.slot] = in_use_.contains(stream.slot);
  return found;
}

TcpFallback::Stream* TcpFallback::stream_to(int slot) {
  const auto found = in_use_.find(slot);
  return found == in_use_.end() ? nullptr : found->second;
}

void TcpFallback::send(std::span<const Datagram> datagrams) {
  const std::lock_guard lock(mutex_);
  if (in_use_.empty()) return udp_->send(datagrams);
  while (!datagrams.empty()) {
    const int to = datagrams[0].to;
    const auto other = std::ranges::find_if(datagrams, [&](auto& each) { return each.to != to; });
    const std::span run(datagrams.begin(), other);
    datagrams = datagrams.subspan(run.size());
    Stream* stream = stream_to(to);
    if (!stream) {
      udp_->send(run);
      continue;
    }
    for (const Datagram& datagram : run) {
      const size_t start = stream->unsent.size();
      const uint16_t size = datagram.size();
      if (start > kMaxUnsentBytes) break;
      stream->unsent.resize(start + kSizeBytes + size);
      std::memcpy(&stream->unsent[start], &size, kSizeBytes);
      datagram.write(&stream->unsent[start + kSizeBytes]);
    }
    flush(*stream);
  }
}

void TcpFallback::flush(Stream& stream) {
  std::vector<uint8_t>& unsent = stream.unsent;
  if (unsent.empty()) return;
  const ssize_t sent = ::send(stream.fd, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent.erase(unsent.begin(), unsent.begin() + sent);
  stream.broken |= sent < 0 && !must_wait();
  if (stream.awaits_room == unsent.empty()) {
    stream.awaits_room = !unsent.empty();
    watch(epoll_fd_, EPOLL_CTL_MOD, stream.fd, stream.awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }
}

bool TcpFallback::receive(Receiver& receiver) {
  const std::lock_guard lock(mutex_);
  udp_receiver_ = &receiver;
  bool any = udp_->receive(streams_.empty() ? receiver : *this);
  udp_receiver_ = nullptr;
  for (Stream& stream : streams_) {
    any |= read(stream, receiver);
    flush(stream);
    if (stream_to(stream.slot) == &stream) send_trial_if_due(stream);
  }
  close_broken();
  return any;
}

void TcpFallback::deliver(Bytes datagram) {
  const Key zeros{};
  const auto has = [&](size_t at, const Key& part) {
    return datagram.size() >= at + part.size() && !std::memcmp(&datagram[at], &part, part.size());
  };
  if (has(sizeof(Key), zeros)) {
    for (Stream& stream : streams_) {
      if (!has(0, stream.peer_mark)) continue;
      if (stream.unsent.size() < kMaxUnsentBytes) stream.unsent.insert(stream.unsent.end(), {0, 0});
      return;
    }
  }
  udp_receiver_->deliver(datagram);
}

void TcpFallback::confirm_sender(int slot) {
  if (udp_receiver_) udp_->confirm_sender(slot);
}

bool TcpFallback::read(Stream& stream, Receiver& receiver) {
  uint8_t* inbox = stream.inbox.data();
  const ssize_t count =
      recv(stream.fd, inbox + stream.received, kInboxBytes - stream.received, MSG_DONTWAIT);
  if (count <= 0) {
    stream.broken |= count == 0 || !must_wait();
    return false;
  }
  Bytes rest(inbox, stream.received + count);
  for (uint16_t size; rest.size() >= kSizeBytes; rest = rest.subspan(kSizeBytes + size)) {
    std::memcpy(&size, rest.data(), kSizeBytes);
    if (rest.size() < kSizeBytes + size) break;
    if (size) {
      receiver.deliver(rest.subspan(kSizeBytes, size));
    } else {
      in_use_.erase(stream.slot);
    }
  }
  std::memmove(inbox, rest.data(), stream.received = rest.size());
  return true;
}

void TcpFallback::send_trial_if_due(Stream& stream) {
  const Nanoseconds now_ns = monotonic_ns();
  if (now_ns < stream.trial_due_ns) return;
  stream.trial_pause_ns =
      std::clamp(2 * stream.trial_pause_ns, kFirstTrialPause, kLongestTrialPause);
  stream.trial_due_ns = now_ns + stream.trial_pause_ns;
  const std::vector<uint8_t> zeros(std::max(stream.trial_bytes, 2 * sizeof(Key)) - sizeof(Key));
  const Datagram trial{stream.slot, stream.own_mark, zeros};
  udp_->send({&trial, 1});
}

void TcpFallback::wait(int doorbell_fd, Nanoseconds timeout_ns) {
  std::unique_lock lock(mutex_);
  const bool has_streams = !streams_.empty();
  lock.unlock();
  if (has_streams) watch(epoll_fd_, EPOLL_CTL_ADD, doorbell_fd, EPOLLIN);  // A repeat does nothing.
  udp_->wait(has_streams ? epoll_fd_ : doorbell_fd, timeout_ns);
}

}  // namespace ibsync
