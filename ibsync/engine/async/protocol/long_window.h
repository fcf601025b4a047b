// The window of a stream on a long path: the datagrams of full size that it may send in a round
// trip, not counting the time that feedback waits on its way back.
//
// Such a path may lose datagrams at random, its delay may vary, and TCP may share it:
// - The shortest wait in a whole round is a queue, and not jitter. While it is short, the window
//   grows and losses are taken for random. When it is long, the window is cut to what arrives.
// - If cuts do not drain it, it is another sender's, who heeds only loss. The stream then competes
//   by CUBIC's rule (RFC 9438), and from time to time tries again to drain the queue.
// - So it does if the queue is too shallow to steer by, which shows as many losses while it fills.
#pragma once

#include <cstdint>

#include "channel.h"

namespace ibsync {

// What a stream has seen in one round trip.
struct Round {
  uint32_t judged = 0;
  uint32_t lost = 0;
  uint32_t samples = 0;
  Nanoseconds queue_sum_ns = 0;
  Nanoseconds least_round_trip_ns = kNever;
  Nanoseconds least_queue_ns = kNever;
  bool was_idle = false;      // At some time the stream had nothing to send.
  double arrived = 0;         // In datagrams of full size.
  Nanoseconds length_ns = 0;  // By the receiver's clock.
  double most_used = 0;       // Of the window.
  Nanoseconds paced_ns = 0;   // How long pacing alone held data back.
};

class LongWindow {
 public:
  double next(double window, const Round& round, Nanoseconds best_round_trip_ns,
              Nanoseconds now_ns);

  bool is_starting() const { return phase_ == Phase::kStarting; }
  bool is_competing() const { return phase_ >= Phase::kCatchingUp; }
  // Whether the window is about the stream's share of the link.
  bool is_steady() const {
    const bool is_yielding = share_ || vain_cuts_ || (queue_at_cut_ns_ && is_cut_hard_);
    return phase_ == Phase::kCompeting || (phase_ == Phase::kAlone && !is_yielding);
  }
  // A cut has yet to show whether the queue is this stream's own.
  bool is_draining() const { return queue_at_cut_ns_; }
  bool meets_queue() const { return is_competing() || !clear_rounds_; }

 private:
  enum class Phase { kStarting, kAlone, kCatchingUp, kCompeting };

  Nanoseconds standing_queue_ns(const Round& round);
  double compete(double window, bool filled, bool congested, Nanoseconds now_ns);

  Phase phase_ = Phase::kStarting;
  bool just_cut_ = false;  // The round after a cut still shows the window before it.
  uint32_t clear_rounds_ = 0;
  Nanoseconds jitter_ns_ = 8 * kMillisecond;  // How far the mean wait lies above the least.
  Nanoseconds queue_at_cut_ns_ = 0;           // Until it has drained.
  bool is_cut_hard_ = false;
  uint32_t vain_cuts_ = 0;
  double before_cuts_ = 0;  // What was in use. If they were in vain, it is taken back.
  Nanoseconds earlier_queues_ns_[2] = {};
  double loss_ = 0;  // Smoothed.
  bool is_shallow_ = false;

  Nanoseconds competing_since_ns_ = 0;
  double share_ = 0;  // While cuts are tried again, the window to go back to.
  double peak_ = 0;   // The window when it last met a full queue.
  Nanoseconds peak_ns_ = 0;
};

}  // namespace ibsync
