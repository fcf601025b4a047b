#include "rc_link.h"

#include <arpa/inet.h>

namespace ibsync::collective {
namespace {

constexpr uint32_t kReturn = 1u << 31;  // In an immediate value: the rest counts slots given back.

enum Request : uint64_t { kReceive, kData, kSlotsBack };

}  // namespace

RcLink::RcLink(std::shared_ptr<Port> port, size_t slot_bytes)
    : SlotLink(slot_bytes), connection(std::move(port), memory_bytes(slot_bytes), kDepth) {
  for (uint32_t i = 0; i < kDepth; ++i) connection.post_receive(kReceive);
}

bool RcLink::drained() {
  reap();
  return written_ == published_;
}

size_t RcLink::offset_of(Direction direction, uint64_t number) const {
  return ((direction == Direction::kSend) * kSlots + number % kSlots) * slot_bytes_;
}

uint8_t* RcLink::free_slot() {
  const auto full = [this] { return published_ - std::min(written_, regained_) == kSlots; };
  if (full()) reap();
  return full() ? nullptr : connection.memory() + offset_of(Direction::kSend, published_);
}

void RcLink::publish(size_t bytes) {
  connection.write(kData, offset_of(Direction::kSend, published_),
                   offset_of(Direction::kReceive, published_), bytes, bytes);
  ++published_;
}

Bytes RcLink::full_slot() {
  if (released_ == arrived_) reap();
  if (released_ == arrived_) return {};
  return {connection.memory() + offset_of(Direction::kReceive, released_),
          lengths_[released_ % kSlots]};
}

void RcLink::release() {
  ++released_;
  return_slots();
}

// The few that are held back cannot block the sender, which has all the others.
void RcLink::return_slots() {
  if (released_ - returned_ < kSlots / 4 || returns_under_way_ == kDepth - kSlots) return;
  connection.write(kSlotsBack, 0, 0, 0, kReturn | uint32_t(released_ - returned_));
  returned_ = released_;
  ++returns_under_way_;
}

void RcLink::reap() {
  ibv_wc room[2 * kDepth];
  for (const ibv_wc& completion : connection.poll(room)) {
    if (completion.wr_id == kData) {
      ++written_;
    } else if (completion.wr_id == kSlotsBack) {
      --returns_under_way_;
    } else {
      connection.post_receive(kReceive);
      const uint32_t immediate = ntohl(completion.imm_data);
      if (immediate & kReturn) {
        regained_ += immediate & ~kReturn;
      } else {
        lengths_[arrived_++ % kSlots] = std::min<size_t>(immediate, slot_bytes_);
      }
    }
  }
  return_slots();
}

}  // namespace ibsync::collective
