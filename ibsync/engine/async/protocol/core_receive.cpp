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
  if (!well_formed(header, peer, datagram)) {
    ++counters_.rejected;
    return;
  }

  const bool by_multicast = header.flags & kMulticast && header.kind != Kind::kFeedback;
  Traffic& traffic = by_multicast ? counters_.mcast : counters_.ucast;
  ++traffic.received;
  traffic.received_bytes += datagram.size();
  peer.usage.received_bytes += datagram.size();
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
  (by_multicast ? peer.mcast_arrivals : peer.ucast_arrivals)
      .record(header, now_ns, peer.path.feedback_delay_ns());
  if (header.kind == Kind::kDeltas || header.kind == Kind::kDifferences) {
    for (const Record& record : records_) receive_record(peer, header.kind, record, now_ns);
  } else if (header.kind != Kind::kProbe) {
    receive_chunk(peer, header, datagram, now_ns);
  }
}

bool Core::well_formed(const Header& header, const Peer& peer, Bytes datagram) {
  const size_t size = datagram.size();
  const Bytes body = datagram.subspan(sizeof header);
  const auto is_bundle_for = [&](Range chunks, size_t flip_bytes) {
    return read_bundle(body, header.chunk, header.version, flip_bytes, records_) &&
           std::ranges::all_of(records_, [&](const Record& record) {
             return chunks.contains(record.chunk) && epoch_of(record.version) == epoch_;
           });
  };
  const bool whole = size == chunk_datagram_bytes_;
  const bool halved = size == chunk_datagram_bytes_ - replica_.chunk_bytes() / 2;
  const bool bare = size == head_bytes(identity_.slots);
  const bool blank = size == head_bytes(identity_.slots) + kBlankBytes;
  const uint32_t epoch = epoch_of(header.version);
  switch (header.kind) {
    case Kind::kDelta:
      return (whole || halved) && owning_ && owned_.contains(header.chunk) && epoch == epoch_;
    case Kind::kLoad:
      return whole && owning_ && owned_.contains(header.chunk) && epoch == epoch_;
    case Kind::kPosition:
      return (whole || bare || blank) && peer.member.owned.contains(header.chunk) &&
             epoch == epoch_;
    case Kind::kOffer:
      return (whole || blank) && owned_.contains(header.chunk) && epoch < epoch_;
    case Kind::kProbe:
      return whole || size == sizeof header;
    case Kind::kFeedback:
      return body.size() >= 2 && Precision(body[0]) <= kCoarsest;
    case Kind::kDeltas:
      return owning_ && is_bundle_for(owned_, 0);
    case Kind::kDifferences:
      return is_bundle_for(peer.member.owned, replica_.ack_bytes());
  }
  return false;
}

void Core::receive_chunk(Peer& peer, const Header& header, Bytes datagram, Nanoseconds now_ns) {
  const uint32_t chunk = header.chunk;
  const uint8_t* acks = datagram.data() + sizeof header;
  Bytes values = datagram.subspan(head_bytes(identity_.slots));
  if (values.size() == kBlankBytes) values = Bytes(padding_).first(replica_.chunk_bytes());
  if (header.kind == Kind::kOffer) {
    replica_.accept_position(chunk, header.version, acks, values.data());
  } else if (header.kind == Kind::kDelta || header.kind == Kind::kLoad) {
    if (retired_) return;
    const bool is_new = replica_.apply_delta(chunk, &peer - peers_.data(), header.sender,
                                             header.version, values, header.kind == Kind::kLoad);
    note_delta(chunk, is_new, now_ns);
  } else {
    const bool first_of_epoch = !is_current(chunk);
    if (!(values.empty() ? replica_.accept_receipt(chunk, header.version, acks)
                         : replica_.accept_position(chunk, header.version, acks, values.data()))) {
      ++counters_.repeats;
      return;
    }
    counters_.positions_taken += !values.empty();
    note_position(peer, chunk, first_of_epoch);
  }
}

void Core::receive_record(Peer& peer, Kind kind, const Record& record, Nanoseconds now_ns) {
  const uint32_t chunk = record.chunk;
  if (!decode(record.code, decoded_.data(), decoded_.size())) {
    ++counters_.rejected;
  } else if (kind == Kind::kDeltas) {
    if (retired_) return;
    const bool is_new = replica_.gather_delta(chunk, &peer - peers_.data(), peer.member.slot,
                                              record.version, decoded_.data());
    note_delta(chunk, is_new, now_ns);
  } else if (is_current(chunk) &&
             replica_.accept_difference(chunk, record.version, record.flips.data(), decoded_.data(),
                                        peers_.size() == 1)) {
    counters_.positions_taken += !record.code.empty();
    note_position(peer, chunk, false);
  } else {
    ++counters_.repeats;
  }
}

void Core::note_delta(uint32_t chunk, bool is_new, Nanoseconds now_ns) {
  ++(is_new ? counters_.deltas_applied : counters_.repeats);
  if (is_new) publish_queue_.add_change(chunk, true, now_ns);
}

void Core::note_position(Peer& owner, uint32_t chunk, bool first_of_epoch) {
  ++counters_.chunks_exchanged;
  if (!replica_.has_in_flight(chunk)) {
    owner.deltas.erase(chunk);  // It was wrongly thought lost, if it is there.
    consider_delta(owner, chunk);
  } else if (first_of_epoch) {
    owner.deltas.insert(chunk);  // The chunk's last owner never added it.
  }
}

void Core::receive_feedback(Peer& peer, const Header& header, Bytes body, Nanoseconds now_ns) {
  peer.wish = Precision(body[0]);
  const Bytes bits = body.subspan(1);
  const auto verdict = [&](const SentLog::Entry& entry, bool arrived) {
    note_verdict(peer, entry, arrived, now_ns);
  };
  if (!(header.flags & kMulticast)) {
    peer.answered_ns = now_ns;
    peer.reached = true;
    peer.probes.note_answer();
    const bool was_done = peer.offers_done();
    peer.flow.judge(peer.sent, header, bits, now_ns, peer.path, verdict);
    if (peer.path.is_long()) peer.sent.widen(std::bit_ceil(limits_.long_credit + 1));
    if (!was_done && peer.offers_done()) peer.probes = ProbeTimer();  // It is waiting to hear so.
  } else if (identity_.multicast) {
    // What was published before now has been noted for this peer as positions to unicast.
    if (!peer.mcast_flow) {
      Flow::Limits limits = limits_;
      limits.long_credit = limits.credit;  // Its log is never widened.
      peer.mcast_flow.emplace(limits, mcast_sent_.next());
    }
    const uint32_t unconfirmed = peer.mcast_flow->unconfirmed(mcast_sent_);
    peer.mcast_flow->judge(mcast_sent_, header, bits, now_ns, peer.path, verdict);
    peer.mcast_waiting_ns = now_ns;
    if (peer.mcast_flow->unconfirmed(mcast_sent_) < unconfirmed) mcast_probes_.note_answer();
  }
}

void Core::note_verdict(Peer& peer, const SentLog::Entry& entry, bool arrived, Nanoseconds now_ns) {
  peer.offers_unconfirmed -= entry.kind == Kind::kOffer;
  counters_.lost += !arrived;
  entry.for_each_chunk([&](uint32_t chunk) {
    if (!arrived) repair(peer, entry.kind, chunk);
    if (entry.kind != Kind::kPosition) return;
    if (!--unconfirmed_[chunk - owned_.begin]) publish_queue_.unblock(chunk, now_ns);
    if (!marked_ns_) return;
    if (arrived && entry.sent_ns > *marked_ns_) {
      peer.marked.erase(chunk);
    } else if (!arrived && entry.sent_ns <= *marked_ns_) {
      peer.marked.insert(chunk);
    }
  });
}

void Core::repair(Peer& peer, Kind kind, uint32_t chunk) {
  if (kind == Kind::kOffer) {
    peer.offers.insert(chunk);
  } else if (kind == Kind::kDelta) {
    if (!replica_.has_in_flight(chunk)) return;  // Acknowledged after all.
    peer.deltas.hurry(chunk);
  } else if (publish_queue_.is_ready(chunk) &&
             !replica_.may_publish_difference(chunk, precision_)) {
    return replica_.require_whole(chunk);  // A newer position is about to replace it.
  } else {
    peer.positions.hurry(chunk);
  }
  ++counters_.resent;
}

}  // namespace ibsync
