// Detects that a peer has gone, and tells the others. It has a thread of its own, so a rank that
// computes for an hour between two calls, or holds the GIL, is not taken for dead.
//
// Each link has a control socket beside it. A message there is a 16-bit length, and a sealed record
// of its kind and its body.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "link.h"

namespace ibsync::collective {

class FailureDetector {
 public:
  struct Failure {
    std::string reason;
    Nanoseconds known_ns;
  };

  explicit FailureDetector(Nanoseconds peer_timeout_ns);
  ~FailureDetector();

  // Takes the descriptor over.
  void add(int control_fd, std::shared_ptr<Records> records, const std::string& name);
  // Tells every peer, which tells its own. Only the first failure is kept.
  void fail(const std::string& reason);
  std::optional<Failure> failure();
  // The name of a peer that has closed the group without making the call with this number.
  std::optional<std::string> absent_from(uint64_t call);
  bool has_left(const std::string& name);  // It has closed the group, and needs nothing more.
  void send_goodbye(uint64_t calls_made);

 private:
  enum Kind : uint8_t { kHeartbeat = 1, kGoodbye, kFailure };

  struct Peer {
    Descriptor socket;
    std::shared_ptr<Records> records;
    std::string name;
    std::string inbox;
    Nanoseconds silent_ns = 0;
    std::optional<uint64_t> calls_made;
  };

  void run();
  void receive_from(Peer& peer);
  void send_to_all(Kind kind, const std::string& body);
  void record(const std::string& reason);

  const Nanoseconds peer_timeout_ns_;
  Descriptor doorbell_;
  std::mutex mutex_;
  std::list<Peer> peers_;
  std::optional<Failure> failure_;
  Nanoseconds stop_ns_ = kNever;
  std::thread thread_;
};

}  // namespace ibsync::collective
