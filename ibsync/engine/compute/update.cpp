// The kernels of Caffe's update rules.
#include "update.h"

#include <bit>
#include <cmath>
#include <cstdint>

#include "simd.h"

namespace ibsync::compute {
namespace {

// The top bit of the result is set if the exponent is all ones, as in an infinity or a NaN.
[[gnu::always_inline]] inline uint32_t OverflowBit(float value) {
  return (std::bit_cast<uint32_t>(value) & 0x7f800000u) + 0x00800000u;
}

template <Rule kRule>
[[gnu::always_inline]] inline bool Apply(const Update u, float* __restrict weights,
                                         const float* __restrict gradients, float* __restrict first,
                                         float* __restrict second, size_t count) {
  uint32_t overflow = 0;
#pragma omp simd reduction(| : overflow)
  for (size_t i = 0; i < count; ++i) {
    const float weight = weights[i];
    const float l1 = weight != 0 ? std::copysign(1.0f, weight) : 0.0f;
    const float g = gradients[i] * u.gradient_scale + (u.l2_decay * weight + u.l1_decay * l1);
    const float old = first[i];
    float history, step;
    if constexpr (kRule == Rule::kSgd) {
      step = history = u.momentum * old + u.rate * g;
    } else if constexpr (kRule == Rule::kNesterov) {
      history = u.momentum * old + u.rate * g;
      step = (1 + u.momentum) * history - u.momentum * old;
    } else if constexpr (kRule == Rule::kAdaGrad) {
      history = old + g * g;
      step = u.rate * (g / (std::sqrt(history) + u.delta));
    } else if constexpr (kRule == Rule::kRmsProp) {
      history = u.square_decay * old + (1 - u.square_decay) * (g * g);
      step = u.rate * (g / (std::sqrt(history) + u.delta));
    } else if constexpr (kRule == Rule::kAdaDelta) {
      history = u.momentum * old + (1 - u.momentum) * (g * g);
      const float unit = g * std::sqrt((second[i] + u.delta) / (history + u.delta));
      second[i] = u.momentum * second[i] + (1 - u.momentum) * (unit * unit);
      step = u.rate * unit;
    } else {
      history = u.momentum * old + (1 - u.momentum) * g;
      second[i] = u.square_decay * second[i] + (1 - u.square_decay) * (g * g);
      step = u.rate * (history / (std::sqrt(second[i]) + u.delta));
    }
    first[i] = history;
    weights[i] = weight - step;
    overflow |= OverflowBit(weight - step);
  }
  return overflow >> 31 == 0;
}

}  // namespace

IBSYNC_KERNEL bool ApplyUpdate(const Update& update, float* weights, const float* gradients,
                               float* first, float* second, size_t count) {
  switch (update.rule) {
    case Rule::kSgd:
      return Apply<Rule::kSgd>(update, weights, gradients, first, second, count);
    case Rule::kNesterov:
      return Apply<Rule::kNesterov>(update, weights, gradients, first, second, count);
    case Rule::kAdaGrad:
      return Apply<Rule::kAdaGrad>(update, weights, gradients, first, second, count);
    case Rule::kRmsProp:
      return Apply<Rule::kRmsProp>(update, weights, gradients, first, second, count);
    case Rule::kAdaDelta:
      return Apply<Rule::kAdaDelta>(update, weights, gradients, first, second, count);
    case Rule::kAdam:
      return Apply<Rule::kAdam>(update, weights, gradients, first, second, count);
  }
  return false;
}

IBSYNC_KERNEL bool AllFinite(const float* values, size_t count) {
  uint32_t overflow = 0;
#pragma omp simd reduction(| : overflow)
  for (size_t i = 0; i < count; ++i) overflow |= OverflowBit(values[i]);
  return overflow >> 31 == 0;
}

}  // namespace ibsync::compute
