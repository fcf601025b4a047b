// Tries a channel out before any engine runs on it: who is heard, and how fast.
//
// Every rank has one. It answers the others only while a call to it is running.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "channel.h"

namespace ibsync {

class Prober : private Receiver {
 public:
  // The bytes of the largest greeting that has come from a rank, in each way.
  struct Heard {
    size_t unicast = 0;
    size_t multicast = 0;
  };

  struct Measurement {
    uint32_t sent = 0;
    uint32_t arrived = 0;
    Nanoseconds elapsed_ns = 0;
    Nanoseconds round_trip_ns = 0;  // The median.
  };

  Prober(std::shared_ptr<Channel> channel, uint64_t job, uint16_t slot);
  ~Prober() override;

  void set_peer(int slot, const std::string& address) { channel_->set_peer(slot, address); }
  void greet(int to, size_t bytes);
  void serve(Nanoseconds duration_ns);
  // Sends for so long, with at most `window` datagrams unconfirmed.
  Measurement stream(int to, size_t bytes, uint32_t window, Nanoseconds duration_ns);
  const std::map<int, Heard>& heard() const { return heard_; }

 private:
  enum class Kind : uint8_t { kGreeting, kGreetingToAll, kData, kQuestion, kAnswer };

  // Starts as the engine's header does, with a protocol version that no engine has.
  struct [[gnu::packed]] Head {
    uint64_t job;
    uint8_t protocol;
    Kind kind;
    uint16_t sender;
    uint32_t stream;
    uint32_t number;   // Of this datagram in its stream, from 1.
    uint32_t arrived;  // In an answer: how many of the stream have.
    Nanoseconds sent_ns;
  };

  struct Tally {
    uint32_t stream = 0;
    uint32_t arrived = 0;
  };

  void deliver(Bytes datagram) override;
  void send(int to, std::span<const Head> heads, size_t bytes);
  void send_next(int to, uint32_t count, size_t bytes);
  void turn(Nanoseconds deadline_ns);

  std::shared_ptr<Channel> channel_;
  uint64_t job_;
  uint16_t slot_;
  int doorbell_fd_;  // Never rung.
  std::vector<uint8_t> padding_;
  std::map<int, Heard> heard_;
  std::map<int, Tally> tallies_;
  std::vector<std::pair<int, Head>> answers_;
  Nanoseconds active_ns_ = 0;

  // Of this rank's own stream.
  uint32_t stream_ = 0;
  uint32_t sent_ = 0;
  Head last_answer_{};
  Nanoseconds answered_ns_ = 0;
  std::vector<Nanoseconds> round_trips_ns_;
};

}  // namespace ibsync
