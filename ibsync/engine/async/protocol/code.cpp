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
constexpr size_t kRun = 64;    // Values that are prepared together, with one bit each in a mask.
constexpr size_t kGroup = 4;   // Dense values that usually fit in one write or read.
constexpr int kWordBits = 56;  // What one write or read can hold, wherever in a byte it starts.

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
    const int if_zero = -int(bits == 0) & 0xffff;  // Without a branch, so that it is vectorised.
    const int exponent = (bits >> kFractionBits) - kFractionBits + lowest + if_zero;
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

// Numbers the multiples of a step in the order 0, -1, 1, -2, ...
inline uint32_t fold(float value, float reciprocal) {
  const int32_t multiple = value * reciprocal;
  return multiple << 1 ^ multiple >> 31;
}

inline float unfold(int32_t folded, float step) {
  return float(folded >> 1 ^ -(folded & 1)) * step;
}

// A number in the exponential Golomb code, from the lowest bit up.
struct Codeword {
  uint64_t bits;
  int length;
};

inline Codeword codeword(uint32_t number, int order) {
  const int32_t shifted = number + (1 << order);
  // The highest bit is a float's exponent. Without the bit below it, the float cannot round up.
  const int digits = (magnitude_bits(float(shifted & ~(shifted >> 1))) >> kFractionBits) - 127;
  const int zeros = digits - order;
  const uint32_t tail = (shifted ^ 1 << digits) << 1 | 1;
  return {uint64_t{tail} << uint64_t(zeros), zeros + 1 + digits};
}

IBSYNC_KERNEL void find_codewords(const float* values, size_t count, float reciprocal, int order,
                                  uint64_t* __restrict bits, int* __restrict lengths) {
  for (size_t i = 0; i < count; ++i) {
    const Codeword word = codeword(fold(values[i], reciprocal), order);
    bits[i] = word.bits;
    lengths[i] = word.length;
  }
}

IBSYNC_KERNEL uint64_t nonzero_mask(const float* values, size_t count) {
  uint64_t mask = 0;
  for (size_t first = 0; first < count; first += 32) {
    const int size = std::min<size_t>(32, count - first);
    uint32_t half = 0;
#pragma omp simd reduction(| : half)
    for (int i = 0; i < size; ++i) half |= uint32_t(magnitude_bits(values[first + i]) != 0) << i;
    mask |= uint64_t{half} << first;
  }
  return mask;
}

class BitWriter {
 public:
  // There must be room for kSlackBytes after `end`, as only runs are checked for an overflow.
  static constexpr size_t kSlackBytes = (2 * kRun + 2) * sizeof(uint64_t);
  BitWriter(uint8_t* begin, uint8_t* end) : next_(begin), end_(end) {}

  bool overflowed() const { return next_ >= end_; }
  uint8_t* end() const { return next_ + (filled_ > 0); }

  void put(Codeword word) {
    word_ |= word.bits << filled_;
    filled_ += word.length;
    std::memcpy(next_, &word_, sizeof word_);
    next_ += filled_ / 8;
    word_ >>= filled_ & ~7;
    filled_ &= 7;
  }

 private:
  uint8_t *next_, *end_;
  uint64_t word_ = 0;
  unsigned filled_ = 0;
};

class BitReader {
 public:
  explicit BitReader(Bytes bytes) : bytes_(bytes) {}

  bool failed() const { return at_ > 8 * bytes_.size(); }

  uint32_t get(int order) {
    const uint64_t word = peek();
    const int zeros = std::countr_zero(word), digits = zeros + order;
    if (digits > kMostBits + 1) {
      at_ = 8 * bytes_.size() + 1;
      return 0;
    }
    at_ += zeros + 1 + digits;
    return number(word >> (zeros + 1), digits, order);
  }

  // Reads kGroup numbers, or nothing if they are not all in one word.
  bool get_group(int order, uint32_t* numbers) {
    uint64_t word = peek();
    int length = 0, all_digits = 0;
    for (size_t i = 0; i < kGroup; ++i) {
      const int zeros = std::countr_zero(word | 1 << 15), digits = zeros + order;
      numbers[i] = number(word >> (zeros + 1), digits, order);
      word >>= 2 * zeros + 1 + order;
      length += 2 * zeros + 1 + order;
      all_digits |= digits + 1;
    }
    const bool fits = length <= kWordBits && all_digits < 16;
    at_ += fits ? length : 0;
    return fits;
  }

 private:
  static uint32_t number(uint64_t tail, int digits, int order) {
    const uint32_t top = 1u << digits;
    return top + (tail & (top - 1)) - (1u << order);
  }

  uint64_t peek() const {
    uint64_t word = 0;
    if (at_ / 8 + sizeof word <= bytes_.size()) [[likely]] {
      std::memcpy(&word, &bytes_[at_ / 8], sizeof word);
    } else {
      for (size_t i = bytes_.size(); i > at_ / 8; --i) word = word << 8 | bytes_[i - 1];
    }
    return word >> at_ % 8;
  }

  Bytes bytes_;
  size_t at_ = 0;
};

BitWriter write_dense(BitWriter writer, const float* values, size_t count, float reciprocal,
                      int order) {
  for (size_t first = 0; first < count && !writer.overflowed(); first += kRun) {
    const size_t size = std::min(kRun, count - first);
    uint64_t bits[kRun];
    int lengths[kRun];
    find_codewords(values + first, size, reciprocal, order, bits, lengths);
    size_t i = 0;
    for (; i + kGroup <= size; i += kGroup) {
      Codeword group{};
      for (size_t k = i; k < i + kGroup; ++k) {
        group = {group.bits | bits[k] << (group.length & 63), group.length + lengths[k]};
      }
      if (group.length > kWordBits) break;
      writer.put(group);
    }
    for (; i < size; ++i) writer.put({bits[i], lengths[i]});
  }
  return writer;
}

BitWriter write_sparse(BitWriter writer, const float* values, size_t count, float reciprocal,
                       int order, int gap_order) {
  size_t gap_start = 0;
  for (size_t first = 0; first < count && !writer.overflowed(); first += kRun) {
    uint64_t mask = nonzero_mask(values + first, std::min(kRun, count - first));
    for (; mask; mask &= mask - 1) {
      const size_t i = first + std::countr_zero(mask);
      writer.put(codeword(i - gap_start, gap_order));
      writer.put(codeword(fold(values[i], reciprocal) - 1, order));
      gap_start = i + 1;
    }
  }
  if (gap_start < count && !writer.overflowed()) writer.put(codeword(count - gap_start, gap_order));
  return writer;
}

IBSYNC_KERNEL void unfold_all(const uint32_t* folded, size_t count, float step, float* values) {
  for (size_t i = 0; i < count; ++i) values[i] = unfold(folded[i], step);
}

bool read_dense(BitReader reader, float* values, size_t count, float step, int order) {
  for (size_t first = 0; first < count && !reader.failed(); first += kRun) {
    const size_t size = std::min(kRun, count - first);
    uint32_t folded[kRun];
    size_t i = 0;
    while (i + kGroup <= size && reader.get_group(order, folded + i)) i += kGroup;
    for (; i < size; ++i) folded[i] = reader.get(order);
    unfold_all(folded, size, step, values + first);
  }
  return !reader.failed();
}

bool read_sparse(BitReader reader, float* values, size_t count, float step, int order,
                 int gap_order) {
  for (size_t i = 0; i < count && !reader.failed(); ++i) {
    if ((i += reader.get(gap_order)) >= count) break;
    values[i] = unfold(reader.get(order) + 1, step);
  }
  return !reader.failed();
}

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
  code.resize(begin + most_bytes + BitWriter::kSlackBytes);
  code[begin] = exponent;
  code[begin + 1] = gap_order << 4 | order;
  BitWriter writer(&code[begin + 2], &code[begin + most_bytes]);
  writer = dense ? write_dense(writer, values, count, reciprocal, order)
                 : write_sparse(writer, values, count, reciprocal, order, gap_order);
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
  const BitReader reader(code.subspan(2));
  return gap_order == kDense ? read_dense(reader, values, count, step, order)
                             : read_sparse(reader, values, count, step, order, gap_order);
}

}  // namespace ibsync
