#include "merge.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>

#include "kernels.h"

namespace ibsync {
namespace {

// A large merge rings the engines this often on its way, so that sending overlaps it.
constexpr uint64_t kRingsPerMerge = 16;
constexpr uint64_t kMinRingFloats = 1 << 19;

float* allocate_floats(uint64_t count) {
  constexpr size_t kHugePageBytes = 2 << 20;
  const size_t bytes = std::max<size_t>(count, 1) * sizeof(float);
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes < kHugePageBytes ? 64 : kHugePageBytes, bytes)) {
    throw std::bad_alloc();
  }
  if (bytes >= kHugePageBytes) madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<float*>(memory);
}

}  // namespace

Merger::Merger(std::shared_ptr<Buffer> buffer, std::vector<Span> averaged)
    : buffer_(std::move(buffer)),
      averaged_(std::move(averaged)),
      base_(allocate_floats(buffer_->floats()), std::free) {
  uint64_t last = 0;
  for (const auto& [begin, end] : averaged_) {
    if (begin < last || end < begin || end > floats()) {
      throw std::invalid_argument("the averaged spans must be in order and inside the buffer");
    }
    last = end;
  }
  buffer_->read(base_.get());
}

void Merger::take(float* weights) {
  buffer_->read(base_.get());
  std::copy_n(base_.get(), floats(), weights);
}

std::optional<uint64_t> Merger::merge(float* weights, Rule rule, uint32_t solvers) {
  const uint64_t stripe_floats = uint64_t{kStripeChunks} * buffer_->chunk_floats();
  const uint64_t ring_floats = std::max(kMinRingFloats, floats() / kRingsPerMerge);
  std::optional<uint64_t> bad_block;
  uint64_t rung_at = 0;
  next_averaged_ = 0;
  for (uint32_t stripe = 0; stripe < buffer_->stripes() && !bad_block; ++stripe) {
    const uint64_t begin = stripe * stripe_floats;
    const uint64_t end = std::min(floats(), begin + stripe_floats);
    if (begin - rung_at >= ring_floats) {
      buffer_->announce_change();
      rung_at = begin;
    }
    StripeLock lock(buffer_->stripe_of(stripe * kStripeChunks));
    for (uint64_t start = begin; start < end && !bad_block; start += kBlockFloats) {
      if (!merge_block(weights, start, std::min(end, start + kBlockFloats), rule, solvers)) {
        bad_block = start;
      }
    }
    finish_begun_chunk();
  }
  ticket_ = ++buffer_->control().tickets;
  buffer_->announce_change();
  return bad_block;
}

void Merger::cut_block(uint64_t start, uint64_t end) {
  const uint32_t chunk_floats = buffer_->chunk_floats();
  pieces_.clear();
  while (start < end) {
    const uint32_t chunk = start / chunk_floats;
    const uint32_t offset = start % chunk_floats;
    uint64_t stop = std::min(end, start + chunk_floats - offset);
    while (next_averaged_ < averaged_.size() && averaged_[next_averaged_].second <= start) {
      ++next_averaged_;
    }
    bool averaged = false;
    if (next_averaged_ < averaged_.size()) {
      const Span& span = averaged_[next_averaged_];
      averaged = span.first <= start;
      stop = std::min(stop, averaged ? span.second : span.first);
    }
    pieces_.push_back({start, uint32_t(stop - start), chunk, offset, averaged, false, nullptr});
    start = stop;
  }
}

bool Merger::merge_block(float* weights, uint64_t start, uint64_t end, Rule rule,
                         uint32_t solvers) {
  cut_block(start, end);
  float dr = 0, rr = 0;
  for (Piece& piece : pieces_) {
    const float* mine = weights + piece.start;
    const float* base = base_.get() + piece.start;
    float* scratch = scratch_ + (piece.start - start);
    piece.shared = buffer_->value(piece.chunk, piece.offset, piece.count, scratch);
    piece.changed = std::memcmp(mine, base, piece.count * sizeof(float)) != 0;
    const Overlap overlap = measure_overlap(mine, base, piece.shared, piece.count);
    if (!overlap.finite) return false;
    if (!piece.averaged) {
      dr += overlap.dr;
      rr += overlap.rr;
    }
  }
  // The share of the others' change that this solver merely repeated. Overflow counts as none.
  const float ratio = rule == Rule::kAdaptive && rr > 0 ? dr / rr : 0;
  const float overlap = ratio > 0 ? std::min(ratio, 1.0f) : 0;
  const float share = 1.0f / solvers;
  for (const Piece& piece : pieces_) {
    const float scale = piece.averaged || rule == Rule::kMean ? share : 1;
    hand_over(weights, piece, rule, scale, piece.averaged ? 0 : overlap);
  }
  return true;
}

void Merger::hand_over(float* weights, const Piece& piece, Rule rule, float scale, float overlap) {
  float* mine = weights + piece.start;
  float* base = base_.get() + piece.start;
  if (!piece.changed && overlap == 0) {  // Frozen weights cost the network nothing.
    if (rule != Rule::kAlone && std::memcmp(base, piece.shared, piece.count * sizeof(float)) != 0) {
      std::copy_n(piece.shared, piece.count, mine);
      std::copy_n(piece.shared, piece.count, base);
    }
    return;
  }
  if (begun_chunk_ != piece.chunk) finish_begun_chunk();
  float* pending = buffer_->pending(piece.chunk);
  const bool fresh = !(buffer_->stripe_of(piece.chunk).pending & Buffer::bit(piece.chunk));
  if (fresh) {  // What lies there is left from an older delta.
    std::fill(pending + begun_floats_, pending + piece.offset, 0.0f);
    begun_chunk_ = piece.chunk;
    begun_floats_ = piece.offset + piece.count;
  }
  pending += piece.offset;
  if (rule == Rule::kAlone) {
    record(mine, base, pending, !fresh, piece.count);
  } else {
    exchange(mine, base, piece.shared, pending, !fresh, scale, overlap, piece.count);
  }
}

void Merger::finish_begun_chunk() {
  if (!begun_chunk_) return;
  float* pending = buffer_->pending(*begun_chunk_);
  std::fill(pending + begun_floats_, pending + buffer_->chunk_floats(), 0.0f);
  std::atomic<uint64_t>& flags = buffer_->stripe_of(*begun_chunk_).pending;
  flags.store(flags | Buffer::bit(*begun_chunk_), std::memory_order_release);
  begun_chunk_.reset();
  begun_floats_ = 0;
}

}  // namespace ibsync
