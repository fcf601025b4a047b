// What the core sends, and when.
#include "async/protocol/core.h"

namespace ibsync {
namespace {

constexpr Nanoseconds kMinQuiet = kMillisecond / 5;
constexpr Nanoseconds kMaxQuiet = 10 * kMillisecond;
constexpr Nanoseconds kMaxHold = kSecond;
constexpr Nanoseconds kShortestRest = 500 * kMillisecond;
// A peer that leaves our multicasts unanswered this long gets unicasts until it answers again.
constexpr Nanoseconds kMulticastPatience = kSecond;
// Switches take a moment to set a new group up.
constexpr Nanoseconds kMulticastSetUp = 5 * kSecond;

}  // namespace

Nanoseconds Core::poll(Nanoseconds now_ns) {
  outbox_.clear();
  bodies_used_ = 0;
  if (!epoch_) return kNever;
  if (marked_ns_) now_ns = std::max(now_ns, *marked_ns_ + 1);  // A clock may be coarse.
  if (!owning_) take_ownership_if_offered();
  report_round_trip();
  if (peers_.empty()) return kNever;
  collect_changes(now_ns);
  choose_precision(now_ns);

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
  for (Peer& peer : peers_) {
    peer.is_busy = peer.reached && peer.has_work();
    if (peer.is_busy) by(peer.flow.room_due_ns(peer.sent));
  }
  replica_.report_settled();
  // New chunks on their way move the probes' deadlines; the next poll works them out.
  return outbox_.size() > control_datagrams ? now_ns : deadline_ns;
}

void Core::collect_changes(Nanoseconds now_ns) {
  changes_.clear();
  replica_.find_changes(changes_);
  collect_resting(now_ns);
  for (uint32_t chunk : changes_) {
    if (!owned_.contains(chunk)) {
      consider_delta(owner_of(chunk), chunk);
    } else if (owning_) {
      publish_queue_.add_change(chunk, false, now_ns);
    }
  }
}

void Core::collect_resting(Nanoseconds now_ns) {
  const Nanoseconds step_ns = replica_.buffer().control().step_ns;
  if (now_ns < rest_began_ns_ + std::max({kShortestRest, 4 * step_ns, 4 * farthest_ns_})) return;
  rest_began_ns_ = now_ns;
  // At 8 bits this is half a window, and only on links with time to spare.
  size_t most = SIZE_MAX;
  for (const Peer& peer : peers_) {
    most = std::min<size_t>(most, peer.is_busy ? 0 : 2 * peer.flow.window());
  }
  replica_.find_resting(most, changes_);
}

Nanoseconds Core::release_positions(Nanoseconds now_ns) {
  // Solvers take positions only between steps, which sets the scale of a useful delay. While
  // deltas keep coming, a chunk also waits for as long as a peer needs to sweep our whole range.
  const Nanoseconds step_ns = replica_.buffer().control().step_ns;
  const Flow& flow = peers_.front().flow;
  const double datagrams = owned_.size() * bits_per_weight(precision_) / 32;
  const Nanoseconds sweep_ns = flow.round_trip_ns() * datagrams / flow.window();
  // A pause shorter than a round trip or two does not mean that the peers have nothing to send.
  Nanoseconds round_trip_ns = 0;
  for (const Peer& peer : peers_)
    round_trip_ns = std::max(round_trip_ns, peer.flow.round_trip_ns());
  const Nanoseconds quiet_ns = std::max(std::clamp(step_ns / 4, kMinQuiet, kMaxQuiet),
                                        std::min(2 * round_trip_ns, 4 * kMaxQuiet));
  const Nanoseconds longest_ns =
      std::clamp(std::max(step_ns, 4 * sweep_ns), 2 * quiet_ns, kMaxHold);
  const bool is_long = peers_.front().path.is_long();
  return publish_queue_.release(now_ns, is_long ? 2 * round_trip_ns : quiet_ns, longest_ns);
}

Nanoseconds Core::send_control(Peer& peer, Nanoseconds now_ns) {
  for (ArrivalLog* arrivals : {&peer.ucast_arrivals, &peer.mcast_arrivals}) {
    if (arrivals->feedback_due_ns() > now_ns) continue;
    Header header{};
    header.kind = Kind::kFeedback;
    header.flags = arrivals == &peer.mcast_arrivals ? kMulticast : 0;
    std::vector<uint8_t>& body = new_body();
    body.push_back(uint8_t(identity_.wire == Wire::kAuto ? chooser_.wish() : precision_));
    arrivals->write_feedback(header, body, now_ns);
    emit(&peer, header, nullptr, body);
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
      peer.mcast_flow->abandon(
          mcast_sent_, [&](const auto& entry) { note_verdict(peer, entry, false, now_ns); });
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
  const uint32_t most_queued = most * 32 / bits_per_weight(precision_);
  uint32_t mcast_room = most, mcast_window = UINT32_MAX, ucast_room = 0;
  // Two streams to one peer would take two shares of a long path.
  const bool all_near = std::ranges::none_of(
      peers_, [](const Peer& peer) { return peer.mcast_flow && peer.path.is_long(); });
  const auto by_multicast = [&](const Peer& peer) { return all_near && peer.mcast_flow; };
  for (const Peer& peer : peers_) {
    if (by_multicast(peer)) {
      mcast_room = std::min(mcast_room, peer.mcast_flow->room(mcast_sent_, now_ns));
      mcast_window = std::min(mcast_window, peer.mcast_flow->window());
    } else if (peer.positions.size() < most_queued) {
      ucast_room = std::max<uint32_t>(ucast_room, most_queued - peer.positions.size());
    }
  }
  const bool multicast = mcast_window != UINT32_MAX;
  Burst burst{nullptr, int32_t(multicast ? mcast_room : ucast_room), mcast_window, now_ns};
  if (!burst.room) return;
  while (has_room(burst) && publish_queue_.has_ready()) {
    const uint32_t chunk = publish_queue_.take();
    if (!publish(chunk)) continue;
    if (multicast) {
      emit_position(burst, chunk);
    } else {
      --burst.room;
    }
    for (Peer& peer : peers_) {
      if (by_multicast(peer)) {
        peer.positions.erase(chunk);
        ++unconfirmed_[chunk - owned_.begin];
      } else {
        peer.positions.insert(chunk);
      }
    }
  }
  end_burst(burst);
  for (Peer& peer : peers_) {
    if (by_multicast(peer)) peer.mcast_flow->note_sent(mcast_sent_, burst.bytes, false, now_ns);
  }
}

bool Core::publish(uint32_t chunk) {
  const auto lacks = [&](const Peer& peer) { return peer.positions.contains(chunk); };
  if (!replica_.may_publish_difference(chunk, precision_)) {
    replica_.publish_whole(chunk);
  } else if (unconfirmed_[chunk - owned_.begin] || std::ranges::any_of(peers_, lacks)) {
    publish_queue_.block(chunk);
    return false;
  } else {
    replica_.publish_difference(chunk, precision_, most_code_bytes());
  }
  publish_queue_.note_published(chunk);
  ++counters_.chunks_exchanged;
  return true;
}

void Core::send_burst(Peer& peer, Nanoseconds now_ns) {
  if (!peer.reached || !peer.has_work()) return;
  const int32_t room = std::min(burst_, peer.flow.room(peer.sent, now_ns));
  if (!room) return;
  Burst burst{&peer, room, peer.flow.window(), now_ns};
  const auto drain = [&](ChunkSet& chunks, void (Core::*emit_one)(Burst&, uint32_t)) {
    while (has_room(burst) && !chunks.empty()) (this->*emit_one)(burst, chunks.take());
    close_bundle(burst);
  };
  drain(peer.offers, &Core::emit_offer);
  // Neither kind may starve the other. But the peer's solvers wait for these positions, and if they
  // queue at only one end of a long path, the ranks take steps at different rates.
  if (++peer.bursts % (peer.path.is_long() ? 4 : 2)) drain(peer.positions, &Core::emit_position);
  drain(peer.deltas, &Core::emit_delta);
  drain(peer.positions, &Core::emit_position);
  end_burst(burst);
  peer.flow.note_sent(peer.sent, burst.bytes, peer.has_work(), now_ns);
}

}  // namespace ibsync
