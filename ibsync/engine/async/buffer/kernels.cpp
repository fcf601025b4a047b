#include "async/buffer/kernels.h"

#include <bit>
#include <cfloat>
#include <cstring>

#include "async/buffer/lanes.h"
#include "simd.h"

namespace ibsync {
namespace {

typedef float UnalignedFloat __attribute__((aligned(1), may_alias));
typedef uint16_t UnalignedHalf __attribute__((aligned(1), may_alias));

// Brings a line that is soon to be written on into the first level. Unlocking the stripe waits for
// every store that has missed it.
inline void prepare_write(float* line) { __builtin_prefetch(line + 256, 1, 3); }

inline float saturate(float value) {
  value = value < FLT_MAX ? value : FLT_MAX;
  return value > -FLT_MAX ? value : -FLT_MAX;
}

}  // namespace

IBSYNC_KERNEL void accumulate(float* __restrict target, const void* __restrict source,
                              size_t count) {
  const UnalignedFloat* values = static_cast<const UnalignedFloat*>(source);
  size_t from = 0;
  for (; from + kLineFloats <= count; from += kLineFloats) {
    prefetch(target + from + kAheadFloats);
    prefetch(values + from + kAheadFloats);
    prepare_write(target + from);
#pragma omp simd
    for (size_t i = from; i < from + kLineFloats; ++i) target[i] = saturate(target[i] + values[i]);
  }
  for (; from < count; ++from) target[from] = saturate(target[from] + values[from]);
}

IBSYNC_KERNEL void overwrite(float* __restrict target, const void* __restrict source,
                             size_t count) {
  const UnalignedFloat* values = static_cast<const UnalignedFloat*>(source);
  for (size_t from = 0; from < count; from += kLineFloats) {
    prefetch(target + from + kAheadFloats);
    prepare_write(target + from);
    std::memcpy(target + from, values + from, kLineFloats * sizeof(float));
  }
}

void overwrite_uncached(float* target, const void* source, size_t count) {
  const float* values = static_cast<const float*>(source);
  with_widest_lanes([=]<class Lanes>(Lanes) {
    for (size_t i = 0; i < count; i += Lanes::count) {
      Lanes::bypass_cache(target + i, Lanes::at(values + i));
    }
  });
  finish_bypassing();
}

IBSYNC_KERNEL void assign(float* __restrict target, const void* __restrict source, size_t count) {
  const UnalignedFloat* values = static_cast<const UnalignedFloat*>(source);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    target[i] = values[i] == values[i] ? saturate(values[i]) : target[i];
  }
}

IBSYNC_KERNEL void accumulate_bf16(float* __restrict target, const void* __restrict source,
                                   size_t count) {
  const UnalignedHalf* halves = static_cast<const UnalignedHalf*>(source);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    target[i] = saturate(target[i] + std::bit_cast<float>(uint32_t{halves[i]} << 16));
  }
}

IBSYNC_KERNEL void round_to_bf16(float* __restrict values, float* __restrict residual,
                                 size_t count) {
  constexpr uint32_t kUpperHalf = 0xffff0000, kExponent = 0x7f800000;
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const float exact = saturate(values[i] + residual[i]);
    const uint32_t bits = std::bit_cast<uint32_t>(exact), nearest = bits + 0x8000;
    const bool overflows = (nearest & kExponent) == kExponent;
    values[i] = std::bit_cast<float>((overflows ? bits : nearest) & kUpperHalf);
    residual[i] = exact - values[i];
  }
}

IBSYNC_KERNEL void pack_bf16(uint16_t* __restrict target, const void* __restrict rounded_floats,
                             size_t count) {
  const float* values = static_cast<const float*>(rounded_floats);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) target[i] = std::bit_cast<uint32_t>(values[i]) >> 16;
}

IBSYNC_KERNEL void add_up(float* __restrict target, const float* first, const float* second,
                          const float* third, size_t count) {
  if (third) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) target[i] = saturate(first[i] + second[i] + third[i]);
  } else {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) target[i] = saturate(first[i] + second[i]);
  }
}

}  // namespace ibsync
