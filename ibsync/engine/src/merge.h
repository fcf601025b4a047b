// A solver's side of the flat buffer: hand over its change and take everyone else's.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "buffer.h"

namespace ibsync {

constexpr uint32_t kBlockFloats = 1024;
static_assert(kStripeChunks * kChunkAlignFloats % kBlockFloats == 0);

enum class Rule {
  kAdaptive,
  kMean,
  kSum,
  kAlone,  // Hands everything over and takes nothing, so the weights are not even rounded.
};

class Merger {
 public:
  using Span = std::pair<uint64_t, uint64_t>;

  // `averaged` lists, in order, the spans that hold running statistics. Every rule averages them.
  Merger(std::shared_ptr<Buffer> buffer, std::vector<Span> averaged);

  // Overwrites `weights` with the buffer's value.
  void take(float* weights);

  // Hands over what `weights` gained since the last merge or take, and brings it up to date. At a
  // block that is not finite it stops, having handed over none of it, and returns where that is.
  std::optional<uint64_t> merge(float* weights, Rule rule, uint32_t solvers);

  uint64_t floats() const { return buffer_->floats(); }
  uint64_t ticket() const { return ticket_; }  // That of the last merge.

 private:
  // A run of a block that lies in one chunk and is merged in one way.
  struct Piece {
    uint64_t start;
    uint32_t count;
    uint32_t chunk;
    uint32_t offset;  // Within the chunk.
    bool averaged;
    bool changed;
    const float* shared;
  };

  void cut_block(uint64_t start, uint64_t end);
  bool merge_block(float* weights, uint64_t start, uint64_t end, Rule rule, uint32_t solvers);
  void hand_over(float* weights, const Piece& piece, Rule rule, float scale, float overlap);
  void finish_begun_chunk();

  std::shared_ptr<Buffer> buffer_;
  std::vector<Span> averaged_;
  size_t next_averaged_ = 0;
  std::unique_ptr<float, void (*)(void*)> base_;  // The weights as the last merge left them.
  std::vector<Piece> pieces_;
  // The chunk whose pending part this merge began, and how much of it has been written.
  std::optional<uint32_t> begun_chunk_;
  uint32_t begun_floats_ = 0;
  uint64_t ticket_ = 0;
  alignas(64) float scratch_[kBlockFloats];
};

}  // namespace ibsync
