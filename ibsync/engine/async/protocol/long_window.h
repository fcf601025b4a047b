// The window of a stream on a long path, in datagrams of full size.
//
// Such a path may lose datagrams at random, its delay may vary, and TCP may share it:
// - The shortest wait in a whole round is a queue, and not jitter. While it is short, the window
//   grows and losses are taken for random. When it is long, the window is cut to drain it.
// - If cuts do not drain it, it is another sender's, who heeds only loss. The stream then competes
//   by CUBIC's rule (RFC 9438), and from time to time tries again to drain the queue.
#pragma once

#include <cstdint>

#include "channel.h"

namespace ibsync {

// What a stream has seen in one round trip.
struct Round {
  uint32_t judged = 0;
  uint32_t lost = 0;
  uint32_t samples = 0;
  Nanoseconds round_trip_sum_ns = 0;
  Nanoseconds queue_sum_ns = 0;
  Nanoseconds least_round_trip_ns = kNever;
  Nanoseconds least_queue_ns = kNever;
  double most_used = 0;      // Of the window.
  Nanoseconds paced_ns = 0;  // How long pacing alone held data back.
};

class LongWindow {
 public:
  double next(double window, const Round& round, Nanoseconds best_round_trip_ns,
              Nanoseconds now_ns);

  bool is_starting() const { return phase_ == Phase::kStarting; }
  bool is_competing() const { return phase_ >= Phase::kCatchingUp; }
  // Whether the window is about the stream's share of the link.
  bool is_steady() const {
    return phase_ == Phase::kCompeting || (phase_ == Phase::kAlone && !vain_cuts_);
  }

 private:
  enum class Phase { kStarting, kAlone, kCatchingUp, kCompeting };

  double compete(double window, bool filled, bool congested, Nanoseconds now_ns);

  Phase phase_ = Phase::kStarting;
  bool just_cut_ = false;  // The round after a cut still shows the window before it.
  uint32_t clear_rounds_ = 0;
  Nanoseconds queue_at_cut_ns_ = 0;  // Until it has drained.
  uint32_t vain_cuts_ = 0;

  Nanoseconds competing_since_ns_ = 0;
  double peak_ = 0;  // The window when it last met a full queue.
  Nanoseconds peak_ns_ = 0;
};

}  // namespace ibsync
