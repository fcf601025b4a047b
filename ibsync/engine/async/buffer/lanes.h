// Vectors of each width, for the few loops that the compiler does not vectorise well by itself.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ibsync {

constexpr size_t kLineFloats = 16;
// How far ahead a sweep prefetches. Shared memory has small pages, and the processor's own
// prefetching stops at the end of each.
constexpr size_t kAheadFloats = 2048;

// Whether what is written to a buffer of this size has left the caches before it is read.
constexpr bool exceeds_caches(uint64_t floats) { return floats > 1 << 21; }

// Into the cache's second level. The first has few places for lines on their way, and a loop that
// fills them with prefetches waits for each.
[[gnu::always_inline]] inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Any processor's. The vectors may lie anywhere.
struct Lanes4 {
  static constexpr size_t count = 4;
  typedef float Floats __attribute__((vector_size(16), aligned(1), may_alias));
  typedef uint32_t Words __attribute__((vector_size(16), aligned(1), may_alias));
  typedef uint16_t Halves __attribute__((vector_size(8), aligned(1), may_alias));

  static Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }
  static const Floats& at(const float* place) { return *reinterpret_cast<const Floats*>(place); }
  static float sum(const Floats& all) { return (all[0] + all[2]) + (all[1] + all[3]); }

  // From and to the lower half of each word.
  static void load_halves(Words& words, const uint16_t* halves) {
    words = __builtin_convertvector(*reinterpret_cast<const Halves*>(halves), Words);
  }
  static void store_halves(uint16_t* halves, const Words& words) {
    *reinterpret_cast<Halves*>(halves) = __builtin_convertvector(words, Halves);
  }

  // Writes to an aligned place without first reading its line into the cache. No other thread is
  // sure to see the values before `finish_bypassing`.
  static void bypass_cache(float* place, const Floats& values) {
#if defined(__x86_64__)
    _mm_stream_ps(place, values);
#else
    *reinterpret_cast<Floats*>(place) = values;
#endif
  }
};

#if defined(__x86_64__)

struct Lanes8 {
  static constexpr size_t count = 8;
  typedef float Floats __attribute__((vector_size(32), aligned(1), may_alias));
  typedef uint32_t Words __attribute__((vector_size(32), aligned(1), may_alias));

  static Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }
  static const Floats& at(const float* place) { return *reinterpret_cast<const Floats*>(place); }
  [[gnu::target("avx2")]] static float sum(const Floats& all) {
    return Lanes4::sum(_mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
  }
  [[gnu::target("avx2")]] static void load_halves(Words& words, const uint16_t* halves) {
    words = Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves))));
  }
  [[gnu::target("avx2")]] static void store_halves(uint16_t* halves, const Words& words) {
    const __m256i all = __m256i(words);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(halves),
        _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
  }
  [[gnu::target("avx2")]] static void bypass_cache(float* place, const Floats& values) {
    _mm256_stream_ps(place, values);
  }
};

// The masked forms, with every lane set, spare GCC 12 false warnings about its own headers.
struct Lanes16 {
  static constexpr size_t count = 16;
  typedef float Floats __attribute__((vector_size(64), aligned(1), may_alias));
  typedef uint32_t Words __attribute__((vector_size(64), aligned(1), may_alias));

  static Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }
  static const Floats& at(const float* place) { return *reinterpret_cast<const Floats*>(place); }
  [[gnu::target("avx512f")]] static float sum(const Floats& all) {
    const auto* halves = reinterpret_cast<const Lanes8::Floats*>(&all);
    return Lanes8::sum(halves[0] + halves[1]);
  }
  [[gnu::target("avx512f")]] static void load_halves(Words& words, const uint16_t* halves) {
    const __m256i loaded = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves));
    words = Words(_mm512_maskz_cvtepu16_epi32(0xffff, loaded));
  }
  [[gnu::target("avx512f")]] static void store_halves(uint16_t* halves, const Words& words) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(halves),
                        _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(words)));
  }
  [[gnu::target("avx512f")]] static void bypass_cache(float* place, const Floats& values) {
    _mm512_stream_ps(place, values);
  }
};

inline void finish_bypassing() { _mm_sfence(); }

template <class Loop>
[[gnu::target("avx512f"), gnu::flatten]] auto with_avx512(const Loop& loop) {
  return loop(Lanes16());
}

template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(const Loop& loop) {
  return loop(Lanes8());
}

#else

inline void finish_bypassing() {}

#endif

inline std::atomic<size_t> most_lanes = 16;  // Tests lower it, to reach the narrower code.

// Calls `loop` with the widest lanes that the processor has, compiled for their instructions.
template <class Loop>
auto with_widest_lanes(const Loop& loop) {
#if defined(__x86_64__)
  if (most_lanes >= 16 && __builtin_cpu_supports("avx512f")) return with_avx512(loop);
  if (most_lanes >= 8 && __builtin_cpu_supports("avx2")) return with_avx2(loop);
#endif
  return loop(Lanes4());
}

}  // namespace ibsync
