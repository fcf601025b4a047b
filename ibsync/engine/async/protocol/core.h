// The protocol core. It does no I/O: it takes datagrams and the time, and returns datagrams and a
// deadline. Whatever the network loses, repeats or reorders, it keeps these invariants:
//
// 1. Each delta that a surviving rank hands over is applied exactly once (replica.h).
// 2. A position never replaces a newer one, nor wipes out local work that it does not include.
// 3. When every rank is settled and then every rank is drained, all hold the same bits.
// 4. No stream has more on its way than its receiver has room for (stream.h).
// 5. Memory is fixed by the numbers of chunks and ranks. Work to do is kept as sets, not queues.
//
// An epoch begins with a handover. Every rank offers the positions it holds to their new owners;
// an owner that has heard from all keeps the newest of each and publishes it. A rank sends a
// chunk's delta only once it holds a position of this epoch. The job's first weights spread in
// just this way, with rank 0 the only one to have anything to offer.
#pragma once

#include <optional>
#include <vector>

#include "async/protocol/publish_queue.h"
#include "async/protocol/replica.h"
#include "async/protocol/stream.h"

namespace ibsync {

struct Identity {
  uint64_t job;  // Differs between jobs and between rails.
  uint16_t slot;
  uint32_t incarnation;
  uint32_t slots;  // The most ranks that the job can have at once; a multiple of 32.
  uint32_t datagram_bytes;
  bool seeded;
  bool multicast;
  bool bf16 = false;  // For the deltas that this rank sends.
};

struct Member {
  uint16_t slot;
  uint32_t incarnation;
  Range owned;
};

struct Epoch {
  uint32_t number;
  std::vector<Member> members;  // Their ranges follow each other and cover the core's.
  uint32_t receive_capacity;    // Datagrams that each channel of every member can buffer.
  uint32_t first_sequence = 0;
};

struct Traffic {
  uint64_t sent = 0;
  uint64_t sent_bytes = 0;
  uint64_t received = 0;
  uint64_t received_bytes = 0;
};

struct Counters {
  Traffic ucast;
  Traffic mcast;
  uint64_t deltas_applied = 0;
  uint64_t chunks_exchanged = 0;  // Positions published or taken.
  uint64_t positions_taken = 0;   // Not counting receipts.
  uint64_t chunks_sent = 0;       // Datagrams about one, resent or not.
  uint64_t lost = 0;              // Datagrams of ours that a receiver missed.
  uint64_t resent = 0;
  uint64_t repeats = 0;   // Deltas and positions that brought nothing new.
  uint64_t stale = 0;     // Of another epoch, or from a rank that is no longer a member.
  uint64_t rejected = 0;  // Malformed, or of another job.
};

struct Link {
  uint16_t slot;
  bool heard;      // Something has come from this peer.
  bool reached;    // It has answered a datagram of full size.
  bool multicast;  // It receives our multicasts.
  Nanoseconds silent_ns;
  Nanoseconds round_trip_ns;
  uint32_t window;
};

struct Status {
  uint32_t epoch;
  bool has_weights;
  bool drained;  // Every peer holds the newest position of every chunk that this rank owns.
  uint32_t chunks;
  Counters counters;
  std::vector<Link> links;
};

class Core {
 public:
  Core(std::shared_ptr<Buffer> buffer, uint32_t rail, Identity identity);

  static uint32_t head_bytes(uint32_t slots) { return sizeof(Header) + slots / 8; }

  void begin_epoch(const Epoch& epoch, Nanoseconds now_ns);
  // Stops taking deltas, so that a rank which is leaving can drain. Their senders keep them.
  void retire() { retired_ = true; }

  void receive(Bytes datagram, Nanoseconds now_ns);
  // Fills outbox() and returns when to call again. The outbox points into the buffer, and holds
  // until the next call of any other method.
  Nanoseconds poll(Nanoseconds now_ns);
  std::span<const Datagram> outbox() const { return outbox_; }

  Status status(Nanoseconds now_ns) const;

 private:
  struct Peer {
    Member member;
    SentLog sent;
    Path path{};
    Flow flow;
    ArrivalLog ucast_arrivals;
    ArrivalLog mcast_arrivals;
    ChunkSet offers;     // To send, of the chunks that it owns.
    ChunkSet deltas;     // Likewise.
    ChunkSet positions;  // To send by unicast, of the chunks that we own.
    Nanoseconds answered_ns;
    ProbeTimer probes{};
    std::optional<Flow> mcast_flow{};  // Present while our multicasts are known to reach it.
    Nanoseconds mcast_waiting_ns = 0;  // Since when it has owed us feedback on them.
    uint32_t offers_unconfirmed = 0;
    bool heard = false;
    bool reached = false;
    bool has_offered = false;
    bool saw_offered = false;
    bool positions_first = false;

    bool offers_done() const { return offers.empty() && !offers_unconfirmed; }
  };

  // core.cpp: epochs and state.
  Peer& owner_of(uint32_t chunk);
  bool is_current(uint32_t chunk) const { return epoch_of(replica_.version(chunk)) == epoch_; }
  void consider_delta(Peer& owner, uint32_t chunk);
  void take_ownership_if_offered();

  // core_receive.cpp.
  bool well_formed(const Header& header, const Peer& peer, size_t size) const;
  void receive_chunk(Peer& peer, const Header& header, Bytes datagram, Nanoseconds now_ns);
  void receive_feedback(Peer& peer, const Header& header, Bytes bits, Nanoseconds now_ns);
  void repair(Peer& peer, const SentLog::Entry& entry);

  // core_send.cpp. A method that returns a time wants to be called again by then.
  void collect_changes(Nanoseconds now_ns);
  Nanoseconds release_positions(Nanoseconds now_ns);
  Nanoseconds send_control(Peer& peer, Nanoseconds now_ns);
  Nanoseconds send_multicast_probe(Nanoseconds now_ns);
  void send_positions(Nanoseconds now_ns);
  void send_burst(Peer& peer, Nanoseconds now_ns);
  // Keeps a receipt back for emit_receipts(), as UDP sends only datagrams of one size in a batch.
  void emit_position(Peer* peer, uint32_t chunk, uint32_t window, Nanoseconds now_ns);
  void emit_receipts(Peer* peer, uint32_t window, Nanoseconds now_ns);
  void emit_chunk(Peer* peer, Kind kind, uint32_t chunk, uint32_t window, Nanoseconds now_ns);
  Bytes delta_body(uint32_t chunk);
  void emit(const Peer* peer, Header header, const uint8_t* acks, Bytes body);

  Identity identity_;
  Replica replica_;
  uint32_t chunk_datagram_bytes_;
  uint32_t burst_;  // Datagrams sent to one destination in a row.
  std::vector<uint8_t> padding_;
  bool retired_ = false;
  Counters counters_;

  uint32_t epoch_ = 0;
  Nanoseconds epoch_began_ns_ = 0;
  Nanoseconds heartbeat_ns_ = 0;
  Range owned_;
  bool owning_ = false;
  Flow::Limits limits_{};
  std::vector<Peer> peers_;  // In the order of their ranges.
  std::vector<int> peer_of_slot_;
  PublishQueue publish_queue_;
  SentLog mcast_sent_;
  ProbeTimer mcast_probes_;
  size_t next_peer_ = 0;

  std::vector<uint32_t> changes_;
  std::vector<uint32_t> receipts_;
  std::vector<Datagram> outbox_;
  std::vector<uint8_t> heads_;    // Room for the heads of the largest outbox.
  std::vector<uint16_t> halves_;  // And for its deltas in bf16.
  size_t halves_used_ = 0;
};

// A poll stops adding chunks at this many bursts, so that receiving is never far behind.
constexpr uint32_t kBurstsPerPoll = 4;

}  // namespace ibsync
