// The merge rule of async/buffer/merge.h, in one pass. The 256 threads of a CUDA block serve four
// of the rule's blocks, and keep their values in registers. launcher.py puts narrow.h before it.

constexpr int kMergeBlocks = 4, kMergeThreads = 64, kMergeValues = 16;  // 64 * 16 = 1024.
enum MergeProduct { kDr, kRr, kDd, kDl, kLl, kLr, kMergeProducts };

// Overflow and 0 / 0 count as none.
IBSYNC_INLINE float fraction(float part, float whole) {
  const float ratio = part / whole;
  return ratio > 0 && whole > 0 ? (ratio < 1 ? ratio : 1) : 0;
}

// `values` holds the position, and is left with the delta. `lead` and `averaged` may be null.
extern "C" __global__ void ibsync_merge(const float* sent, float* base, float* values,
                                        unsigned short* lead, const bool* averaged, int count,
                                        float own, float averaged_share, int look_ahead,
                                        float overlap_share) {
  __shared__ float partial[kMergeBlocks][kMergeProducts][kMergeThreads];
  const int block = threadIdx.x / kMergeThreads, thread = threadIdx.x % kMergeThreads;
  const int first = (blockIdx.x * kMergeBlocks + block) * kMergeThreads * kMergeValues + thread;

  float changes[kMergeValues], positions[kMergeValues], others[kMergeValues], leads[kMergeValues];
  float sums[kMergeProducts] = {};
  for (int i = 0; i < kMergeValues; ++i) {
    const int at = first + i * kMergeThreads;
    const bool inside = at < count;
    const float from = inside ? base[at] : 0;
    positions[i] = inside ? values[at] : 0;
    const float d = changes[i] = inside ? sent[at] - from : 0;
    const float r = others[i] = positions[i] - from;
    const float l = leads[i] = inside && lead ? Bfloat16::widen(lead[at]) : 0;
    if (inside && !(averaged && averaged[at])) {
      sums[kDr] += d * r, sums[kRr] += r * r, sums[kDd] += d * d;
      sums[kDl] += d * l, sums[kLl] += l * l, sums[kLr] += l * r;
    }
  }
  for (int k = 0; k < kMergeProducts; ++k) partial[block][k][thread] = sums[k];
  __syncthreads();
  for (int k = 0; k < kMergeProducts; ++k) {
    sums[k] = 0;
    for (int i = 0; i < kMergeThreads; ++i) sums[k] += partial[block][k][i];
  }

  float steps = 0;
  if (look_ahead) {
    const float momentum = fraction(sums[kDl], sqrtf(sums[kDd]) * sqrtf(sums[kLl]));
    for (int i = 0; i < look_ahead; ++i) steps = momentum * (1 + steps);
    steps = steps > 1.0f / 256 ? steps : 1.0f / 256;
  }
  const float repeated = own * (1 + steps) * sums[kDr] - sums[kLr];
  const float overlap = overlap_share * fraction(repeated, sums[kRr]);

  for (int i = 0; i < kMergeValues; ++i) {
    const int at = first + i * kMergeThreads;
    if (at >= count) continue;
    const float d = changes[i], position = positions[i];
    float delta = own * d - overlap * others[i];
    if (averaged && averaged[at]) {
      delta = sent[at] > 0 && position > 0 && -d > position ? 0 : averaged_share * d;
    } else if (lead) {
      const unsigned short ahead = bits_of(own * steps * d) >> 16;
      delta += Bfloat16::widen(ahead) - leads[i];
      lead[at] = ahead;
    }
    values[at] = delta;
    base[at] = position + delta;
  }
}
