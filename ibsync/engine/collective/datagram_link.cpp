#include "datagram_link.h"

#include <stdexcept>

namespace ibsync::collective {
namespace {

constexpr size_t kLineBytes = 64;
constexpr double kMinWindow = 8;
constexpr Nanoseconds kMinTimeout = 2 * kMillisecond;
constexpr Nanoseconds kFirstTimeout = 50 * kMillisecond;
constexpr Nanoseconds kMaxTimeout = 500 * kMillisecond;
constexpr Nanoseconds kProbeInterval = 20 * kMillisecond;

template <class Fields>
Bytes bytes_of(const Fields& fields) {
  return {reinterpret_cast<const uint8_t*>(&fields), sizeof fields};
}

}  // namespace

DatagramLink::DatagramLink(const Settings& settings, std::shared_ptr<Doorbell> mux)
    : SlotLink((settings.datagram_bytes - sizeof(Header)) / kLineBytes * kLineBytes),
      settings_(settings),
      mux_(std::move(mux)),
      memory_(2 * kSlots * slot_bytes_),
      window_(2 * kMinWindow) {}

bool DatagramLink::drained() {
  if (delivered_ == published_) return true;
  check();
  return false;
}

uint8_t* DatagramLink::free_slot() {
  check();
  return published_ - delivered_ < kSlots ? memory_of(Direction::kSend, published_) : nullptr;
}

void DatagramLink::publish(size_t bytes) {
  outgoing_[published_ % kSlots].bytes = bytes;
  ++published_;
  mux_->ring();
}

Bytes DatagramLink::full_slot() {
  if (released_ < arrived_) {
    return {memory_of(Direction::kReceive, released_), incoming_bytes_[released_ % kSlots]};
  }
  check();
  return {};
}

void DatagramLink::release() {
  if (++released_ % kReleaseBatch == 0) mux_->ring();
}

void DatagramLink::check() const {
  if (failed_) throw std::runtime_error(cause_);
}

void DatagramLink::fail(const std::string& cause) {
  if (failed_) return;
  cause_ = cause;
  failed_ = true;
  caller_.ring();
}

uint8_t* DatagramLink::memory_of(Direction direction, uint64_t number) {
  return &memory_[((direction == Direction::kSend) * kSlots + number % kSlots) * slot_bytes_];
}

DatagramLink::Header DatagramLink::header_of(Kind kind, uint64_t number, Nanoseconds stamp) const {
  return {settings_.tag, uint32_t(settings_.rank), kind, number, stamp};
}

void DatagramLink::on_datagram(const Header& head, Bytes body, Nanoseconds now_ns) {
  if (head.kind != kAck) {
    owes_ack_ = true;
    latest_stamp_ = std::max(latest_stamp_, head.stamp);
    if (head.kind == kData) on_data(head.number, body);
  } else if (Ack ack; body.size() == sizeof ack && head.number <= sent_) {
    std::memcpy(&ack, body.data(), sizeof ack);
    on_ack(head, ack, now_ns);
  }
}

void DatagramLink::on_data(uint64_t number, Bytes body) {
  uint64_t arrived = arrived_;
  const bool fits = !body.empty() && body.size() <= slot_bytes_ && number < released_ + kSlots;
  if (!fits || number < arrived || ack_.held[number % kSlots]) return;
  std::ranges::copy(body, memory_of(Direction::kReceive, number));
  incoming_bytes_[number % kSlots] = body.size();
  ack_.held[number % kSlots] = true;
  if (number != arrived) return;
  while (ack_.held[arrived % kSlots]) ack_.held[arrived++ % kSlots] = false;
  arrived_ = arrived;
  caller_.ring();
}

void DatagramLink::on_ack(const Header& head, const Ack& ack, Nanoseconds now_ns) {
  unanswered_ns_ = timeouts_ = 0;
  peer_released_ = std::max(peer_released_, ack.released);
  if (head.stamp > answered_stamp_) {
    answered_stamp_ = head.stamp;
    const Nanoseconds error_ns = now_ns - head.stamp - round_trip_ns_;
    jitter_ns_ += (std::abs(error_ns) - jitter_ns_) / 4;
    round_trip_ns_ += round_trip_ns_ ? error_ns / 8 : error_ns;
  }
  const double most = std::clamp<double>(settings_.peer_capacity / 2, kMinWindow, kSlots);
  // An overtaken ack's bits mean nothing beyond the ring as it then was.
  for (uint64_t number = delivered_; number < std::min(sent_, head.number + kSlots); ++number) {
    Outgoing& slot = outgoing_[number % kSlots];
    if (slot.acked || (number >= head.number && !ack.held[number % kSlots])) continue;
    slot.acked = true;
    --in_flight_;
    window_ = std::min(most, window_ + (halved_ns_ ? 1 / window_ : 1));
  }
  if (head.number <= delivered_) return;
  delivered_ = head.number;
  caller_.ring();
}

Nanoseconds DatagramLink::collect(std::vector<Datagram>& outbox, Nanoseconds now_ns) {
  const uint64_t released = released_, published = published_;
  if (std::exchange(owes_ack_, false) ||
      released / kReleaseBatch != ack_.released / kReleaseBatch) {
    ack_.released = released;
    ack_header_ = header_of(kAck, arrived_, std::exchange(latest_stamp_, 0));
    outbox.push_back({settings_.peer, bytes_of(ack_header_), bytes_of(ack_)});
  }
  // A long pause is this process's own, as when a job is suspended, and is not held against peers.
  unanswered_ns_ += std::clamp<Nanoseconds>(now_ns - collected_ns_, 0, kMaxTimeout);
  collected_ns_ = kNever;
  if (failed_ || delivered_ == published) return kNever;
  collected_ns_ = now_ns;
  if (unanswered_ns_ > settings_.timeout_ns) {
    fail(
        "its datagrams get no answer. Check that RDMA reaches that machine (ibsync bench bw); on "
        "EFA, the security group must allow all traffic to and from itself");
    return kNever;
  }
  for (; sent_ < std::min(published, peer_released_ + kSlots) && in_flight_ < window_; ++sent_) {
    outgoing_[sent_ % kSlots].acked = false;
    ++in_flight_;
    transmit(outbox, sent_, now_ns);
  }
  if (in_flight_) return retransmit_lost(outbox, now_ns);
  // The peer's ring is full, and the news that it no longer is may be lost.
  if (now_ns >= probe_.stamp + kProbeInterval) {
    probe_ = header_of(kProbe, 0, now_ns);
    outbox.push_back({settings_.peer, bytes_of(probe_), {}});
  }
  return probe_.stamp + kProbeInterval;
}

void DatagramLink::transmit(std::vector<Datagram>& outbox, uint64_t number, Nanoseconds now_ns) {
  Outgoing& slot = outgoing_[number % kSlots];
  slot.head = header_of(kData, number, now_ns);
  outbox.push_back(
      {settings_.peer, bytes_of(slot.head), {memory_of(Direction::kSend, number), slot.bytes}});
}

Nanoseconds DatagramLink::retransmit_lost(std::vector<Datagram>& outbox, Nanoseconds now_ns) {
  // One that has been overtaken is given time to be merely late. The rest get the full timeout.
  const Nanoseconds late_ns = std::min(2 * round_trip_ns_ + 4 * jitter_ns_, kMaxTimeout);
  const Nanoseconds base_ns = round_trip_ns_ ? std::max(late_ns, kMinTimeout) : kFirstTimeout;
  const Nanoseconds timeout_ns = std::min(base_ns << std::min(timeouts_, 8), kMaxTimeout);
  Nanoseconds next_ns = kNever;
  size_t repeats = 0;
  bool timed_out = false;
  for (uint64_t number = delivered_; number < sent_; ++number) {
    Outgoing& slot = outgoing_[number % kSlots];
    if (slot.acked) continue;
    const bool overtaken = slot.head.stamp < answered_stamp_;
    const Nanoseconds wait_ns = overtaken ? late_ns : timeout_ns;
    if (now_ns > slot.head.stamp + wait_ns) {
      if (slot.head.stamp > halved_ns_) {
        window_ = std::max(window_ / 2, kMinWindow);
        halved_ns_ = now_ns;
      }
      timed_out = timed_out || !overtaken;
      if (++repeats <= window_) transmit(outbox, number, now_ns);
      slot.head.stamp = now_ns;
    }
    next_ns = std::min(next_ns, slot.head.stamp + wait_ns + 1);
  }
  timeouts_ += timed_out;
  return next_ns;
}

}  // namespace ibsync::collective
