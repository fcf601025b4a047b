#include "async/protocol/long_window.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ibsync {
namespace {

constexpr Nanoseconds kLeastTarget = 6 * kMillisecond;
constexpr Nanoseconds kMostJitter = 15 * kMillisecond;
constexpr uint32_t kVainCutsToCompete = 2;
constexpr Nanoseconds kCompeteFor = 20 * kSecond;
// CUBIC's constants.
constexpr double kBackOff = 0.7;
constexpr double kCubic = 0.4;
constexpr double kRenoGrowth = 0.53;

}  // namespace

double LongWindow::next(double window, const Round& round, Nanoseconds best_round_trip_ns,
                        Nanoseconds now_ns) {
  if (std::exchange(just_cut_, false)) return window;
  if (!round.samples) return window - round.lost;
  const Nanoseconds queue_ns = round.least_queue_ns;
  const Nanoseconds mean_queue_ns = round.queue_sum_ns / round.samples;
  const double round_trip_ns = std::max<double>(1, round.round_trip_sum_ns / round.samples);
  const Nanoseconds target_ns = std::max(kLeastTarget, best_round_trip_ns / 8) +
                                std::min(mean_queue_ns - queue_ns, kMostJitter);
  const bool queueing = queue_ns > target_ns;
  const bool overflowing = round.lost > 3 + round.judged / 8;
  // A cycle that is shorter than a round trip never fills the window, but should not be drawn out.
  const bool filled = round.most_used >= window / 2 ||
                      (round.paced_ns > round_trip_ns / 10 && mean_queue_ns < target_ns / 2);

  if (is_competing()) {
    if (now_ns < competing_since_ns_ + kCompeteFor) {
      return compete(window, filled, overflowing || (round.lost && queueing), now_ns);
    }
    phase_ = Phase::kAlone;
  }
  if (queueing || overflowing) {
    const bool in_vain = queueing && queue_at_cut_ns_ && queue_ns > queue_at_cut_ns_ * 3 / 4;
    vain_cuts_ = in_vain ? vain_cuts_ + 1 : 0;
    queue_at_cut_ns_ = queueing ? queue_ns : 0;
    clear_rounds_ = 0;
    if (vain_cuts_ == kVainCutsToCompete) {
      phase_ = Phase::kCatchingUp;
      competing_since_ns_ = now_ns;
      vain_cuts_ = queue_at_cut_ns_ = 0;
      return std::max(window, kBackOff * peak_);
    }
    phase_ = Phase::kAlone;
    just_cut_ = true;
    const double arriving = 1 - double(round.lost) / round.judged;
    const double kept = 1 - std::max<Nanoseconds>(0, queue_ns - target_ns / 2) / round_trip_ns;
    return std::min(window, round.most_used) * std::max(0.25, arriving * kept);
  }
  vain_cuts_ = queue_at_cut_ns_ = 0;
  if (!filled) return window;
  if (phase_ == Phase::kStarting) return 2 * window;
  const bool clear = queue_ns < target_ns / 4;
  clear_rounds_ = clear ? clear_rounds_ + 1 : 0;
  // A fixed growth and a proportional cut draw the streams in one queue towards equal shares.
  const double most_growth = round.lost ? 1.0 / 16 : 1.0 / 4;
  return window - round.lost + 1 + window * std::min(clear_rounds_ / 32.0, most_growth);
}

double LongWindow::compete(double window, bool filled, bool congested, Nanoseconds now_ns) {
  if (congested || (phase_ == Phase::kCatchingUp && peak_)) {
    phase_ = Phase::kCompeting;
    peak_ns_ = now_ns;
  }
  if (congested) {
    peak_ = window;
    just_cut_ = true;
    return kBackOff * window;
  }
  if (!filled) return window;
  if (phase_ == Phase::kCatchingUp) return 1.25 * window + 1;
  const double past_s =
      double(now_ns - peak_ns_) / kSecond - std::cbrt(peak_ * (1 - kBackOff) / kCubic);
  return std::max(window + kRenoGrowth,
                  std::min(peak_ + kCubic * past_s * past_s * past_s, 1.5 * window));
}

}  // namespace ibsync
