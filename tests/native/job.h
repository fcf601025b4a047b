// A small job for the native tests: each rank adds 1 to its own lane of the weights in each step.
#pragma once

#include <vector>

#include "require.h"
#include "async/protocol/core.h"
#include "async/buffer/merge.h"

namespace ibsync {

inline Identity identity_of(uint16_t slot, uint32_t chunk_floats, bool multicast, Wire wire) {
  return {7,     slot,      100u + slot, 32, Core::head_bytes(32) + 4 * chunk_floats,
          !slot, multicast, wire};
}

inline Epoch epoch_of_ranks(uint32_t number, uint32_t ranks, Range chunks) {
  Epoch epoch{number, {}, 64};
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const auto edge = [&](uint32_t index) { return chunks.begin + chunks.size() * index / ranks; };
    epoch.members.push_back({uint16_t(rank), 100 + rank, {edge(rank), edge(rank + 1)}});
  }
  return epoch;
}

inline std::vector<uint8_t> joined(const Datagram& datagram) {
  std::vector<uint8_t> bytes(datagram.head.begin(), datagram.head.end());
  bytes.insert(bytes.end(), datagram.body.begin(), datagram.body.end());
  return bytes;
}

class Adder {
 public:
  static constexpr uint32_t kLanes = 8;

  Adder(std::shared_ptr<Buffer> buffer, uint32_t lane)
      : merger_(buffer, {}), weights_(buffer->floats()), lane_(lane) {
    merger_.take(segments());
  }

  uint64_t step() {
    for (size_t i = lane_; i < weights_.size(); i += kLanes) ++weights_[i];
    merger_.merge(segments(), {Rule::kSum, 1});
    return merger_.ticket();
  }

 private:
  Segments segments() { return {{0, weights_.size(), weights_.data(), Format::kFloat32}}; }

  Merger merger_;
  std::vector<float> weights_;
  uint32_t lane_;
};

}  // namespace ibsync
