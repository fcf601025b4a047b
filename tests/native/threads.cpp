// Engines on two rails and two solvers in each of three ranks, all as threads of one process, so
// that the thread sanitizer sees them all. The epoch changes while they train over loopback,
// and one rank's second channel fails for good.
#include "job.h"
#include "loopback.h"
#include "async/io/detours.h"
#include "async/io/engine.h"

using namespace ibsync;

namespace {

constexpr uint32_t kRanks = 3, kRails = 2, kSolvers = 2, kSteps = 60, kChunkFloats = 64;
constexpr uint64_t kFloats = 20'011;
constexpr Wire kWires[kRails][kRanks] = {{Wire::kFloat32, Wire::kFloat32, Wire::kBf16},
                                         {Wire::kSparse, Wire::kInt4, Wire::kAuto}};

class Breakable final : public Channel {
 public:
  explicit Breakable(std::shared_ptr<Channel> inner) : inner_(std::move(inner)) {}

  void set_peer(int slot, const std::string& address) override { inner_->set_peer(slot, address); }
  void send(std::span<const Datagram> datagrams) override { inner_->send(datagrams); }
  bool receive(Receiver& receiver) override {
    if (is_broken) throw std::runtime_error("the adapter is gone");
    return inner_->receive(receiver);
  }
  void wait(int doorbell_fd, Nanoseconds time_ns) override { inner_->wait(doorbell_fd, time_ns); }

  std::atomic<bool> is_broken = false;

 private:
  const std::shared_ptr<Channel> inner_;
};

}  // namespace

int main() {
  std::shared_ptr<Buffer> buffers[kRanks];
  std::shared_ptr<Detours> detours[kRanks];
  std::shared_ptr<Breakable> channels[kRanks][kRails];
  std::vector<std::unique_ptr<Engine>> engines;
  std::map<int, std::string> addresses[kRails];
  for (uint16_t slot = 0; slot < kRanks; ++slot) {
    buffers[slot] = std::make_shared<Buffer>(kFloats, kChunkFloats, kRails);
    detours[slot] = std::make_shared<Detours>(buffers[slot], 32, 4 * kSecond);
    for (uint32_t rail = 0; rail < kRails; ++rail) {
      Identity identity = identity_of(slot, kChunkFloats, false, kWires[rail][slot]);
      identity.job ^= rail;
      channels[slot][rail] = std::make_shared<Breakable>(open_channel(slot, addresses[rail][slot]));
      const auto channel =
          std::make_shared<DetourChannel>(channels[slot][rail], detours[slot], rail, identity);
      engines.push_back(std::make_unique<Engine>(buffers[slot], rail, identity, channel));
    }
  }
  const auto begin_epoch = [&](uint32_t number) {
    for (size_t index = 0; index < engines.size(); ++index) {
      const Range chunks = buffers[0]->rail_chunks(index % kRails);
      engines[index]->begin_epoch(epoch_of_ranks(number, kRanks, chunks),
                                  addresses[index % kRails]);
    }
  };
  const auto wait_for_all = [&](bool Status::*flag) {
    for (auto& engine : engines) {
      while (!(engine->status().*flag)) usleep(1000);
    }
  };
  begin_epoch(1);
  wait_for_all(&Status::has_weights);
  {
    std::vector<std::jthread> solvers;
    for (uint32_t lane = 0; lane < kRanks * kSolvers; ++lane) {
      solvers.emplace_back([buffer = buffers[lane / kSolvers], lane] {
        Adder adder(buffer, lane);
        for (uint32_t step = 1; step <= kSteps; ++step) {
          const uint64_t ticket = adder.step();
          if (step % 12 == 0) buffer->flush(ticket);
          if (step % 3 == 0) require(buffer->wait_settled(ticket, 100 * kSecond), "not settled");
        }
      });
    }
    while (buffers[0]->control().tickets < kSteps) usleep(200);
    channels[1][1]->is_broken = true;
    begin_epoch(2);
  }
  wait_for_all(&Status::drained);
  for (const auto& buffer : buffers) {
    std::vector<float> weights(kFloats);
    buffer->read(weights.data());
    for (size_t i = 0; i < kFloats; ++i) {
      require(weights[i] == (i % Adder::kLanes < kRanks * kSolvers ? kSteps : 0), "a wrong sum");
    }
  }
  require(detours[1]->failure(1) == "the adapter is gone", "the failure is not told");
  require(detours[0]->carriers(1).contains(1), "no detour was taken");
  std::puts("exact");
}
