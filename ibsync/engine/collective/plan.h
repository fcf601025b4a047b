// One rank's part in a collective, in chunks, whatever their size. collectives/ir/plan.py makes it.
//
// The steps of all ranks come from one list, in which each transfer is a single entry. Each link
// carries its transfers in the order of that list, and a step waits only for earlier entries. So
// the earliest unfinished entry can always run, and no amount of buffering is needed to go on.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace ibsync::collective {

enum Buffer { kInput, kOutput, kScratch };
using Slot = std::pair<uint32_t, uint32_t>;  // A buffer, and a chunk's index in it.

// target = source, or target = source + addend. With no source the peer sends it; with no target
// it goes to the peer.
struct Step {
  int peer;
  std::optional<Slot> source;
  std::optional<Slot> target;
  std::optional<Slot> addend;
  std::vector<uint32_t> after;  // Earlier steps that use the same slots.
};

// Steps that run in order: all those on one side of a link, or a single local one.
struct Queue {
  enum Kind { kSend, kReceive, kLocal } kind;
  int peer;
  std::vector<uint32_t> steps;
};

struct Plan {
  // Every call tells `next` what it is and hears the same from `previous`, even if no data goes
  // that way, so some rank sees a mismatch whatever plans the ranks follow. Alone, they are -1.
  Plan(std::vector<Step> all_steps, int next, int previous);

  std::vector<Step> steps;
  std::vector<Queue> queues;
  uint32_t chunks[3] = {};  // How much of each buffer the steps reach.
  bool reduces = false;
};

}  // namespace ibsync::collective
