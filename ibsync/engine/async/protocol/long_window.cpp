#include "async/protocol/long_window.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ibsync {
namespace {

constexpr Nanoseconds kLeastTarget = 6 * kMillisecond;
constexpr Nanoseconds kMostJitter = 15 * kMillisecond;
constexpr uint32_t kVainCutsToCompete = 2;
constexpr double kMostRandomLoss = 0.03;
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
  // A queue that grows spreads the waits too, but not for long. And a round in which all datagrams
  // happen to be late has little spread, just when the target must allow for jitter.
  const Nanoseconds spread_ns = std::min(mean_queue_ns - queue_ns, kMostJitter);
  jitter_ns_ = std::clamp(spread_ns, jitter_ns_ - jitter_ns_ / 16, jitter_ns_ + 2 * kMillisecond);
  const Nanoseconds slack_ns = std::max(kLeastTarget, best_round_trip_ns / 8);
  const Nanoseconds target_ns = slack_ns + 2 * jitter_ns_;
  const bool queueing = standing_queue_ns(round) > target_ns;
  const bool is_deep = mean_queue_ns > target_ns;
  loss_ += ((is_deep ? 0 : double(round.lost) / round.judged) - loss_) / 8;
  const bool lost_in_queue = round.lost && mean_queue_ns > slack_ns / 2;
  const bool overflowing = round.lost > 3 + round.judged / 8;
  // A cycle that is shorter than a round trip never fills the window, but should not be drawn out.
  // Yet a window far over what is used would pace bursts at far over the link's rate.
  const bool filled = round.most_used + 1 >= window * (is_starting() ? 0.5 : 0.8) ||
                      (round.paced_ns > best_round_trip_ns / 10 && mean_queue_ns < slack_ns / 2);

  if (is_competing()) {
    if (now_ns < competing_since_ns_ + kCompeteFor) {
      return compete(window, filled,
                     overflowing || (is_shallow_ ? lost_in_queue : round.lost && is_deep), now_ns);
    }
    phase_ = Phase::kAlone;
    share_ = window;
    is_shallow_ = false;
  }
  if (lost_in_queue && !is_deep && loss_ > kMostRandomLoss) {
    is_shallow_ = true;
    competing_since_ns_ = now_ns;
    share_ = vain_cuts_ = queue_at_cut_ns_ = 0;
    return compete(window, filled, true, now_ns);
  }
  if (queueing || overflowing) {
    if (is_deep) loss_ = 0;
    const bool in_vain = queueing && queue_at_cut_ns_ && queue_ns > queue_at_cut_ns_ * 3 / 4;
    vain_cuts_ = in_vain ? vain_cuts_ + 1 : 0;
    if (!queue_at_cut_ns_) before_cuts_ = std::min(window, round.most_used);
    queue_at_cut_ns_ = queueing ? queue_ns : 0;
    clear_rounds_ = 0;
    if (vain_cuts_ == kVainCutsToCompete) {
      phase_ = share_ ? Phase::kCompeting : Phase::kCatchingUp;
      competing_since_ns_ = now_ns;
      vain_cuts_ = queue_at_cut_ns_ = 0;
      return std::max({window, std::exchange(share_, 0), kBackOff * before_cuts_});
    }
    phase_ = Phase::kAlone;
    just_cut_ = true;
    const double rate = round.arrived / std::max(round.length_ns, best_round_trip_ns / 2);
    const double wanted = rate * (best_round_trip_ns + target_ns - slack_ns / 2);
    // Without a queue the link was idle for a part of the round, and the rate says too little.
    const double least = std::min(window, round.most_used) * (is_deep ? 0.25 : kBackOff);
    is_cut_hard_ = wanted < before_cuts_ / 2;
    return std::clamp(wanted, least, window);
  }
  if (!queue_at_cut_ns_ || queue_ns < queue_at_cut_ns_ - slack_ns / 4) {
    share_ = vain_cuts_ = queue_at_cut_ns_ = 0;
  }
  if (!filled || mean_queue_ns > target_ns + best_round_trip_ns / 2) return window;
  if (phase_ == Phase::kStarting) return window * (is_deep ? 1.25 : 2);
  const bool clear = queue_ns < target_ns / 3 && !is_deep;
  clear_rounds_ = clear ? std::min(clear_rounds_ + 1, round.lost ? 4u : 16u) : 0;
  // A fixed growth and a proportional cut draw the streams in one queue towards equal shares.
  return window - round.lost + 1 + window * clear_rounds_ / 64;
}

Nanoseconds LongWindow::standing_queue_ns(const Round& round) {
  // A few bursts may all have met jitter, so it takes more rounds of those to show a queue.
  const Nanoseconds earlier_ns = std::min(earlier_queues_ns_[0], earlier_queues_ns_[1]);
  earlier_queues_ns_[0] = std::exchange(earlier_queues_ns_[1], round.least_queue_ns);
  const bool may_be_jitter = round.was_idle && round.least_queue_ns < 4 * kMostJitter;
  return std::min(round.least_queue_ns, may_be_jitter ? earlier_ns : kNever);
}

double LongWindow::compete(double window, bool filled, bool congested, Nanoseconds now_ns) {
  if (congested) {
    phase_ = Phase::kCompeting;
    peak_ns_ = now_ns;
    peak_ = window < peak_ ? window * (1 + kBackOff) / 2 : window;  // Fast convergence.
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
