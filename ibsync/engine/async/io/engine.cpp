#include "async/io/engine.h"

#include <signal.h>
#include <sys/eventfd.h>

#include <cfenv>
#include <stdexcept>
#include <utility>

namespace ibsync {

// Holds the engine between two rounds of work.
class Engine::Pause {
 public:
  explicit Pause(Engine& engine) {
    std::lock_guard turn(engine.turnstile_);
    lock_ = std::unique_lock(engine.mutex_);
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

Engine::Engine(std::shared_ptr<Buffer> buffer, uint32_t rail, Identity identity,
               std::shared_ptr<Channel> channel)
    : buffer_(buffer), core_(buffer, rail, identity), channel_(std::move(channel)) {
  doorbell_fd_ = buffer_->doorbell(rail);
  thread_ = std::thread([this] { run(); });
}

void Engine::begin_epoch(const Epoch& epoch, const std::map<int, std::string>& addresses) {
  Pause pause(*this);
  core_.begin_epoch(epoch, monotonic_ns());
  new_addresses_ = addresses;
  eventfd_write(doorbell_fd_, 1);
}

void Engine::retire() {
  Pause pause(*this);
  core_.retire();
}

void Engine::mark_positions() {
  Pause pause(*this);
  core_.mark_positions(monotonic_ns());
}

void Engine::stand_still(const std::function<void()>& work) {
  Pause pause(*this);
  work();
}

Status Engine::status() {
  Pause pause(*this);
  if (!failure_.empty()) throw std::runtime_error(failure_);
  Status status = core_.status(monotonic_ns());
  status.counters.rejected += channel_->refusals().rejected;
  status.counters.stale += channel_->refusals().stale;
  return status;
}

void Engine::stop() {
  if (stopping_.exchange(true)) return;
  eventfd_write(doorbell_fd_, 1);
  thread_.join();
}

void Engine::deliver(Bytes datagram) {
  // Feedback may have come after the clock was last read. One round trip that is timed too short
  // would make a long path look like a queue for the rest of the epoch.
  if (datagram.size() >= sizeof(Header) &&
      reinterpret_cast<const Header*>(datagram.data())->kind == Kind::kFeedback) {
    now_ns_ = monotonic_ns();
  }
  core_.receive(datagram, now_ns_);
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "ibsync-engine");
  // Receipts need all ranks to add alike, and the program may have set denormals to be flushed.
  std::fesetenv(FE_DFL_ENV);
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  try {
    while (!stopping_) {
      const Nanoseconds deadline_ns = work();
      const Nanoseconds sleep_ns = std::min(deadline_ns - monotonic_ns(), kSecond);
      if (sleep_ns <= 0) continue;
      channel_->wait(doorbell_fd_, sleep_ns);
      eventfd_t rings;
      eventfd_read(doorbell_fd_, &rings);
    }
  } catch (const std::exception& error) {
    Pause pause(*this);
    failure_ = error.what();
  }
}

Nanoseconds Engine::work() {
  Pause pause(*this);
  for (const auto& [slot, address] : std::exchange(new_addresses_, {})) {
    channel_->set_peer(slot, address);
  }
  now_ns_ = monotonic_ns();
  const bool received = channel_->receive(*this);
  const Nanoseconds deadline_ns = core_.poll(monotonic_ns());
  if (!core_.outbox().empty()) channel_->send(core_.outbox());
  return received ? 0 : deadline_ns;
}

}  // namespace ibsync
