#include "merge_kernels.h"

#include <algorithm>
#include <cfloat>

#include "cuda/narrow.h"
#include "merge.h"
#include "simd.h"

namespace ibsync {
namespace {

constexpr size_t kLineFloats = 16;
constexpr size_t kRunFloats = 4 * kLineFloats;
constexpr size_t kScanFloats = 4096;
constexpr float kLargestLead = 1e38f;  // Finite in bfloat16 too.

template <bool kSaturate = true>
IBSYNC_INLINE float limit(float value, float most = FLT_MAX) {
  if constexpr (!kSaturate) return value;
  value = value < most ? value : most;
  return value > -most ? value : -most;
}

template <bool kLeads>
IBSYNC_INLINE Survey survey_with(const float* weights, const float* base, const float* shared,
                                 const uint16_t* lead, size_t count) {
  float dr = 0, rr = 0, dd = 0, dl = 0, ll = 0, lr = 0;
#pragma omp simd reduction(+ : dr, rr, dd, dl, ll, lr)
  for (size_t i = 0; i < count; ++i) {
    const float d = weights[i] - base[i];
    const float r = shared[i] - base[i];
    dr += d * r;
    rr += r * r;
    dd += d * d;
    if constexpr (kLeads) {
      const float l = Bfloat16::widen(lead[i]);
      dl += d * l;
      ll += l * l;
      lr += l * r;
    }
  }
  const bool moderate = dd + rr + ll < FLT_MAX;
  if (moderate && dd > 0) return {{dr, rr, dd, dl, ll, lr}, true, true, true};

  // The squares have overflowed or vanished, and tell nothing.
  int largest = 0;  // The bits of a magnitude, which sort as its value does, with NaN at the top.
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const int size = bits_of(weights[i] - base[i]) & 0x7fffffff;
    const int lead_size = kLeads ? lead[i] & 0x7fff : 0;
    const int larger = size > lead_size ? size : lead_size;
    largest = largest > larger ? largest : larger;
  }
  const bool finite = largest < 0x7f800000;
  return {{dr, rr, dd, dl, ll, lr}, finite, largest > 0, moderate};
}

template <bool kLeads, bool kAccumulate, bool kSaturate>
IBSYNC_INLINE void hand_over_run(float* __restrict weights, float* __restrict base,
                                 const float* __restrict shared, uint16_t* __restrict lead,
                                 float* __restrict pending, Shares shares, size_t from,
                                 size_t count) {
#pragma omp simd
  for (size_t i = from; i < from + count; ++i) {
    const float d = weights[i] - base[i];
    float delta = shares.own * d - shares.overlap * limit<kSaturate>(shared[i] - base[i]);
    if constexpr (kLeads) {
      // The lead is handed over as it is stored, so that taking it back leaves nothing.
      const unsigned ahead = bits_of(limit<kSaturate>(shares.ahead * d, kLargestLead)) & 0xffff0000;
      delta += float_of(ahead) - Bfloat16::widen(lead[i]);
      lead[i] = ahead >> 16;
    }
    delta = limit<kSaturate>(delta);
    weights[i] = base[i] = limit<kSaturate>(shared[i] + delta);
    pending[i] = kAccumulate ? limit<kSaturate>(pending[i] + delta) : delta;
  }
}

template <bool kLeads, bool kAccumulate>
IBSYNC_INLINE void hand_over_with(float* weights, float* base, const float* shared, uint16_t* lead,
                                  float* pending, Shares shares, Upcoming upcoming, size_t count) {
  size_t from = 0;
  for (; shares.moderate && from + kRunFloats <= count; from += kRunFloats) {
    for (size_t i = from; i < from + kRunFloats; i += kLineFloats) {
      __builtin_prefetch(upcoming.weights + i);
      __builtin_prefetch(upcoming.position + i);
      __builtin_prefetch(upcoming.in_flight + i);
      __builtin_prefetch(base + kBlockFloats + i);
      __builtin_prefetch(pending + kBlockFloats + i);
      if (kLeads && i % (2 * kLineFloats) == 0) __builtin_prefetch(lead + kBlockFloats + i);
    }
    hand_over_run<kLeads, kAccumulate, false>(weights, base, shared, lead, pending, shares, from,
                                              kRunFloats);
  }
  hand_over_run<kLeads, kAccumulate, true>(weights, base, shared, lead, pending, shares, from,
                                           count - from);
}

template <class Narrow>
IBSYNC_INLINE void widen_with(float* __restrict values, const uint16_t* weights, const float* base,
                              size_t count) {
  if (base) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) values[i] = base[i] + change_of<Narrow>(weights[i], base[i]);
  } else {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) values[i] = Narrow::widen(weights[i]);
  }
}

template <class Narrow>
IBSYNC_INLINE void narrow_with(uint16_t* __restrict weights, const float* values, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) weights[i] = Narrow::narrow(values[i]);
}

}  // namespace

IBSYNC_KERNEL Survey survey(const float* weights, const float* base, const float* shared,
                            const uint16_t* lead, size_t count) {
  return lead ? survey_with<true>(weights, base, shared, lead, count)
              : survey_with<false>(weights, base, shared, lead, count);
}

IBSYNC_KERNEL bool untouched(const float* weights, const float* base, const uint16_t* lead,
                             size_t count) {
  for (size_t from = 0; from < count; from += kScanFloats) {
    const size_t to = std::min(count, from + kScanFloats);
    unsigned differences = 0;
#pragma omp simd reduction(| : differences)
    for (size_t i = from; i < to; ++i) differences |= bits_of(weights[i]) ^ bits_of(base[i]);
    if (lead) {
#pragma omp simd reduction(| : differences)
      for (size_t i = from; i < to; ++i) differences |= lead[i] & 0x7fff;
    }
    if (differences) return false;
  }
  return true;
}

IBSYNC_KERNEL void hand_over(float* weights, float* base, const float* shared, uint16_t* lead,
                             float* pending, bool accumulate, Shares shares, Upcoming upcoming,
                             size_t count) {
  if (lead && accumulate) {
    hand_over_with<true, true>(weights, base, shared, lead, pending, shares, upcoming, count);
  } else if (lead) {
    hand_over_with<true, false>(weights, base, shared, lead, pending, shares, upcoming, count);
  } else if (accumulate) {
    hand_over_with<false, true>(weights, base, shared, lead, pending, shares, upcoming, count);
  } else {
    hand_over_with<false, false>(weights, base, shared, lead, pending, shares, upcoming, count);
  }
}

IBSYNC_KERNEL void hand_over_all(const float* __restrict weights, float* __restrict base,
                                 float* __restrict pending, bool accumulate, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const float delta = weights[i] - base[i];
    base[i] = weights[i];
    pending[i] = accumulate ? limit(pending[i] + delta) : delta;
  }
}

IBSYNC_KERNEL void widen(float* values, const uint16_t* weights, const float* base, Format format,
                         size_t count) {
  if (format == Format::kBfloat16) {
    widen_with<Bfloat16>(values, weights, base, count);
  } else {
    widen_with<Float16>(values, weights, base, count);
  }
}

IBSYNC_KERNEL void narrow(uint16_t* weights, const float* values, Format format, size_t count) {
  if (format == Format::kBfloat16) {
    narrow_with<Bfloat16>(weights, values, count);
  } else {
    narrow_with<Float16>(weights, values, count);
  }
}

}  // namespace ibsync
