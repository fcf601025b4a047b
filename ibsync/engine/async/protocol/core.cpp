#include "async/protocol/core.h"

#include <stdexcept>
#include <utility>

namespace ibsync {
namespace {

constexpr uint32_t kMaxCredit = 2048;
constexpr uint32_t kLongCredit = 8191;   // For all of a rank's streams.
constexpr uint32_t kBurstBytes = 65000;  // What one offloaded UDP send can carry.
constexpr uint32_t kMaxBurst = 64;
constexpr uint32_t kDelayFloorBytes = 256 << 10;  // For all the streams towards one rank.
constexpr Nanoseconds kHeartbeat = 200 * kMillisecond;

Precision fixed_precision(Wire wire) {
  return wire == Wire::kInt8     ? Precision::kInt8
         : wire == Wire::kInt4   ? Precision::kInt4
         : wire == Wire::kSparse ? Precision::kSparse1
                                 : Precision::kFloat32;
}

}  // namespace

Core::Core(std::shared_ptr<Buffer> buffer, uint32_t rail, Identity identity)
    : identity_(identity),
      replica_(std::move(buffer), rail, identity.slot, identity.slots, identity.seeded,
               identity.wire == Wire::kBf16),
      chunk_datagram_bytes_(head_bytes(identity.slots) + replica_.chunk_bytes()),
      burst_(std::clamp(kBurstBytes / chunk_datagram_bytes_, 1u, kMaxBurst)),
      padding_(chunk_datagram_bytes_ - sizeof(Header)),
      precision_(fixed_precision(identity.wire)),
      bundle_(padding_.size()),
      decoded_(replica_.buffer().chunk_floats()) {
  if (chunk_datagram_bytes_ > identity.datagram_bytes) {
    throw std::invalid_argument("a chunk does not fit in a datagram");
  }
}

void Core::begin_epoch(const Epoch& epoch, Nanoseconds now_ns) {
  if (epoch.number <= epoch_ || epoch.number > kMaxEpoch) {
    throw std::invalid_argument("epochs must rise");
  }
  std::vector<bool> taken(identity_.slots);
  const Member* self = nullptr;
  uint32_t covered = replica_.range().begin;
  for (const Member& member : epoch.members) {
    if (member.slot >= identity_.slots || taken[member.slot] || member.owned.begin != covered ||
        member.owned.end < covered) {
      throw std::invalid_argument("the ownership table has a bad entry");
    }
    taken[member.slot] = true;
    covered = member.owned.end;
    if (member.slot == identity_.slot) self = &member;
  }
  if (!self || covered != replica_.range().end) {
    throw std::invalid_argument("the ownership table leaves out this rank or a chunk");
  }

  // A quarter of a receiver's room is left for feedback and probes. A rank counts itself among
  // the senders, since its multicasts come back to it.
  const uint32_t ranks = epoch.members.size();
  const uint32_t feedback_bits = std::bit_floor(identity_.datagram_bytes - sizeof(Header) - 2) * 8;
  const uint32_t credit = std::clamp(epoch.receive_capacity / 4 * 3 / ranks, 2u,
                                     std::min(kMaxCredit, feedback_bits - 1));
  const uint32_t span = std::max(8u, std::bit_ceil(credit + 1));  // See Burst::room.
  const uint32_t long_credit =
      std::clamp(kLongCredit / std::max(1u, ranks - 1), credit, feedback_bits - 1);
  limits_ = {credit, std::max(4u, kDelayFloorBytes / chunk_datagram_bytes_ / ranks), long_credit,
             chunk_datagram_bytes_};

  replica_.disown();
  epoch_ = epoch.number;
  epoch_began_ns_ = now_ns;
  marked_ns_.reset();
  heartbeat_ns_ = std::max(kHeartbeat, ranks * kMillisecond);
  owned_ = self->owned;
  owning_ = false;
  publish_queue_ = PublishQueue(owned_, ranks - 1);
  unconfirmed_.assign(owned_.size(), 0);
  mcast_sent_ = SentLog(span, epoch.first_sequence);
  mcast_probes_ = ProbeTimer();
  peer_of_slot_.assign(identity_.slots, -1);
  peers_.clear();
  for (const Member& member : epoch.members) {
    if (&member == self) {
      next_peer_ = peers_.size();  // Each rank starts with another, so that none is swamped.
      continue;
    }
    peer_of_slot_[member.slot] = peers_.size();
    const ArrivalLog arrivals(std::max(span, std::bit_ceil(long_credit + 1)), epoch.first_sequence);
    peers_.push_back({.member = member,
                      .sent = SentLog(span, epoch.first_sequence),
                      .flow = Flow(limits_, epoch.first_sequence),
                      .ucast_arrivals = arrivals,
                      .mcast_arrivals = arrivals,
                      .offers = ChunkSet(member.owned),
                      .deltas = ChunkSet(member.owned),
                      .positions = ChunkSet(owned_),
                      .answered_ns = now_ns,
                      .changing = ChunkSet(member.owned)});
    for (uint32_t chunk = member.owned.begin; chunk < member.owned.end; ++chunk) {
      if (replica_.version(chunk)) peers_.back().offers.insert(chunk);
    }
  }
  outbox_.clear();
  const size_t most_datagrams = 3 * peers_.size() + 1 + (2 * kBurstsPerPoll + 1) * burst_ + 2;
  heads_.resize(most_datagrams * head_bytes(identity_.slots));
}

Core::Peer& Core::owner_of(uint32_t chunk) {
  return *std::partition_point(peers_.begin(), peers_.end(),
                               [&](const Peer& peer) { return peer.member.owned.end <= chunk; });
}

void Core::consider_delta(Peer& owner, uint32_t chunk) {
  if (is_current(chunk) && replica_.has_pending(chunk) && !replica_.has_in_flight(chunk)) {
    owner.deltas.insert(chunk);
  }
}

void Core::take_ownership_if_offered() {
  for (const Peer& peer : peers_) {
    if (!peer.has_offered) return;
  }
  // If every rank that held a chunk has gone, zeros must not pass for its position.
  for (uint32_t chunk = owned_.begin; chunk < owned_.end; ++chunk) {
    if (!replica_.version(chunk)) return;
  }
  replica_.own(owned_, epoch_, peers_.size());
  owning_ = true;
  for (uint32_t chunk = owned_.begin; chunk < owned_.end; ++chunk) publish_queue_.add_ready(chunk);
}

void Core::mark_positions(Nanoseconds now_ns) {
  marked_ns_ = now_ns;
  for (Peer& peer : peers_) {
    peer.marked = peer.positions;
    for (uint32_t chunk = owned_.begin; chunk < owned_.end; ++chunk) {
      if (!owning_ || publish_queue_.contains(chunk)) peer.marked.insert(chunk);
    }
  }
}

// What was on its way at the mark becomes marked if it turns out to be lost.
bool Core::has_delivered_marked(const Peer& peer) const {
  const auto has_judged = [&](const Flow& flow, const SentLog& log) {
    const uint32_t unconfirmed = flow.unconfirmed(log);
    return !unconfirmed || log.at(log.next() - unconfirmed).sent_ns > *marked_ns_;
  };
  return marked_ns_ && peer.marked.empty() && has_judged(peer.flow, peer.sent) &&
         (!peer.mcast_flow || has_judged(*peer.mcast_flow, mcast_sent_));
}

void Core::report_round_trip() {
  Nanoseconds farthest_ns = 0;
  for (const Peer& peer : peers_) {
    if (peer.path.is_known()) farthest_ns = std::max(farthest_ns, peer.path.best_round_trip_ns());
  }
  // While a new epoch's paths are being timed, the last figure stands.
  if (farthest_ns != farthest_ns_ && (farthest_ns || peers_.empty())) {
    replica_.buffer().control().round_trip_ns = farthest_ns_ = farthest_ns;
  }
}

void Core::choose_precision(Nanoseconds now_ns) {
  if (identity_.wire != Wire::kAuto) return;
  const Nanoseconds passed_ns = now_ns - std::exchange(polled_ns_, now_ns);
  for (Peer& peer : peers_) {
    const bool answers = now_ns - peer.answered_ns < 2 * peer.flow.round_trip_ns() + kHeartbeat / 4;
    if (peer.is_busy && answers) peer.usage.busy_ns += passed_ns;
    peer.usage.is_steady &= peer.flow.long_window().is_steady();
    peer.usage.met_queue |= peer.flow.long_window().meets_queue();
  }
  const Nanoseconds step_ns = replica_.buffer().control().step_ns;
  if (chooser_.is_due(step_ns, farthest_ns_, now_ns)) {
    std::vector<Usage> usages;
    for (Peer& peer : peers_) {
      Usage& usage = usages.emplace_back(std::exchange(peer.usage, {}));
      ChunkSet changing = peer.deltas;
      changing.absorb(peer.changing);
      usage.chunks = changing.size();
      usage.least_queue_ns = peer.flow.take_least_wait_ns();
      usage.round_trip_ns = peer.flow.long_window().is_competing() ? peer.flow.round_trip_ns()
                                                                   : peer.path.best_round_trip_ns();
      usage.is_steady &= !peer.flow.long_window().is_draining();
      usage.is_long = peer.path.is_long();
    }
    chooser_.judge(usages, precision_, step_ns, now_ns);
  }
  // One rank's whole deltas would make every position whole, so all follow the slowest link.
  precision_ = chooser_.wish();
  for (const Peer& peer : peers_) precision_ = std::max(precision_, peer.wish);
}

Status Core::status(Nanoseconds now_ns) const {
  Status status{.epoch = epoch_,
                .has_weights = replica_.has_weights(),
                .drained = owning_ && (peers_.empty() || publish_queue_.empty()),
                .has_delivered_marked = true,
                .chunks = replica_.range().size(),
                .bits_per_weight = identity_.wire == Wire::kBf16 ? 16 : bits_per_weight(precision_),
                .counters = counters_,
                .links = {}};
  for (const Peer& peer : peers_) {
    status.drained &= peer.positions.empty() && !peer.flow.unconfirmed(peer.sent) &&
                      !(peer.mcast_flow && peer.mcast_flow->unconfirmed(mcast_sent_));
    status.has_delivered_marked &= has_delivered_marked(peer);
    status.links.push_back({peer.member.slot, peer.heard, peer.reached, peer.mcast_flow.has_value(),
                            now_ns - peer.answered_ns, peer.flow.round_trip_ns(),
                            peer.flow.window()});
  }
  return status;
}

}  // namespace ibsync
