// A link over several others, its lanes, each of which is on another adapter.
//
// Each direction goes on to the next lane after a stripe. Both ends count the same slots, so the
// receiver always knows where the next one is. Every call starts on the sender's home lane, and a
// small call never leaves it. Seal this link and not its lanes: one count then numbers all records.
#pragma once

#include <vector>

#include "link.h"

namespace ibsync::collective {

class StripedLink final : public SlotLink {
 public:
  // Both ends have the lanes in one order. `peer_home` is the other end's `home`.
  StripedLink(std::vector<std::shared_ptr<SlotLink>> lanes, size_t home, size_t peer_home);

  void begin_call() override;
  pollfd arm(Direction direction) override;
  void disarm() override;
  bool drained() override;

 private:
  struct Turn {
    size_t home;
    size_t lane = home;
    size_t bytes = 0;  // Of this stripe.
  };

  static size_t least_slot_bytes(const std::vector<std::shared_ptr<SlotLink>>& lanes);

  uint8_t* free_slot() override { return lanes_[sending_.lane]->free_slot(); }
  void publish(size_t bytes) override;
  Bytes full_slot() override;
  void release() override;
  void pass(Turn& turn, size_t bytes) const;

  const std::vector<std::shared_ptr<SlotLink>> lanes_;
  Turn sending_, receiving_;
  size_t full_bytes_ = 0;  // Of the slot that is being read.
  std::vector<Link*> armed_;
};

}  // namespace ibsync::collective
