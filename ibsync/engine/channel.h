// What the engine needs from a network: unreliable datagrams to one rank or to all.
#pragma once

#include <poll.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <span>
#include <string>

#include "cipher.h"

namespace ibsync {

using Nanoseconds = int64_t;

constexpr Nanoseconds kMillisecond = 1'000'000;
constexpr Nanoseconds kSecond = 1000 * kMillisecond;
constexpr Nanoseconds kNever = INT64_MAX;

// The destination of a multicast. Any other destination is a rank's slot.
constexpr int kEveryone = -1;

class Sealer {
 public:
  virtual ~Sealer() = default;
  // Writes a datagram's head and body to `out`, encrypted, and then kTagBytes more.
  virtual void seal(uint8_t* out, Bytes head, Bytes body) = 0;
};

// Writes both parts to `out`, and returns them there.
inline std::span<uint8_t> join(uint8_t* out, Bytes head, Bytes body) {
  // GCC 12 makes std::ranges::copy a loop of 16 bytes at a time, and this a call of memmove.
  return {out, std::copy_n(body.data(), body.size(), std::copy_n(head.data(), head.size(), out))};
}

// A datagram is its head followed by its body. Both stay valid only during Channel::send.
struct Datagram {
  int to;
  Bytes head;
  Bytes body;
  Sealer* sealer = nullptr;  // If set, only what `write` makes of it may leave the process.

  size_t size() const { return head.size() + body.size() + (sealer ? kTagBytes : 0); }

  // Writes size() bytes.
  void write(uint8_t* out) const {
    if (sealer) return sealer->seal(out, head, body);
    join(out, head, body);
  }
};

// Datagrams that a channel has kept from its receiver.
struct Refusals {
  uint64_t rejected = 0;  // Forged, changed, replayed, or of another job.
  uint64_t stale = 0;     // From a rank that it does not know, or to one that it is not.
};

class Receiver {
 public:
  virtual ~Receiver() = default;
  virtual void deliver(Bytes datagram) = 0;
};

// A channel may lose, repeat and reorder. It throws only if it can never work again.
class Channel {
 public:
  virtual ~Channel() = default;
  // Tells where the rank in `slot` listens, in the format that this kind of channel uses.
  virtual void set_peer(int slot, const std::string& address) = 0;
  virtual void send(std::span<const Datagram> datagrams) = 0;
  // Delivers a bounded batch without blocking, and returns whether there was anything.
  virtual bool receive(Receiver& receiver) = 0;
  // Sleeps until a datagram comes, `doorbell_fd` is readable or the time is up. May return early.
  virtual void wait(int doorbell_fd, Nanoseconds timeout_ns) = 0;
  virtual Refusals refusals() const { return {}; }
  // While a datagram is being delivered: it is truly from this slot, and new. Replies can go to
  // where it came from.
  virtual void confirm_sender(int /* slot */) {}
};

inline timespec to_timespec(Nanoseconds time_ns) { return {time_ns / kSecond, time_ns % kSecond}; }

inline Nanoseconds monotonic_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

inline void wait_for(std::span<pollfd> fds, Nanoseconds timeout_ns) {
  const timespec timeout = to_timespec(timeout_ns);
  ppoll(fds.data(), fds.size(), &timeout, nullptr);
}

}  // namespace ibsync
