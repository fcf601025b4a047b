// A link over a reliable connection. The sender writes slots into the receiver's ring, with their
// length as the immediate value; the receiver gives slots back with empty writes.
//
// Only the rings are registered. That costs the sender a copy, and in return any buffer can be
// sent at once, and locked memory does not grow with it.
#pragma once

#include "collective/link.h"
#include "connection.h"

namespace ibsync::collective {

class RcLink final : public SlotLink {
 public:
  static size_t memory_bytes(size_t slot_bytes) { return 2 * kSlots * slot_bytes; }

  RcLink(std::shared_ptr<Port> port, size_t slot_bytes);  // Both ends take the same size.

  pollfd arm(Direction) override { return {connection.arm(), POLLIN, 0}; }
  void disarm() override { connection.disarm(); }
  bool drained() override;

  Connection connection;  // Its memory is the incoming ring, then the outgoing one.

 private:
  static constexpr uint32_t kSlots = 16;
  // Each way, every slot can be on its way and so can the return of every slot.
  static constexpr uint32_t kDepth = 2 * kSlots;

  uint8_t* free_slot() override;
  void publish(size_t bytes) override;
  Bytes full_slot() override;
  void release() override;

  size_t offset_of(Direction direction, uint64_t number) const;
  void return_slots();
  void reap();

  // Counts of slots, from the start.
  uint64_t published_ = 0;
  uint64_t written_ = 0;  // Their writes have completed.
  uint64_t regained_ = 0;
  uint64_t arrived_ = 0;
  uint64_t released_ = 0;
  uint64_t returned_ = 0;
  uint32_t returns_under_way_ = 0;
  uint32_t lengths_[kSlots] = {};
};

}  // namespace ibsync::collective
