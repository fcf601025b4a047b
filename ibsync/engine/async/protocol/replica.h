// One rank's copy of a range of chunks, and the rules that make each delta count exactly once.
//
// - A rank has at most one delta in flight for a chunk, and keeps it until it is acknowledged.
// - A position carries one bit for each rank, which the owner flips when it adds that rank's
//   delta. Positions are taken in rising version only, so a flipped bit is an acknowledgement, and
//   the delta is dropped under the same lock that brings in the position containing it.
// - A delta names the version that its sender holds. If that is older than the version which the
//   sender's last delta produced, the sender cannot have seen it acknowledged: this is a repeat.
// - All of it travels with the position, so any rank can own a chunk in the next epoch.
// - If an owner's only peer held the last version and sent the only change since, that peer can
//   work the position out. It gets a receipt: the position without its floats.
//
// With compression (replica_codes.cpp):
// - A rank rounds only its own changes. What that holds back stays in its pending part, and goes
//   with the chunk's next delta, or whole at a flush. So a death loses no survivor's work.
// - A chunk that *rests* has no next delta, so it is given one more, at 8 bits.
// - An owner gathers rounded deltas beside the position, and adds their sum when it publishes. The
//   code of that sum is the *difference*, from which its peers compute the same bits. An only peer
//   is sent just the owner's part of it.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "async/buffer/buffer.h"
#include "async/protocol/code.h"
#include "async/protocol/wire.h"

namespace ibsync {

class Replica {
 public:
  struct Difference {
    uint64_t version = 0;  // The one that it leads to.
    std::vector<uint8_t> flips;
    std::vector<uint8_t> code;
  };

  // With `seeded`, the buffer's positions are the job's first weights; otherwise they are unknown.
  // With `bf16`, each outgoing delta is rounded, and what that loses goes with the chunk's next.
  Replica(std::shared_ptr<Buffer> buffer, uint32_t rail, uint16_t slot, uint32_t slots, bool seeded,
          bool bf16);

  const Buffer& buffer() const { return *buffer_; }
  Range range() const { return range_; }
  uint32_t ack_bytes() const { return ack_bytes_; }
  uint32_t chunk_bytes() const { return buffer_->chunk_floats() * sizeof(float); }
  bool has_weights() const { return unknown_chunks_ == 0; }

  uint64_t version(uint32_t chunk) const { return state(chunk).version; }
  const uint8_t* acks(uint32_t chunk) const { return &acks_[index(chunk) * ack_bytes_]; }
  Bytes position(uint32_t chunk) const;  // As it is sent: whole, or a blank.
  bool has_pending(uint32_t chunk) const { return state(chunk).pending_since != kNone; }
  bool has_in_flight(uint32_t chunk) const { return state(chunk).in_flight_since != kNone; }

  // Appends the chunks that have gained something to send since the last call.
  void find_changes(std::vector<uint32_t>& found);
  // Appends at most so many that hold something back, and have rested since the last call.
  void find_resting(size_t most, std::vector<uint32_t>& found);
  // Tells the solvers how far their deltas have come.
  void report_settled();

  // As a sender: the delta in flight, which the pending part becomes if there is none.
  Bytes outgoing_delta(uint32_t chunk, Precision precision);
  bool has_rounded_in_flight(uint32_t chunk) const { return rounded_in_flight_.contains(chunk); }
  bool has_load_in_flight(uint32_t chunk) const {
    return buffer_->stripe_of(chunk).in_flight_load & Buffer::bit(chunk);
  }
  // Takes a position unless it is no newer than the one held. Returns whether it did.
  bool accept_position(uint32_t chunk, uint64_t version, const uint8_t* acks, const void* values);
  // Likewise, for the position that is the one held plus the delta in flight.
  bool accept_receipt(uint32_t chunk, uint64_t version, const uint8_t* acks);
  // Likewise, for the one held plus `values`, and plus the delta in flight if they leave that out.
  bool accept_difference(uint32_t chunk, uint64_t version, const uint8_t* flips,
                         const float* values, bool leaves_out_delta);

  // As an owner: starts an epoch from the positions held, adding this rank's deltas in flight.
  void own(Range owned, uint32_t epoch, size_t peers);
  // Adds a delta from the peer with this index and slot, unless it is a repeat. One of half the
  // size is in bf16.
  bool apply_delta(uint32_t chunk, size_t peer, uint16_t slot, uint64_t held_version, Bytes values,
                   bool is_load);
  // Likewise, for a rounded delta.
  bool gather_delta(uint32_t chunk, size_t peer, uint16_t slot, uint64_t held_version,
                    const float* values);
  // Ends an epoch: the positions take in what has been gathered.
  void disown();

  // Both make a position of all that is new. A difference needs every peer to hold the last one.
  void publish_whole(uint32_t chunk);
  void publish_difference(uint32_t chunk, Precision precision, size_t most_bytes);
  bool may_publish_difference(uint32_t chunk, Precision precision) const;
  void require_whole(uint32_t chunk) { needs_whole_.insert(chunk); }
  // Null unless the position held was published as one.
  const Difference* difference(uint32_t chunk) const;
  bool receipt_suffices(uint32_t chunk) const { return by_receipt_[chunk - owned_.begin]; }

 private:
  static constexpr uint64_t kNone = UINT64_MAX;

  using Counts = std::map<uint64_t, uint32_t>;  // How many parts have each `since`.

  struct State {
    uint64_t version = 0;
    // The newest ticket that does not depend on this part, or kNone if there is no such part.
    uint64_t pending_since = kNone;
    uint64_t in_flight_since = kNone;
  };

  size_t index(uint32_t chunk) const { return chunk - range_.begin; }
  State& state(uint32_t chunk) { return states_[index(chunk)]; }
  const State& state(uint32_t chunk) const { return states_[index(chunk)]; }
  Bytes as_bytes(const float* values) const {
    return {reinterpret_cast<const uint8_t*>(values), chunk_bytes()};
  }
  bool is_sparse_at(const void* values) const;  // Whether a chunk's are zeros, to be spared.
  bool acknowledges(uint32_t chunk, const uint8_t* acks) const;
  void advance(uint32_t chunk, uint64_t version, const uint8_t* acks);
  void apply_in_flight(uint32_t chunk);
  void drop_pending(uint32_t chunk);
  void drop_in_flight(uint32_t chunk);
  void settle(uint64_t& since) { count_off(unsettled_, since); }
  static void count_off(Counts& counts, uint64_t& since);

  bool may_round(uint32_t chunk, Precision precision) const;
  void round_pending(uint32_t chunk, float* rounded, Precision precision);  // Under the lock.
  // Makes what is held back a pending part like any other, as old as the oldest change in it.
  void recall(uint32_t chunk);
  void recall_flushed(std::vector<uint32_t>& found);
  void gather(uint32_t chunk, const float* values);  // Under the lock.
  void apply_gathered(uint32_t chunk);
  void flip_acks(uint32_t chunk, const uint8_t* flips);
  uint8_t* gathered_flips(uint32_t chunk) {
    return &gathered_flips_[size_t{chunk - owned_.begin} * ack_bytes_];
  }

  std::shared_ptr<Buffer> buffer_;
  uint32_t rail_;
  uint16_t slot_;
  uint32_t ack_bytes_;
  Range range_;
  std::vector<State> states_;
  std::vector<uint8_t> acks_;
  uint32_t unknown_chunks_;
  // Null without bf16. Pages that are never written take no memory.
  std::unique_ptr<float[], void (*)(void*)> residuals_{nullptr, std::free};
  ChunkSet rounded_in_flight_;

  Range owned_;
  size_t peers_ = 0;
  std::vector<uint64_t> applied_at_;  // For each owned chunk and peer, its last delta's version.
  std::vector<bool> by_receipt_;      // For each owned chunk.
  ChunkSet needs_whole_;              // Its peers will not all hold the position that is here.
  ChunkSet gathered_;

  // These are empty until something is rounded.
  std::vector<uint64_t> held_since_;
  ChunkSet rounded_lately_, rounded_earlier_;  // Since the last `find_resting`, and before.
  ChunkSet resting_;                           // Those that it has found, until they are sent.
  std::vector<Difference> differences_;
  std::vector<uint8_t> gathered_flips_;
  std::vector<float> rounded_;
  std::vector<uint8_t> code_;

  std::vector<uint64_t> seen_pending_;  // For each stripe, the pending flags already found.
  Counts unsettled_;
  Counts held_back_;
  uint64_t seen_changes_ = 0;
  uint64_t seen_tickets_ = 0;
  uint64_t seen_flushed_ = 0;
};

}  // namespace ibsync
