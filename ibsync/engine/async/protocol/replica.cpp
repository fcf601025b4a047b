#include "async/protocol/replica.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "async/buffer/kernels.h"
#include "async/buffer/lanes.h"

namespace ibsync {

Replica::Replica(std::shared_ptr<Buffer> buffer, uint32_t rail, uint16_t slot, uint32_t slots,
                 bool seeded, bool bf16)
    : buffer_(std::move(buffer)),
      rail_(rail),
      slot_(slot),
      ack_bytes_(slots / 8),
      range_(buffer_->rail_chunks(rail)),
      states_(range_.size(), State{.version = seeded}),
      acks_(size_t{range_.size()} * ack_bytes_),
      unknown_chunks_(seeded ? 0 : range_.size()),
      rounded_in_flight_(range_),
      seen_pending_((range_.size() + kStripeChunks - 1) / kStripeChunks) {
  if (slots % 32 || slot >= slots) throw std::invalid_argument("impossible slot");
  if (bf16 && range_.size()) {
    residuals_.reset(static_cast<float*>(std::calloc(range_.size(), chunk_bytes())));
    if (!residuals_) throw std::bad_alloc();
  }
}

Bytes Replica::position(uint32_t chunk) const {
  const Bytes whole = as_bytes(buffer_->position(chunk));
  return is_sparse_at(whole.data()) ? whole.first(kBlankBytes) : whole;
}

bool Replica::is_sparse_at(const void* values) const {
  return buffer_->sparse() && is_blank(values, buffer_->chunk_floats());
}

void Replica::find_changes(std::vector<uint32_t>& found) {
  const uint64_t changes = buffer_->control().changes;
  if (changes == seen_changes_) return;
  seen_changes_ = changes;
  // Read before the flags: every merge up to this ticket has set all of its own by now.
  const uint64_t tickets = buffer_->control().tickets;
  const size_t found_before = found.size();
  for (size_t stripe = 0; stripe < seen_pending_.size(); ++stripe) {
    const uint32_t first = range_.begin + stripe * kStripeChunks;
    const Stripe& flags = buffer_->stripe_of(first);
    uint64_t fresh = flags.pending & ~flags.held_back & ~seen_pending_[stripe];
    seen_pending_[stripe] |= fresh;
    for (; fresh; fresh &= fresh - 1) {
      found.push_back(first + std::countr_zero(fresh));
      state(found.back()).pending_since = seen_tickets_;
    }
  }
  if (found.size() > found_before) unsettled_[seen_tickets_] += found.size() - found_before;
  seen_tickets_ = tickets;
  recall_flushed(found);
}

void Replica::report_settled() {
  const uint64_t settled = unsettled_.empty() ? seen_tickets_ : unsettled_.begin()->first;
  const uint64_t held_since = held_back_.empty() ? kNone : held_back_.begin()->first;
  buffer_->settle(rail_, settled, std::min(settled, held_since));
}

Bytes Replica::outgoing_delta(uint32_t chunk, Precision precision) {
  if (!has_in_flight(chunk)) {
    Stripe& stripe = buffer_->stripe_of(chunk);
    StripeLock lock(stripe);
    if (may_round(chunk, precision)) {
      round_pending(chunk, buffer_->in_flight(chunk), precision);
      rounded_in_flight_.insert(chunk);
    } else {
      stripe.in_flight_load |= stripe.pending_load & Buffer::bit(chunk);
      recall(chunk);
      drop_pending(chunk);
      stripe.side ^= Buffer::bit(chunk);
      rounded_in_flight_.erase(chunk);
    }
    stripe.in_flight |= Buffer::bit(chunk);
    if (residuals_ && !has_load_in_flight(chunk)) {
      const uint32_t floats = buffer_->chunk_floats();
      round_to_bf16(buffer_->in_flight(chunk), &residuals_[index(chunk) * floats], floats);
    }
    state(chunk).in_flight_since = std::exchange(state(chunk).pending_since, kNone);
  }
  return as_bytes(buffer_->in_flight(chunk));
}

bool Replica::accept_position(uint32_t chunk, uint64_t version, const uint8_t* acks,
                              const void* values) {
  if (version <= state(chunk).version) return false;
  const bool acknowledged = acknowledges(chunk, acks);
  advance(chunk, version, acks);
  StripeLock lock(buffer_->stripe_of(chunk));
  if (!(is_sparse_at(values) && is_sparse_at(buffer_->position(chunk)))) {
    const auto write = exceeds_caches(buffer_->floats()) ? overwrite_uncached : overwrite;
    write(buffer_->position(chunk), values, buffer_->chunk_floats());
  }
  if (acknowledged) drop_in_flight(chunk);
  return true;
}

bool Replica::accept_receipt(uint32_t chunk, uint64_t version, const uint8_t* acks) {
  if (version != state(chunk).version + 1 || !acknowledges(chunk, acks)) return false;
  advance(chunk, version, acks);
  apply_in_flight(chunk);
  return true;
}

bool Replica::acknowledges(uint32_t chunk, const uint8_t* acks) const {
  return has_in_flight(chunk) && (this->acks(chunk)[slot_ / 8] ^ acks[slot_ / 8]) >> slot_ % 8 & 1;
}

void Replica::advance(uint32_t chunk, uint64_t version, const uint8_t* acks) {
  std::memcpy(&acks_[index(chunk) * ack_bytes_], acks, ack_bytes_);
  unknown_chunks_ -= state(chunk).version == 0;
  state(chunk).version = version;
}

void Replica::own(Range owned, uint32_t epoch, size_t peers) {
  owned_ = owned;
  peers_ = peers;
  applied_at_.assign(owned.size() * peers, 0);
  by_receipt_.assign(owned.size(), false);
  needs_whole_ = gathered_ = ChunkSet(owned);
  differences_ = {};
  gathered_flips_ = {};
  for (uint32_t chunk = owned.begin; chunk < owned.end; ++chunk) {
    needs_whole_.insert(chunk);
    state(chunk).version = first_version(epoch);
    if (has_in_flight(chunk)) apply_in_flight(chunk);
  }
}

void Replica::disown() {
  if (gathered_.empty()) return;
  for (uint32_t chunk = owned_.begin; chunk < owned_.end; ++chunk) apply_gathered(chunk);
}

bool Replica::apply_delta(uint32_t chunk, size_t peer, uint16_t slot, uint64_t held_version,
                          Bytes values, bool is_load) {
  uint64_t& applied_at = applied_at_[(chunk - owned_.begin) * peers_ + peer];
  if (held_version < applied_at || held_version > state(chunk).version) return false;
  apply_gathered(chunk);
  needs_whole_.insert(chunk);
  by_receipt_[chunk - owned_.begin] = peers_ == 1 && held_version == state(chunk).version;
  applied_at = ++state(chunk).version;
  acks_[index(chunk) * ack_bytes_ + slot / 8] ^= 1 << slot % 8;
  StripeLock lock(buffer_->stripe_of(chunk));
  const auto add = is_load ? assign : values.size() == chunk_bytes() ? accumulate : accumulate_bf16;
  add(buffer_->position(chunk), values.data(), buffer_->chunk_floats());
  return true;
}

void Replica::publish_whole(uint32_t chunk) {
  apply_gathered(chunk);
  needs_whole_.erase(chunk);
  if (!has_pending(chunk)) return;
  recall(chunk);
  ++state(chunk).version;
  by_receipt_[chunk - owned_.begin] = false;
  settle(state(chunk).pending_since);
  Stripe& stripe = buffer_->stripe_of(chunk);
  StripeLock lock(stripe);
  const auto add = stripe.pending_load & Buffer::bit(chunk) ? assign : accumulate;
  add(buffer_->position(chunk), buffer_->pending(chunk), buffer_->chunk_floats());
  drop_pending(chunk);
}

void Replica::apply_in_flight(uint32_t chunk) {
  StripeLock lock(buffer_->stripe_of(chunk));
  const auto add = has_load_in_flight(chunk) ? assign : accumulate;
  add(buffer_->position(chunk), buffer_->in_flight(chunk), buffer_->chunk_floats());
  drop_in_flight(chunk);
}

void Replica::drop_pending(uint32_t chunk) {
  Stripe& stripe = buffer_->stripe_of(chunk);
  for (std::atomic<uint64_t>* flags : {&stripe.pending, &stripe.pending_load, &stripe.held_back}) {
    flags->store(*flags & ~Buffer::bit(chunk), std::memory_order_release);  // It is locked.
  }
  seen_pending_[index(chunk) / kStripeChunks] &= ~Buffer::bit(chunk);
}

void Replica::drop_in_flight(uint32_t chunk) {
  Stripe& stripe = buffer_->stripe_of(chunk);
  stripe.in_flight &= ~Buffer::bit(chunk);
  stripe.in_flight_load &= ~Buffer::bit(chunk);
  if (!(stripe.pending & Buffer::bit(chunk))) stripe.side &= ~Buffer::bit(chunk);
  settle(state(chunk).in_flight_since);
}

void Replica::count_off(Counts& counts, uint64_t& since) {
  const auto entry = counts.find(std::exchange(since, kNone));
  if (--entry->second == 0) counts.erase(entry);
}

}  // namespace ibsync
