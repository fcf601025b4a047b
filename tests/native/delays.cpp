// How flow control reads delays: delays drift|late. Neither check depends on the machine's speed.
#include <unistd.h>

#include <string_view>
#include <utility>

#include "job.h"
#include "async/io/engine.h"

using namespace ibsync;

namespace {

// A peer's clock that runs slow makes its feedback look later each time, until a queue on the way
// out could pass for one on the way back.
void check_drift() {
  constexpr Nanoseconds kDistance = kMillisecond, kExcused = 12 * kMillisecond;
  Path path;
  Nanoseconds now_ns = kSecond;
  const auto measure = [&](Nanoseconds out_ns, Nanoseconds back_ns, Nanoseconds lag_ns) {
    now_ns += kSecond;
    Header feedback{};
    feedback.version = stamps(now_ns - back_ns - kDistance / 2 - lag_ns);
    return path.measure_queue(kDistance + out_ns + back_ns, feedback, now_ns);
  };
  require(measure(0, 0, 0) == 0, "an empty path has a queue");
  require(measure(0, 10 * kMillisecond, 0) == 0, "a wait on the way back was counted");
  const Nanoseconds queue_ns = 40 * kMillisecond;
  for (Nanoseconds lag_ns = 0; lag_ns < 3 * queue_ns; lag_ns += kMillisecond) {
    require(measure(queue_ns, 0, lag_ns) == queue_ns - std::min(lag_ns, kExcused),
            "drift hid too much of a queue");
  }
}

constexpr uint32_t kChunkFloats = 16;
constexpr Nanoseconds kStall = 5 * kMillisecond;

// The second rank of two. Its answers come while the engine is stalled inside receive().
class LatePeer : public Channel {
 public:
  LatePeer(std::shared_ptr<Buffer> buffer, const Epoch& epoch)
      : core_(std::move(buffer), 0, identity_of(1, kChunkFloats, false, Wire::kFloat32)) {
    core_.begin_epoch(epoch, monotonic_ns());
  }

  void set_peer(int, const std::string&) override {}
  void wait(int, Nanoseconds) override { usleep(100); }

  void send(std::span<const Datagram> datagrams) override {
    for (const Datagram& datagram : datagrams) core_.receive(joined(datagram), monotonic_ns());
  }

  bool receive(Receiver& receiver) override {
    usleep(kStall / 1000);
    core_.poll(monotonic_ns());
    for (const Datagram& datagram : core_.outbox()) receiver.deliver(joined(datagram));
    return !core_.outbox().empty();
  }

 private:
  Core core_;
};

void check_late_feedback() {
  const auto new_buffer = [] { return std::make_shared<Buffer>(1000, kChunkFloats, 1); };
  const auto buffer = new_buffer();
  const Epoch epoch = epoch_of_ranks(1, 2, buffer->rail_chunks(0));
  Engine engine(buffer, 0, identity_of(0, kChunkFloats, false, Wire::kFloat32),
                std::make_shared<LatePeer>(new_buffer(), epoch));
  engine.begin_epoch(epoch, {});
  while (!engine.status().drained) usleep(1000);
  require(engine.status().links[0].round_trip_ns >= kStall, "a round trip was timed too short");
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 2, "usage: delays drift|late");
  std::string_view(arguments[1]) == "drift" ? check_drift() : check_late_feedback();
  std::puts("sound");
}
