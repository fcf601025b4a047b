// Measures a bare datagram channel: one end sends as fast as the other takes, and nothing is
// resent.
#pragma once

#include <atomic>
#include <memory>

#include "timing.h"

namespace ibsync::collective {

class BandwidthTest final : Receiver {
 public:
  // The other end has `route`, and the same `tag`.
  BandwidthTest(std::shared_ptr<Channel> channel, const std::string& route, uint32_t tag);

  // A message is cut into equal datagrams, of which at most `window` are unanswered.
  Timing send(size_t message_bytes, size_t messages, size_t datagram_bytes, size_t window,
              Nanoseconds timeout_ns);
  void absorb();  // The other end's part, until `stop`.
  void stop() { stopping_ = true; }

 private:
  struct Head {
    uint32_t tag;
    uint16_t round;  // One for each `send`.
    uint16_t is_data;
    uint32_t passed;   // Datagrams sent so far. In an answer, the most that was heard of.
    uint32_t arrived;  // In an answer.
  };

  void deliver(Bytes datagram) override;
  void tell(const Head& head);
  bool listen(Nanoseconds idle_since_ns);

  const std::shared_ptr<Channel> channel_;
  Head heard_;
  std::atomic<bool> stopping_ = false;
};

}  // namespace ibsync::collective
