#include "bandwidth_test.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace ibsync::collective {
namespace {

constexpr size_t kBatch = 64;
constexpr Nanoseconds kSpin = kMillisecond;
constexpr Nanoseconds kProbeInterval = 5 * kMillisecond;

}  // namespace

BandwidthTest::BandwidthTest(std::shared_ptr<Channel> channel, const std::string& route, uint32_t tag)
    : channel_(std::move(channel)), heard_{tag, 0, 0, 0, 0} {
  channel_->set_peer(0, route);
}

Timing BandwidthTest::send(size_t message_bytes, size_t messages, size_t datagram_bytes, size_t window,
                   Nanoseconds timeout_ns) {
  const size_t pieces = (message_bytes + datagram_bytes - 1) / datagram_bytes;
  const size_t total = pieces * messages;
  if (!total || total > UINT32_MAX) throw std::invalid_argument("too many datagrams, or none");
  // The head counts as part of the message, as an application's would.
  const size_t piece_bytes = std::max((message_bytes + pieces - 1) / pieces, sizeof(Head));
  const std::vector<uint8_t> body(piece_bytes - sizeof(Head));
  heard_ = {heard_.tag, uint16_t(heard_.round + 1), 0, 0, 0};
  std::vector<Nanoseconds> posted, completed;
  Nanoseconds answered_ns = monotonic_ns(), probed_ns = answered_ns;
  for (uint32_t sent = 0; heard_.passed < total;) {
    Head heads[kBatch];
    Datagram batch[kBatch];
    const size_t count = std::min({kBatch, total - sent, heard_.passed + window - sent});
    for (size_t i = 0; i < count; ++i) {
      heads[i] = {heard_.tag, heard_.round, 1, ++sent, 0};
      batch[i] = {0, {reinterpret_cast<const uint8_t*>(&heads[i]), sizeof(Head)}, body};
    }
    posted.resize((sent + pieces - 1) / pieces, monotonic_ns());
    if (count) channel_->send({batch, count});
    const uint32_t passed = heard_.passed;
    listen(count ? kNever : answered_ns);
    const Nanoseconds now_ns = monotonic_ns();
    completed.resize(heard_.passed / pieces, now_ns);
    if (count || heard_.passed > passed) {
      answered_ns = probed_ns = now_ns;
    } else if (now_ns > answered_ns + timeout_ns) {
      throw std::runtime_error("its datagrams get no answer");
    } else if (now_ns > probed_ns + kProbeInterval) {  // The last ones may have been lost.
      probed_ns = now_ns;
      tell({heard_.tag, heard_.round, 0, sent, 0});
    }
  }
  return {posted, completed, std::min(1.0, double(heard_.arrived) / total)};
}

void BandwidthTest::absorb() {
  for (Nanoseconds heard_ns = 0; !stopping_;) {
    if (!listen(heard_ns)) continue;
    heard_ns = monotonic_ns();
    tell(heard_);
  }
}

bool BandwidthTest::listen(Nanoseconds idle_since_ns) {
  if (channel_->receive(*this)) return true;
  if (idle_since_ns == kNever) return false;
  if (monotonic_ns() - idle_since_ns < kSpin) {
    sched_yield();
  } else {
    channel_->wait(-1, kProbeInterval);
  }
  return false;
}

void BandwidthTest::tell(const Head& head) {
  const Datagram datagram{0, {reinterpret_cast<const uint8_t*>(&head), sizeof head}, {}};
  channel_->send({&datagram, 1});
}

void BandwidthTest::deliver(Bytes datagram) {
  Head head;
  if (datagram.size() < sizeof head) return;
  std::memcpy(&head, datagram.data(), sizeof head);
  if (head.tag != heard_.tag || head.round < heard_.round) return;
  if (head.round > heard_.round) heard_ = {head.tag, head.round, 0, 0, 0};
  heard_.passed = std::max(heard_.passed, head.passed);
  heard_.arrived = std::max(heard_.arrived + head.is_data, head.arrived);
}

}  // namespace ibsync::collective
