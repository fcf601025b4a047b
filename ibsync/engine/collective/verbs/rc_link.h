// A link over a reliable connection. The sender writes slots into the receiver's ring, with their
// length as the immediate value; the receiver gives slots back with empty writes.
//
// Only the rings are registered. That costs the sender a copy, and in return any buffer can be
// sent at once, and locked memory does not grow with it.
#pragma once

#include "collective/link.h"
#include "port.h"

namespace ibsync::collective {

class RcLink final : public SlotLink {
 public:
  static size_t memory_bytes(size_t slot_bytes) { return 2 * kSlots * slot_bytes; }

  RcLink(std::shared_ptr<Port> port, size_t slot_bytes);  // Both ends take the same size.
  std::string address() const { return Port::encode(own_); }
  void connect(const std::string& address);

  pollfd arm(Direction) override { return {resources_.arm(), POLLIN, 0}; }
  void disarm() override { resources_.disarm(); }
  bool drained() override;

 private:
  static constexpr uint32_t kSlots = 16;
  // Each way, every slot can be on its way and so can the return of every slot.
  static constexpr uint32_t kDepth = 2 * kSlots;

  uint8_t* free_slot() override;
  void publish(size_t bytes) override;
  Bytes full_slot() override;
  void release() override;

  uint8_t* outgoing(uint64_t number) const;
  void write(uint8_t* data, size_t bytes, uint64_t remote, uint32_t immediate);
  void post_receive();
  void return_slots();
  void reap();

  Resources resources_;  // The incoming ring, then the outgoing one.
  Owned<ibv_qp, ibv_destroy_qp> queue_pair_;
  uint32_t inline_bytes_ = 0;
  Port::Address own_{};
  Port::Address peer_{};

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
