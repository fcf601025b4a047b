// Two protocol cores on one thread, joined through memory: core_rate BYTES DATAGRAM_BYTES.
// Prints, for each round, the payload that was delivered each second, and memcpy's rate.
#include <cstdio>
#include <cstring>

#include "async/protocol/core.h"
#include "async/buffer/merge.h"

using namespace ibsync;

int main(int, char** arguments) {
  const uint64_t floats = std::atoll(arguments[1]) / 4;
  const uint32_t datagram_bytes = std::atoi(arguments[2]);
  const uint32_t chunk_floats = (datagram_bytes - Core::head_bytes(32)) / 64 * 16;
  std::vector<float> weights(floats), copy(floats);
  const Segments segments{{0, floats, weights.data(), Format::kFloat32}};
  std::shared_ptr<Buffer> buffers[2];
  std::unique_ptr<Core> cores[2];
  std::unique_ptr<Merger> mergers[2];
  for (uint16_t slot = 0; slot < 2; ++slot) {
    buffers[slot] = std::make_shared<Buffer>(floats, chunk_floats, 1);
    cores[slot] = std::make_unique<Core>(buffers[slot], 0,
                                         Identity{1, slot, slot, 32, datagram_bytes, !slot, true});
    mergers[slot] = std::make_unique<Merger>(buffers[slot], std::vector<Merger::Span>());
    const uint32_t chunks = buffers[slot]->chunks();
    cores[slot]->begin_epoch({1, {{0, 0, {0, chunks / 2}}, {1, 1, {chunks / 2, chunks}}}, 2048},
                             monotonic_ns());
  }
  std::vector<uint8_t> wire(datagram_bytes);
  const auto exchange = [&] {
    for (bool done = false; !done;) {
      done = true;
      for (int slot = 0; slot < 2; ++slot) {
        const Nanoseconds now_ns = monotonic_ns();
        cores[slot]->poll(now_ns);
        for (const Datagram& each : cores[slot]->outbox()) {
          std::copy(each.body.begin(), each.body.end(),
                    std::copy(each.head.begin(), each.head.end(), wire.begin()));
          cores[1 - slot]->receive({wire.data(), each.size()}, now_ns);
        }
        done &= buffers[slot]->settled() == buffers[slot]->control().tickets &&
                cores[slot]->status(now_ns).drained;
      }
    }
  };
  const auto rate = [](double bytes, auto work) {
    const Nanoseconds began_ns = monotonic_ns();
    work();
    return bytes / (monotonic_ns() - began_ns);
  };
  exchange();
  for (int round = 0; round < 9; ++round) {
    for (auto& merger : mergers) {
      merger->take(segments);
      for (float& weight : weights) ++weight;
      merger->merge(segments, {Rule::kSum, 2});
    }
    // Each core is sent deltas for half of the buffer, and positions of the other half.
    const double core = rate(2 * 4.0 * floats, exchange);
    const double plain =
        rate(4.0 * floats, [&] { std::memcpy(&copy[0], &weights[0], 4 * floats); });
    if (copy.back() != weights.back()) return 1;
    if (round >= 2) std::printf("%f %f\n", core, plain);
  }
}
