#include "reduce.h"

#include <bit>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "simd.h"

namespace ibsync::collective {
namespace {

#define IBSYNC_INLINE [[gnu::always_inline]] static inline

using std::bit_cast;

// Without a branch, which would keep the loops from being vectorised.
template <class Bits>
IBSYNC_INLINE Bits choose(bool condition, Bits yes, Bits no) {
  const Bits mask = -Bits(condition);
  return (yes & mask) | (no & ~mask);
}

// A format says how a value is stored, and in which type it is computed.
template <class Number>
struct Integer {
  using Stored = Number;
  using Value = Number;
  IBSYNC_INLINE Value load(Stored stored) { return stored; }
  IBSYNC_INLINE Stored store(Value value) { return value; }
};

template <class Number>
struct Real {
  using Stored = Number;
  using Value = Number;
  IBSYNC_INLINE Value load(Stored stored) { return stored; }
  IBSYNC_INLINE Stored store(Value value) {
    return value == value ? value : std::numeric_limits<Value>::quiet_NaN();
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Value = float;
  IBSYNC_INLINE Value load(Stored stored) { return bit_cast<float>(uint32_t{stored} << 16); }
  IBSYNC_INLINE Stored store(Value value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return choose(value == value, (bits + 0x7fff + (bits >> 16 & 1)) >> 16, 0x7fc0u);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Value = float;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  IBSYNC_INLINE Value load(Stored stored) {
    const uint32_t size = stored & 0x7fff;
    const uint32_t normal = (size << 13) + choose(size >= 0x7c00, 2 * kRebias, kRebias);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    return bit_cast<float>(choose(size < 0x400, subnormal, normal) | (stored & 0x8000u) << 16);
  }
  IBSYNC_INLINE Stored store(Value value) {
    const uint32_t bits = bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of a float near one half is worth as much as that of a subnormal half.
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = choose(size < bit_cast<uint32_t>(0x1p-14f), subnormal, normal);
    const uint32_t number = choose(size < bit_cast<uint32_t>(0x1p16f), finite, 0x7c00u);
    return choose(size > 0x7f800000, 0x7e00u, number | (bits >> 16 & 0x8000));
  }
};

enum class Operation { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };
using enum Operation;

template <Operation operation, class Value>
IBSYNC_INLINE Value apply(Value a, Value b) {
  if constexpr (operation == kSum) {
    return a + b;
  } else if constexpr (operation == kProduct) {
    constexpr bool promoted = std::is_integral_v<Value> && sizeof(Value) < sizeof(int);
    return std::conditional_t<promoted, unsigned, Value>(a) * b;  // An int could overflow.
  } else if constexpr (operation == kAnd || operation == kOr || operation == kXor) {
    return operation == kAnd ? a & b : operation == kOr ? a | b : a ^ b;
  } else if constexpr (std::is_integral_v<Value>) {
    return (a < b) == (operation == kMin) ? a : b;
  } else {
    // A NaN wins, as in numpy, and -0 is less than +0.
    using Bits = std::conditional_t<sizeof a == 4, uint32_t, uint64_t>;
    const Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
    const Bits unequal = choose((a < b) == (operation == kMin), x, y);
    const Bits best = choose<Bits>(a == b, operation == kMin ? x | y : x & y, unequal);
    return bit_cast<Value>(choose((a != a) | (b != b), ~Bits{0}, best));
  }
}

template <class Format, Operation operation>
IBSYNC_KERNEL void combine(void* target, const void* first, const void* second, size_t count) {
  typedef typename Format::Stored Stored __attribute__((aligned(1), may_alias));
  Stored* out = static_cast<Stored*>(target);
  const Stored* a = static_cast<const Stored*>(first);
  const Stored* b = static_cast<const Stored*>(second);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    out[i] = Format::store(apply<operation>(Format::load(a[i]), Format::load(b[i])));
  }
}

template <class Format>
IBSYNC_KERNEL void divide(void* target, size_t count, int divisor) {
  typedef typename Format::Stored Stored __attribute__((aligned(1), may_alias));
  Stored* values = static_cast<Stored*>(target);
  const auto by = typename Format::Value(divisor);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) values[i] = Format::store(Format::load(values[i]) / by);
}

// Integers add and multiply as unsigned ones, which wrap round.
template <class Format, class Wrapping = Format>
Arithmetic pick(const std::string& operation) {
  constexpr size_t bytes = sizeof(typename Format::Stored);
  constexpr bool integral = std::is_integral_v<typename Format::Value>;
  if (operation == "sum") return {bytes, combine<Wrapping, kSum>};
  if (operation == "prod") return {bytes, combine<Wrapping, kProduct>};
  if (operation == "min") return {bytes, combine<Format, kMin>};
  if (operation == "max") return {bytes, combine<Format, kMax>};
  if constexpr (!integral || bytes == 8) {
    if (operation == "mean") return {bytes, combine<Wrapping, kSum>, divide<Format>};
  }
  if constexpr (integral) {
    if (operation == "and") return {1, combine<Integer<uint8_t>, kAnd>};
    if (operation == "or") return {1, combine<Integer<uint8_t>, kOr>};
    if (operation == "xor") return {1, combine<Integer<uint8_t>, kXor>};
  }
  throw std::invalid_argument("no such operation for this type");
}

template <class Number>
Arithmetic pick_integer(const std::string& operation) {
  return pick<Integer<Number>, Integer<std::make_unsigned_t<Number>>>(operation);
}

}  // namespace

Arithmetic find_arithmetic(const std::string& type, const std::string& operation) {
  if (type == "float32") return pick<Real<float>>(operation);
  if (type == "float64") return pick<Real<double>>(operation);
  if (type == "bfloat16") return pick<BFloat16>(operation);
  if (type == "float16") return pick<Float16>(operation);
  if (type == "int8") return pick_integer<int8_t>(operation);
  if (type == "uint8") return pick_integer<uint8_t>(operation);
  if (type == "int16") return pick_integer<int16_t>(operation);
  if (type == "uint16") return pick_integer<uint16_t>(operation);
  if (type == "int32") return pick_integer<int32_t>(operation);
  if (type == "uint32") return pick_integer<uint32_t>(operation);
  if (type == "int64") return pick_integer<int64_t>(operation);
  if (type == "uint64") return pick_integer<uint64_t>(operation);
  throw std::invalid_argument("no such type");
}

}  // namespace ibsync::collective
