// Chooses the precision of a rank's changes from how long a cycle keeps its links busy.
//
// A chunk has one delta in flight, so a cycle takes a round trip at best, and solvers bring news
// only once in a step. A link *keeps up* while it sends a cycle within a round trip or two steps.
#pragma once

#include <vector>

#include "async/protocol/code.h"

namespace ibsync {

// What the stream to one peer did in an interval.
struct Usage {
  Nanoseconds busy_ns = 0;  // How long something waited for its window.
  uint64_t deltas = 0;
  uint64_t bytes = 0;
  uint64_t whole_bytes = 0;             // Of those, the ones that were not compressed.
  uint64_t received_bytes = 0;          // From that peer, by multicast too.
  Nanoseconds least_queue_ns = kNever;  // The shortest wait of any datagram on its way.
  bool is_steady = true;  // On a long path, the window has matched the link all along.
  bool met_queue = false;
  // These are filled in at the interval's end.
  uint32_t chunks = 0;  // How many of the peer's chunks have been changing.
  Nanoseconds round_trip_ns = 0;
  bool is_long = false;
};

class PrecisionChooser {
 public:
  // What this rank's own links call for.
  Precision wish() const { return wish_; }

  bool is_due(Nanoseconds step_ns, Nanoseconds round_trip_ns, Nanoseconds now_ns) const;
  // Ends an interval in which `used` was the precision: the coarsest that any rank wished for.
  void judge(const std::vector<Usage>& peers, Precision used, Nanoseconds step_ns,
             Nanoseconds now_ns);

 private:
  Precision wish_ = Precision::kFloat32;
  Nanoseconds began_ns_ = 0;
  double best_rate_ = 0;     // The most bytes a nanosecond that any interval has carried.
  bool was_behind_ = false;  // In the last interval.
  Precision last_used_ = Precision::kFloat32;
  double least_load_ = 0;  // Since the links fell behind at that precision.
  // A link that is not full does not show its rate. So a finer precision is simply tried, and each
  // failure doubles the wait for the next try.
  Nanoseconds lowered_ns_ = 0;
  Nanoseconds patience_ns_ = 0;
  bool is_trying_ = false;
};

}  // namespace ibsync
