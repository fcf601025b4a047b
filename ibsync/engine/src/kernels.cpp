#include "kernels.h"

#include <bit>
#include <cfloat>

#include "simd.h"

namespace ibsync {
namespace {

typedef float UnalignedFloat __attribute__((aligned(1), may_alias));
typedef uint16_t UnalignedHalf __attribute__((aligned(1), may_alias));

inline float saturate(float value) {
  value = value < FLT_MAX ? value : FLT_MAX;
  return value > -FLT_MAX ? value : -FLT_MAX;
}

}  // namespace

IBSYNC_KERNEL void accumulate(float* __restrict target, const void* __restrict source,
                              size_t count) {
  const UnalignedFloat* values = static_cast<const UnalignedFloat*>(source);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) target[i] = saturate(target[i] + values[i]);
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

IBSYNC_KERNEL Overlap measure_overlap(const float* weights, const float* base, const float* shared,
                                      size_t count) {
  float dr = 0, rr = 0, poison = 0;
#pragma omp simd reduction(+ : dr, rr, poison)
  for (size_t i = 0; i < count; ++i) {
    const float d = weights[i] - base[i];
    const float r = shared[i] - base[i];
    dr += d * r;
    rr += r * r;
    poison += d * 0.0f;  // NaN unless d is finite.
  }
  return {dr, rr, poison == 0};
}

IBSYNC_KERNEL void exchange(float* __restrict weights, float* __restrict base,
                            const float* __restrict shared, float* __restrict pending,
                            bool accumulate, float scale, float overlap, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const float r = saturate(shared[i] - base[i]);
    const float delta = saturate(scale * (weights[i] - base[i]) - overlap * r);
    weights[i] = base[i] = saturate(shared[i] + delta);
    pending[i] = accumulate ? saturate(pending[i] + delta) : delta;
  }
}

IBSYNC_KERNEL void record(const float* __restrict weights, float* __restrict base,
                          float* __restrict pending, bool accumulate, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const float delta = weights[i] - base[i];
    base[i] = weights[i];
    pending[i] = accumulate ? saturate(pending[i] + delta) : delta;
  }
}

}  // namespace ibsync
