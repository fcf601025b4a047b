#include "stream.h"

namespace ibsync {
namespace {

constexpr double kMinWindow = 2;
constexpr double kFirstWindow = 16;
// Long enough to ride out the time slices of a core that is shared with solvers.
constexpr Nanoseconds kQueueTarget = 8 * kMillisecond;
// What a busy window gets back when delay shrinks it, as a part of the floor. It is the same for
// all, so streams that share a queue come to equal windows. Being less than a floor, it lets the
// windows on a very slow link fall all the way.
constexpr double kEvenShare = 0.75;

}  // namespace

void ArrivalLog::record(const Header& header, Nanoseconds now_ns) {
  if (header.kind == Kind::kProbe) {
    advance(header.sequence);
    if (ahead(next_, header.sequence) < int32_t(span())) probed_ = header.sequence;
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

Bytes ArrivalLog::write_feedback(Header& header) {
  header.sequence = next_;
  header.chunk = probed_;
  due_ns_ = kNever;
  return bits_;
}

Flow::Flow(Limits limits, uint32_t first)
    : limits_(limits),
      judged_(first),
      window_(std::min<double>(kFirstWindow, limits.credit)),
      round_end_(first) {}

void Flow::measure(Nanoseconds round_trip_ns) {
  round_trip_ns_ = round_trip_ns_ ? (7 * round_trip_ns_ + round_trip_ns) / 8 : round_trip_ns;
  best_in_round_ns_ = std::min(best_in_round_ns_, round_trip_ns);
  best_round_trip_ns_ = std::min(best_round_trip_ns_, round_trip_ns);
}

void Flow::end_round(const SentLog& log) {
  const bool measured = best_in_round_ns_ != kNever;
  const Nanoseconds queue_ns = measured ? best_in_round_ns_ - best_round_trip_ns_ : 0;
  const bool queueing = queue_ns > kQueueTarget;
  starting_ &= !queueing && !lost_in_round_;
  clean_rounds_ = queueing || lost_in_round_ ? 0 : clean_rounds_ + filled_;

  window_ -= lost_in_round_;
  if (queueing && window_ > limits_.delay_floor) {
    const double fit = double(best_round_trip_ns_ + kQueueTarget) / best_in_round_ns_;
    const double share = filled_ ? kEvenShare * limits_.delay_floor : 0;
    window_ = std::max({double(limits_.delay_floor), window_ / 2, window_ * fit + share});
  } else if (filled_) {
    // Growth that speeds up while nothing is lost wins back a large window in a few rounds.
    const double step = std::clamp(window_ / 8, 1.0, 4.0) * (1 + clean_rounds_);
    window_ += starting_ ? window_ : std::min(step, std::max(1.0, window_ / 4));
  }
  window_ = std::min<double>(std::max(window_, kMinWindow), limits_.credit);

  round_end_ = log.next();
  lost_in_round_ = 0;
  best_in_round_ns_ = kNever;
  filled_ = false;
}

}  // namespace ibsync
