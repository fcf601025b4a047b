// Caffe's six update rules, with the decay, in one pass over all the blobs. The operations and
// their order are those of compute/update.cpp. launcher.py puts narrow.h before this file.

enum UpdateRule { kSgd, kNesterov, kAdaGrad, kRmsProp, kAdaDelta, kAdam };

struct UpdateTile {
  long long start;
  long long count;
  float lr_mult;
  float decay_mult;
};

IBSYNC_INLINE float blend(float old, float fresh, float kept) {
  return kept * old + (1 - kept) * fresh;
}

// Only AdaDelta and Adam touch `second`.
extern "C" __global__ void ibsync_update(const UpdateTile* tiles, float* weights,
                                         const float* gradients, float* first, float* second,
                                         int* overflowed, int rule, float rate,
                                         float gradient_scale, float l1_decay, float l2_decay,
                                         float momentum, float square_decay, float delta) {
  const UpdateTile tile = tiles[blockIdx.x];
  rate *= tile.lr_mult;
  l1_decay *= tile.decay_mult;
  l2_decay *= tile.decay_mult;
  for (long long i = tile.start + threadIdx.x; i < tile.start + tile.count; i += blockDim.x) {
    const float weight = weights[i], before = first[i];
    const float sign = (weight > 0) - (weight < 0);
    const float g = gradients[i] * gradient_scale + (l2_decay * weight + l1_decay * sign);
    float after, step;
    if (rule == kSgd || rule == kNesterov) {
      after = momentum * before + rate * g;
      step = rule == kSgd ? after : (1 + momentum) * after - momentum * before;
    } else if (rule == kAdaGrad || rule == kRmsProp) {
      after = rule == kAdaGrad ? before + g * g : blend(before, g * g, square_decay);
      step = rate * (g / (sqrtf(after) + delta));
    } else if (rule == kAdaDelta) {
      after = blend(before, g * g, momentum);
      const float unit = g * sqrtf((second[i] + delta) / (after + delta));
      second[i] = blend(second[i], unit * unit, momentum);
      step = rate * unit;
    } else {
      after = blend(before, g, momentum);
      const float square = second[i] = blend(second[i], g * g, square_decay);
      step = rate * (after / (sqrtf(square) + delta));
    }
    first[i] = after;
    weights[i] = weight - step;
    if ((bits_of(weight - step) & 0x7f800000) == 0x7f800000) *overflowed = 1;
  }
}
