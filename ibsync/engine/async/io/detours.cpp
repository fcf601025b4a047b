#include "async/io/detours.h"

#include <sys/eventfd.h>

#include <cstring>
#include <stdexcept>

namespace ibsync {
namespace {

// Kinds of datagram that no core sees.
constexpr Kind kTrial{14}, kTrialAnswer{15};

constexpr Nanoseconds kShortestTrialInterval = 100 * kMillisecond;
constexpr int kTrialsPerTimeout = 40;
constexpr int kMissesToLeave = 2;
constexpr int kAnswersToReturn = 5;
constexpr size_t kMaxQueuedBytes = 16 << 20;  // What does not fit is lost, as a datagram may be.

Header header_of(const Identity& identity, Kind kind) {
  Header header{};
  header.job = identity.job;
  header.protocol = kProtocolVersion;
  header.kind = kind;
  header.sender = identity.slot;
  return header;
}

const Header& header_in(Bytes datagram) {
  return *reinterpret_cast<const Header*>(datagram.data());
}

}  // namespace

Detours::Detours(std::shared_ptr<Buffer> buffer, uint32_t slots, Nanoseconds peer_timeout_ns)
    : buffer_(std::move(buffer)),
      trial_interval_ns_(std::max(kShortestTrialInterval, peer_timeout_ns / kTrialsPerTimeout)),
      rails_(buffer_->control().rails) {
  for (Rail& rail : rails_) rail.paths = std::vector<Path>(slots);
}

std::map<int, int> Detours::carriers(uint32_t rail) const {
  std::map<int, int> found;
  const std::vector<Path>& paths = rails_.at(rail).paths;
  for (size_t slot = 0; slot < paths.size(); ++slot) {
    if (const int carrier = paths[slot].carrier; carrier != kDirect) found[slot] = carrier;
  }
  return found;
}

std::string Detours::failure(uint32_t rail) {
  const std::lock_guard lock(rails_.at(rail).mutex);
  return rails_[rail].failure;
}

void Detours::hand_over(uint32_t rail, Queue Rail::* which, const Datagram& datagram) {
  {
    const std::lock_guard lock(rails_[rail].mutex);
    Queue& queue = rails_[rail].*which;
    const size_t start = queue.data.size();
    if (start > kMaxQueuedBytes) return;
    queue.entries.push_back({datagram.to, datagram.size()});
    queue.data.resize(start + datagram.size());
    datagram.write(&queue.data[start]);
  }
  if (!rails_[rail].has_queued.exchange(true)) eventfd_write(buffer_->doorbell(rail), 1);
}

DetourChannel::DetourChannel(std::shared_ptr<Channel> inner, std::shared_ptr<Detours> detours,
                             uint32_t rail, Identity identity)
    : inner_(std::move(inner)),
      detours_(std::move(detours)),
      rail_(rail),
      identity_(identity),
      trial_(header_of(identity, kTrial)),
      answer_(header_of(identity, kTrialAnswer)),
      addresses_(detours_->rails_.at(rail).paths.size()),
      doubts_(addresses_.size()) {}

template <class Call>
void DetourChannel::on_inner(Call call) {
  if (has_failed_) return;
  try {
    call();
  } catch (const std::runtime_error& error) {
    if (is_delivering_ || ++detours_->failures_ == detours_->rails_.size()) throw;
    has_failed_ = true;
    const std::lock_guard lock(detours_->rails_[rail_].mutex);
    detours_->rails_[rail_].failure = error.what();
  }
}

void DetourChannel::set_peer(int slot, const std::string& address) {
  if (addresses_.at(slot) != address) {
    addresses_[slot] = address;
    doubts_[slot] = {};
    path(rail_, slot).carrier = Detours::kDirect;
  }
  on_inner([&] { inner_->set_peer(slot, address); });
}

void DetourChannel::send(std::span<const Datagram> datagrams) {
  const Nanoseconds now_ns = monotonic_ns();
  for (const Datagram& datagram : datagrams) {
    int carrier = Detours::kDirect;
    if (datagram.to != kEveryone) {  // The core itself gives up on multicasts that go unanswered.
      const Kind kind = header_in(datagram.head).kind;
      if (kind == Kind::kProbe) padding_.resize(std::max(padding_.size(), datagram.body.size()));
      if (kind != Kind::kFeedback) examine(datagram.to, now_ns);
      carrier = path(rail_, datagram.to).carrier.load(std::memory_order_relaxed);
    }
    if (carrier == Detours::kDirect) {
      outbox_.push_back(datagram);
    } else {
      detours_->hand_over(carrier, &Detours::Rail::to_carry, datagram);
    }
  }
  flush();
}

// The core's heartbeats bring each member here, and a rank that has gone gets no more trials.
void DetourChannel::examine(int slot, Nanoseconds now_ns) {
  Doubt& doubt = doubts_[slot];
  doubt.asked_ns = std::min(doubt.asked_ns, now_ns);
  const Nanoseconds interval_ns = detours_->trial_interval_ns_;
  // All peers' trials fall due together, as a send on a dead link may stall.
  if (now_ns - doubt.asked_ns < interval_ns || now_ns / interval_ns == doubt.tick) return;
  doubt.tick = now_ns / interval_ns;
  add_own(slot, kTrial);
  if (!std::exchange(doubt.awaits_answer, true)) return void(doubt.missed_ns = now_ns);

  doubt.answers = 0;
  if (choose_carrier(slot, doubt.missed_ns) == Detours::kDirect) return;
  const Nanoseconds missed_ns = std::exchange(doubt.missed_ns, now_ns);
  doubt.misses = std::min(doubt.misses + 1, kMissesToLeave);
  std::atomic<int>& carrier = path(rail_, slot).carrier;
  if (carrier == Detours::kDirect ? doubt.misses == kMissesToLeave
                                  : path(carrier, slot).carrier != Detours::kDirect) {
    carrier = choose_carrier(slot, missed_ns);
  }
}

// One stream keeps to one carrier, and so to its order. Different peers' streams are spread.
int DetourChannel::choose_carrier(int slot, Nanoseconds answered_since_ns) {
  std::vector<int> living;
  for (uint32_t rail = 0; rail < detours_->rails_.size(); ++rail) {
    const Detours::Path& other = path(rail, slot);
    if (rail != rail_ && other.carrier == Detours::kDirect &&
        other.answered_ns > answered_since_ns) {
      living.push_back(rail);
    }
  }
  if (living.empty()) return Detours::kDirect;
  return living[(rail_ + identity_.slot + slot) % living.size()];
}

void DetourChannel::note_answer(int slot, bool of_trial) {
  Doubt& doubt = doubts_[slot];
  Detours::Path& own = path(rail_, slot);
  if (own.carrier != Detours::kDirect) {
    // Feedback on what went by a detour says nothing of the way there.
    if (!of_trial || !std::exchange(doubt.awaits_answer, false)) return;
    if (++doubt.answers < kAnswersToReturn) return;
    own.carrier = Detours::kDirect;
  }
  doubt = {};
  own.answered_ns.store(monotonic_ns(), std::memory_order_relaxed);
}

void DetourChannel::add_own(int slot, Kind kind) {
  const Header& header = kind == kTrial ? trial_ : answer_;
  outbox_.push_back({slot, {reinterpret_cast<const uint8_t*>(&header), sizeof header}, {}});
}

void DetourChannel::flush() {
  if (outbox_.empty()) return;
  for (Datagram& datagram : outbox_) {  // Only now has the padding stopped growing.
    if (datagram.head.data() == reinterpret_cast<const uint8_t*>(&trial_)) datagram.body = padding_;
  }
  on_inner([&] { inner_->send(outbox_); });
  outbox_.clear();
}

bool DetourChannel::receive(Receiver& receiver) {
  receiver_ = &receiver;
  bool any = false;
  on_inner([&] { any = inner_->receive(*this); });
  any |= take_queued(receiver);
  flush();
  return any;
}

void DetourChannel::deliver(Bytes datagram) {
  if (datagram.size() >= sizeof(Header)) {
    const Header& header = header_in(datagram);
    const uint64_t rail = header.job ^ identity_.job ^ rail_;
    if (rail != rail_ && rail < detours_->rails_.size()) {
      return detours_->hand_over(rail, &Detours::Rail::arrived, {header.sender, datagram, {}});
    }
    if (rail == rail_ && header.sender < addresses_.size() && !addresses_[header.sender].empty()) {
      if (header.kind == kTrial) return add_own(header.sender, kTrialAnswer);
      if (header.kind == kTrialAnswer) return note_answer(header.sender, true);
      if (header.kind == Kind::kFeedback && !(header.flags & kMulticast)) {
        note_answer(header.sender, false);
      }
    }
  }
  is_delivering_ = true;
  receiver_->deliver(datagram);
  is_delivering_ = false;
}

bool DetourChannel::take_queued(Receiver& receiver) {
  Detours::Rail& own = detours_->rails_[rail_];
  if (!own.has_queued.load(std::memory_order_relaxed) || !own.has_queued.exchange(false)) {
    return false;
  }
  for (Detours::Queue* queue : {&to_carry_, &arrived_}) {
    queue->entries.clear();
    queue->data.clear();
  }
  {
    const std::lock_guard lock(own.mutex);
    std::swap(to_carry_, own.to_carry);
    std::swap(arrived_, own.arrived);
  }
  const uint8_t* next = to_carry_.data.data();
  for (const auto& [to, bytes] : to_carry_.entries) {
    const Bytes whole(std::exchange(next, next + bytes), bytes);
    if (addresses_[to].empty()) continue;  // This rail has yet to begin the epoch.
    outbox_.push_back({to, whole.first(sizeof(Header)), whole.subspan(sizeof(Header))});
  }
  next = arrived_.data.data();
  for (const auto& entry : arrived_.entries) {
    receiver.deliver({std::exchange(next, next + entry.bytes), entry.bytes});
  }
  return true;
}

void DetourChannel::wait(int doorbell_fd, Nanoseconds timeout_ns) {
  if (!has_failed_) return on_inner([&] { inner_->wait(doorbell_fd, timeout_ns); });
  pollfd doorbell{doorbell_fd, POLLIN, 0};
  wait_for({&doorbell, 1}, timeout_ns);
}

}  // namespace ibsync
