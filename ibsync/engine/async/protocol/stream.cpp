#include "async/protocol/stream.h"

#include <utility>

namespace ibsync {
namespace {

constexpr double kMinWindow = 2;
constexpr double kFirstWindow = 16;
// Long enough to ride out the time slices of a core that is shared with solvers.
constexpr Nanoseconds kQueueTarget = 6 * kMillisecond;
// Feedback that waits behind data coming the other way says nothing about the way out. Excusing
// only this much of its wait bounds the queue that drifting clocks can hide.
constexpr Nanoseconds kMostExcused = 2 * kQueueTarget;
// How much of the queue's distance from its target a round makes up. A change shows two rounds
// later, so with more than this the queues of a link's two directions rock between full and empty.
constexpr double kShrinkGain = 0.5;
constexpr double kGrowthGain = 0.125;
// What a busy window gets back when delay shrinks it, as a part of the floor. It is the same for
// all, so streams that share a queue come to equal windows. Being less than kShrinkGain, it lets
// the windows on a very slow link fall all the way.
constexpr double kEvenShare = 0.375;

}  // namespace

void ArrivalLog::record(const Header& header, Nanoseconds now_ns) {
  if (header.kind == Kind::kProbe) {
    advance(header.sequence);
    if (ahead(next_, header.sequence) < int32_t(span())) probed_ = header.sequence;
    probe_stamp_ = std::bit_cast<Stamps>(header.version).own;
    due_ns_ = now_ns;
    return;
  }
  advance(header.sequence + 1);
  if (next_ - header.sequence <= span()) {
    const uint32_t place = header.sequence & (span() - 1);
    bits_[place / 8] |= 1 << place % 8;
  }
  due_ns_ = std::min(due_ns_, header.flags & kAnswerNow ? now_ns : now_ns + kFeedbackDelay);
}

void ArrivalLog::advance(uint32_t next) {
  if (ahead(next, next_) <= 0) return;
  if (next - next_ > span()) next_ = next - span();
  for (; next_ != next; ++next_) {
    const uint32_t place = next_ & (span() - 1);
    bits_[place / 8] &= ~(1 << place % 8);
  }
  if (next_ - probed_ > span()) probed_ = next_ - span();  // Keeps the two comparable.
}

Bytes ArrivalLog::write_feedback(Header& header, Nanoseconds now_ns) {
  header.version = stamps(now_ns, std::exchange(probe_stamp_, 0));
  header.sequence = next_;
  header.chunk = probed_;
  due_ns_ = kNever;
  return bits_;
}

void Path::time_probe(const Header& feedback, Nanoseconds now_ns) {
  const uint32_t echoed = std::bit_cast<Stamps>(feedback.version).echoed;
  if (echoed) measure_queue(Nanoseconds{1000} * (stamp(now_ns) - echoed), feedback, now_ns);
}

Nanoseconds Path::measure_queue(Nanoseconds round_trip_ns, const Header& feedback,
                                Nanoseconds now_ns) {
  best_round_trip_ns_ = std::min(best_round_trip_ns_, round_trip_ns);
  const Nanoseconds both_ways_ns = round_trip_ns - best_round_trip_ns_;
  // The feedback cannot have waited for less than nothing, or for more than the whole trip did.
  // Those bounds find the difference between the clocks, and follow it as it drifts.
  const uint32_t return_us = stamp(now_ns) - std::bit_cast<Stamps>(feedback.version).own;
  const auto back_ns = std::clamp<Nanoseconds>(
      Nanoseconds{1000} * ahead(return_us, best_return_us_), 0, both_ways_ns);
  best_return_us_ = return_us - back_ns / 1000;
  return both_ways_ns - std::min(back_ns, kMostExcused);
}

Flow::Flow(Limits limits, uint32_t first)
    : limits_(limits),
      judged_(first),
      window_(std::min<double>(kFirstWindow, limits.credit)),
      round_end_(first) {}

void Flow::measure(Nanoseconds round_trip_ns, Nanoseconds queue_ns) {
  round_trip_ns_ = round_trip_ns_ ? (7 * round_trip_ns_ + round_trip_ns) / 8 : round_trip_ns;
  best_in_round_ns_ = std::min(best_in_round_ns_, round_trip_ns);
  least_queue_ns_ = std::min(least_queue_ns_, queue_ns);
}

void Flow::end_round(const SentLog& log, const Path& path) {
  const Nanoseconds queue_ns = least_queue_ns_ == kNever ? 0 : least_queue_ns_;
  const bool queueing = queue_ns > kQueueTarget;
  starting_ &= !queueing && !lost_in_round_;
  clean_rounds_ = queueing || lost_in_round_ ? 0 : clean_rounds_ + filled_;

  window_ -= lost_in_round_;
  if (queueing && window_ > limits_.delay_floor) {
    const double excess = double(queue_ns - kQueueTarget) / best_in_round_ns_;
    const double share = filled_ ? kEvenShare * limits_.delay_floor : 0;
    window_ = std::max<double>(limits_.delay_floor, window_ * (1 - kShrinkGain * excess) + share);
  } else if (filled_) {
    // Growth that speeds up while nothing is lost wins back a large window in a few rounds.
    const double step = std::clamp(window_ / 8, 1.0, 4.0) * (1 + clean_rounds_);
    const double wanted = starting_ ? window_ : std::min(step, window_ / 4);
    const Nanoseconds round_ns = std::clamp<Nanoseconds>(best_in_round_ns_, 1, 2 * kQueueTarget);
    const double headroom = double(kQueueTarget - queue_ns) / round_ns;
    // A long path takes many rounds to fill, so it is not held back until a queue shows.
    const bool clear = !queueing && queue_ns < (path.best_round_trip_ns() - kMillisecond) / 8;
    window_ += std::max(1.0, clear ? wanted : std::min(wanted, window_ * kGrowthGain * headroom));
  }
  window_ = std::min<double>(std::max(window_, kMinWindow), limits_.credit);

  round_end_ = log.next();
  lost_in_round_ = 0;
  best_in_round_ns_ = least_queue_ns_ = kNever;
  filled_ = false;
}

}  // namespace ibsync
