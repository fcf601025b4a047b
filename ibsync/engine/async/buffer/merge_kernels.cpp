#include "async/buffer/merge_kernels.h"

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <type_traits>

#include "cuda/narrow.h"
#include "async/buffer/lanes.h"
#include "simd.h"

namespace ibsync {
namespace {

constexpr size_t kScanFloats = 1024;
constexpr float kLargestLead = 1e38f;  // Finite in bfloat16 too.

IBSYNC_INLINE float limit(float value, float most = FLT_MAX) {
  value = value < most ? value : most;
  return value > -most ? value : -most;
}

// These two take whole lines only. They share the prefetching, so that memory is busy during both.
template <class Lanes, bool kLeads>
Products multiply_lines(const float* weights, const float* base, const float* shared,
                        const uint16_t* lead, size_t count) {
  using Floats = typename Lanes::Floats;
  Floats dr{}, rr{}, dd{}, dl{}, ll{}, lr{};
  for (size_t line = 0; line < count; line += kLineFloats) {
    prefetch(weights + kAheadFloats + line);
    prefetch(base + kAheadFloats + line);
    for (size_t i = line; i < line + kLineFloats; i += Lanes::count) {
      const Floats d = Lanes::at(weights + i) - Lanes::at(base + i);
      const Floats r = Lanes::at(shared + i) - Lanes::at(base + i);
      dr += d * r, rr += r * r, dd += d * d;
      if constexpr (kLeads) {
        typename Lanes::Words halves;
        Lanes::load_halves(halves, lead + i);
        const Floats l = Floats(halves << 16);
        dl += d * l, ll += l * l, lr += l * r;
      }
    }
  }
  if constexpr (!kLeads) return {Lanes::sum(dr), Lanes::sum(rr), Lanes::sum(dd)};
  return {Lanes::sum(dr), Lanes::sum(rr), Lanes::sum(dd),
          Lanes::sum(dl), Lanes::sum(ll), Lanes::sum(lr)};
}

template <class Lanes, bool kLeads, Write kWrite>
void hand_over_lines(float* weights, float* base, const float* shared, uint16_t* lead,
                     float* pending, Shares shares, Parts parts, size_t count) {
  using Floats = typename Lanes::Floats;
  for (size_t line = 0; line < count; line += kLineFloats) {
    prefetch(parts.position + kAheadFloats + line);
    prefetch(parts.in_flight + kAheadFloats + line);
    if (kWrite != Write::kBypass) prefetch(pending + kAheadFloats + line);
    if (kLeads) prefetch(lead + kAheadFloats + line);
    for (size_t i = line; i < line + kLineFloats; i += Lanes::count) {
      const Floats from = Lanes::at(base + i), others = Lanes::at(shared + i);
      const Floats d = Lanes::at(weights + i) - from;
      Floats delta = shares.own * d - shares.overlap * (others - from);
      if constexpr (kLeads) {
        // The lead is handed over as it is stored, so that taking it back leaves nothing.
        typename Lanes::Words last, ahead = typename Lanes::Words(shares.ahead * d) >> 16;
        Lanes::load_halves(last, lead + i);
        Lanes::store_halves(lead + i, ahead);
        delta += Floats(ahead << 16) - Floats(last << 16);
      }
      Lanes::at(weights + i) = Lanes::at(base + i) = others + delta;
      if constexpr (kWrite == Write::kAdd) delta += Lanes::at(pending + i);
      if constexpr (kWrite == Write::kBypass) {
        Lanes::bypass_cache(pending + i, delta);
      } else {
        Lanes::at(pending + i) = delta;
      }
    }
  }
}

// The bits of the largest change, which sort as its magnitude does, with NaN at the top. With no
// change, those of any lead.
IBSYNC_KERNEL int largest_bits(const float* weights, const float* base, const uint16_t* lead,
                               size_t count) {
  int largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const int size = bits_of(weights[i] - base[i]) & 0x7fffffff;
    largest = largest > size ? largest : size;
  }
  for (size_t i = 0; lead && !largest && i < count; ++i) largest = lead[i] & 0x7fff;
  return largest;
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

Survey survey(const float* weights, const float* base, const float* shared, const uint16_t* lead,
              size_t count) {
  const size_t whole = count / kLineFloats * kLineFloats;
  Products sums = with_widest_lanes([=]<class Lanes>(Lanes) {
    return lead ? multiply_lines<Lanes, true>(weights, base, shared, lead, whole)
                : multiply_lines<Lanes, false>(weights, base, shared, lead, whole);
  });
  for (size_t i = whole; i < count; ++i) {
    const float d = weights[i] - base[i], r = shared[i] - base[i];
    const float l = lead ? Bfloat16::widen(lead[i]) : 0;
    sums += {d * r, r * r, d * d, d * l, l * l, l * r};
  }
  const bool moderate = sums.dd + sums.rr + sums.ll < FLT_MAX;
  if (moderate && sums.dd > 0) return {sums, true, true, true};

  // The squares have overflowed or vanished, and tell nothing.
  const int largest = largest_bits(weights, base, lead, count);
  return {sums, largest<0x7f800000, largest> 0, moderate};
}

IBSYNC_KERNEL bool untouched(const float* weights, const float* base, size_t count) {
  const size_t quarter = count / 4 / kLineFloats * kLineFloats;
  const auto differences_at = [=](size_t i) { return bits_of(weights[i]) ^ bits_of(base[i]); };
  // The processor fetches ahead in each page that is being read, so four places go faster than one.
  for (size_t from = 0; from < quarter; from += kScanFloats) {
    const size_t to = std::min(quarter, from + kScanFloats);
    unsigned differences = 0;
#pragma omp simd reduction(| : differences)
    for (size_t i = from; i < to; ++i) {
      differences |= differences_at(i) | differences_at(i + quarter) |
                     differences_at(i + 2 * quarter) | differences_at(i + 3 * quarter);
    }
    if (differences) return false;
  }
  return std::memcmp(weights + 4 * quarter, base + 4 * quarter,
                     (count - 4 * quarter) * sizeof(float)) == 0;
}

void hand_over(float* weights, float* base, const float* shared, uint16_t* lead, float* pending,
               Write write, Shares shares, Parts parts, size_t count) {
  const size_t whole = shares.moderate ? count / kLineFloats * kLineFloats : 0;
  with_widest_lanes([&]<class Lanes>(Lanes) {
    const auto lines = [&](auto leads) {
      if (write == Write::kAdd) {
        hand_over_lines<Lanes, leads(), Write::kAdd>(weights, base, shared, lead, pending, shares,
                                                     parts, whole);
      } else if (write == Write::kReplace) {
        hand_over_lines<Lanes, leads(), Write::kReplace>(weights, base, shared, lead, pending,
                                                         shares, parts, whole);
      } else {
        hand_over_lines<Lanes, leads(), Write::kBypass>(weights, base, shared, lead, pending,
                                                        shares, parts, whole);
      }
    };
    lead ? lines(std::true_type()) : lines(std::false_type());
  });
  for (size_t i = whole; i < count; ++i) {
    const float d = weights[i] - base[i];
    float delta = shares.own * d - shares.overlap * limit(shared[i] - base[i]);
    if (lead) {
      const uint16_t ahead = bits_of(limit(shares.ahead * d, kLargestLead)) >> 16;
      delta += Bfloat16::widen(ahead) - Bfloat16::widen(lead[i]);
      lead[i] = ahead;
    }
    delta = limit(delta);
    weights[i] = base[i] = limit(shared[i] + delta);
    pending[i] = write == Write::kAdd ? limit(pending[i] + delta) : delta;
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
