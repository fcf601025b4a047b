// A link over datagrams that may be lost, repeated and reordered, for fabrics with no RC.
//
// Each slot of the ring travels as one numbered datagram. The receiver reports which it has and how
// many it has released. The sender repeats what goes unreported, keeps within the receiver's ring,
// and halves what it has in flight at a loss. This class does no I/O: a DatagramMux's thread does.
#pragma once

#include <bitset>
#include <memory>
#include <string>
#include <vector>

#include "doorbell.h"

namespace ibsync::collective {

class DatagramLink final : public SlotLink {
 public:
  enum Kind : uint32_t { kData = 1, kAck, kProbe };

  struct Header {
    uint64_t tag;  // Of the group.
    uint32_t sender;
    Kind kind;
    uint64_t number;    // Of the slot. In an ack, how many have arrived with no gap.
    Nanoseconds stamp;  // When it was sent. An ack gives back the latest that it answers, or 0.
  };

  struct Settings {
    uint64_t tag;
    int rank;
    int peer;
    size_t datagram_bytes;  // The same at both ends.
    size_t peer_capacity;   // Datagrams that the peer can have waiting.
    Nanoseconds timeout_ns;
  };

  DatagramLink(const Settings& settings, std::shared_ptr<Doorbell> mux);

  pollfd arm(Direction) override { return {caller_.arm(), POLLIN, 0}; }
  void disarm() override { caller_.disarm(); }
  bool drained() override;

  // These three are for the mux's thread.
  void on_datagram(const Header& head, Bytes body, Nanoseconds now_ns);
  // Adds what is to be sent now, which stays valid until the next call. Returns when to call again.
  Nanoseconds collect(std::vector<Datagram>& outbox, Nanoseconds now_ns);
  void fail(const std::string& cause);

 private:
  static constexpr uint64_t kSlots = 256;
  // Releases are reported in such numbers. Those held back cannot block the sender.
  static constexpr uint64_t kReleaseBatch = kSlots / 4;

  struct Ack {
    uint64_t released;
    std::bitset<kSlots> held;  // By slot: those that have come after a gap.
  };

  struct Outgoing {
    Header head;
    size_t bytes;
    bool acked;
  };

  uint8_t* free_slot() override;
  void publish(size_t bytes) override;
  Bytes full_slot() override;
  void release() override;

  void check() const;
  uint8_t* memory_of(Direction direction, uint64_t number);
  Header header_of(Kind kind, uint64_t number, Nanoseconds stamp) const;
  void on_data(uint64_t number, Bytes body);
  void on_ack(const Header& head, const Ack& ack, Nanoseconds now_ns);
  void transmit(std::vector<Datagram>& outbox, uint64_t number, Nanoseconds now_ns);
  Nanoseconds retransmit_lost(std::vector<Datagram>& outbox, Nanoseconds now_ns);

  const Settings settings_;
  const std::shared_ptr<Doorbell> mux_;
  Doorbell caller_;
  std::vector<uint8_t> memory_;
  Outgoing outgoing_[kSlots] = {};
  size_t incoming_bytes_[kSlots] = {};

  // Counts of slots from the start, by which the two threads hand slots to each other.
  std::atomic<uint64_t> published_ = 0;
  std::atomic<uint64_t> delivered_ = 0;
  std::atomic<uint64_t> arrived_ = 0;
  std::atomic<uint64_t> released_ = 0;
  std::atomic<bool> failed_ = false;
  std::string cause_;

  // The mux's, as a receiver.
  Ack ack_{};
  Header ack_header_{};
  bool owes_ack_ = false;
  Nanoseconds latest_stamp_ = 0;

  // The mux's, as a sender.
  uint64_t sent_ = 0;
  uint64_t peer_released_ = 0;
  size_t in_flight_ = 0;
  double window_;
  Header probe_{};
  Nanoseconds round_trip_ns_ = 0;
  Nanoseconds jitter_ns_ = 0;
  Nanoseconds answered_stamp_ = 0;
  Nanoseconds halved_ns_ = 0;
  int timeouts_ = 0;                   // In a row.
  Nanoseconds collected_ns_ = kNever;  // The last time, if an answer was then awaited.
  Nanoseconds unanswered_ns_ = 0;
};

}  // namespace ibsync::collective
