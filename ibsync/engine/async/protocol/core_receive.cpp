// What the core does with a datagram that arrives.
#include <cstring>

#include "async/protocol/core.h"

namespace ibsync {

void Core::receive(Bytes datagram, Nanoseconds now_ns) {
  Header header{};
  if (datagram.size() >= sizeof header) std::memcpy(&header, datagram.data(), sizeof header);
  if (header.job != identity_.job || header.protocol != kProtocolVersion ||
      header.sender >= identity_.slots) {
    ++counters_.rejected;
    return;
  }
  if (header.sender == identity_.slot) return;  // Our own multicast.
  const int index = epoch_ ? peer_of_slot_[header.sender] : -1;
  if (index < 0 || peers_[index].member.incarnation != header.incarnation) {
    ++counters_.stale;
    return;
  }
  Peer& peer = peers_[index];
  if (header.epoch != epoch_) {
    // One of us has yet to learn of the new epoch. The peer cannot answer, but it is alive.
    // A multicast proves nothing: it also reaches ranks that the peer has given up.
    if (!(header.flags & kMulticast)) peer.answered_ns = now_ns;
    ++counters_.stale;
    return;
  }
  if (!well_formed(header, peer, datagram.size())) {
    ++counters_.rejected;
    return;
  }

  const bool by_multicast = header.flags & kMulticast && header.kind != Kind::kFeedback;
  Traffic& traffic = by_multicast ? counters_.mcast : counters_.ucast;
  ++traffic.received;
  traffic.received_bytes += datagram.size();
  if (!peer.heard) {  // It has just come up, and missed our probes so far.
    peer.probes = ProbeTimer();
    mcast_probes_ = ProbeTimer();
  }
  peer.heard = true;
  peer.has_offered |= bool(header.flags & kOffered);
  peer.saw_offered |= bool(header.flags & kSawOffered);

  if (header.kind == Kind::kFeedback) {
    receive_feedback(peer, header, datagram.subspan(sizeof header), now_ns);
    return;
  }
  (by_multicast ? peer.mcast_arrivals : peer.ucast_arrivals).record(header, now_ns);
  if (header.kind != Kind::kProbe) receive_chunk(peer, header, datagram, now_ns);
}

bool Core::well_formed(const Header& header, const Peer& peer, size_t size) const {
  const bool whole = size == chunk_datagram_bytes_;
  const bool halved = size == chunk_datagram_bytes_ - replica_.chunk_bytes() / 2;
  const bool bare = size == head_bytes(identity_.slots);
  const uint32_t epoch = epoch_of(header.version);
  switch (header.kind) {
    case Kind::kDelta:
      return (whole || halved) && owning_ && owned_.contains(header.chunk) && epoch == epoch_;
    case Kind::kLoad:
      return whole && owning_ && owned_.contains(header.chunk) && epoch == epoch_;
    case Kind::kPosition:
      return (whole || bare) && peer.member.owned.contains(header.chunk) && epoch == epoch_;
    case Kind::kOffer:
      return whole && owned_.contains(header.chunk) && epoch < epoch_;
    case Kind::kProbe:
      return whole || size == sizeof header;
    case Kind::kFeedback:
      return size == sizeof header + peer.sent.span() / 8;
  }
  return false;
}

void Core::receive_chunk(Peer& peer, const Header& header, Bytes datagram, Nanoseconds now_ns) {
  const uint32_t chunk = header.chunk;
  const uint8_t* acks = datagram.data() + sizeof header;
  const Bytes values = datagram.subspan(head_bytes(identity_.slots));
  if (header.kind == Kind::kOffer) {
    replica_.accept_position(chunk, header.version, acks, values.data());
  } else if (header.kind == Kind::kDelta || header.kind == Kind::kLoad) {
    if (retired_) return;
    if (replica_.apply_delta(chunk, &peer - peers_.data(), header.sender, header.version, values,
                             header.kind == Kind::kLoad)) {
      ++counters_.deltas_applied;
      publish_queue_.add_change(chunk, true, now_ns);
    } else {
      ++counters_.repeats;
    }
  } else {
    const bool first_of_epoch = !is_current(chunk);
    if (!(values.empty() ? replica_.accept_receipt(chunk, header.version, acks)
                         : replica_.accept_position(chunk, header.version, acks, values.data()))) {
      ++counters_.repeats;
      return;
    }
    ++counters_.chunks_exchanged;
    counters_.positions_taken += !values.empty();
    if (!replica_.has_in_flight(chunk)) {
      peer.deltas.erase(chunk);  // It was wrongly thought lost, if it is there.
      consider_delta(peer, chunk);
    } else if (first_of_epoch) {
      peer.deltas.insert(chunk);  // The chunk's last owner never added it.
    }
  }
}

void Core::receive_feedback(Peer& peer, const Header& header, Bytes bits, Nanoseconds now_ns) {
  const auto verdict = [&](const SentLog::Entry& entry, bool arrived) {
    peer.offers_unconfirmed -= entry.kind == Kind::kOffer;
    if (!arrived) repair(peer, entry);
  };
  if (!(header.flags & kMulticast)) {
    peer.answered_ns = now_ns;
    peer.reached = true;
    peer.probes.note_answer();
    const bool was_done = peer.offers_done();
    peer.flow.judge(peer.sent, header, bits, now_ns, peer.path, verdict);
    if (!was_done && peer.offers_done()) peer.probes = ProbeTimer();  // It is waiting to hear so.
  } else if (identity_.multicast) {
    // What was published before now has been noted for this peer as positions to unicast.
    if (!peer.mcast_flow) peer.mcast_flow.emplace(limits_, mcast_sent_.next());
    const uint32_t unconfirmed = peer.mcast_flow->unconfirmed(mcast_sent_);
    peer.mcast_flow->judge(mcast_sent_, header, bits, now_ns, peer.path, verdict);
    peer.mcast_waiting_ns = now_ns;
    if (peer.mcast_flow->unconfirmed(mcast_sent_) < unconfirmed) mcast_probes_.note_answer();
  }
}

void Core::repair(Peer& peer, const SentLog::Entry& entry) {
  ++counters_.lost;
  if (entry.kind == Kind::kOffer) {
    peer.offers.insert(entry.chunk);
  } else if (entry.kind == Kind::kDelta && replica_.has_in_flight(entry.chunk)) {
    peer.deltas.insert(entry.chunk);
  } else if (entry.kind == Kind::kPosition && !publish_queue_.is_ready(entry.chunk)) {
    peer.positions.insert(entry.chunk);
  } else {
    return;  // Acknowledged after all, or about to be replaced by a newer position.
  }
  ++counters_.resent;
}

}  // namespace ibsync
