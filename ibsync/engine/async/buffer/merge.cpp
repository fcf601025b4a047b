#include "async/buffer/merge.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "async/buffer/kernels.h"
#include "async/buffer/lanes.h"
#include "cuda/narrow.h"
#include "simd.h"

namespace ibsync {
namespace {

// A large merge rings the engines this often on its way, so that sending overlaps it.
constexpr uint64_t kRingsPerMerge = 16;
constexpr uint64_t kMinRingFloats = 1 << 19;
constexpr uint64_t kMinThreadFloats = 1 << 20;
constexpr uint64_t kNowhere = UINT64_MAX;
// A lead is never quite nothing, since it is also the record of the last change's direction.
constexpr float kLeastLead = 1.0f / 256;

// Overflow and 0 / 0 count as none.
float fraction(float part, float whole) {
  const float ratio = part / whole;
  return ratio > 0 && whole > 0 ? std::min(ratio, 1.0f) : 0;
}

Shares choose_shares(const Recipe& recipe, const Products& sums) {
  const float own = recipe.rule == Rule::kMean ? recipe.rate / recipe.solvers : recipe.rate;
  float steps = 0;
  if (recipe.look_ahead) {
    const float momentum = fraction(sums.dl, std::sqrt(sums.dd) * std::sqrt(sums.ll));
    for (uint32_t i = 0; i < recipe.look_ahead; ++i) steps = momentum * (1 + steps);
    steps = std::max(steps, kLeastLead);
  }
  // The share of the others' change that this solver merely repeats.
  const float overlap = fraction(own * (1 + steps) * sums.dr - sums.lr, sums.rr);
  return {own, own * steps, recipe.rule == Rule::kAdaptive ? recipe.overlap * overlap : 0};
}

void store(const Segment& segment, uint64_t start, const float* values, size_t count) {
  const uint64_t offset = start - segment.start;
  if (segment.format == Format::kFloat32) {
    std::copy_n(values, count, static_cast<float*>(segment.weights) + offset);
  } else {
    narrow(static_cast<uint16_t*>(segment.weights) + offset, values, segment.format, count);
  }
}

// A slow solver's variance may have fallen by more than the others have left of it. Such a change
// is dropped, since a negative variance would make every test's result NaN.
void keep_positive(float* mine, const float* base, const float* shared, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (mine[i] > 0 && shared[i] > 0 && base[i] - mine[i] > shared[i]) mine[i] = base[i];
  }
}

// These bits sort as the magnitudes do, with NaN at the top.
IBSYNC_KERNEL int largest_magnitude_bits(const float* values, size_t count) {
  int largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const int size = bits_of(values[i]) & 0x7fffffff;
    largest = largest > size ? largest : size;
  }
  return largest;
}

void add_to_chunk(Buffer& buffer, uint32_t chunk, uint32_t offset, const float* delta,
                  uint32_t count) {
  Stripe& stripe = buffer.stripe_of(chunk);
  StripeLock lock(stripe);
  float* pending = buffer.pending(chunk);
  if (stripe.pending & Buffer::bit(chunk)) {
    if (stripe.pending_load & Buffer::bit(chunk)) buffer.fold_into_load(chunk);
    stripe.held_back &= ~Buffer::bit(chunk);
    return accumulate(pending + offset, delta, count);
  }
  std::fill_n(pending, offset, 0.0f);  // What lies there is left from an older delta.
  std::fill(std::copy_n(delta, count, pending + offset), pending + buffer.chunk_floats(), 0.0f);
  stripe.pending |= Buffer::bit(chunk);
}

}  // namespace

Added add_delta(Buffer& buffer, const float* delta, uint64_t start, uint64_t count) {
  if (start > buffer.floats() || count > buffer.floats() - start) {
    throw std::invalid_argument("past the buffer");
  }
  const uint32_t chunk_floats = buffer.chunk_floats();
  std::optional<uint64_t> not_finite;
  for (uint64_t done = 0, part; done < count && !not_finite; done += part) {
    const uint32_t chunk = (start + done) / chunk_floats, offset = (start + done) % chunk_floats;
    part = std::min<uint64_t>(chunk_floats - offset, count - done);
    const float* values = delta + done;
    const int largest = largest_magnitude_bits(values, part);
    if (largest >= 0x7f800000) {
      const auto is_finite = [](float value) { return std::isfinite(value); };
      not_finite = start + (std::find_if_not(values, values + part, is_finite) - delta);
    } else if (largest) {  // Frozen weights cost the network nothing.
      add_to_chunk(buffer, chunk, offset, values, part);
    }
  }
  const uint64_t ticket = ++buffer.control().tickets;
  buffer.announce_change();
  return {ticket, not_finite};
}

std::vector<float> sample(const Segments& segments, uint64_t most) {
  if (!most) throw std::invalid_argument("a sample needs at least one value");
  std::vector<float> values;
  values.reserve(segments.size() * most);
  for (const Segment& segment : segments) {
    // An odd stride does not stay in one column of a matrix.
    const uint64_t stride = (segment.count + most - 1) / most | 1;
    const uint64_t count = (segment.count + stride - 1) / stride;
    const size_t first = values.size();
    values.resize(first + count);
    for (uint64_t i = 0; i < count; ++i) {
      if (segment.format == Format::kFloat32) {
        values[first + i] = static_cast<float*>(segment.weights)[i * stride];
      } else {
        widen(&values[first + i], static_cast<uint16_t*>(segment.weights) + i * stride, nullptr,
              segment.format, 1);
      }
    }
  }
  return values;
}

// One thread's way through some of the stripes, in rising order.
class Merger::Sweep {
 public:
  Sweep(Merger& merger, const Segments& segments, const Recipe& recipe)
      : merger_(merger), buffer_(*merger.buffer_), segments_(segments), recipe_(recipe) {
    pieces_.reserve(kBlockFloats);
  }

  // Returns where a value is not finite, or kNowhere.
  uint64_t merge_stripe(uint64_t begin, uint64_t end) {
    if (is_left_out(begin, end) || (!recipe_.takes && has_nothing(begin, end))) return kNowhere;
    uint64_t bad = kNowhere;
    Stripe& stripe = buffer_.stripe_of(begin / buffer_.chunk_floats());
    StripeLock lock(stripe);
    for (uint64_t start = begin; start < end && bad == kNowhere; start += kBlockFloats) {
      bad = merge_block(start, std::min(end, start + kBlockFloats));
    }
    finish_begun_chunk();
    finish_bypassing();
    stripe.pending |= std::exchange(finished_, 0);
    return bad;
  }

 private:
  // A run of a block that lies in one chunk and one segment, and is merged in one way.
  struct Piece {
    const Segment* segment;
    uint64_t start;
    uint32_t count;
    uint32_t chunk;
    uint32_t offset;  // Within the chunk.
    bool averaged;
    bool changed = false;
    bool moderate = false;
    const float* shared = nullptr;
    float* mine = nullptr;  // The weights themselves if they are float32, or else a copy.
  };

  bool is_left_out(uint64_t begin, uint64_t end) {
    for (; next_segment_ < segments_.size(); ++next_segment_) {
      const Segment& segment = segments_[next_segment_];
      if (segment.start + segment.count > begin) return segment.start >= end;
    }
    return true;
  }

  bool has_nothing(uint64_t begin, uint64_t end) const {
    for (uint64_t start = begin; start < end; start += kBlockFloats) {
      if (merger_.leads_[start / kBlockFloats]) return false;
    }
    for (size_t i = next_segment_; i < segments_.size() && segments_[i].start < end; ++i) {
      const Segment& segment = segments_[i];
      const uint64_t from = std::max(begin, segment.start);
      const uint64_t to = std::min(end, segment.start + segment.count);
      if (from >= to) continue;
      const float* weights = static_cast<float*>(segment.weights) + (from - segment.start);
      if (segment.format != Format::kFloat32) return false;
      if (!untouched(weights, merger_.base() + from, to - from)) return false;
    }
    return true;
  }

  void cut_block(uint64_t start, uint64_t end) {
    const uint32_t chunk_floats = buffer_.chunk_floats();
    const std::vector<Span>& spans = merger_.averaged_;
    pieces_.clear();
    while (start < end && next_segment_ < segments_.size()) {
      const Segment& segment = segments_[next_segment_];
      if (segment.start + segment.count <= start) {
        ++next_segment_;
        continue;
      }
      if (start < segment.start) {
        start = segment.start;
        continue;
      }
      const uint32_t chunk = start / chunk_floats;
      const uint32_t offset = start % chunk_floats;
      uint64_t stop = std::min({end, start + chunk_floats - offset, segment.start + segment.count});
      while (next_span_ < spans.size() && spans[next_span_].second <= start) ++next_span_;
      bool averaged = false;
      if (next_span_ < spans.size()) {
        averaged = spans[next_span_].first <= start;
        stop = std::min(stop, averaged ? spans[next_span_].second : spans[next_span_].first);
      }
      pieces_.push_back({&segment, start, uint32_t(stop - start), chunk, offset, averaged});
      start = stop;
    }
  }

  uint64_t merge_block(uint64_t start, uint64_t end) {
    cut_block(start, end);
    uint8_t& leads = merger_.leads_[start / kBlockFloats];
    Products sums;
    uint32_t covered = 0;
    for (Piece& piece : pieces_) {
      const float* base = merger_.base() + piece.start;
      const uint64_t within = piece.start - start;
      piece.mine = load(piece, widened_ + within);
      piece.shared = buffer_.value(piece.chunk, piece.offset, piece.count, shared_ + within);
      const Survey found = survey(piece.mine, base, piece.shared, lead_of(piece), piece.count);
      covered += piece.count;
      if (!found.finite) {
        uint32_t i = 0;
        while (i + 1 < piece.count && std::isfinite(piece.mine[i] - base[i])) ++i;
        return piece.start + i;
      }
      piece.changed = found.changed;
      piece.moderate = found.moderate;
      if (!piece.averaged) sums += found.products;
    }
    const Shares shares = choose_shares(recipe_, sums);
    if (recipe_.look_ahead) leads |= std::ranges::any_of(pieces_, &Piece::changed);
    for (const Piece& piece : pieces_) {
      if (piece.averaged && piece.changed && recipe_.rule != Rule::kAlone) {
        keep_positive(piece.mine, merger_.base() + piece.start, piece.shared, piece.count);
      }
      if (piece.averaged) {
        merge_piece(piece, {1.0f / recipe_.solvers, 0, 0});
      } else if (recipe_.rule == Rule::kAdaptive) {
        merge_and_record(piece, shares);
      } else {
        merge_piece(piece, shares);
      }
    }
    const bool took_back = !recipe_.look_ahead && recipe_.rule != Rule::kAlone;
    if (took_back && leads) leads = covered < kBlockFloats && has_lead(start);
    return kNowhere;
  }

  bool has_lead(uint64_t start) const {
    const uint16_t* lead = merger_.lead() + start;
    const uint64_t count = std::min<uint64_t>(kBlockFloats, buffer_.floats() - start);
    return std::any_of(lead, lead + count, [](uint16_t half) { return half & 0x7fff; });
  }

  float* load(const Piece& piece, float* scratch) const {
    const Segment& segment = *piece.segment;
    const uint64_t offset = piece.start - segment.start;
    if (segment.format == Format::kFloat32) return static_cast<float*>(segment.weights) + offset;
    const float* base = recipe_.rule == Rule::kAlone ? nullptr : merger_.base() + piece.start;
    widen(scratch, static_cast<uint16_t*>(segment.weights) + offset, base, segment.format,
          piece.count);
    return scratch;
  }

  uint16_t* lead_of(const Piece& piece) const {
    return merger_.leads_[piece.start / kBlockFloats] && !piece.averaged
               ? merger_.lead() + piece.start
               : nullptr;
  }

  void merge_and_record(const Piece& piece, Shares shares) {
    const uint64_t row = merger_.record_.size() / 4, column = (piece.start + stride_ - 1) / stride_;
    const uint64_t first = column * stride_ - piece.start;
    const float* base = merger_.base() + piece.start;
    float* record = merger_.record_.data() + column;
    for (uint64_t i = first, j = 0; i < piece.count; i += stride_, ++j) {
      record[j] = base[i];
      record[j + row] = piece.mine[i] - base[i];
      record[j + 2 * row] = piece.shared[i] - base[i];
    }
    merge_piece(piece, shares);
    for (uint64_t i = first, j = 0; i < piece.count; i += stride_, ++j) {
      record[j + 3 * row] = base[i] - piece.shared[i];
    }
  }

  void merge_piece(const Piece& piece, Shares shares) {
    float* base = merger_.base() + piece.start;
    const bool alone = recipe_.rule == Rule::kAlone;
    if (!piece.changed && shares.overlap == 0) {  // Frozen weights cost the network nothing.
      if (!alone && std::memcmp(base, piece.shared, piece.count * sizeof(float)) != 0) {
        std::copy_n(piece.shared, piece.count, base);
        store(*piece.segment, piece.start, base, piece.count);
      }
      return;
    }
    if (begun_chunk_ != piece.chunk) finish_begun_chunk();
    Stripe& stripe = buffer_.stripe_of(piece.chunk);
    float* pending = buffer_.pending(piece.chunk);
    const bool fresh = !(stripe.pending & Buffer::bit(piece.chunk));
    if (stripe.held_back & Buffer::bit(piece.chunk)) stripe.held_back &= ~Buffer::bit(piece.chunk);
    if (stripe.pending_load & Buffer::bit(piece.chunk)) buffer_.fold_into_load(piece.chunk);
    if (fresh) {  // What lies there is left from an older delta.
      std::fill(pending + begun_floats_, pending + piece.offset, 0.0f);
      begun_chunk_ = piece.chunk;
      begun_floats_ = piece.offset + piece.count;
    }
    pending += piece.offset;
    if (alone) return hand_over_all(piece.mine, base, pending, !fresh, piece.count);

    const bool bypass = exceeds_caches(buffer_.floats()) && piece.offset % kLineFloats == 0;
    const Write write = !fresh ? Write::kAdd : bypass ? Write::kBypass : Write::kReplace;
    const float* position = buffer_.position(piece.chunk) + piece.offset;
    const float* in_flight = buffer_.in_flight(piece.chunk) + piece.offset;
    const Parts parts{position, stripe.in_flight & Buffer::bit(piece.chunk) ? in_flight : position};
    shares.moderate = piece.moderate;
    hand_over(piece.mine, base, piece.shared, lead_of(piece), pending, write, shares, parts,
              piece.count);
    if (piece.segment->format != Format::kFloat32) {
      store(*piece.segment, piece.start, base, piece.count);
    }
  }

  void finish_begun_chunk() {
    if (!begun_chunk_) return;
    float* pending = buffer_.pending(*begun_chunk_);
    std::fill(pending + begun_floats_, pending + buffer_.chunk_floats(), 0.0f);
    finished_ |= Buffer::bit(*begun_chunk_);
    begun_chunk_.reset();
    begun_floats_ = 0;
  }

  Merger& merger_;
  Buffer& buffer_;
  const Segments& segments_;
  const Recipe& recipe_;
  const uint64_t stride_ = record_stride(buffer_.floats());
  size_t next_segment_ = 0;
  size_t next_span_ = 0;
  std::vector<Piece> pieces_;
  // The chunk whose pending part this merge began, and how much of it has been written.
  std::optional<uint32_t> begun_chunk_;
  uint32_t begun_floats_ = 0;
  uint64_t finished_ = 0;  // This stripe's chunks that were begun, and have yet to be flagged.
  alignas(64) float shared_[kBlockFloats];
  alignas(64) float widened_[kBlockFloats];
};

void Merger::Unmap::operator()(void* pages) const { munmap(pages, bytes); }

Merger::Pages Merger::zeroed_pages(size_t bytes) const {
  bytes = std::max<size_t>(bytes, 1);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, bytes, buffer_->sparse() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  madvise(pages, bytes, MADV_WIPEONFORK);  // Else a data loader's fork has every page copied.
  return Pages(pages, Unmap{bytes});
}

Merger::Merger(std::shared_ptr<Buffer> buffer, std::vector<Span> averaged)
    : buffer_(std::move(buffer)),
      averaged_(std::move(averaged)),
      base_(zeroed_pages((kStaggerFloats + floats()) * sizeof(float))),
      leads_(floats() / kBlockFloats + 1),
      record_(4 * ((floats() + record_stride(floats()) - 1) / record_stride(floats()))) {
  uint64_t last = 0;
  for (const auto& [begin, end] : averaged_) {
    if (begin < last || end < begin || end > floats()) {
      throw std::invalid_argument("the averaged spans must be in order and inside the buffer");
    }
    last = end;
  }
  if (!buffer_->sparse()) buffer_->read(base());
}

void Merger::check(const Segments& segments) const {
  uint64_t last = 0;
  for (const Segment& segment : segments) {
    if (segment.start < last || segment.start > floats() ||
        segment.count > floats() - segment.start) {
      throw std::invalid_argument("the segments must be in order and inside the buffer");
    }
    last = segment.start + segment.count;
  }
}

void Merger::take(const Segments& segments) {
  check(segments);
  const uint32_t chunk_floats = buffer_->chunk_floats();
  for (const Segment& segment : segments) {
    const uint64_t end = segment.start + segment.count;
    for (uint64_t start = segment.start, count; start < end; start += count) {
      const uint32_t chunk = start / chunk_floats;
      const uint32_t offset = start % chunk_floats;
      count = std::min<uint64_t>(end - start, chunk_floats - offset);
      StripeLock lock(buffer_->stripe_of(chunk));
      const float* values = buffer_->value(chunk, offset, count, base() + start);
      if (values != base() + start) std::copy_n(values, count, base() + start);
      store(segment, start, values, count);
    }
  }
}

void Merger::discard_change(const Segments& segments, Span span) {
  check(segments);
  for (const Segment& segment : segments) {
    const uint64_t from = std::max(span.first, segment.start);
    const uint64_t to = std::min(span.second, segment.start + segment.count);
    if (from >= to) continue;
    const uint64_t offset = from - segment.start;
    if (segment.format == Format::kFloat32) {
      std::copy_n(static_cast<float*>(segment.weights) + offset, to - from, base() + from);
    } else {
      widen(base() + from, static_cast<uint16_t*>(segment.weights) + offset, nullptr,
            segment.format, to - from);
    }
  }
}

void Merger::discard_lead(Span span) {
  if (span.first > span.second || span.second > floats()) {
    throw std::invalid_argument("the span must be inside the buffer");
  }
  if (lead_) std::fill(lead() + span.first, lead() + span.second, 0);
}

std::optional<uint64_t> Merger::merge(const Segments& segments, const Recipe& recipe) {
  check(segments);
  if (!recipe.solvers) throw std::invalid_argument("a merge needs at least one solver");
  if (recipe.look_ahead && !lead_) lead_ = zeroed_pages(floats() * sizeof(uint16_t));
  const uint64_t begin = segments.empty() ? 0 : segments.front().start;
  const uint64_t end = segments.empty() ? 0 : segments.back().start + segments.back().count;
  const uint64_t stripe_floats = uint64_t{kStripeChunks} * buffer_->chunk_floats();
  const uint64_t ring_floats = std::max(kMinRingFloats, floats() / kRingsPerMerge);
  const uint64_t ring_stripes = (ring_floats + stripe_floats - 1) / stripe_floats;

  std::atomic<uint64_t> next_stripe = begin / stripe_floats, bad = kNowhere;
  const auto work = [&] {
    Sweep sweep(*this, segments, recipe);
    for (uint64_t stripe; bad == kNowhere && (stripe = next_stripe++) * stripe_floats < end;) {
      const uint64_t start = stripe * stripe_floats;
      const uint64_t found = sweep.merge_stripe(start, std::min(end, start + stripe_floats));
      if (found != kNowhere) bad = found;
      if ((stripe + 1) % ring_stripes == 0) buffer_->announce_change();
    }
  };
  {
    std::vector<std::jthread> helpers;
    const uint64_t threads = std::min<uint64_t>(recipe.threads, (end - begin) / kMinThreadFloats);
    try {
      while (helpers.size() + 1 < threads) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // Fewer threads do the same work.
    }
    work();
  }
  ticket_ = ++buffer_->control().tickets;
  buffer_->announce_change();
  return bad == kNowhere ? std::nullopt : std::optional<uint64_t>(bad);
}

}  // namespace ibsync
