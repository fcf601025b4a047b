// The forward and backward kernels of a rectifier followed by LRN.
#include "lrn.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace ibsync::compute {
namespace {

// One pixel's channels, with zeros on both sides for the windows at the ends.
class Window {
 public:
  explicit Window(const Lrn& lrn)
      : channels_(lrn.channels),
        reach_(std::min(lrn.size / 2, channels_)),
        values_(channels_ + 2 * reach_) {}

  float* values() { return values_.data() + reach_; }

  [[gnu::always_inline]] void Sum(float* __restrict sums) const {
    const float* __restrict values = values_.data();
    for (int64_t c = 0; c < channels_; ++c) sums[c] = values[c];
    for (int64_t shift = 1; shift <= 2 * reach_; shift += 2) {
      for (int64_t c = 0; c < channels_; ++c) sums[c] += values[c + shift] + values[c + shift + 1];
    }
  }

 private:
  const int64_t channels_, reach_;
  std::vector<float> values_;
};

[[gnu::always_inline]] inline float Rectify(float x) { return x < 0 ? 0 : x; }

}  // namespace

IBSYNC_KERNEL void RectifiedLrn(const Lrn& settings, const float* __restrict x,
                                float* __restrict y) {
  const Lrn lrn = settings;
  Window window(lrn);
  float* squares = window.values();
  for (int64_t pixel = 0; pixel < lrn.pixels; ++pixel, x += lrn.channels, y += lrn.channels) {
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) squares[c] = Rectify(x[c]) * x[c];
    window.Sum(y);
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) {
      const float root = std::sqrt(lrn.k + lrn.weight * y[c]);
      y[c] = Rectify(x[c] / (root * std::sqrt(root)));
    }
  }
}

IBSYNC_KERNEL void RectifiedLrnBackward(const Lrn& settings, const float* __restrict x,
                                        const float* __restrict dy, float* __restrict dx) {
  const Lrn lrn = settings;
  Window window(lrn);
  std::vector<float> scratch(lrn.channels);
  float *terms = window.values(), *sums = scratch.data();
  for (int64_t pixel = 0; pixel < lrn.pixels; ++pixel) {
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) terms[c] = Rectify(x[c]) * x[c];
    window.Sum(sums);
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) {
      const float inverse = 1 / (lrn.k + lrn.weight * sums[c]), root = std::sqrt(inverse);
      dx[c] = dy[c] * root * std::sqrt(root);
      terms[c] = dx[c] * inverse * Rectify(x[c]);
    }
    window.Sum(sums);
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) dx[c] -= 1.5f * lrn.weight * x[c] * sums[c];
#pragma omp simd
    for (int64_t c = 0; c < lrn.channels; ++c) dx[c] = x[c] > 0 ? dx[c] : 0;
    x += lrn.channels, dy += lrn.channels, dx += lrn.channels;
  }
}

}  // namespace ibsync::compute
