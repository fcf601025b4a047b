#include "communicator.h"

#include <sched.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ibsync::collective {
namespace {

constexpr Nanoseconds kNap = 50 * kMillisecond;
// After this part of its time, spinning lets other threads run, which may cost a whole time slice.
constexpr int kBusyPart = 40;
// A rank may end abruptly just after its last call, while its peers are still finishing theirs.
constexpr Nanoseconds kGrace = 500 * kMillisecond;

// A rank that flushes subnormal numbers to zero must compute the same bits as one that does not.
class StandardRounding {
#ifdef __x86_64__
 public:
  StandardRounding() { _mm_setcsr(_MM_MASK_MASK); }
  ~StandardRounding() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

std::string words_of(const Header& header) {
  return {header.signature, strnlen(header.signature, sizeof header.signature)};
}

}  // namespace

Communicator::Communicator(int rank, std::vector<std::string> names, Nanoseconds peer_timeout_ns)
    : rank_(rank),
      names_(std::move(names)),
      links_(names_.size()),
      detector_(std::make_unique<FailureDetector>(peer_timeout_ns)) {}

void Communicator::add_link(int peer, std::shared_ptr<Link> link, int control_fd,
                            std::shared_ptr<Records> control_records) {
  if (!detector_) throw GroupFailure("it has been closed");
  detector_->add(control_fd, std::move(control_records), names_.at(peer));
  links_[peer] = std::move(link);
}

void Communicator::run(const Call& call, Bytes input, std::span<uint8_t> output,
                       const OnStall& on_stall) {
  if (failed_ || !detector_) check();
  progress_.begin(call, calls_made_, input, output);
  try {
    [[maybe_unused]] const StandardRounding rounding;
    drive(on_stall);
  } catch (const Mismatch& mismatch) {
    const bool same_turn = mismatch.theirs.call == uint32_t(calls_made_);
    fail("the calls do not match: " + names_[rank_] + " called " + words_of(call.header) +
         ", and " + names_[mismatch.peer] + (same_turn ? " called " : ", at another turn, ") +
         words_of(mismatch.theirs) + ". Every rank must make the same calls in the same order");
  } catch (const BrokenLink& broken) {
    // The control connection usually knows more, a moment later.
    const Nanoseconds since_ns = monotonic_ns();
    while (monotonic_ns() < since_ns + kGrace && !detector_->failure()) {
      check_stalled(since_ns);
      wait_for({}, kMillisecond);
    }
    fail(describe(broken));
  } catch (...) {
    abort(names_[rank_] + " was interrupted in " + words_of(call.header));
    throw;
  }
  ++calls_made_;
}

void Communicator::drive(const OnStall& on_stall) {
  Nanoseconds since_ns = kNever;  // When the last thing moved, if nothing moves now.
  Nanoseconds reported_ns = 0;
  while (!progress_.finished()) {
    if (progress_.advance(false)) {
      since_ns = kNever;
      continue;
    }
    const Nanoseconds now_ns = monotonic_ns();
    if (since_ns == kNever) since_ns = reported_ns = now_ns;
    const Nanoseconds limit_ns = spin_ns.load(std::memory_order_relaxed);
    if (now_ns - since_ns < limit_ns) {
      if (now_ns - since_ns > limit_ns / kBusyPart) sched_yield();
    } else if (sleep()) {
      since_ns = kNever;
    } else if (monotonic_ns() >= reported_ns + kNap) {
      reported_ns = monotonic_ns();
      check_stalled(since_ns);
      all_delivered();  // The peer that is awaited may itself wait for what is stuck here.
      std::vector<int> peers;
      for (const auto& side : progress_.awaited()) peers.push_back(side.first);
      on_stall(reported_ns - since_ns, peers);
    }
  }
}

// Returns whether anything moved.
bool Communicator::sleep() {
  const auto sides = progress_.awaited();
  std::vector<pollfd> fds;
  for (const auto& [peer, direction] : sides) fds.push_back(links_[peer]->arm(direction));
  const bool moved = progress_.advance(true);
  if (!moved) wait_for(fds, kNap);
  for (const auto& side : sides) links_[side.first]->disarm();
  return moved || progress_.advance(true);
}

// Whether every peer that is still there has all that was sent to it. Throws BrokenLink.
bool Communicator::all_delivered() {
  bool all = true;
  for (size_t peer = 0; peer < links_.size(); ++peer) {
    try {
      if (links_[peer] && !detector_->has_left(names_[peer])) all &= links_[peer]->drained();
    } catch (const std::runtime_error& error) {
      throw BrokenLink{int(peer), error.what()};
    }
  }
  return all;
}

std::string Communicator::describe(const BrokenLink& broken) const {
  return "the link from " + names_[rank_] + " to " + names_[broken.peer] +
         " broke: " + broken.cause;
}

void Communicator::check_stalled(Nanoseconds since_ns) {
  if (failed_) check();
  if (const auto failure = detector_->failure()) {
    if (monotonic_ns() >= std::max(failure->known_ns, since_ns) + kGrace) fail(failure->reason);
  } else if (const auto name = detector_->absent_from(calls_made_)) {
    fail(*name + " has closed the group, but " + names_[rank_] +
         " makes another call. Every rank must make the same calls");
  }
}

void Communicator::fail(const std::string& reason) {
  abort(reason);
  throw GroupFailure(detector_->failure()->reason);
}

void Communicator::abort(const std::string& reason) {
  const std::lock_guard lock(closing_);
  if (detector_) detector_->fail(reason);
  failed_ = true;
}

void Communicator::check() {
  const std::lock_guard lock(closing_);
  if (!detector_) throw GroupFailure("it has been closed");
  if (const auto failure = detector_->failure()) throw GroupFailure(failure->reason);
}

void Communicator::close() {
  if (!detector_) return;
  try {
    // Each kind of link gives up by itself on a peer that does not answer.
    while (!detector_->failure() && !all_delivered()) wait_for({}, kMillisecond);
  } catch (const BrokenLink& broken) {
    abort(describe(broken));
  }
  if (!failed_) detector_->send_goodbye(calls_made_);
  const std::lock_guard lock(closing_);
  detector_.reset();
  std::ranges::fill(links_, nullptr);
}

}  // namespace ibsync::collective
