// The 16-bit float formats, in plain integer arithmetic, so that the CPU's merge and the GPU's
// kernels round alike. It includes nothing, as NVRTC has no headers. Rounding is to nearest even.
#ifndef IBSYNC_CUDA_NARROW_H_
#define IBSYNC_CUDA_NARROW_H_

#ifdef __CUDACC__
#define IBSYNC_INLINE __device__ __forceinline__
IBSYNC_INLINE unsigned bits_of(float value) { return __float_as_uint(value); }
IBSYNC_INLINE float float_of(unsigned bits) { return __uint_as_float(bits); }
#else
#define IBSYNC_INLINE [[gnu::always_inline]] inline
IBSYNC_INLINE unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }
IBSYNC_INLINE float float_of(unsigned bits) { return __builtin_bit_cast(float, bits); }
#endif

struct Bfloat16 {
  IBSYNC_INLINE static float widen(unsigned short stored) {
    return float_of(unsigned(stored) << 16);
  }

  IBSYNC_INLINE static unsigned short narrow(float value) {
    const unsigned bits = bits_of(value);
    const unsigned rounded = bits + 0x7fff + (bits >> 16 & 1);
    return ((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : rounded) >> 16;
  }
};

struct Float16 {
  IBSYNC_INLINE static float widen(unsigned short stored) {
    const unsigned size = stored & 0x7fff;
    const unsigned normal = (size << 13) + (size < 0x7c00 ? kRebias : 2 * kRebias);
    const unsigned subnormal = bits_of(float(int(size)) * (1.0f / (1 << 24)));
    return float_of(pick(size < 0x400, subnormal, normal) | unsigned(stored & 0x8000) << 16);
  }

  IBSYNC_INLINE static unsigned short narrow(float value) {
    const unsigned size = bits_of(value) & 0x7fffffff;
    const unsigned normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Beside one half, a float's last place is that of a subnormal float16.
    const unsigned subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    const unsigned beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const unsigned within = pick(size < 0x38800000, subnormal, normal);
    return pick(size < 0x47800000, within, beyond) | (bits_of(value) >> 16 & 0x8000);
  }

 private:
  static constexpr unsigned kRebias = (127 - 15) << 23;

  // A branch would keep the CPU's loops from being vectorised.
  IBSYNC_INLINE static unsigned pick(bool first, unsigned one, unsigned other) {
    return other ^ ((one ^ other) & (0u - first));
  }
};

// A 16-bit weight stands for a float32 master, of which it is the rounding. What the optimizer
// has moved it by counts as change; what the rounding has lost does not.
template <class Narrow>
IBSYNC_INLINE float change_of(unsigned short stored, float master) {
  return Narrow::widen(stored) - Narrow::widen(Narrow::narrow(master));
}

#endif
