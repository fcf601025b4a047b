#include "async/protocol/code.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "simd.h"

namespace ibsync {
namespace {

constexpr int kFractionBits = 23;
constexpr uint32_t kFraction = (1 << kFractionBits) - 1;
constexpr int kMostBits = 24;          // Of a multiple.
constexpr int kLargestExponent = 253;  // Biased. The reciprocal of such a step is normal too.
// The code's second byte has two orders of four bits. This in place of the gaps' means no gaps.
constexpr int kDense = 15;

// These bits sort as the magnitudes do.
inline int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & 0x7fffffff; }
inline float power_of_two(int biased) { return std::bit_cast<float>(biased << kFractionBits); }

struct Extent {
  int32_t largest_bits;
  uint32_t nonzero;
  double sum;  // Of the magnitudes.
};

IBSYNC_KERNEL Extent measure(const float* values, size_t count) {
  int32_t largest = 0;
  uint32_t nonzero = 0;
  double sum = 0;
#pragma omp simd reduction(max : largest) reduction(+ : nonzero, sum)
  for (size_t i = 0; i < count; ++i) {
    const int32_t bits = magnitude_bits(values[i]);
    largest = largest > bits ? largest : bits;
    nonzero += bits != 0;
    sum += std::fabs(values[i]);
  }
  return {largest, nonzero, sum};
}

// The biased exponent of the largest power of two of which all are multiples.
IBSYNC_KERNEL int common_exponent(const float* values, size_t count) {
  int least = kLargestExponent;
#pragma omp simd reduction(min : least)
  for (size_t i = 0; i < count; ++i) {
    const int32_t bits = magnitude_bits(values[i]), digits = (bits & kFraction) | (kFraction + 1);
    const int lowest = (std::bit_cast<int32_t>(float(digits & -digits)) >> kFractionBits) - 127;
    const int exponent = bits ? (bits >> kFractionBits) - kFractionBits + lowest : least;
    least = least < exponent ? least : exponent;
  }
  return least;
}

// A magnitude that about `wanted` of the values reach, and at least one.
int32_t threshold_bits(const float* values, size_t count, int32_t largest_bits, size_t wanted) {
  constexpr int kBins = 256, kBinShift = kFractionBits - 5;  // 32 in each octave.
  uint32_t counts[kBins] = {};
  for (size_t i = 0; i < count; ++i) {
    ++counts[std::min((largest_bits - magnitude_bits(values[i])) >> kBinShift, kBins - 1)];
  }
  int bin = 0;
  for (size_t reached = counts[0]; reached < wanted && bin + 1 < kBins;) reached += counts[++bin];
  return std::max(0, largest_bits - ((bin + 1) << kBinShift) + 1);
}

IBSYNC_KERNEL bool truncate(float* __restrict values, float* __restrict rounded, size_t count,
                            int32_t least_bits, float step) {
  const float reciprocal = 1 / step;
  int32_t left = 0;
#pragma omp simd reduction(| : left)
  for (size_t i = 0; i < count; ++i) {
    const int32_t kept = -int32_t(magnitude_bits(values[i]) >= least_bits);
    rounded[i] = float(int32_t(values[i] * reciprocal) & kept) * step;
    values[i] -= rounded[i];
    left |= magnitude_bits(values[i]);
  }
  return left;
}

// Both write and read numbers in the exponential Golomb code, from the lowest bit of a byte up.
class BitWriter {
 public:
  // There must be room for 16 bytes after `end`.
  BitWriter(uint8_t* begin, uint8_t* end) : next_(begin), end_(end) {}

  bool overflowed() const { return next_ >= end_; }
  uint8_t* end() const { return next_ + (filled_ > 0); }

  void put(uint32_t number, int order) {
    const uint64_t shifted = number + (uint64_t{1} << order);
    const int digits = std::bit_width(shifted) - 1, zeros = digits - order;
    word_ |= ((shifted ^ uint64_t{1} << digits) << 1 | 1) << zeros << filled_;
    filled_ += zeros + 1 + digits;
    std::memcpy(next_, &word_, sizeof word_);
    next_ += filled_ / 8;
    word_ >>= filled_ & ~7;
    filled_ &= 7;
  }

 private:
  uint8_t *next_, *end_;
  uint64_t word_ = 0;
  int filled_ = 0;
};

class BitReader {
 public:
  explicit BitReader(Bytes bytes) : bytes_(bytes) {}

  bool failed() const { return at_ > 8 * bytes_.size(); }

  uint32_t get(int order) {
    uint64_t word = 0;
    if (at_ / 8 + sizeof word <= bytes_.size()) [[likely]] {
      std::memcpy(&word, &bytes_[at_ / 8], sizeof word);
    } else if (at_ / 8 < bytes_.size()) {
      std::memcpy(&word, &bytes_[at_ / 8], bytes_.size() - at_ / 8);
    }
    word >>= at_ % 8;
    const int zeros = std::countr_zero(word), digits = zeros + order;
    if (digits > kMostBits + 1) {
      at_ = 8 * bytes_.size() + 1;
      return 0;
    }
    at_ += zeros + 1 + digits;
    const uint32_t top = 1u << digits;
    return top + (word >> (zeros + 1) & (top - 1)) - (1u << order);
  }

 private:
  Bytes bytes_;
  size_t at_ = 0;
};

int order_for(double mean) { return std::clamp(std::ilogb(mean * 0.9 + 0.5), 0, kDense - 1); }

}  // namespace

bool round_off(float* values, float* rounded, size_t count, Precision precision) {
  // With gaps and signs, these shares of the values take the bits that their precisions allow.
  constexpr double kSparseShares[] = {0.28, 0.12, 0.05, 0.02};
  const Extent extent = measure(values, count);
  int32_t least_bits = 0, step_bits;
  if (precision >= Precision::kSparse2) {
    const double share = kSparseShares[int(precision) - int(Precision::kSparse2)];
    step_bits = least_bits = threshold_bits(values, count, extent.largest_bits, share * count);
  } else {
    const double steps_in_mean = precision == Precision::kInt8 ? 24 : 1.7;
    step_bits = magnitude_bits(extent.sum / std::max(1u, extent.nonzero) / steps_in_mean);
  }
  const int finest = std::max(1, (extent.largest_bits >> kFractionBits) - 16);
  const int exponent = std::clamp(step_bits >> kFractionBits, finest, kLargestExponent);
  return truncate(values, rounded, count, least_bits, power_of_two(exponent));
}

bool encode(const float* values, size_t count, size_t most_bytes, std::vector<uint8_t>& code) {
  const Extent extent = measure(values, count);
  if (!extent.nonzero) return true;
  const int exponent = common_exponent(values, count);
  if (exponent < 1 || (extent.largest_bits >> kFractionBits) - exponent >= kMostBits ||
      extent.largest_bits >= 0x7f800000 || most_bytes < 3) {
    return false;
  }
  const float reciprocal = 1 / power_of_two(exponent);
  const double steps = extent.sum * reciprocal;
  const bool dense = extent.nonzero > count * 0.6;
  const int gap_order = dense ? kDense : order_for(double(count - extent.nonzero) / extent.nonzero);
  const int order =
      dense ? order_for(2 * steps / count) : std::max(1, order_for(2 * steps / extent.nonzero - 1));

  const size_t begin = code.size();
  code.resize(begin + most_bytes + 24);
  code[begin] = exponent;
  code[begin + 1] = gap_order << 4 | order;
  BitWriter writer(&code[begin + 2], &code[begin + most_bytes]);
  uint32_t gap = 0;
  for (size_t i = 0; i < count && !writer.overflowed(); ++i) {
    const int32_t multiple = values[i] * reciprocal;
    const uint32_t folded = 2 * std::abs(multiple) - (multiple < 0);  // 0, -1, 1, -2, ...
    if (dense) {
      writer.put(folded, order);
    } else if (multiple) {
      writer.put(gap, gap_order);
      writer.put(folded - 1, order);
      gap = 0;
    } else {
      ++gap;
    }
  }
  if (gap && !writer.overflowed()) writer.put(gap, gap_order);
  const bool fits = !writer.overflowed();
  code.resize(fits ? writer.end() - code.data() : begin);
  return fits;
}

bool decode(Bytes code, float* values, size_t count) {
  std::fill_n(values, count, 0.0f);
  if (code.empty()) return true;
  if (code.size() < 3 || code[0] < 1 || code[0] > kLargestExponent) return false;
  const float step = power_of_two(code[0]);
  const int gap_order = code[1] >> 4, order = code[1] & 15;
  const bool dense = gap_order == kDense;
  BitReader reader(code.subspan(2));
  for (size_t i = 0; i < count && !reader.failed(); ++i) {
    if (!dense && (i += reader.get(gap_order)) >= count) break;
    const int32_t folded = reader.get(order) + !dense;
    values[i] = float((folded >> 1) ^ -(folded & 1)) * step;
  }
  return !reader.failed();
}

}  // namespace ibsync
