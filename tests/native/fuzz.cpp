// Fuzzes the datagram parser: fuzz FIRST_SEED SEEDS. A few cores train, and a damaged copy of
// each real datagram is delivered too, so that the damage reaches every state of the protocol.
// The sums may then be wrong; the core must only stay inside its memory, and not throw or spin.
#include <cstring>
#include <random>

#include "job.h"

using namespace ibsync;

namespace {

constexpr uint32_t kChunkFloats = 16;

std::vector<uint8_t> damage(std::vector<uint8_t> bytes, std::mt19937& random) {
  constexpr uint32_t kEdges[] = {0, 1, 2, 31, 32, 255, 0x7fffffff, 0x80000000, 0xffffffff};
  for (int rounds = 1 + random() % 3; rounds && bytes.size() >= sizeof(Header); --rounds) {
    // Past the job's tag, which the first check would stop at.
    const size_t at = 8 + random() % (sizeof(Header) - 8), word = at / 4 * 4;
    uint32_t value;
    std::memcpy(&value, &bytes[word], 4);
    switch (random() % 7) {
      case 0:
        bytes[at] ^= 1 << random() % 8;
        break;
      case 1:
        bytes[random() % bytes.size()] = random();
        break;
      case 2:
        std::memcpy(&bytes[word], &kEdges[random() % std::size(kEdges)], 4);
        break;
      case 3:
        value += random() % 129 - 64;
        std::memcpy(&bytes[word], &value, 4);
        break;
      case 4:
        bytes[9] = random();  // The kind and the flags.
        break;
      case 5:  // In a bundle, a length or a code.
        if (bytes.size() > sizeof(Header)) {
          bytes[sizeof(Header) + random() % (bytes.size() - sizeof(Header))] ^= 1 << random() % 8;
        }
        break;
      default:
        bytes.resize(random() % (2 * bytes.size()), random());
    }
  }
  return {bytes.begin(), bytes.end()};  // With no spare room, where an overrun could hide.
}

Counters run(uint32_t seed) {
  std::mt19937 random(seed);
  const uint32_t ranks = 2 + seed % 2;
  const uint64_t floats = 1 + random() % 2000;
  const bool multicast = random() % 2;
  const Wire wire = Wire(random() % (int(Wire::kSparse) + 1));
  const uint32_t rarity = 1 << random() % 6;
  std::vector<std::unique_ptr<Core>> cores;
  std::vector<std::unique_ptr<Adder>> adders;
  Range chunks;
  for (uint16_t slot = 0; slot < ranks; ++slot) {
    const auto buffer = std::make_shared<Buffer>(floats, kChunkFloats, 1);
    chunks = buffer->rail_chunks(0);
    const Identity identity = identity_of(slot, kChunkFloats, multicast, wire);
    cores.push_back(std::make_unique<Core>(buffer, 0, identity));
    adders.push_back(std::make_unique<Adder>(buffer, slot));
  }
  Nanoseconds now_ns = 0;
  for (uint32_t round = 0; round < 200; ++round, now_ns += kMillisecond) {
    for (uint32_t slot = 0; slot < ranks; ++slot) {
      Core& core = *cores[slot];
      if (round % 100 == slot)
        core.begin_epoch(epoch_of_ranks(1 + round / 100, ranks, chunks), now_ns);
      if (random() % 8 == 0) adders[slot]->step();
      core.poll(now_ns);
      for (const Datagram& datagram : core.outbox()) {
        const std::vector<uint8_t> bytes = joined(datagram);
        for (uint32_t to = 0; to < ranks; ++to) {
          if (to == slot || (datagram.to != kEveryone && datagram.to != int(to))) continue;
          if (random() % rarity == 0) cores[to]->receive(damage(bytes, random), now_ns);
          if (random() % 16) cores[to]->receive(bytes, now_ns);
        }
      }
    }
  }
  return cores[0]->status(now_ns).counters;
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 3, "usage: fuzz FIRST_SEED SEEDS");
  const uint32_t first = std::atoi(arguments[1]), seeds = std::atoi(arguments[2]);
  uint64_t rejected = 0, applied = 0;
  for (uint32_t seed = first; seed < first + seeds; ++seed) {
    const Counters counters = run(seed);
    rejected += counters.rejected;
    applied += counters.deltas_applied;
  }
  std::printf("rejected %lu, deltas applied %lu\n", rejected, applied);
}
