#include "shm_link.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "doorbell.h"

namespace ibsync::collective {
namespace {

constexpr size_t kSlots = 16;
constexpr size_t kSlotBytes = 32 << 10;

}  // namespace

// A new mapping is all zeros, which is an empty ring.
struct ShmLink::Ring {
  struct Slot {
    alignas(64) std::atomic<uint64_t> number;  // Counts from 1; written last.
    uint64_t bytes;
    alignas(64) uint8_t data[kSlotBytes];
  };

  alignas(128) std::atomic<uint64_t> released;
  alignas(128) std::atomic<uint32_t> reader_sleeping;
  alignas(128) std::atomic<uint32_t> writer_sleeping;
  alignas(128) Slot slots[kSlots];
};

size_t ShmLink::memory_bytes() { return 2 * sizeof(Ring); }

ShmLink::ShmLink(int memory_fd, int own_doorbell_fd, int peer_doorbell_fd, int side)
    : SlotLink(kSlotBytes), own_doorbell_(own_doorbell_fd), peer_doorbell_(peer_doorbell_fd) {
  const Descriptor memory(memory_fd);
  void* mapping = mmap(nullptr, memory_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (mapping == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  madvise(mapping, memory_bytes(), MADV_DONTFORK);
  rings_ = static_cast<Ring*>(mapping);
  out_ = &rings_[side != 0];
  in_ = &rings_[side == 0];
}

ShmLink::~ShmLink() { munmap(rings_, memory_bytes()); }

uint8_t* ShmLink::free_slot() {
  if (published_ - known_released_ == kSlots) known_released_ = out_->released.load();
  return published_ - known_released_ < kSlots ? out_->slots[published_ % kSlots].data : nullptr;
}

void ShmLink::publish(size_t bytes) {
  Ring::Slot& slot = out_->slots[published_ % kSlots];
  slot.bytes = bytes;
  slot.number.store(++published_);
  wake(out_->reader_sleeping, peer_doorbell_);
}

Bytes ShmLink::full_slot() {
  const Ring::Slot& slot = in_->slots[released_ % kSlots];
  if (slot.number.load() != released_ + 1) return {};
  return {slot.data, std::min<size_t>(slot.bytes, kSlotBytes)};
}

void ShmLink::release() {
  in_->released.store(++released_);
  wake(in_->writer_sleeping, peer_doorbell_);
}

pollfd ShmLink::arm(Direction direction) {
  (direction == Direction::kSend ? out_->writer_sleeping : in_->reader_sleeping).store(1);
  return {own_doorbell_, POLLIN, 0};
}

void ShmLink::disarm() {
  out_->writer_sleeping.store(0);
  in_->reader_sleeping.store(0);
  eventfd_t rings;
  eventfd_read(own_doorbell_, &rings);
}

}  // namespace ibsync::collective
