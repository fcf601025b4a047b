// A link between two processes of one machine: a ring each way in a shared mapping.
#pragma once

#include "link.h"

namespace ibsync::collective {

class ShmLink final : public SlotLink {
 public:
  static size_t memory_bytes();

  // Takes the descriptors over. One end is side 0 and the other side 1; the doorbells are eventfds.
  ShmLink(int memory_fd, int own_doorbell_fd, int peer_doorbell_fd, int side);
  ~ShmLink() override;

  pollfd arm(Direction direction) override;
  void disarm() override;

 private:
  struct Ring;

  uint8_t* free_slot() override;
  void publish(size_t bytes) override;
  Bytes full_slot() override;
  void release() override;

  Descriptor own_doorbell_;
  Descriptor peer_doorbell_;
  Ring* rings_;
  Ring* out_;
  Ring* in_;
  uint64_t published_ = 0;
  uint64_t known_released_ = 0;  // Of `out_`; read again only when the ring seems full.
  uint64_t released_ = 0;
};

}  // namespace ibsync::collective
