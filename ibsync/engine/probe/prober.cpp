#include "prober.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "close_on_fork.h"

namespace ibsync {
namespace {

constexpr uint32_t kBatch = 32;
constexpr Nanoseconds kSpin = 30'000;  // Waking up would be most of a fast link's round trip.
constexpr Nanoseconds kStall = 20 * kMillisecond;
constexpr Nanoseconds kPatience = 2 * kSecond;

}  // namespace

Prober::Prober(std::shared_ptr<Channel> channel, uint64_t job, uint16_t slot)
    : channel_(std::move(channel)),
      job_(job),
      slot_(slot),
      doorbell_fd_(close_on_fork(eventfd(0, EFD_CLOEXEC))) {
  if (doorbell_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Prober::~Prober() { close(doorbell_fd_); }

void Prober::greet(int to, size_t bytes) {
  const Kind kind = to == kEveryone ? Kind::kGreetingToAll : Kind::kGreeting;
  const Head head{job_, 0, kind, slot_, 0, 0, 0, 0};
  send(to, {&head, 1}, bytes);
}

void Prober::serve(Nanoseconds duration_ns) {
  const Nanoseconds end_ns = monotonic_ns() + duration_ns;
  do turn(end_ns);
  while (monotonic_ns() < end_ns);
}

Prober::Measurement Prober::stream(int to, size_t bytes, uint32_t window, Nanoseconds duration_ns) {
  ++stream_;
  sent_ = 0;
  last_answer_ = {};
  round_trips_ns_.clear();
  const uint32_t batch = std::clamp(window / 4, 1u, kBatch);
  const Nanoseconds begin_ns = monotonic_ns(), end_ns = begin_ns + duration_ns;
  Nanoseconds sent_ns = begin_ns;
  // Waits until no more than so many are unconfirmed, and asks again if the answers stop.
  const auto settle = [&](uint32_t unconfirmed) {
    while (sent_ - last_answer_.number > unconfirmed) {
      const Nanoseconds now_ns = monotonic_ns();
      if (now_ns > end_ns + kPatience) return;
      // The pause grows, so that questions cannot keep a slow link's queue from emptying.
      const Nanoseconds stall_ns = kStall + std::max<Nanoseconds>(0, now_ns - end_ns) / 4;
      if (now_ns > std::max(sent_ns, answered_ns_) + stall_ns) {
        send_next(to, 1, bytes);
        sent_ns = now_ns;
      }
      turn(now_ns + kStall);
    }
  };
  do {
    send_next(to, batch, bytes);
    sent_ns = monotonic_ns();
    settle(std::max(window, batch) - batch);
  } while (monotonic_ns() < end_ns);
  settle(0);
  send_next(to, 1, bytes);  // Its answer counts those too that the last question overtook.
  settle(0);

  if (round_trips_ns_.empty()) return {sent_, 0, monotonic_ns() - begin_ns, 0};
  const auto middle = round_trips_ns_.begin() + round_trips_ns_.size() / 2;
  std::ranges::nth_element(round_trips_ns_, middle);
  return {last_answer_.number, last_answer_.arrived, answered_ns_ - begin_ns, *middle};
}

void Prober::send_next(int to, uint32_t count, size_t bytes) {
  Head heads[kBatch];
  const Nanoseconds now_ns = monotonic_ns();
  for (uint32_t i = 0; i < count; ++i) {
    const Kind kind = i + 1 < count ? Kind::kData : Kind::kQuestion;
    heads[i] = {job_, 0, kind, slot_, stream_, ++sent_, 0, now_ns};
  }
  send(to, {heads, count}, bytes);
}

void Prober::send(int to, std::span<const Head> heads, size_t bytes) {
  const size_t body_bytes = std::max(bytes, sizeof(Head)) - sizeof(Head);
  if (padding_.size() < body_bytes) padding_.resize(body_bytes);
  Datagram datagrams[kBatch];
  for (size_t i = 0; i < heads.size(); ++i) {
    const Bytes head(reinterpret_cast<const uint8_t*>(&heads[i]), sizeof(Head));
    datagrams[i] = {to, head, Bytes(padding_).first(body_bytes)};
  }
  channel_->send({datagrams, heads.size()});
  active_ns_ = monotonic_ns();
}

void Prober::turn(Nanoseconds deadline_ns) {
  const bool received = channel_->receive(*this);
  for (const auto& [to, answer] : answers_) send(to, {&answer, 1}, 0);
  answers_.clear();
  const Nanoseconds now_ns = monotonic_ns();
  if (received) {
    active_ns_ = now_ns;
  } else if (now_ns >= active_ns_ + kSpin && now_ns < deadline_ns) {
    channel_->wait(doorbell_fd_, deadline_ns - now_ns);
  }
}

void Prober::deliver(Bytes datagram) {
  Head head;
  if (datagram.size() < sizeof head) return;
  std::memcpy(&head, datagram.data(), sizeof head);
  if (head.job != job_ || head.protocol || head.sender == slot_) return;
  const int sender = head.sender;
  if (head.kind == Kind::kGreeting || head.kind == Kind::kGreetingToAll) {
    size_t& most = head.kind == Kind::kGreeting ? heard_[sender].unicast : heard_[sender].multicast;
    most = std::max(most, datagram.size());
  } else if (head.kind == Kind::kAnswer) {
    if (head.stream != stream_ || head.number <= last_answer_.number) return;
    last_answer_ = head;
    answered_ns_ = monotonic_ns();
    round_trips_ns_.push_back(answered_ns_ - head.sent_ns);
  } else {
    Tally& tally = tallies_[sender];
    if (head.stream < tally.stream) return;
    tally = {head.stream, head.stream == tally.stream ? tally.arrived + 1 : 1};
    if (head.kind != Kind::kQuestion) return;
    head.kind = Kind::kAnswer;
    head.sender = slot_;
    head.arrived = tally.arrived;
    answers_.emplace_back(sender, head);
  }
}

}  // namespace ibsync
