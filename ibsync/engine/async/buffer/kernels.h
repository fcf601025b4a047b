// The loops that touch every weight. Sums saturate, so finite inputs never give an infinity.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ibsync {

// target += source. The source may be unaligned, as it is inside a datagram.
void accumulate(float* target, const void* source, size_t count);

// target = source, for a multiple of 16 floats.
void overwrite(float* target, const void* source, size_t count);
// The same from a line's start on, without reading the target into the cache first.
void overwrite_uncached(float* target, const void* source, size_t count);

// Whether every bit is zero.
inline bool is_blank(const void* values, size_t count) {
  const auto* bytes = static_cast<const char*>(values);
  return !*bytes && !std::memcmp(bytes, bytes + 1, count * sizeof(float) - 1);
}

// target = source, except where the source is NaN.
void assign(float* target, const void* source, size_t count);

// As accumulate(), from bf16, the upper halves of floats.
void accumulate_bf16(float* target, const void* source, size_t count);

// Adds `residual` to `values`, rounds them to bf16, and leaves what that lost in `residual`.
void round_to_bf16(float* values, float* residual, size_t count);
void pack_bf16(uint16_t* target, const void* rounded_floats, size_t count);

// target = first + second + third, where `third` may be null.
void add_up(float* target, const float* first, const float* second, const float* third,
            size_t count);

}  // namespace ibsync
