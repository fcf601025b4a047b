// A rank's links, and the loop that runs a call on them: when to spin, to sleep and to give up.
#pragma once

#include <atomic>
#include <functional>

#include "progress.h"
#include "failure_detector.h"

namespace ibsync::collective {

// The group can make no more calls. The text says why, without a full stop.
struct GroupFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `run`, `add_link` and `close` are for one thread at a time; the rest are for any.
class Communicator {
 public:
  // Called several times a second while nothing moves, with the peers awaited. It may throw.
  using OnStall = std::function<void(Nanoseconds stalled_ns, const std::vector<int>& peers)>;

  Communicator(int rank, std::vector<std::string> names, Nanoseconds peer_timeout_ns);

  void add_link(int peer, std::shared_ptr<Link> link, int control_fd,
                std::shared_ptr<Records> control_records);
  void run(const Call& call, Bytes input, std::span<uint8_t> output, const OnStall& on_stall);
  void abort(const std::string& reason);
  void check();  // Throws if the group is known to have failed.
  void close();

  // How long a call polls before it sleeps.
  std::atomic<Nanoseconds> spin_ns = 0;

 private:
  void drive(const OnStall& on_stall);
  bool sleep();
  bool all_delivered();
  std::string describe(const BrokenLink& broken) const;
  void check_stalled(Nanoseconds since_ns);
  [[noreturn]] void fail(const std::string& reason);

  const int rank_;
  const std::vector<std::string> names_;
  std::vector<std::shared_ptr<Link>> links_;
  Progress progress_{links_};
  uint64_t calls_made_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex closing_;
  std::unique_ptr<FailureDetector> detector_;  // Null once closed.
};

}  // namespace ibsync::collective
