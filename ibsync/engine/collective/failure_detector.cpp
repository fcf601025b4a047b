#include "failure_detector.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdio>
#include <vector>

#include "close_on_fork.h"
#include "helper_thread.h"

namespace ibsync::collective {
namespace {

constexpr Nanoseconds kLinger = kSecond;  // For peers to read the last message and hang up.
constexpr size_t kHeadBytes = 2;
constexpr size_t kMaxBodyBytes = 1000;

uint8_t* data_of(std::string& text) { return reinterpret_cast<uint8_t*>(text.data()); }

}  // namespace

FailureDetector::FailureDetector(Nanoseconds peer_timeout_ns)
    : peer_timeout_ns_(peer_timeout_ns),
      doorbell_(close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
  thread_ = start_helper_thread("ibsync-watch", [this] { run(); });
}

FailureDetector::~FailureDetector() {
  {
    const std::lock_guard lock(mutex_);
    stop_ns_ = monotonic_ns() + kLinger;
    for (Peer& peer : peers_) shutdown(peer.socket, SHUT_WR);
  }
  eventfd_write(doorbell_, 1);
  thread_.join();
}

void FailureDetector::add(int control_fd, std::shared_ptr<Records> records,
                          const std::string& name) {
  const std::lock_guard lock(mutex_);
  peers_.push_back({Descriptor(control_fd), std::move(records), name, {}, 0, {}});
  eventfd_write(doorbell_, 1);
}

void FailureDetector::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  record(reason);
}

std::optional<FailureDetector::Failure> FailureDetector::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::optional<std::string> FailureDetector::absent_from(uint64_t call) {
  const std::lock_guard lock(mutex_);
  for (const Peer& peer : peers_) {
    if (peer.calls_made && *peer.calls_made <= call) return peer.name;
  }
  return {};
}

bool FailureDetector::has_left(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      peers_, [&](const Peer& peer) { return peer.calls_made && peer.name == name; });
}

void FailureDetector::send_goodbye(uint64_t calls_made) {
  const std::lock_guard lock(mutex_);
  send_to_all(kGoodbye, std::to_string(calls_made));
}

void FailureDetector::record(const std::string& reason) {
  if (failure_) return;
  failure_ = {reason, monotonic_ns()};
  send_to_all(kFailure, reason.substr(0, kMaxBodyBytes));
}

// A peer is given up long before its socket could fill, so a message is never sent in part.
void FailureDetector::send_to_all(Kind kind, const std::string& body) {
  std::string plain = char(kind) + body;
  const size_t size = plain.size() + kTagBytes;
  std::string message = std::string{char(size >> 8), char(size)} + std::string(size, 0);
  for (const Peer& peer : peers_) {
    if (peer.socket < 0) continue;
    peer.records->seal(data_of(message) + kHeadBytes, {}, {data_of(plain), plain.size()});
    send(peer.socket, message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

void FailureDetector::run() {
  const Nanoseconds interval_ns = std::min(peer_timeout_ns_ / 8, kSecond);
  Nanoseconds beat_ns = monotonic_ns();
  std::unique_lock lock(mutex_);
  while (monotonic_ns() < stop_ns_) {
    std::vector<pollfd> fds;
    bool any = false;
    for (const Peer& peer : peers_) {
      fds.push_back({peer.socket, POLLIN, 0});
      any = any || peer.socket >= 0;
    }
    if (!any && stop_ns_ != kNever) return;
    fds.push_back({doorbell_, POLLIN, 0});
    const Nanoseconds wake_ns = std::min(beat_ns, stop_ns_);
    lock.unlock();
    wait_for(fds, std::max<Nanoseconds>(0, wake_ns - monotonic_ns()));
    lock.lock();
    eventfd_t rings;
    eventfd_read(doorbell_, &rings);
    auto peer = peers_.begin();
    for (size_t i = 0; i + 1 < fds.size(); ++i, ++peer) {
      if (fds[i].revents) receive_from(*peer);
    }
    if (monotonic_ns() < beat_ns) continue;
    beat_ns = monotonic_ns() + interval_ns;
    send_to_all(kHeartbeat, "");
    // Silence is counted in this thread's own beats, so a job that is suspended as a whole and
    // then resumed goes on.
    for (Peer& each : peers_) {
      if (each.socket < 0 || (each.silent_ns += interval_ns) <= peer_timeout_ns_) continue;
      char seconds[32];
      std::snprintf(seconds, sizeof seconds, "%g", double(peer_timeout_ns_) / kSecond);
      record(each.name + " has been silent for " + seconds +
             " s. It is stopped, or its machine or network is down");
      each.socket = Descriptor();
    }
  }
}

void FailureDetector::receive_from(Peer& peer) {
  char bytes[4096];
  const ssize_t count = recv(peer.socket, bytes, sizeof bytes, MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) {
    peer.socket = Descriptor();
    if (!peer.calls_made && stop_ns_ == kNever) {
      record(peer.name + " has ended without closing the group. Its own output may say why");
    }
    return;
  }
  std::string& inbox = peer.inbox.append(bytes, count);
  while (inbox.size() >= kHeadBytes) {
    const size_t size = uint8_t(inbox[0]) << 8 | uint8_t(inbox[1]);
    if (inbox.size() < kHeadBytes + size) break;
    std::string plain(size, 0);
    try {
      plain.resize(peer.records->open(data_of(plain), {data_of(inbox) + kHeadBytes, size}));
    } catch (const std::runtime_error& error) {
      record("the connection to " + peer.name + " broke: " + error.what());
      peer.socket = Descriptor();
      return;
    }
    peer.silent_ns = 0;
    if (plain[0] == kFailure) record(plain.substr(1));
    if (plain[0] == kGoodbye) peer.calls_made = std::strtoull(plain.c_str() + 1, nullptr, 10);
    inbox.erase(0, kHeadBytes + size);
  }
}

}  // namespace ibsync::collective
