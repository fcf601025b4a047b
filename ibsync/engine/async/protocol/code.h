// Compression of a chunk's changes: a lossy rounding, and a lossless code for rounded values.
//
// Rounding leaves whole multiples of a power of two. A sum of such values is again of that form, so
// an owner can pass on the sum of many ranks' deltas without rounding it a second time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "channel.h"

namespace ibsync {

// From exact to coarse. Each after kInt8 takes about half the bits of the one before.
enum class Precision : uint8_t {
  kFloat32,
  kInt8,
  kInt4,
  kSparse2,
  kSparse1,
  kSparse05,
  kSparse025
};
constexpr Precision kCoarsest = Precision::kSparse025;

// About how many bits a weight takes.
constexpr double bits_per_weight(Precision precision) {
  return precision == Precision::kFloat32 ? 32 : 16.0 / (1 << int(precision));
}

// Moves what `precision` can carry from `values` to `rounded`, and returns whether anything is
// left. It rounds towards zero, so no rank ever sees more of a change than was made: a variance
// that falls stays positive.
bool round_off(float* values, float* rounded, size_t count, Precision precision);

// Appends the code of `values`. Returns false, with `code` as it was, if they are not multiples of
// one power of two that fit in 24 bits, or need over `most_bytes`.
bool encode(const float* values, size_t count, size_t most_bytes, std::vector<uint8_t>& code);

// Returns false if the code is malformed. No value is NaN.
bool decode(Bytes code, float* values, size_t count);

}  // namespace ibsync
