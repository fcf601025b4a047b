// The protocol core. It does no I/O: it takes datagrams and the time, and returns datagrams and a
// deadline. Whatever the network loses, repeats or reorders, it keeps these invariants:
//
// 1. Each delta that a surviving rank hands over is applied exactly once (replica.h).
// 2. A position never replaces a newer one, nor wipes out local work that it does not include.
// 3. When every rank is settled and then every rank is drained, all hold the same bits.
// 4. On a short path no stream has more on its way than its receiver has room for (stream.h).
// 5. Memory is fixed by the numbers of chunks and ranks. Work to do is kept as sets, not queues.
//
// An epoch begins with a handover. Every rank offers the positions it holds to their new owners;
// an owner that has heard from all keeps the newest of each and publishes it. A rank sends a
// chunk's delta only once it holds a position of this epoch. The job's first weights spread in
// just this way, with rank 0 the only one to have anything to offer.
#pragma once

#include <optional>
#include <vector>

#include "async/protocol/bundle.h"
#include "async/protocol/precision.h"
#include "async/protocol/publish_queue.h"
#include "async/protocol/replica.h"
#include "async/protocol/stream.h"

namespace ibsync {

// The format of a rank's changes.
enum class Wire { kAuto, kFloat32, kBf16, kInt8, kInt4, kSparse };

struct Identity {
  uint64_t job;  // Differs between jobs and between rails.
  uint16_t slot;
  uint32_t incarnation;
  uint32_t slots;  // The most ranks that the job can have at once; a multiple of 32.
  uint32_t datagram_bytes;
  bool seeded;
  bool multicast;
  Wire wire = Wire::kFloat32;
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
  uint64_t chunks_sent = 0;       // Resent or not.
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
  bool has_delivered_marked;  // Each holds at least those of the last `mark_positions`.
  uint32_t chunks;
  double bits_per_weight;  // Of the changes that this rank sends now.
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
  // Begins to watch for when the peers have all that has been acknowledged so far, in this epoch.
  void mark_positions(Nanoseconds now_ns);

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
    ChunkSet changing;  // Of the chunks that it owns, those sent in the interval of `usage`.
    ChunkSet marked{};  // Our chunks of which it may lack the marked position.
    Usage usage{};
    bool is_busy = false;  // The last poll left something to send to it.
    Precision wish = Precision::kFloat32;
    ProbeTimer probes{};
    std::optional<Flow> mcast_flow{};  // Present while our multicasts are known to reach it.
    Nanoseconds mcast_waiting_ns = 0;  // Since when it has owed us feedback on them.
    uint32_t offers_unconfirmed = 0;
    bool heard = false;
    bool reached = false;
    bool has_offered = false;
    bool saw_offered = false;
    uint32_t bursts = 0;

    bool has_work() const { return !offers.empty() || !deltas.empty() || !positions.empty(); }
    bool offers_done() const { return offers.empty() && !offers_unconfirmed; }
  };

  // Datagrams that go to one peer, or to all, in a row.
  struct Burst {
    Peer* peer;
    int32_t room;  // A bundle that fills up unexpectedly may take it one below zero.
    uint32_t window;
    Nanoseconds now_ns;
    uint32_t bytes = 0;
    Kind bundled = Kind::kDeltas;  // What `bundle_` holds.
  };

  // core.cpp: epochs and state.
  Peer& owner_of(uint32_t chunk);
  bool is_current(uint32_t chunk) const { return epoch_of(replica_.version(chunk)) == epoch_; }
  void consider_delta(Peer& owner, uint32_t chunk);
  void take_ownership_if_offered();
  bool has_delivered_marked(const Peer& peer) const;
  void report_round_trip();
  void choose_precision(Nanoseconds now_ns);

  // core_receive.cpp.
  // Leaves a bundle's records in `records_`.
  bool well_formed(const Header& header, const Peer& peer, Bytes datagram);
  void receive_chunk(Peer& peer, const Header& header, Bytes datagram, Nanoseconds now_ns);
  void receive_record(Peer& peer, Kind kind, const Record& record, Nanoseconds now_ns);
  void note_delta(uint32_t chunk, bool is_new, Nanoseconds now_ns);
  void note_position(Peer& owner, uint32_t chunk, bool first_of_epoch);
  void receive_feedback(Peer& peer, const Header& header, Bytes body, Nanoseconds now_ns);
  void note_verdict(Peer& peer, const SentLog::Entry& entry, bool arrived, Nanoseconds now_ns);
  void repair(Peer& peer, Kind kind, uint32_t chunk);

  // core_send.cpp. A method that returns a time wants to be called again by then.
  void collect_changes(Nanoseconds now_ns);
  void collect_resting(Nanoseconds now_ns);
  Nanoseconds release_positions(Nanoseconds now_ns);
  Nanoseconds send_control(Peer& peer, Nanoseconds now_ns);
  Nanoseconds send_multicast_probe(Nanoseconds now_ns);
  void send_positions(Nanoseconds now_ns);
  void send_burst(Peer& peer, Nanoseconds now_ns);
  bool publish(uint32_t chunk);

  // core_emit.cpp: chunks into datagrams.
  bool has_room(const Burst& burst) const { return burst.room + bundle_.has_room() > 0; }
  void emit_offer(Burst& burst, uint32_t chunk);
  void emit_delta(Burst& burst, uint32_t chunk);
  void emit_position(Burst& burst, uint32_t chunk);
  void end_burst(Burst& burst);
  void emit_record(Burst& burst, Kind kind, const Record& record);
  void close_bundle(Burst& burst);
  void emit_chunk(Burst& burst, Kind kind, uint32_t chunk, Bytes body);
  void emit_numbered(Burst& burst, Header header, uint64_t chunks, const uint8_t* acks, Bytes body);
  // A body that holds as long as the outbox does.
  std::vector<uint8_t>& new_body();
  size_t most_code_bytes() const { return replica_.chunk_bytes() - BundleWriter::kFramingBytes; }
  void emit(const Peer* peer, Header header, const uint8_t* acks, Bytes body);

  Identity identity_;
  Replica replica_;
  uint32_t chunk_datagram_bytes_;
  uint32_t burst_;  // Datagrams sent to one destination in a row.
  std::vector<uint8_t> padding_;
  bool retired_ = false;
  Counters counters_;
  PrecisionChooser chooser_;
  Precision precision_;
  Nanoseconds polled_ns_ = 0;
  Nanoseconds farthest_ns_ = 0;
  Nanoseconds rest_began_ns_ = 0;

  uint32_t epoch_ = 0;
  Nanoseconds epoch_began_ns_ = 0;
  Nanoseconds heartbeat_ns_ = 0;
  std::optional<Nanoseconds> marked_ns_;
  Range owned_;
  bool owning_ = false;
  Flow::Limits limits_{};
  std::vector<Peer> peers_;  // In the order of their ranges.
  std::vector<int> peer_of_slot_;
  PublishQueue publish_queue_;
  std::vector<uint32_t> unconfirmed_;  // For each owned chunk, its positions on their way.
  SentLog mcast_sent_;
  ProbeTimer mcast_probes_;
  size_t next_peer_ = 0;

  std::vector<uint32_t> changes_;
  std::vector<uint32_t> receipts_;
  std::vector<Datagram> outbox_;
  std::vector<uint8_t> heads_;  // Room for the heads of the largest outbox.
  std::vector<std::vector<uint8_t>> bodies_;
  size_t bodies_used_ = 0;
  BundleWriter bundle_;
  std::vector<Record> records_;
  std::vector<uint8_t> code_;
  std::vector<float> decoded_;
};

// A poll stops adding chunks at this many bursts, so that receiving is never far behind.
constexpr uint32_t kBurstsPerPoll = 4;

}  // namespace ibsync
