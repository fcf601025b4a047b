// Tests a bare datagram channel: which ranks it reaches, and its latency, loss and bandwidth.
//
// Every rank has one. It answers the others only while a call to it is running. Nothing is resent.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "channel.h"

namespace ibsync {

class Prober : private Receiver {
 public:
  // The bytes of the largest ping that has come from a rank, in each way.
  struct Reach {
    size_t unicast = 0;
    size_t multicast = 0;
  };

  // What to send: so many messages, or if that is 0, as many as go in `duration_ns`.
  struct Traffic {
    size_t datagram_bytes;  // With the header, as an application would count its own.
    uint32_t window;        // The most datagrams that may be unacknowledged.
    Nanoseconds timeout_ns;
    Nanoseconds duration_ns = 0;
    size_t messages = 0;
    size_t message_datagrams = 1;
  };

  struct Measurement {
    bool timed_out = false;
    uint32_t sent = 0;  // Datagrams, up to the last acknowledgement.
    uint32_t arrived = 0;
    Nanoseconds elapsed_ns = 0;
    Nanoseconds round_trip_ns = 0;  // The median.
    // With a number of messages: when each was posted, and when it was acknowledged.
    std::vector<Nanoseconds> posted_ns, completed_ns;
  };

  Prober(std::shared_ptr<Channel> channel, uint64_t job, uint16_t slot);
  ~Prober() override;

  void set_peer(int slot, const std::string& address) { channel_->set_peer(slot, address); }
  void ping(int to, size_t bytes);
  void serve(Nanoseconds duration_ns);
  Measurement measure(int to, const Traffic& traffic);
  const std::map<int, Reach>& reached_by() const { return reached_by_; }

 private:
  // The last data of a batch asks for an ack. So does a poll, which is a bare header.
  enum class Kind : uint8_t { kPing, kPingToAll, kData, kLastData, kPoll, kAck };

  // Starts as the engine's header does, with a protocol version that no engine has.
  struct [[gnu::packed]] Header {
    uint64_t job;
    uint8_t protocol;
    Kind kind;
    uint16_t sender;
    uint32_t stream;   // One for each `measure`.
    uint32_t number;   // How many datagrams of data the stream has sent so far.
    uint32_t arrived;  // In an ack: how many of them have come.
    Nanoseconds sent_ns;
  };

  struct Arrivals {
    uint32_t stream = 0;
    uint32_t count = 0;
  };

  void deliver(Bytes datagram) override;
  void send(int to, std::span<const Header> headers, size_t bytes);
  void send_data(int to, uint32_t count, size_t bytes);
  Nanoseconds send_poll(int to);
  void poll_once(Nanoseconds deadline_ns);

  std::shared_ptr<Channel> channel_;
  uint64_t job_;
  uint16_t slot_;
  int doorbell_fd_;  // Never rung.
  std::vector<uint8_t> padding_;
  std::map<int, Reach> reached_by_;
  std::map<int, Arrivals> arrivals_;
  std::vector<std::pair<int, Header>> owed_acks_;
  Nanoseconds active_ns_ = 0;

  // Of this rank's own stream.
  uint32_t stream_ = 0;
  uint32_t sent_ = 0;
  Header last_ack_{};
  Nanoseconds acked_ns_ = 0;
  std::vector<Nanoseconds> round_trips_ns_;
};

}  // namespace ibsync
