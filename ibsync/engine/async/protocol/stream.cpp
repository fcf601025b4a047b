#include "async/protocol/stream.h"

#include <utility>

namespace ibsync {
namespace {

constexpr uint32_t kLeastTold = 64;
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

constexpr double kPacingGain = 1.25;
// A paced stream that has been idle, or has been woken late, may send this part of a round at once.
constexpr int kPacingSlices = 8;
constexpr Nanoseconds kPacingTick = kMillisecond / 2;
// The best time of the way back is raised by 1 µs this often, to keep up with the clocks' drift.
constexpr Nanoseconds kAgeingInterval = 16 * kMillisecond;

}  // namespace

void ArrivalLog::record(const Header& header, Nanoseconds now_ns, Nanoseconds feedback_delay_ns) {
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
  due_ns_ = std::min(due_ns_, header.flags & kAnswerNow ? now_ns : now_ns + feedback_delay_ns);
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

void ArrivalLog::write_feedback(Header& header, std::vector<uint8_t>& body, Nanoseconds now_ns) {
  header.version = stamps(now_ns, std::exchange(probe_stamp_, 0));
  header.sequence = next_;
  header.chunk = probed_;
  due_ns_ = kNever;
  // What is left out counts as lost, if the sender has missed all the feedback that had it.
  const uint32_t told = std::min(span(), next_ - reported_.front() + kLeastTold);
  for (uint32_t back = 0; back < told + 7; back += 8) {
    body.push_back(bits_[((next_ - 1 - back) & (span() - 1)) / 8]);
  }
  std::shift_left(reported_.begin(), reported_.end(), 1);
  reported_.back() = next_;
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
  if (is_long()) best_return_us_ += now_ns / kAgeingInterval - aged_ns_ / kAgeingInterval;
  aged_ns_ = now_ns;
  const auto back_ns = std::clamp<Nanoseconds>(
      Nanoseconds{1000} * ahead(return_us, best_return_us_), 0, both_ways_ns);
  best_return_us_ = return_us - back_ns / 1000;
  return both_ways_ns - (is_long() ? back_ns : std::min(back_ns, kMostExcused));
}

Flow::Flow(Limits limits, uint32_t first)
    : limits_(limits),
      judged_(first),
      window_(std::min<double>(kFirstWindow, limits.credit)),
      round_end_(first) {}

double Flow::used(const SentLog& log) const {
  if (!is_long_) return unconfirmed(log);
  // If a queue on the way back held this stream up, the two directions would rock each other.
  const double own_share = round_trip_ns_ ? double(own_trip_ns_) / round_trip_ns_ : 1;
  return own_share * log.bytes_since(judged_) / limits_.datagram_bytes;
}

uint32_t Flow::window_room(const SentLog& log) const {
  const double most = is_long_ ? limits_.long_credit : limits_.credit;
  return std::max(0.0, std::min(window() - used(log), most - unconfirmed(log)));
}

double Flow::datagram_interval_ns() const {
  return own_trip_ns_ / window_ / (long_window_.is_starting() ? 2 : kPacingGain);
}

uint32_t Flow::room(const SentLog& log, Nanoseconds now_ns) const {
  if (!is_long_ || !own_trip_ns_) return window_room(log);
  if (now_ns < paced_until_ns_) return 0;
  const Nanoseconds idle_ns = std::min(now_ns - paced_until_ns_, own_trip_ns_ / kPacingSlices);
  return std::min<double>(window_room(log), 1 + idle_ns / datagram_interval_ns());
}

Nanoseconds Flow::room_due_ns(const SentLog& log) const {
  return is_long_ && window_room(log) ? paced_until_ns_ + kPacingTick : kNever;
}

void Flow::note_sent(const SentLog& log, uint32_t bytes, bool is_busy, Nanoseconds now_ns) {
  round_.most_used = std::max(round_.most_used, used(log));
  if (!is_long_) return;
  paced_until_ns_ = std::max(paced_until_ns_, now_ns - own_trip_ns_ / kPacingSlices) +
                    Nanoseconds(datagram_interval_ns() * bytes / limits_.datagram_bytes);
  round_.was_idle |= !is_busy;
  round_.paced_ns += now_ns - std::min(now_ns, paced_since_ns_);
  paced_since_ns_ = is_busy && window_room(log) ? now_ns : kNever;
}

void Flow::measure(Nanoseconds round_trip_ns, Nanoseconds queue_ns, const Path& path) {
  least_wait_ns_ = std::min(least_wait_ns_, round_trip_ns - path.best_round_trip_ns());
  const Nanoseconds own_ns = path.best_round_trip_ns() + queue_ns;
  own_trip_ns_ = own_trip_ns_ ? (7 * own_trip_ns_ + own_ns) / 8 : own_ns;
  round_trip_ns_ = round_trip_ns_ ? (7 * round_trip_ns_ + round_trip_ns) / 8 : round_trip_ns;
  ++round_.samples;
  round_.queue_sum_ns += queue_ns;
  round_.least_round_trip_ns = std::min(round_.least_round_trip_ns, round_trip_ns);
  round_.least_queue_ns = std::min(round_.least_queue_ns, queue_ns);
}

void Flow::end_round(const SentLog& log, const Path& path, const Header& feedback,
                     Nanoseconds now_ns) {
  const uint32_t ended_us = std::bit_cast<Stamps>(feedback.version).own;
  round_.length_ns = Nanoseconds{1000} * (ended_us - std::exchange(round_began_us_, ended_us));
  if (is_long_) {
    window_ = long_window_.next(window_, round_, path.best_round_trip_ns(), now_ns);
  } else {
    steer_on_short_path(path);
  }
  const double most = is_long_ ? limits_.long_credit : limits_.credit;
  window_ = std::min(std::max(window_, kMinWindow), most);
  round_end_ = log.next();
  round_ = {.most_used = is_long_ ? used(log) : 0};
}

void Flow::steer_on_short_path(const Path& path) {
  const bool filled = round_.most_used * 2 >= window();
  const Nanoseconds queue_ns = round_.least_queue_ns == kNever ? 0 : round_.least_queue_ns;
  const bool queueing = queue_ns > kQueueTarget;
  starting_ &= !queueing && !round_.lost;
  clean_rounds_ = queueing || round_.lost ? 0 : clean_rounds_ + filled;

  window_ -= round_.lost;
  if (queueing && window_ > limits_.delay_floor) {
    const double excess = double(queue_ns - kQueueTarget) / round_.least_round_trip_ns;
    const double share = filled ? kEvenShare * limits_.delay_floor : 0;
    window_ = std::max<double>(limits_.delay_floor, window_ * (1 - kShrinkGain * excess) + share);
  } else if (filled) {
    // Growth that speeds up while nothing is lost wins back a large window in a few rounds.
    const double step = std::clamp(window_ / 8, 1.0, 4.0) * (1 + clean_rounds_);
    const double wanted = starting_ ? window_ : std::min(step, window_ / 4);
    const Nanoseconds round_ns =
        std::clamp<Nanoseconds>(round_.least_round_trip_ns, 1, 2 * kQueueTarget);
    const double headroom = double(kQueueTarget - queue_ns) / round_ns;
    // A long path takes many rounds to fill, so it is not held back until a queue shows.
    const bool clear = !queueing && queue_ns < (path.best_round_trip_ns() - kMillisecond) / 8;
    window_ += std::max(1.0, clear ? wanted : std::min(wanted, window_ * kGrowthGain * headroom));
  }
}

}  // namespace ibsync
