// A rectifier followed by local response normalisation across channels, with the usual power of
// -0.75: y = r * (k + weight * the sum of r * r over `size` channels) ^ -0.75, for r = max(x, 0).
#pragma once

#include <cstdint>

namespace ibsync::compute {

struct Lrn {
  int64_t pixels, channels, size;
  float weight, k;
};

void RectifiedLrn(const Lrn& lrn, const float* x, float* y);
void RectifiedLrnBackward(const Lrn& lrn, const float* x, const float* dy, float* dx);

}  // namespace ibsync::compute
