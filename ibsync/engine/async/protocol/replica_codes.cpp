// The replica's side of compression: rounded deltas, and positions as differences.
#include <algorithm>
#include <utility>

#include "async/buffer/kernels.h"
#include "async/protocol/replica.h"

namespace ibsync {

bool Replica::may_round(uint32_t chunk, Precision precision) const {
  return precision != Precision::kFloat32 && state(chunk).pending_since >= seen_flushed_ &&
         !(buffer_->stripe_of(chunk).pending_load & Buffer::bit(chunk));
}

void Replica::round_pending(uint32_t chunk, float* rounded, Precision precision) {
  if (held_since_.empty()) {
    held_since_.assign(range_.size(), kNone);
    rounded_lately_ = rounded_earlier_ = resting_ = ChunkSet(range_);
  }
  if (resting_.contains(chunk)) {
    resting_.erase(chunk);
    precision = Precision::kInt8;
  } else {
    rounded_lately_.insert(chunk);
  }
  if (!round_off(buffer_->pending(chunk), rounded, buffer_->chunk_floats(), precision)) {
    recall(chunk);
    return drop_pending(chunk);
  }
  buffer_->stripe_of(chunk).held_back |= Buffer::bit(chunk);
  seen_pending_[index(chunk) / kStripeChunks] &= ~Buffer::bit(chunk);
  uint64_t& since = held_since_[index(chunk)];
  if (since == kNone) ++held_back_[since = state(chunk).pending_since];
}

void Replica::find_resting(size_t most, std::vector<uint32_t>& found) {
  while (most && !rounded_earlier_.empty()) {
    const uint32_t chunk = rounded_earlier_.take();
    const bool is_changing = has_pending(chunk) || rounded_lately_.contains(chunk);
    if (is_changing || held_since_[index(chunk)] == kNone) continue;
    resting_.insert(chunk);
    ++unsettled_[state(chunk).pending_since = seen_tickets_];
    seen_pending_[index(chunk) / kStripeChunks] |= Buffer::bit(chunk);
    found.push_back(chunk);
    --most;
  }
  rounded_earlier_.absorb(rounded_lately_);
}

void Replica::recall(uint32_t chunk) {
  if (held_back_.empty() || held_since_[index(chunk)] == kNone) return;
  if (has_pending(chunk)) settle(state(chunk).pending_since);
  ++unsettled_[state(chunk).pending_since = held_since_[index(chunk)]];
  count_off(held_back_, held_since_[index(chunk)]);
  seen_pending_[index(chunk) / kStripeChunks] |= Buffer::bit(chunk);
}

void Replica::recall_flushed(std::vector<uint32_t>& found) {
  seen_flushed_ = buffer_->control().flushed;
  if (held_back_.empty() || held_back_.begin()->first >= seen_flushed_) return;
  for (uint32_t chunk = range_.begin; chunk < range_.end; ++chunk) {
    if (held_since_[index(chunk)] >= seen_flushed_) continue;
    recall(chunk);
    found.push_back(chunk);
  }
}

bool Replica::accept_difference(uint32_t chunk, uint64_t version, const uint8_t* flips,
                                const float* values, bool leaves_out_delta) {
  if (version != state(chunk).version + 1) return false;
  const bool acknowledged = has_in_flight(chunk) && flips[slot_ / 8] >> slot_ % 8 & 1;
  state(chunk).version = version;
  flip_acks(chunk, flips);
  const uint32_t floats = buffer_->chunk_floats();
  StripeLock lock(buffer_->stripe_of(chunk));
  if (acknowledged && leaves_out_delta) {  // The same two additions as the owner's.
    accumulate(buffer_->in_flight(chunk), values, floats);
    values = buffer_->in_flight(chunk);
  }
  accumulate(buffer_->position(chunk), values, floats);
  if (acknowledged) drop_in_flight(chunk);
  return true;
}

bool Replica::gather_delta(uint32_t chunk, size_t peer, uint16_t slot, uint64_t held_version,
                           const float* values) {
  uint64_t& applied_at = applied_at_[(chunk - owned_.begin) * peers_ + peer];
  if (held_version < applied_at || held_version > state(chunk).version) return false;
  applied_at = state(chunk).version + 1;
  StripeLock lock(buffer_->stripe_of(chunk));
  gather(chunk, values);
  gathered_flips(chunk)[slot / 8] ^= 1 << slot % 8;
  return true;
}

void Replica::gather(uint32_t chunk, const float* values) {
  if (differences_.empty()) {
    differences_.resize(owned_.size());
    gathered_flips_.resize(size_t{owned_.size()} * ack_bytes_);
  }
  const auto add = gathered_.contains(chunk) ? accumulate : overwrite;
  add(buffer_->in_flight(chunk), values, buffer_->chunk_floats());
  buffer_->stripe_of(chunk).in_flight |= Buffer::bit(chunk);
  gathered_.insert(chunk);
}

void Replica::apply_gathered(uint32_t chunk) {
  if (!gathered_.contains(chunk)) return;
  gathered_.erase(chunk);
  ++state(chunk).version;
  by_receipt_[chunk - owned_.begin] = false;
  flip_acks(chunk, gathered_flips(chunk));
  std::fill_n(gathered_flips(chunk), ack_bytes_, 0);
  Stripe& stripe = buffer_->stripe_of(chunk);
  StripeLock lock(stripe);
  accumulate(buffer_->position(chunk), buffer_->in_flight(chunk), buffer_->chunk_floats());
  stripe.in_flight &= ~Buffer::bit(chunk);
}

void Replica::flip_acks(uint32_t chunk, const uint8_t* flips) {
  for (uint32_t i = 0; i < ack_bytes_; ++i) acks_[index(chunk) * ack_bytes_ + i] ^= flips[i];
}

bool Replica::may_publish_difference(uint32_t chunk, Precision precision) const {
  return !needs_whole_.contains(chunk) &&
         (has_pending(chunk) ? may_round(chunk, precision) : gathered_.contains(chunk));
}

void Replica::publish_difference(uint32_t chunk, Precision precision, size_t most_bytes) {
  const uint32_t floats = buffer_->chunk_floats();
  rounded_.assign(floats, 0.0f);
  {
    StripeLock lock(buffer_->stripe_of(chunk));
    // A load may have come since it was last looked for.
    if (has_pending(chunk) && may_round(chunk, precision)) {
      round_pending(chunk, rounded_.data(), precision);
      settle(state(chunk).pending_since);
    }
    gather(chunk, rounded_.data());
  }
  if (has_pending(chunk)) return publish_whole(chunk);
  code_.clear();
  const float* news = peers_ == 1 ? rounded_.data() : buffer_->in_flight(chunk);
  if (encode(news, floats, most_bytes, code_)) {
    Difference& difference = differences_[chunk - owned_.begin];
    difference.version = state(chunk).version + 1;
    difference.flips.assign(gathered_flips(chunk), gathered_flips(chunk) + ack_bytes_);
    difference.code = code_;
  }
  apply_gathered(chunk);
}

const Replica::Difference* Replica::difference(uint32_t chunk) const {
  if (differences_.empty()) return nullptr;
  const Difference& last = differences_[chunk - owned_.begin];
  return last.version == state(chunk).version ? &last : nullptr;
}

}  // namespace ibsync
