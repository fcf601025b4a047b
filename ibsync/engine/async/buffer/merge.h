// A solver's side of the flat buffer: hand over its change and take everyone else's.
//
// For each block, with d this solver's change and r the others' since its last merge:
//   e     = rate * d + (lead - last lead),  where lead = (m + m^2 + ... + m^look_ahead) * rate * d
//   delta = e - overlap * clamp(e.r / r.r, 0, 1) * r  by the adaptive rule; else e, or e / solvers
// m is the cosine between this d and the last, which measures the momentum of any optimizer. So
// the lead is where the next steps will carry the weights, and the others, who hear of each step
// late, compute their gradients there. Every lead is taken back by the next merge.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "async/buffer/buffer.h"
#include "async/buffer/merge_kernels.h"

namespace ibsync {

constexpr uint32_t kBlockFloats = 1024;
static_assert(kStripeChunks * kChunkAlignFloats % kBlockFloats == 0);

enum class Rule {
  kAdaptive,
  kMean,
  kSum,
  kAlone,  // Hands everything over and takes nothing, so the weights are not even rounded.
};

// Weights that lie together in the solver's memory, and their place in the buffer.
struct Segment {
  uint64_t start;
  uint64_t count;
  void* weights;
  Format format;
};

// In order, and apart. What they leave out is neither handed over nor taken.
using Segments = std::vector<Segment>;

// At most `most` evenly spaced weights of each segment, one segment after another.
std::vector<float> sample(const Segments& segments, uint64_t most);

struct Recipe {
  Rule rule;
  uint32_t solvers;
  float rate = 1;
  float overlap = 1;
  uint32_t look_ahead = 0;  // In merges.
  uint32_t threads = 1;     // At most.
  bool takes = true;        // If not, stripes with nothing to hand over may be left as they are.
};

// The distance between the values that an adaptive merge records. It is odd, so that they do not
// stay in one column of a matrix, and under a block, so that few learnt weights among many frozen
// ones are still seen.
constexpr uint64_t record_stride(uint64_t floats) {
  return std::min<uint64_t>((floats + 4095) / 4096 | 1, 1021);
}

struct Added {
  uint64_t ticket;
  std::optional<uint64_t> not_finite;  // A place in the buffer.
};

// Hands over a delta that was computed elsewhere, as on a GPU. At a value that is not finite it
// stops, having handed over none of its chunk.
Added add_delta(Buffer& buffer, const float* delta, uint64_t start, uint64_t count);

class Merger {
 public:
  using Span = std::pair<uint64_t, uint64_t>;

  // `averaged` lists, in order, the spans that hold running statistics. Every rule averages them.
  // The base starts as the buffer's value, or if that is sparse as zeros, until a `take`.
  Merger(std::shared_ptr<Buffer> buffer, std::vector<Span> averaged);

  // Overwrites the weights with the buffer's value.
  void take(const Segments& segments);

  // Hands over what the weights gained since the last merge or take, and brings them up to date.
  // At a value that is not finite it stops, having handed over none of its block, and returns
  // its place in the buffer.
  std::optional<uint64_t> merge(const Segments& segments, const Recipe& recipe);

  // Takes the weights within `span` as they are for the base, so that their change is not handed
  // over.
  void discard_change(const Segments& segments, Span span);
  // Leaves the lead of these values in the buffer for good, as when a load has replaced it.
  void discard_lead(Span span);
  float* base() const { return static_cast<float*>(base_.get()) + kStaggerFloats; }

  // Four rows of evenly spaced values from the last adaptive merge: the base, d, r and the delta.
  // Running statistics are left as zeros.
  const std::vector<float>& record() const { return record_; }

  uint64_t floats() const { return buffer_->floats(); }
  uint64_t ticket() const { return ticket_; }  // That of the last merge.

 private:
  class Sweep;

  static constexpr size_t kStaggerFloats = 336;  // As for the buffer's parts.

  struct Unmap {
    size_t bytes;
    void operator()(void* pages) const;
  };
  using Pages = std::unique_ptr<void, Unmap>;
  Pages zeroed_pages(size_t bytes) const;

  void check(const Segments& segments) const;
  uint16_t* lead() const { return static_cast<uint16_t*>(lead_.get()); }

  std::shared_ptr<Buffer> buffer_;
  std::vector<Span> averaged_;
  Pages base_;  // The weights as the last merge left them, before any rounding to 16 bits.
  Pages lead_;  // Null until a merge looks ahead.
  std::vector<uint8_t> leads_;  // For each block, whether it may have one. If not, it is not read.
  std::vector<float> record_;
  uint64_t ticket_ = 0;
};

}  // namespace ibsync
