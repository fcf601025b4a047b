// The forward and backward kernels of max and average pooling.
#include "pooling.h"

#include <algorithm>
#include <bit>
#include <cfloat>

#include "simd.h"

namespace ibsync::compute {
namespace {

constexpr int kLanes = 16;

struct Span {
  int64_t start, stop;  // Inside the image.
  int64_t padded_size;  // With the padding, but not what hangs over beyond it.
};

[[gnu::always_inline]] inline Span SpanOf(const Axis& axis, int64_t index) {
  const int64_t start = index * axis.stride - axis.pad;
  const int64_t stop = std::min(start + axis.kernel, axis.size + axis.pad);
  return {std::max<int64_t>(start, 0), std::min(stop, axis.size),
          std::max<int64_t>(stop - start, 1)};
}

// Pools kWidth channels of one window, in registers.
template <int kWidth>
[[gnu::always_inline]] inline void MaxOfWindow(const Pooling& p, Span rows, Span columns,
                                               const float* __restrict image,
                                               float* __restrict pooled,
                                               int32_t* __restrict winners) {
  float best[kWidth];
  int32_t where[kWidth];
#pragma omp simd
  for (int lane = 0; lane < kWidth; ++lane) best[lane] = -FLT_MAX, where[lane] = -1;
  for (int64_t row = rows.start; row < rows.stop; ++row) {
    for (int64_t column = columns.start; column < columns.stop; ++column) {
      const int32_t pixel = row * p.columns.size + column;
      const float* values = image + pixel * p.channels;
#pragma omp simd
      for (int lane = 0; lane < kWidth; ++lane) {
        // A NaN wins, so that divergence shows. Of equals, the first does.
        const bool wins = (values[lane] > best[lane]) | (values[lane] != values[lane]);
        const int32_t mask = -int32_t{wins};
        best[lane] = wins ? values[lane] : best[lane];
        where[lane] = (pixel & mask) | (where[lane] & ~mask);
      }
    }
  }
#pragma omp simd
  for (int lane = 0; lane < kWidth; ++lane) pooled[lane] = best[lane], winners[lane] = where[lane];
}

}  // namespace

IBSYNC_KERNEL void MaxPool(const Pooling& pooling, const float* image, float* pooled,
                           int32_t* winners) {
  const Pooling p = pooling;
  for (int64_t y = 0; y < p.rows.results; ++y) {
    const Span rows = SpanOf(p.rows, y);
    for (int64_t x = 0; x < p.columns.results; ++x, pooled += p.channels, winners += p.channels) {
      const Span columns = SpanOf(p.columns, x);
      if (p.channels < kLanes) {
        for (int64_t c = 0; c < p.channels; ++c) {
          MaxOfWindow<1>(p, rows, columns, image + c, pooled + c, winners + c);
        }
        continue;
      }
      for (int64_t next = 0; next < p.channels; next += kLanes) {
        const int64_t c = std::min(next, p.channels - kLanes);  // The last block overlaps.
        MaxOfWindow<kLanes>(p, rows, columns, image + c, pooled + c, winners + c);
      }
    }
  }
}

IBSYNC_KERNEL void MaxPoolBackward(const Pooling& pooling, const float* __restrict pooled,
                                   const int32_t* __restrict winners, float* __restrict image) {
  const Pooling p = pooling;
  const auto tiles = [](const Axis& axis) {
    return axis.kernel == axis.stride && axis.results * axis.stride - axis.pad >= axis.size;
  };
  // If each pixel is in exactly one window, it is written once and need not be cleared first.
  const bool once = tiles(p.rows) && tiles(p.columns);
  if (!once) std::fill_n(image, p.rows.size * p.columns.size * p.channels, 0.0f);
  for (int64_t y = 0; y < p.rows.results; ++y) {
    const Span rows = SpanOf(p.rows, y);
    for (int64_t x = 0; x < p.columns.results; ++x, pooled += p.channels, winners += p.channels) {
      const Span columns = SpanOf(p.columns, x);
      for (int64_t row = rows.start; row < rows.stop; ++row) {
        for (int64_t column = columns.start; column < columns.stop; ++column) {
          const int32_t pixel = row * p.columns.size + column;
          float* values = image + pixel * p.channels;
          const auto share = [&](int64_t c) {
            return std::bit_cast<float>(std::bit_cast<int32_t>(pooled[c]) & -(winners[c] == pixel));
          };
          if (once && p.channels >= kLanes) {
            for (int64_t next = 0; next < p.channels; next += kLanes) {
              const int64_t c = std::min(next, p.channels - kLanes);  // The last block overlaps.
#pragma omp simd
              for (int lane = 0; lane < kLanes; ++lane) values[c + lane] = share(c + lane);
            }
          } else if (once) {
            for (int64_t c = 0; c < p.channels; ++c) values[c] = share(c);
          } else {
            for (int64_t c = 0; c < p.channels; ++c) values[c] += share(c);
          }
        }
      }
    }
  }
}

IBSYNC_KERNEL void AveragePool(const Pooling& pooling, const float* __restrict image,
                               float* __restrict pooled) {
  const Pooling p = pooling;
  for (int64_t y = 0; y < p.rows.results; ++y) {
    const Span rows = SpanOf(p.rows, y);
    for (int64_t x = 0; x < p.columns.results; ++x, pooled += p.channels) {
      const Span columns = SpanOf(p.columns, x);
      std::fill_n(pooled, p.channels, 0.0f);
      for (int64_t row = rows.start; row < rows.stop; ++row) {
        for (int64_t column = columns.start; column < columns.stop; ++column) {
          const float* values = image + (row * p.columns.size + column) * p.channels;
          for (int64_t c = 0; c < p.channels; ++c) pooled[c] += values[c];
        }
      }
      const float area = rows.padded_size * columns.padded_size;
      for (int64_t c = 0; c < p.channels; ++c) pooled[c] /= area;
    }
  }
}

IBSYNC_KERNEL void AveragePoolBackward(const Pooling& pooling, const float* __restrict pooled,
                                       float* __restrict image) {
  const Pooling p = pooling;
  std::fill_n(image, p.rows.size * p.columns.size * p.channels, 0.0f);
  for (int64_t y = 0; y < p.rows.results; ++y) {
    const Span rows = SpanOf(p.rows, y);
    for (int64_t x = 0; x < p.columns.results; ++x, pooled += p.channels) {
      const Span columns = SpanOf(p.columns, x);
      const float share = 1.0f / (rows.padded_size * columns.padded_size);
      for (int64_t row = rows.start; row < rows.stop; ++row) {
        for (int64_t column = columns.start; column < columns.stop; ++column) {
          float* values = image + (row * p.columns.size + column) * p.channels;
          for (int64_t c = 0; c < p.channels; ++c) values[c] += pooled[c] * share;
        }
      }
    }
  }
}

}  // namespace ibsync::compute
