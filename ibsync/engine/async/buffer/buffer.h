// The flat parameter buffer: memory that a rank's solvers and engines share.
//
// A chunk's value, as solvers see it, is the sum of three parts:
//   position   its last position, unmodified; only the engine writes it
//   in flight  the delta that is on its way to the owner, if any, or in the owner the rounded
//              deltas that it has yet to publish; only the engine writes it
//   pending    what solvers have handed over since, and what compression has held back, if anything
// Keeping them apart is what lets a position arrive without wiping out local work, and lets the
// engine send from this memory with no lock and no copy.
//
// In place of a delta, either of the last two may be a *load*: values that replace those below
// them, with NaN where they do not. It travels and is acknowledged as a delta is.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "async/buffer/chunk_set.h"
#include "channel.h"

namespace ibsync {

constexpr uint32_t kStripeChunks = 64;
// With chunks of a multiple of this, a stripe holds a whole number of the merge rule's blocks.
constexpr uint32_t kChunkAlignFloats = 16;
constexpr uint32_t kMaxRails = 8;

// The lock and the flags of 64 chunks; each mask has one bit for each chunk.
struct alignas(64) Stripe {
  pthread_mutex_t mutex;
  std::atomic<uint64_t> pending;  // Written under the lock; the engine also peeks without it.
  // The pending part is only what compression has held back. Whoever adds to it clears this.
  std::atomic<uint64_t> held_back;
  uint64_t in_flight;
  // Which of the two delta arrays holds the pending part. The second is used only beside the
  // first, so it takes no memory while each delta is acknowledged before the next merge.
  uint64_t side;
  std::atomic<uint64_t> pending_load;  // The engine peeks at this too.
  uint64_t in_flight_load;
};

// Survives the death of its holder. Solvers set a flag only after writing what it stands for, so
// a dead one leaves at worst a part of its last delta.
class StripeLock {
 public:
  explicit StripeLock(Stripe& stripe);
  ~StripeLock() { pthread_mutex_unlock(&mutex_); }
  StripeLock(const StripeLock&) = delete;

 private:
  pthread_mutex_t& mutex_;
};

class Buffer {
 public:
  // Every merge draws a ticket when it ends. A ticket is settled once all that its merge handed
  // over has reached the owners, except for what compression has held back.
  struct Control {
    uint64_t floats;
    uint32_t chunk_floats;
    uint32_t rails;
    std::atomic<uint64_t> tickets;
    std::atomic<uint64_t> changes;  // Grows whenever there is something new for the engines.
    std::atomic<uint64_t> settled[kMaxRails];
    std::atomic<uint64_t> delivered[kMaxRails];  // Settled, with nothing held back.
    std::atomic<uint64_t> flushed;
    std::atomic<Nanoseconds> step_ns;        // How long a solver computes between merges.
    std::atomic<Nanoseconds> round_trip_ns;  // To the farthest peer, without queues.
    std::atomic<uint32_t> solvers;           // In the whole job.
    std::atomic<uint32_t> roster;            // Grows whenever `solvers` is set.
    std::atomic<uint32_t> wakeups;           // A futex.
    std::atomic<uint32_t> sleepers;
    std::atomic<bool> alone;  // The job has no other rank, so nothing is waited for.
  };

  // Other processes can map only a `shared` one. Any other gets huge pages on more systems.
  // A `sparse` one has long runs of zeros, which take no memory and travel as blanks (wire.h).
  Buffer(uint64_t floats, uint32_t chunk_floats, uint32_t rails, bool shared = false,
         bool sparse = false);
  // Maps another process's buffer, given copies of its fds(), which it takes over.
  explicit Buffer(std::vector<int> fds);
  ~Buffer();
  Buffer(const Buffer&) = delete;

  // The memory's descriptor, or -1 if it is not shared, and then each rail's doorbell.
  const std::vector<int>& fds() const { return fds_; }
  int doorbell(uint32_t rail) const { return fds_[1 + rail]; }

  Control& control() const { return *control_; }
  uint64_t floats() const { return floats_; }
  uint32_t chunk_floats() const { return chunk_floats_; }
  bool sparse() const { return sparse_; }
  uint32_t chunks() const { return (floats_ + chunk_floats_ - 1) / chunk_floats_; }
  uint32_t stripes() const { return (chunks() + kStripeChunks - 1) / kStripeChunks; }
  Range rail_chunks(uint32_t rail) const;

  Stripe& stripe_of(uint32_t chunk) const { return stripes_[chunk / kStripeChunks]; }
  static uint64_t bit(uint32_t chunk) { return uint64_t{1} << chunk % kStripeChunks; }
  float* position(uint32_t chunk) const { return part(0, chunk); }
  float* pending(uint32_t chunk) const { return part(side(chunk) ? 2 : 1, chunk); }
  float* in_flight(uint32_t chunk) const { return part(side(chunk) ? 1 : 2, chunk); }

  // Returns the value of `count` floats from `offset` in a chunk whose stripe is locked. It is put
  // together in `scratch` unless the position is all there is.
  const float* value(uint32_t chunk, uint32_t offset, uint32_t count, float* scratch) const;
  void read(float* weights) const { read(weights, 0, floats_); }
  void read(float* values, uint64_t start, uint64_t count) const;
  void load(const float* weights);  // Sets every position, before any engine runs.
  // Copies a load of these values into their positions, as engines that have no peer never do.
  // They must have none now, and no delta for these values may be waiting.
  void publish_alone(uint64_t start, uint64_t count);
  // Hands over a load, and returns its ticket. The caller's earlier tickets should be settled:
  // where a delta is still pending, the load takes in the whole chunk as this rank sees it.
  uint64_t assign(const float* values, uint64_t start, uint64_t count);
  // Makes the pending part a load of the chunk's whole value, to which deltas can be added. The
  // stripe is locked.
  void fold_into_load(uint32_t chunk);

  void announce_change();
  // From now on `ticket` counts as settled only once nothing of it is held back. Returns it.
  uint64_t flush(uint64_t ticket);
  void settle(uint32_t rail, uint64_t ticket, uint64_t delivered);
  uint64_t settled() const;
  bool wait_settled(uint64_t ticket, Nanoseconds timeout_ns);
  void wake_sleepers();

 private:
  bool side(uint32_t chunk) const { return stripe_of(chunk).side & bit(chunk); }
  float* part(size_t index, uint32_t chunk) const {
    return parts_ + index * part_floats_ + size_t{chunk} * chunk_floats_;
  }
  void map(bool create);
  void release();

  std::vector<int> fds_;
  uint64_t floats_ = 0;
  uint32_t chunk_floats_ = 0;
  bool sparse_ = false;
  size_t part_floats_ = 0;
  size_t bytes_ = 0;
  int mapped_by_ = 0;  // The process. A forked child has no mapping.
  Control* control_ = nullptr;
  Stripe* stripes_ = nullptr;
  float* parts_ = nullptr;
};

}  // namespace ibsync
