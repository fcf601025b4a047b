// Engines on two rails and two solvers in each of three ranks, all as threads of one process, so
// that the thread sanitizer sees them all. The epoch changes while they train over loopback.
#include "job.h"
#include "loopback.h"
#include "async/io/engine.h"

using namespace ibsync;

namespace {

constexpr uint32_t kRanks = 3, kRails = 2, kSolvers = 2, kSteps = 60, kChunkFloats = 64;
constexpr uint64_t kFloats = 20'011;
constexpr Wire kWires[kRails][kRanks] = {{Wire::kFloat32, Wire::kFloat32, Wire::kBf16},
                                         {Wire::kSparse, Wire::kInt4, Wire::kAuto}};

}  // namespace

int main() {
  std::shared_ptr<Buffer> buffers[kRanks];
  std::vector<std::unique_ptr<Engine>> engines;
  std::map<int, std::string> addresses[kRails];
  for (uint16_t slot = 0; slot < kRanks; ++slot) {
    buffers[slot] = std::make_shared<Buffer>(kFloats, kChunkFloats, kRails);
    for (uint32_t rail = 0; rail < kRails; ++rail) {
      const Identity identity = identity_of(slot, kChunkFloats, false, kWires[rail][slot]);
      const auto channel = open_channel(slot, addresses[rail][slot]);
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
  std::puts("exact");
}
