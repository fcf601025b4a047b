// A GPU solver's whole part in a merge, in one pass over all its tensors:
//   weights = sent = arrived + (weights - sent)
// `arrived` may be `sent` itself. launcher.py puts narrow.h before this file.

struct ExchangeTile {
  long long start;  // In the flat copy.
  long long count;
  void* weights;
  long long format;  // float32, bfloat16, float16.
};

template <class Narrow>
IBSYNC_INLINE void trade(unsigned short& weight, float& sent, float arrived, bool keep_change) {
  sent = keep_change ? arrived + change_of<Narrow>(weight, sent) : arrived;
  weight = Narrow::narrow(sent);
}

IBSYNC_INLINE void trade(float& weight, float& sent, float arrived, bool keep_change) {
  // Where the merge changed nothing, the weight is not even rounded.
  const float kept = arrived == sent ? weight : arrived + (weight - sent);
  weight = sent = keep_change ? kept : arrived;
}

extern "C" __global__ void ibsync_exchange(const ExchangeTile* tiles, float* sent,
                                           const float* arrived, int keep_change) {
  const ExchangeTile tile = tiles[blockIdx.x];
  float* const wide = static_cast<float*>(tile.weights);
  unsigned short* const narrow = static_cast<unsigned short*>(tile.weights);
  for (int i = threadIdx.x; i < tile.count; i += blockDim.x) {
    const long long at = tile.start + i;
    if (tile.format == 0) {
      trade(wide[i], sent[at], arrived[at], keep_change);
    } else if (tile.format == 1) {
      trade<Bfloat16>(narrow[i], sent[at], arrived[at], keep_change);
    } else {
      trade<Float16>(narrow[i], sent[at], arrived[at], keep_change);
    }
  }
}
