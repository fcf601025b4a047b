// What the core sends, and when.
#include <cstring>

#include "async/protocol/core.h"
#include "async/buffer/kernels.h"

namespace ibsync {
namespace {

constexpr Nanoseconds kMinQuiet = kMillisecond / 5;
constexpr Nanoseconds kMaxQuiet = 10 * kMillisecond;
constexpr Nanoseconds kMaxHold = kSecond;
// A peer that leaves our multicasts unanswered this long gets unicasts until it answers again.
constexpr Nanoseconds kMulticastPatience = kSecond;
// Switches take a moment to set a new group up.
constexpr Nanoseconds kMulticastSetUp = 5 * kSecond;

}  // namespace

Nanoseconds Core::poll(Nanoseconds now_ns) {
  outbox_.clear();
  halves_used_ = 0;
  if (!epoch_) return kNever;
  if (!owning_) take_ownership_if_offered();
  if (peers_.empty()) return kNever;
  collect_changes(now_ns);

  Nanoseconds deadline_ns = release_positions(now_ns);
  const auto by = [&](Nanoseconds due_ns) { deadline_ns = std::min(deadline_ns, due_ns); };
  for (Peer& peer : peers_) by(send_control(peer, now_ns));
  if (identity_.multicast) by(send_multicast_probe(now_ns));
  const size_t control_datagrams = outbox_.size();

  // Publishing changes positions, so it must come before any unicast that points at one.
  send_positions(now_ns);
  const size_t limit = outbox_.size() + kBurstsPerPoll * burst_;
  for (size_t idle = 0; idle < peers_.size() && outbox_.size() < limit;) {
    next_peer_ %= peers_.size();
    const size_t before = outbox_.size();
    send_burst(peers_[next_peer_++], now_ns);
    idle = outbox_.size() == before ? idle + 1 : 0;
  }
  replica_.report_settled();
  // New chunks on their way move the probes' deadlines; the next poll works them out.
  return outbox_.size() > control_datagrams ? now_ns : deadline_ns;
}

void Core::collect_changes(Nanoseconds now_ns) {
  changes_.clear();
  replica_.find_changes(changes_);
  for (uint32_t chunk : changes_) {
    if (!owned_.contains(chunk)) {
      consider_delta(owner_of(chunk), chunk);
    } else if (owning_) {
      publish_queue_.add_change(chunk, false, now_ns);
    }
  }
}

Nanoseconds Core::release_positions(Nanoseconds now_ns) {
  // Solvers take positions only between steps, which sets the scale of a useful delay. While
  // deltas keep coming, a chunk also waits for as long as a peer needs to sweep our whole range.
  const Nanoseconds step_ns = replica_.buffer().control().step_ns;
  const Flow& flow = peers_.front().flow;
  const Nanoseconds sweep_ns = flow.round_trip_ns() * owned_.size() / flow.window();
  // A pause shorter than a round trip or two does not mean that the peers have nothing to send.
  Nanoseconds round_trip_ns = 0;
  for (const Peer& peer : peers_)
    round_trip_ns = std::max(round_trip_ns, peer.flow.round_trip_ns());
  const Nanoseconds quiet_ns = std::max(std::clamp(step_ns / 4, kMinQuiet, kMaxQuiet),
                                        std::min(2 * round_trip_ns, 4 * kMaxQuiet));
  const Nanoseconds longest_ns =
      std::clamp(std::max(step_ns, 4 * sweep_ns), 2 * quiet_ns, kMaxHold);
  return publish_queue_.release(now_ns, quiet_ns, longest_ns);
}

Nanoseconds Core::send_control(Peer& peer, Nanoseconds now_ns) {
  for (ArrivalLog* arrivals : {&peer.ucast_arrivals, &peer.mcast_arrivals}) {
    if (arrivals->feedback_due_ns() > now_ns) continue;
    Header header{};
    header.kind = Kind::kFeedback;
    header.flags = arrivals == &peer.mcast_arrivals ? kMulticast : 0;
    const Bytes bits = arrivals->write_feedback(header, now_ns);
    emit(&peer, header, nullptr, bits);
  }
  const bool waiting = !peer.reached || peer.flow.unconfirmed(peer.sent) ||
                       (peer.offers_done() && !peer.saw_offered);
  const auto probe_due_ns = [&] {
    return peer.probes.due_ns(waiting, peer.flow.round_trip_ns(), heartbeat_ns_);
  };
  if (probe_due_ns() <= now_ns) {
    Header header{};
    header.kind = Kind::kProbe;
    header.version = stamps(now_ns);
    header.sequence = peer.sent.next();
    // Until the peer answers, probes are of full size: that proves the path's MTU.
    emit(&peer, header, nullptr, peer.reached ? Bytes() : Bytes(padding_));
    peer.probes.note_probe(now_ns);
  }
  return std::min({probe_due_ns(), peer.ucast_arrivals.feedback_due_ns(),
                   peer.mcast_arrivals.feedback_due_ns()});
}

Nanoseconds Core::send_multicast_probe(Nanoseconds now_ns) {
  bool waiting = false, all_reached = true;
  Nanoseconds round_trip_ns = 0;
  for (Peer& peer : peers_) {
    if (peer.mcast_flow && !peer.mcast_flow->unconfirmed(mcast_sent_)) {
      peer.mcast_waiting_ns = now_ns;
    } else if (peer.mcast_flow && now_ns - peer.mcast_waiting_ns > kMulticastPatience) {
      peer.mcast_flow->abandon(mcast_sent_, [&](const auto& entry) { repair(peer, entry); });
      peer.mcast_flow.reset();
    } else if (peer.mcast_flow) {
      waiting = true;
      round_trip_ns = std::max(round_trip_ns, peer.mcast_flow->round_trip_ns());
    }
    all_reached &= peer.mcast_flow.has_value();
  }
  if (all_reached && !waiting) return kNever;
  waiting |= now_ns - epoch_began_ns_ < kMulticastSetUp;
  const auto due_ns = [&] {
    return mcast_probes_.due_ns(waiting, round_trip_ns, waiting ? kSecond / 10 : 5 * heartbeat_ns_);
  };
  if (due_ns() <= now_ns) {
    Header header{};
    header.kind = Kind::kProbe;
    header.version = stamps(now_ns);
    header.flags = kMulticast;
    header.sequence = mcast_sent_.next();
    emit(nullptr, header, nullptr, all_reached ? Bytes() : Bytes(padding_));
    mcast_probes_.note_probe(now_ns);
  }
  return due_ns();
}

void Core::send_positions(Nanoseconds now_ns) {
  if (!publish_queue_.has_ready()) return;
  // A multicast goes at the pace of its slowest receiver. Unicasts go at that of the fastest, and
  // a slower one skips the versions that it has no time for.
  const uint32_t most = kBurstsPerPoll * burst_;
  uint32_t mcast_room = most, mcast_window = UINT32_MAX, ucast_room = 0;
  for (const Peer& peer : peers_) {
    if (peer.mcast_flow) {
      mcast_room = std::min(mcast_room, peer.mcast_flow->room(mcast_sent_));
      mcast_window = std::min(mcast_window, peer.mcast_flow->window());
    } else if (peer.positions.size() < most) {
      ucast_room = std::max<uint32_t>(ucast_room, most - peer.positions.size());
    }
  }
  const bool multicast = mcast_window != UINT32_MAX;
  uint32_t room = multicast ? mcast_room : ucast_room;
  if (!room) return;
  for (; room && publish_queue_.has_ready(); --room) {
    const uint32_t chunk = publish_queue_.take();
    replica_.apply_pending(chunk);
    ++counters_.chunks_exchanged;
    if (multicast) emit_position(nullptr, chunk, mcast_window, now_ns);
    for (Peer& peer : peers_) {
      if (peer.mcast_flow) {
        peer.positions.erase(chunk);
      } else {
        peer.positions.insert(chunk);
      }
    }
  }
  emit_receipts(nullptr, mcast_window, now_ns);
  for (Peer& peer : peers_) {
    if (peer.mcast_flow) peer.mcast_flow->note_sent(mcast_sent_);
  }
}

void Core::send_burst(Peer& peer, Nanoseconds now_ns) {
  if (!peer.reached) return;
  uint32_t room = std::min(burst_, peer.flow.room(peer.sent));
  if (!room) return;
  const auto drain = [&](ChunkSet& chunks, Kind kind) {
    for (; room && !chunks.empty(); --room) {
      if (kind == Kind::kPosition) {
        emit_position(&peer, chunks.take(), peer.flow.window(), now_ns);
      } else {
        emit_chunk(&peer, kind, chunks.take(), peer.flow.window(), now_ns);
      }
    }
  };
  drain(peer.offers, Kind::kOffer);
  peer.positions_first = !peer.positions_first;  // Neither kind may starve the other.
  if (peer.positions_first) drain(peer.positions, Kind::kPosition);
  drain(peer.deltas, Kind::kDelta);
  drain(peer.positions, Kind::kPosition);
  emit_receipts(&peer, peer.flow.window(), now_ns);
  peer.flow.note_sent(peer.sent);
}

void Core::emit_position(Peer* peer, uint32_t chunk, uint32_t window, Nanoseconds now_ns) {
  if (replica_.receipt_suffices(chunk)) return receipts_.push_back(chunk);
  emit_chunk(peer, Kind::kPosition, chunk, window, now_ns);
}

void Core::emit_receipts(Peer* peer, uint32_t window, Nanoseconds now_ns) {
  for (uint32_t chunk : receipts_) emit_chunk(peer, Kind::kPosition, chunk, window, now_ns);
  receipts_.clear();
}

void Core::emit_chunk(Peer* peer, Kind kind, uint32_t chunk, uint32_t window, Nanoseconds now_ns) {
  Header header{};
  header.kind = kind;
  header.chunk = chunk;
  header.version = replica_.version(chunk);
  header.sequence = (peer ? peer->sent : mcast_sent_).append({now_ns, chunk, kind});
  const bool answer_now = header.sequence % std::max(1u, window / 4) == 0;
  header.flags = (peer ? 0 : kMulticast) | (answer_now ? kAnswerNow : 0);
  (peer ? peer->probes : mcast_probes_).note_sent(now_ns);
  ++counters_.chunks_sent;
  if (kind == Kind::kOffer) ++peer->offers_unconfirmed;
  Bytes body = kind == Kind::kDelta ? delta_body(chunk) : replica_.position(chunk);
  if (kind == Kind::kDelta && replica_.has_load_in_flight(chunk)) header.kind = Kind::kLoad;
  if (kind == Kind::kPosition && replica_.receipt_suffices(chunk)) body = {};
  emit(peer, header, replica_.acks(chunk), body);
}

Bytes Core::delta_body(uint32_t chunk) {
  const Bytes floats = replica_.outgoing_delta(chunk);
  if (!identity_.bf16 || replica_.has_load_in_flight(chunk)) return floats;
  const size_t count = floats.size() / sizeof(float);
  uint16_t* halves = &halves_.at(halves_used_);
  halves_used_ += count;
  pack_bf16(halves, floats.data(), count);
  return {reinterpret_cast<const uint8_t*>(halves), floats.size() / 2};
}

void Core::emit(const Peer* peer, Header header, const uint8_t* acks, Bytes body) {
  header.job = identity_.job;
  header.protocol = kProtocolVersion;
  header.sender = identity_.slot;
  header.incarnation = identity_.incarnation;
  header.epoch = epoch_;
  if (peer && peer->offers_done()) header.flags |= kOffered;
  if (peer && peer->has_offered) header.flags |= kSawOffered;

  const size_t full_head = head_bytes(identity_.slots);
  uint8_t* head = &heads_.at(outbox_.size() * full_head);
  std::memcpy(head, &header, sizeof header);
  if (acks) std::memcpy(head + sizeof header, acks, replica_.ack_bytes());
  outbox_.push_back(
      {peer ? peer->member.slot : kEveryone, {head, acks ? full_head : sizeof header}, body});
  Traffic& traffic = peer ? counters_.ucast : counters_.mcast;
  ++traffic.sent;
  traffic.sent_bytes += outbox_.back().size();
}

}  // namespace ibsync
