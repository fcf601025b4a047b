#include "async/protocol/precision.h"

#include <algorithm>
#include <utility>

namespace ibsync {
namespace {

constexpr Nanoseconds kShortestInterval = 250 * kMillisecond;
constexpr Nanoseconds kFirstPatience = 20 * kSecond;
constexpr Nanoseconds kMostPatience = 640 * kSecond;
// On a short path a busy core holds data up as a slow link does. But it lets some datagrams through
// at once, which a full link never does.
constexpr Nanoseconds kStandingQueue = kMillisecond;
constexpr double kMostLoad = 16;
// Above this rate, coding a weight takes about as long as sending it whole.
constexpr double kMostBytesPerNanosecond = 0.15;
// Coding costs much the same at every precision. A core that codes so many weights may be the
// limit, and is taken for it while a short path carries under this part of what it has carried
// before.
constexpr double kManyWeightsPerNanosecond = 0.01;
constexpr double kUnderusedPart = 1.0 / 3;

// The share of the link that a precision may take when it is chosen. Down to 4 bits, rounding costs
// less than the delay that it saves.
double allowed_load(Precision precision) { return precision <= Precision::kInt8 ? 0.5 : 0.8; }

}  // namespace

bool PrecisionChooser::is_due(Nanoseconds step_ns, Nanoseconds round_trip_ns,
                              Nanoseconds now_ns) const {
  return now_ns - began_ns_ >= std::max({kShortestInterval, 4 * step_ns, 4 * round_trip_ns});
}

void PrecisionChooser::judge(const std::vector<Usage>& peers, Precision used, Nanoseconds step_ns,
                             Nanoseconds now_ns) {
  const Nanoseconds length_ns = now_ns - std::exchange(began_ns_, now_ns);
  uint64_t sent = 0, received = 0;  // One thread would code all streams, which share one link.
  Nanoseconds busy_ns = 0;
  for (const Usage& peer : peers) {
    sent += peer.bytes;
    received += peer.received_bytes;
    busy_ns = std::max(busy_ns, peer.busy_ns);
  }
  const double bytes = std::max(sent, received);
  best_rate_ = std::max(best_rate_, bytes / length_ns);
  const bool is_fast = bytes > kMostBytesPerNanosecond * busy_ns;
  const bool waits_for_coding =
      used != Precision::kFloat32 && bytes < kUnderusedPart * best_rate_ * busy_ns &&
      8 * bytes / bits_per_weight(used) > kManyWeightsPerNanosecond * busy_ns;
  // A load is a cycle's time on the link, over the time in which the link would keep up.
  double load = 0;
  bool is_behind = false, is_proven = false, is_measured = false;
  for (const Usage& peer : peers) {
    // Whole values among compressed ones, as in a flush, say nothing about this precision.
    if (used != Precision::kFloat32 && peer.whole_bytes > peer.bytes / 4) return;
    if (!peer.deltas || !step_ns) continue;
    is_measured = true;
    const double cycle_ns = double(peer.busy_ns) * peer.chunks / peer.deltas;
    const double its_load = cycle_ns / std::max(2 * step_ns, peer.round_trip_ns);
    load = std::max(load, its_load);
    const bool is_full =
        peer.is_long ? peer.is_steady && peer.met_queue : peer.least_queue_ns > kStandingQueue;
    if (its_load <= 1 || !is_full || is_fast || (waits_for_coding && !peer.is_long)) continue;
    is_behind = true;
    is_proven |= peer.is_long || was_behind_;
  }
  was_behind_ = is_behind;
  // One interval may have met a small window, or have sent mostly positions. Too fine a choice
  // shows at once, but too coarse a one does not. So the least of a run of high loads caps them.
  const double earlier_load = std::exchange(last_used_, used) == used ? least_load_ : 0;
  least_load_ = earlier_load > 1 ? std::min(load, earlier_load) : load;
  const auto fits = [&](Precision precision, double now) {
    return now * bits_per_weight(precision) / bits_per_weight(used) <= allowed_load(precision);
  };
  if (is_proven && earlier_load > 1) {
    // A stream that is far behind sends too few deltas to measure well.
    const double believed = std::min({load, 2 * least_load_, kMostLoad});
    for (wish_ = used; wish_ != kCoarsest && !fits(wish_, believed);) {
      wish_ = Precision(int(wish_) + 1);
    }
    patience_ns_ = is_trying_ ? std::min(2 * patience_ns_, kMostPatience) : kFirstPatience;
    lowered_ns_ = now_ns;
    is_trying_ = false;
  } else if (is_measured && wish_ != Precision::kFloat32 && now_ns > lowered_ns_ + patience_ns_) {
    const Precision finer = Precision(int(wish_) - 1);
    // A rank that follows a coarser wish cannot try anything, but its own must not outlast that.
    if (fits(finer, load)) wish_ = finer, is_trying_ = true;
  }
}

}  // namespace ibsync
