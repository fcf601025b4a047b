// How the core puts chunks into datagrams.
#include <cstring>

#include "async/buffer/kernels.h"
#include "async/protocol/core.h"

namespace ibsync {

void Core::emit_offer(Burst& burst, uint32_t chunk) {
  ++burst.peer->offers_unconfirmed;
  emit_chunk(burst, Kind::kOffer, chunk, replica_.position(chunk));
}

void Core::emit_delta(Burst& burst, uint32_t chunk) {
  ++burst.peer->usage.deltas;
  burst.peer->changing.insert(chunk);
  Bytes body = replica_.outgoing_delta(chunk, precision_);
  const size_t count = body.size() / sizeof(float);
  if (replica_.has_load_in_flight(chunk)) return emit_chunk(burst, Kind::kLoad, chunk, body);
  if (replica_.has_rounded_in_flight(chunk)) {
    code_.clear();
    if (encode(reinterpret_cast<const float*>(body.data()), count, most_code_bytes(), code_)) {
      return emit_record(burst, Kind::kDeltas, {chunk, replica_.version(chunk), {}, code_});
    }
  } else if (identity_.wire == Wire::kBf16) {
    std::vector<uint8_t>& halves = new_body();
    halves.resize(body.size() / 2);
    pack_bf16(reinterpret_cast<uint16_t*>(halves.data()), body.data(), count);
    body = halves;
  }
  emit_chunk(burst, Kind::kDelta, chunk, body);
}

void Core::emit_position(Burst& burst, uint32_t chunk) {
  if (burst.peer) ++unconfirmed_[chunk - owned_.begin];
  if (const Replica::Difference* last = replica_.difference(chunk)) {
    emit_record(burst, Kind::kDifferences, {chunk, last->version, last->flips, last->code});
  } else if (replica_.receipt_suffices(chunk)) {
    // It waits for the burst's end, as UDP sends only datagrams of one size in a batch.
    receipts_.push_back(chunk);
    --burst.room;
  } else {
    emit_chunk(burst, Kind::kPosition, chunk, replica_.position(chunk));
  }
}

void Core::end_burst(Burst& burst) {
  close_bundle(burst);
  for (uint32_t chunk : receipts_) emit_chunk(burst, Kind::kPosition, chunk, {});
  receipts_.clear();
}

void Core::emit_record(Burst& burst, Kind kind, const Record& record) {
  ++counters_.chunks_sent;
  if (!bundle_.empty() && bundle_.add(record)) return;
  close_bundle(burst);
  bundle_.add(record);
  burst.bundled = kind;
  --burst.room;
}

void Core::close_bundle(Burst& burst) {
  if (bundle_.empty()) return;
  Header header{};
  header.kind = burst.bundled;
  header.chunk = bundle_.first_chunk();
  header.version = bundle_.first_version();
  std::vector<uint8_t>& body = new_body();
  body.assign(bundle_.bytes().begin(), bundle_.bytes().end());
  emit_numbered(burst, header, bundle_.chunks(), nullptr, body);
  bundle_.clear();
}

void Core::emit_chunk(Burst& burst, Kind kind, uint32_t chunk, Bytes body) {
  Header header{};
  header.kind = kind;
  header.chunk = chunk;
  header.version = replica_.version(chunk);
  ++counters_.chunks_sent;
  --burst.room;
  if (burst.peer) burst.peer->usage.whole_bytes += body.size();
  emit_numbered(burst, header, 1, replica_.acks(chunk), body);
}

void Core::emit_numbered(Burst& burst, Header header, uint64_t chunks, const uint8_t* acks,
                         Bytes body) {
  Peer* peer = burst.peer;
  const Kind kind = header.kind == Kind::kLoad || header.kind == Kind::kDeltas ? Kind::kDelta
                    : header.kind == Kind::kDifferences                        ? Kind::kPosition
                                                                               : header.kind;
  SentLog& log = peer ? peer->sent : mcast_sent_;
  const uint32_t bytes = head_bytes(identity_.slots) + body.size();
  burst.bytes += bytes;
  header.sequence = log.append({burst.now_ns, chunks, header.chunk, kind}, bytes);
  const bool answer_now = header.sequence % std::max(1u, burst.window / 4) == 0;
  header.flags = (peer ? 0 : kMulticast) | (answer_now ? kAnswerNow : 0);
  (peer ? peer->probes : mcast_probes_).note_sent(burst.now_ns);
  if (peer) peer->usage.bytes += body.size();
  emit(peer, header, acks, body);
}

std::vector<uint8_t>& Core::new_body() {
  if (bodies_used_ == bodies_.size()) bodies_.emplace_back();
  bodies_[bodies_used_].clear();
  return bodies_[bodies_used_++];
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
