// Decides when an owner publishes a chunk that has changed.
//
// Publishing after every delta would send N positions in each cycle of N ranks. So a chunk is
// ready when every peer has added to it, or when changes have stopped coming for a while, or when
// it has waited too long. One that goes as a difference is *blocked* until all have the last one.
#pragma once

#include <algorithm>
#include <vector>

#include "channel.h"
#include "async/buffer/chunk_set.h"

namespace ibsync {

class PublishQueue {
 public:
  PublishQueue() = default;
  PublishQueue(Range owned, uint32_t peers)
      : owned_(owned),
        peers_(peers),
        deltas_(owned.size()),
        ready_(owned),
        older_(owned),
        newer_(owned),
        blocked_(owned) {}

  bool has_ready() const { return !ready_.empty(); }
  bool is_ready(uint32_t chunk) const { return ready_.contains(chunk); }
  bool contains(uint32_t chunk) const {
    return is_ready(chunk) || older_.contains(chunk) || newer_.contains(chunk) ||
           blocked_.contains(chunk);
  }
  bool empty() const { return ready_.empty() && !holding() && blocked_.empty(); }

  void add_ready(uint32_t chunk) {
    older_.erase(chunk);
    newer_.erase(chunk);
    ready_.insert(chunk);
  }

  void add_change(uint32_t chunk, bool from_peer, Nanoseconds now_ns) {
    if (!holding()) aged_ns_ = now_ns;
    changed_ns_ = now_ns;
    blocked_.erase(chunk);
    if ((deltas_[chunk - owned_.begin] += from_peer) >= peers_) {
      add_ready(chunk);
    } else if (!ready_.contains(chunk) && !older_.contains(chunk)) {
      newer_.insert(chunk);
    }
  }

  // Makes ready what has waited enough, and returns when to call again.
  Nanoseconds release(Nanoseconds now_ns, Nanoseconds quiet_ns, Nanoseconds longest_ns) {
    if (now_ns >= changed_ns_ + quiet_ns) {
      ready_.absorb(older_);
      ready_.absorb(newer_);
    } else if (now_ns >= aged_ns_ + longest_ns / 2) {
      ready_.absorb(older_);
      older_.absorb(newer_);
      aged_ns_ = now_ns;
    }
    return holding() ? std::min(changed_ns_ + quiet_ns, aged_ns_ + longest_ns / 2) : kNever;
  }

  // Each chunk that is taken is then published or blocked.
  uint32_t take() { return ready_.take(); }
  void note_published(uint32_t chunk) { deltas_[chunk - owned_.begin] = 0; }
  void block(uint32_t chunk) { blocked_.insert(chunk); }
  // The peers that have just got the last position are about to send deltas, so it waits anew.
  void unblock(uint32_t chunk, Nanoseconds now_ns) {
    if (blocked_.contains(chunk)) add_change(chunk, false, now_ns);
  }

 private:
  bool holding() const { return !older_.empty() || !newer_.empty(); }

  Range owned_;
  uint32_t peers_ = 0;
  std::vector<uint32_t> deltas_;  // For each chunk, how many came since it was last published.
  ChunkSet ready_;
  ChunkSet older_;  // Held chunks, in two generations in place of a time for each.
  ChunkSet newer_;
  ChunkSet blocked_;
  Nanoseconds changed_ns_ = 0;
  Nanoseconds aged_ns_ = 0;
};

}  // namespace ibsync
