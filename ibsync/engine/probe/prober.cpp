#include "prober.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "close_on_fork.h"

namespace ibsync {
namespace {

constexpr uint32_t kBatch = 32;
constexpr Nanoseconds kSpin = 30'000;  // Waking up would be most of a fast link's round trip.
constexpr Nanoseconds kPollInterval = 5 * kMillisecond;
constexpr Nanoseconds kLongestPause = 100 * kMillisecond;

}  // namespace

Prober::Prober(std::shared_ptr<Channel> channel, uint64_t job, uint16_t slot)
    : channel_(std::move(channel)),
      job_(job),
      slot_(slot),
      doorbell_fd_(close_on_fork(eventfd(0, EFD_CLOEXEC))) {
  if (doorbell_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Prober::~Prober() { close(doorbell_fd_); }

void Prober::ping(int to, size_t bytes) {
  const Header header{job_, 0, to == kEveryone ? Kind::kPingToAll : Kind::kPing, slot_, 0, 0, 0, 0};
  send(to, {&header, 1}, bytes);
}

void Prober::serve(Nanoseconds duration_ns) {
  const Nanoseconds end_ns = monotonic_ns() + duration_ns;
  do poll_once(end_ns);
  while (monotonic_ns() < end_ns);
}

Prober::Measurement Prober::measure(int to, const Traffic& traffic) {
  const size_t pieces = traffic.message_datagrams;
  const size_t total = traffic.messages ? traffic.messages * pieces : UINT32_MAX;
  if (!pieces || !traffic.window || total > UINT32_MAX) {
    throw std::invalid_argument("too many datagrams, or none");
  }
  ++stream_;
  sent_ = 0;
  last_ack_ = {};
  round_trips_ns_.clear();
  Measurement result;
  const Nanoseconds begin_ns = acked_ns_ = monotonic_ns();
  const Nanoseconds end_ns = traffic.messages ? kNever : begin_ns + traffic.duration_ns;

  // Polls for acks until `done`, in case the last requests for one were lost.
  const auto wait_until = [&](auto done) {
    for (Nanoseconds asked_ns = monotonic_ns(); !done() && !result.timed_out;) {
      // The pause grows, so that polls cannot keep a slow link's queue from emptying.
      const Nanoseconds pause_ns = kPollInterval + std::max<Nanoseconds>(0, asked_ns - acked_ns_);
      const Nanoseconds due_ns = std::max(asked_ns, acked_ns_) + std::min(pause_ns, kLongestPause);
      poll_once(due_ns);
      const Nanoseconds now_ns = monotonic_ns();
      if (traffic.messages) result.completed_ns.resize(last_ack_.number / pieces, now_ns);
      if (done()) return;
      result.timed_out = now_ns > std::min(end_ns, acked_ns_) + traffic.timeout_ns;
      if (now_ns >= due_ns) asked_ns = send_poll(to);
    }
  };
  const uint32_t batch = std::clamp(traffic.window / 4, 1u, kBatch);
  do {
    const uint32_t count = std::min<size_t>(batch, total - sent_);
    if (traffic.messages) {
      result.posted_ns.resize((sent_ + count + pieces - 1) / pieces, monotonic_ns());
    }
    send_data(to, count, traffic.datagram_bytes);
    wait_until([&] { return sent_ - last_ack_.number <= traffic.window - batch; });
  } while (!result.timed_out && sent_ < total && monotonic_ns() < end_ns);
  wait_until([&] { return last_ack_.number == sent_; });
  // One more ack also counts the data that the last request overtook.
  const Nanoseconds polled_ns = send_poll(to);
  wait_until([&] { return last_ack_.sent_ns >= polled_ns; });

  if (round_trips_ns_.empty()) return result;
  const auto middle = round_trips_ns_.begin() + round_trips_ns_.size() / 2;
  std::ranges::nth_element(round_trips_ns_, middle);
  result.sent = last_ack_.number;
  result.arrived = last_ack_.arrived;
  result.elapsed_ns = acked_ns_ - begin_ns;
  result.round_trip_ns = *middle;
  return result;
}

void Prober::send_data(int to, uint32_t count, size_t bytes) {
  Header headers[kBatch];
  const Nanoseconds now_ns = monotonic_ns();
  for (uint32_t i = 0; i < count; ++i) {
    const Kind kind = i + 1 < count ? Kind::kData : Kind::kLastData;
    headers[i] = {job_, 0, kind, slot_, stream_, ++sent_, 0, now_ns};
  }
  send(to, {headers, count}, bytes);
}

Nanoseconds Prober::send_poll(int to) {
  const Header header{job_, 0, Kind::kPoll, slot_, stream_, sent_, 0, monotonic_ns()};
  send(to, {&header, 1}, 0);
  return header.sent_ns;
}

void Prober::send(int to, std::span<const Header> headers, size_t bytes) {
  const size_t body_bytes = std::max(bytes, sizeof(Header)) - sizeof(Header);
  if (padding_.size() < body_bytes) padding_.resize(body_bytes);
  Datagram datagrams[kBatch];
  for (size_t i = 0; i < headers.size(); ++i) {
    const Bytes head(reinterpret_cast<const uint8_t*>(&headers[i]), sizeof(Header));
    datagrams[i] = {to, head, Bytes(padding_).first(body_bytes)};
  }
  channel_->send({datagrams, headers.size()});
  active_ns_ = monotonic_ns();
}

void Prober::poll_once(Nanoseconds deadline_ns) {
  const bool received = channel_->receive(*this);
  for (const auto& [to, ack] : owed_acks_) send(to, {&ack, 1}, 0);
  owed_acks_.clear();
  const Nanoseconds now_ns = monotonic_ns();
  if (received) {
    active_ns_ = now_ns;
  } else if (now_ns >= active_ns_ + kSpin && now_ns < deadline_ns) {
    channel_->wait(doorbell_fd_, deadline_ns - now_ns);
  }
}

void Prober::deliver(Bytes datagram) {
  Header header;
  if (datagram.size() < sizeof header) return;
  std::memcpy(&header, datagram.data(), sizeof header);
  if (header.job != job_ || header.protocol || header.sender == slot_) return;
  const int sender = header.sender;
  if (header.kind == Kind::kPing || header.kind == Kind::kPingToAll) {
    Reach& reach = reached_by_[sender];
    size_t& most = header.kind == Kind::kPing ? reach.unicast : reach.multicast;
    most = std::max(most, datagram.size());
  } else if (header.kind == Kind::kAck) {
    const bool is_new = header.number > last_ack_.number || header.sent_ns > last_ack_.sent_ns;
    if (header.stream != stream_ || header.number > sent_ || !is_new) return;
    last_ack_ = header;
    acked_ns_ = monotonic_ns();
    round_trips_ns_.push_back(acked_ns_ - header.sent_ns);
  } else {
    Arrivals& arrivals = arrivals_[sender];
    if (header.stream < arrivals.stream) return;
    if (header.stream > arrivals.stream) arrivals = {header.stream, 0};
    arrivals.count += header.kind != Kind::kPoll;
    if (header.kind == Kind::kData) return;
    header.kind = Kind::kAck;
    header.sender = slot_;
    header.arrived = arrivals.count;
    owed_acks_.emplace_back(sender, header);
  }
}

}  // namespace ibsync
