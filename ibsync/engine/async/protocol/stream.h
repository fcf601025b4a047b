// Loss detection and flow control for a numbered stream of datagrams.
//
// A stream retransmits nothing. It only tells its sender, for each datagram and each receiver,
// "arrived" or "lost", and how many more may be on their way. "Lost" may be wrong; "arrived" never.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "channel.h"
#include "async/protocol/long_window.h"
#include "async/protocol/wire.h"

namespace ibsync {

// Feedback waits at least this long for more datagrams, unless the sender asks for it at once.
constexpr Nanoseconds kFeedbackDelay = kMillisecond;

inline uint32_t stamp(Nanoseconds now_ns) { return now_ns / 1000; }
inline uint64_t stamps(Nanoseconds now_ns, uint32_t echoed = 0) {
  return std::bit_cast<uint64_t>(Stamps{stamp(now_ns), echoed});
}

// The sender's memory of a stream's last datagrams. `span` is a power of two.
class SentLog {
 public:
  struct Entry {
    Nanoseconds sent_ns;
    uint64_t chunks;  // A bit for each chunk in it, from the first on.
    uint32_t first_chunk;
    Kind kind;                  // That of a datagram about one of them.
    uint32_t bytes_before = 0;  // In the stream. It wraps around.

    template <class Visit>
    void for_each_chunk(Visit visit) const {
      for (uint64_t left = chunks; left; left &= left - 1) {
        visit(first_chunk + std::countr_zero(left));
      }
    }
  };

  explicit SentLog(uint32_t span = 1, uint32_t first = 0) : entries_(span), next_(first) {}
  uint32_t next() const { return next_; }
  uint32_t span() const { return entries_.size(); }
  const Entry& at(uint32_t sequence) const { return entries_[sequence & (span() - 1)]; }
  uint32_t bytes_since(uint32_t sequence) const {
    return sequence == next_ ? 0 : bytes_ - at(sequence).bytes_before;
  }
  uint32_t append(Entry entry, uint32_t bytes) {
    entry.bytes_before = std::exchange(bytes_, bytes_ + bytes);
    entries_[next_ & (span() - 1)] = entry;
    return next_++;
  }
  // Copies of the ring leave each entry where its number points.
  void widen(uint32_t span) {
    for (size_t from = 0; entries_.size() < span; ++from) entries_.push_back(entries_[from]);
  }

 private:
  std::vector<Entry> entries_;
  uint32_t next_;
  uint32_t bytes_ = 0;
};

// The receiver's memory of the same: a ring of bits, of which feedback carries the newest bytes.
class ArrivalLog {
 public:
  ArrivalLog(uint32_t span, uint32_t first) : bits_(span / 8), next_(first), probed_(first) {
    reported_.fill(first);
  }

  void record(const Header& header, Nanoseconds now_ns, Nanoseconds feedback_delay_ns);
  Nanoseconds feedback_due_ns() const { return due_ns_; }
  // Appends the bits to `body`.
  void write_feedback(Header& header, std::vector<uint8_t>& body, Nanoseconds now_ns);

 private:
  uint32_t span() const { return bits_.size() * 8; }
  void advance(uint32_t next);

  std::vector<uint8_t> bits_;
  uint32_t next_;
  uint32_t probed_;
  uint32_t probe_stamp_ = 0;
  std::array<uint32_t, 8> reported_;  // `next_` at each of the last feedbacks, the oldest first.
  Nanoseconds due_ns_ = kNever;
};

// How long the way to a peer and back takes without queues. Its streams share this: one that began
// behind a queue would take that queue for distance, and crowd the others out.
class Path {
 public:
  // Probes go before any data, and while there is none, so they find the way clearest.
  void time_probe(const Header& feedback, Nanoseconds now_ns);
  // How long a datagram waited on its way out, given the feedback that confirmed it.
  Nanoseconds measure_queue(Nanoseconds round_trip_ns, const Header& feedback, Nanoseconds now_ns);
  Nanoseconds best_round_trip_ns() const { return best_round_trip_ns_; }
  bool is_known() const { return best_round_trip_ns_ != kNever; }
  bool is_long() const { return is_known() && best_round_trip_ns_ >= kLong; }
  // On a slow link, feedback for each datagram would take a tenth of the way back.
  Nanoseconds feedback_delay_ns() const {
    return is_long() ? std::clamp(best_round_trip_ns_ / 16, kFeedbackDelay, kLong) : kFeedbackDelay;
  }

 private:
  static constexpr Nanoseconds kLong = 8 * kMillisecond;

  Nanoseconds best_round_trip_ns_ = kNever;
  Nanoseconds aged_ns_ = 0;
  uint32_t best_return_us_ = 0;  // With the unknown difference between the two clocks.
};

// How far one receiver has confirmed a stream, and the window that the path to it allows.
//
// The receiver's buffers bound the window. Below that bound, queueing delay shrinks it, which
// finds a slow link before its queue overflows. Each loss takes just one datagram from it, so a
// shallow queue is found too, but random loss does not cripple it as halving would.
//
// On a long path the datagrams are on the wire and not in those buffers. There a `LongWindow` sets
// the window, which counts bytes, and the datagrams are paced over the round trip.
class Flow {
 public:
  struct Limits {
    uint32_t credit;       // The most that the receiver has room for.
    uint32_t delay_floor;  // Delay alone, which may be a busy core's, shrinks it no further.
    uint32_t long_credit;  // The most on a long path.
    uint32_t datagram_bytes;
  };

  Flow(Limits limits, uint32_t first);

  uint32_t unconfirmed(const SentLog& log) const { return log.next() - judged_; }
  uint32_t window() const { return window_; }
  uint32_t room(const SentLog& log, Nanoseconds now_ns) const;
  // When pacing next gives room, unless it is the window that gives none.
  Nanoseconds room_due_ns(const SentLog& log) const;
  Nanoseconds round_trip_ns() const { return round_trip_ns_; }
  // The shortest wait of any datagram on its way and back, since the last call.
  Nanoseconds take_least_wait_ns() { return std::exchange(least_wait_ns_, kNever); }
  const LongWindow& long_window() const { return long_window_; }
  // Follows each burst. `is_busy` tells whether more is waiting.
  void note_sent(const SentLog& log, uint32_t bytes, bool is_busy, Nanoseconds now_ns);

  // Calls verdict(entry, arrived) for each datagram that the feedback settles.
  template <class Verdict>
  void judge(const SentLog& log, const Header& feedback, Bytes bits, Nanoseconds now_ns, Path& path,
             Verdict verdict) {
    if (ahead(feedback.sequence, log.next()) > 0) return;
    path.time_probe(feedback, now_ns);
    is_long_ = path.is_long();
    const SentLog::Entry* newest = nullptr;
    uint32_t arrived_bytes = 0;
    for (; ahead(feedback.sequence, judged_) > 0; ++judged_) {
      const uint32_t back = ((feedback.sequence - 1) / 8 * 8 - judged_ / 8 * 8) / 8;
      const bool arrived = back < bits.size() && bits[back] >> judged_ % 8 & 1;
      const bool overdue = ahead(feedback.chunk, judged_) > 0 ||
                           ahead(feedback.sequence, judged_) > kReorderTolerance;
      if (!arrived && !overdue) break;
      if (arrived) newest = &log.at(judged_);
      ++round_.judged;
      round_.lost += !arrived;
      arrived_bytes += arrived * (log.bytes_since(judged_) - log.bytes_since(judged_ + 1));
      verdict(log.at(judged_), arrived);
    }
    round_.arrived += double(arrived_bytes) / limits_.datagram_bytes;
    if (newest) {
      const Nanoseconds round_trip_ns = now_ns - newest->sent_ns;
      const Nanoseconds queue_ns = path.measure_queue(round_trip_ns, feedback, now_ns);
      measure(round_trip_ns, queue_ns, path);
    }
    if (ahead(judged_, round_end_) > 0) end_round(log, path, feedback, now_ns);
  }

  // Gives up on everything unconfirmed, calling lost(entry) for each.
  template <class Lost>
  void abandon(const SentLog& log, Lost lost) {
    for (; judged_ != log.next(); ++judged_) lost(log.at(judged_));
  }

 private:
  static constexpr int32_t kReorderTolerance = 4;

  void measure(Nanoseconds round_trip_ns, Nanoseconds queue_ns, const Path& path);
  void end_round(const SentLog& log, const Path& path, const Header& feedback, Nanoseconds now_ns);
  void steer_on_short_path(const Path& path);
  double used(const SentLog& log) const;
  uint32_t window_room(const SentLog& log) const;
  double datagram_interval_ns() const;

  Limits limits_;
  uint32_t judged_;
  double window_;
  Nanoseconds round_trip_ns_ = 0;  // Smoothed.
  Nanoseconds least_wait_ns_ = kNever;

  // The window changes once in each round trip.
  uint32_t round_end_;
  Round round_;
  uint32_t clean_rounds_ = 0;
  bool starting_ = true;

  bool is_long_ = false;
  LongWindow long_window_;
  Nanoseconds own_trip_ns_ = 0;  // Smoothed, and without the feedback's wait.
  uint32_t round_began_us_ = 0;  // By the receiver's clock.
  Nanoseconds paced_until_ns_ = 0;
  Nanoseconds paced_since_ns_ = kNever;  // If pacing is holding data back.
};

// When to ask for feedback that has not come. Probes are small and no data is sent again on a
// timeout, so they can be eager: a receiver that was merely descheduled costs nothing.
class ProbeTimer {
 public:
  void note_sent(Nanoseconds now_ns) { last_ns_ = now_ns; }
  void note_probe(Nanoseconds now_ns) {
    last_ns_ = now_ns;
    backoff_ = std::min(backoff_ + 1, 24);
  }
  void note_answer() { backoff_ = 0; }

  // An idle stream is probed every `longest_ns`; so is a silent one, in the end.
  Nanoseconds due_ns(bool waiting, Nanoseconds round_trip_ns, Nanoseconds longest_ns) const {
    const Nanoseconds patience_ns = std::min(round_trip_ns + 2 * kFeedbackDelay, longest_ns);
    // On a lossy link the first few silences say nothing about the receiver.
    return last_ns_ + (waiting ? std::min(patience_ns << backoff_ / 2, longest_ns) : longest_ns);
  }

 private:
  Nanoseconds last_ns_ = -3600 * kSecond;
  int backoff_ = 0;
};

}  // namespace ibsync
