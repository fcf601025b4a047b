// The loops that touch every weight. Sums saturate, so finite inputs never give an infinity.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ibsync {

// target += source. The source may be unaligned, as it is inside a datagram.
void accumulate(float* target, const void* source, size_t count);

// The same from bf16, the upper halves of floats.
void accumulate_bf16(float* target, const void* source, size_t count);

// Adds `residual` to `values`, rounds them to bf16, and leaves what that lost in `residual`.
void round_to_bf16(float* values, float* residual, size_t count);
void pack_bf16(uint16_t* target, const void* rounded_floats, size_t count);

// target = first + second + third, where `third` may be null.
void add_up(float* target, const float* first, const float* second, const float* third,
            size_t count);

// With d = weights - base, this solver's change, and r = shared - base, the other solvers'.
struct Overlap {
  float dr = 0;
  float rr = 0;
  bool finite = true;  // Whether every d is.
};
Overlap measure_overlap(const float* weights, const float* base, const float* shared, size_t count);

// Writes delta = scale * d - overlap * r, then weights = base = shared + delta. With `accumulate`
// the delta is added to `pending`; otherwise it replaces it.
void exchange(float* weights, float* base, const float* shared, float* pending, bool accumulate,
              float scale, float overlap, size_t count);

// Like exchange(), with delta = d, but leaves the weights as they are: base = weights.
void record(const float* weights, float* base, float* pending, bool accumulate, size_t count);

}  // namespace ibsync
