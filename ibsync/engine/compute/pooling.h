// Caffe's pooling on channels-last images. Each call handles one image.
#pragma once

#include <cstdint>

namespace ibsync::compute {

// One spatial axis.
struct PoolAxis {
  int64_t size, pooled, kernel, stride, pad;
};

struct Pooling {
  PoolAxis rows, columns;
  int64_t channels;
};

// `winners` gets the pixel that each maximum came from, or -1 for a window outside the image.
void MaxPool(const Pooling& pooling, const float* image, float* pooled, int32_t* winners);
void MaxPoolBackward(const Pooling& pooling, const float* pooled, const int32_t* winners,
                     float* image);
void AveragePool(const Pooling& pooling, const float* image, float* pooled);
void AveragePoolBackward(const Pooling& pooling, const float* pooled, float* image);

}  // namespace ibsync::compute
