// Carries a dead rail's datagrams over a rank's living rails.
//
// The rail's engine keeps its stripe and all its protocol state. Only its datagrams take another
// way, which to the core is a network that has lost or reordered a few. They change rails in the
// clear, above the sealing: the carrier's own thread seals them with its own keys and counters, and
// the receiver tells by the header whose they are.
//
// Each rail judges its path to each peer alone. While the peer leaves it unanswered, it sends
// trials of full size. It takes a detour when it has missed several while another rail was
// answered, so a peer that is silent on all rails causes none. It is back after a run of answers.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "async/protocol/core.h"

namespace ibsync {

// What the rails of one rank share. Its methods are for any thread.
class Detours {
 public:
  // A rail is left after about a tenth of the time for which a rank may be silent.
  Detours(std::shared_ptr<Buffer> buffer, uint32_t slots, Nanoseconds peer_timeout_ns);

  // The slots that a rail does not reach, each with the rail that carries its datagrams there.
  std::map<int, int> carriers(uint32_t rail) const;
  // Why a rail's channel can never work again; empty if it can.
  std::string failure(uint32_t rail);

 private:
  friend class DetourChannel;

  static constexpr int kDirect = -1;

  // Datagrams on their way from one engine's thread to another's.
  struct Queue {
    struct Entry {
      int to;
      size_t bytes;
    };
    std::vector<Entry> entries;
    std::vector<uint8_t> data;
  };

  struct Path {
    std::atomic<Nanoseconds> answered_ns = 0;  // Over this rail, both ways.
    std::atomic<int> carrier = kDirect;
  };

  struct Rail {
    std::vector<Path> paths;  // By slot.
    std::atomic<bool> has_queued = false;
    std::mutex mutex;  // Guards the rest.
    Queue to_carry;    // Other rails' datagrams, for this one to send.
    Queue arrived;     // Its own, which other rails have received.
    std::string failure;
  };

  void hand_over(uint32_t rail, Queue Rail::* queue, const Datagram& datagram);

  const std::shared_ptr<Buffer> buffer_;  // It has the engines' doorbells.
  const Nanoseconds trial_interval_ns_;
  std::vector<Rail> rails_;
  std::atomic<size_t> failures_ = 0;
};

// One rail's channel, as its engine sees it. It throws only when every rail's has failed.
class DetourChannel final : public Channel, private Receiver {
 public:
  DetourChannel(std::shared_ptr<Channel> inner, std::shared_ptr<Detours> detours, uint32_t rail,
                Identity identity);

  void set_peer(int slot, const std::string& address) override;
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override;
  Refusals refusals() const override { return inner_->refusals(); }

 private:
  // The doubt about one path, since the last answer that ended one.
  struct Doubt {
    Nanoseconds asked_ns = kNever;  // The first datagram that wanted an answer.
    Nanoseconds missed_ns = 0;      // The last miss, or else the first trial.
    int64_t tick = 0;               // Of the last trial.
    int misses = 0;
    int answers = 0;  // In a row, on a detour.
    bool awaits_answer = false;
  };

  Detours::Path& path(uint32_t rail, int slot) { return detours_->rails_[rail].paths[slot]; }
  void deliver(Bytes datagram) override;
  void note_answer(int slot, bool of_trial);
  void examine(int slot, Nanoseconds now_ns);
  int choose_carrier(int slot, Nanoseconds answered_since_ns);
  void add_own(int slot, Kind kind);
  void flush();
  bool take_queued(Receiver& receiver);
  template <class Call>
  void on_inner(Call call);

  const std::shared_ptr<Channel> inner_;
  const std::shared_ptr<Detours> detours_;
  const uint32_t rail_;
  const Identity identity_;
  const Header trial_, answer_;
  std::vector<std::string> addresses_;  // By slot.
  std::vector<Doubt> doubts_;           // Likewise.
  std::vector<uint8_t> padding_;        // It makes a trial as large as the core's largest probe.
  std::vector<Datagram> outbox_;
  Detours::Queue to_carry_, arrived_;
  Receiver* receiver_ = nullptr;  // During `receive`.
  bool is_delivering_ = false;    // Then an exception is the receiver's, and not the channel's.
  bool has_failed_ = false;
};

}  // namespace ibsync
