// Caffe's pooling on channels-last images. Each call handles one image.
#pragma once

#include <cstdint>

namespace ibsync::compute {

// How windows lie along one spatial axis, and how many results they give.
struct Axis {
  int64_t size, results, kernel, stride, pad;
};

struct Pooling {
  Axis rows, columns;
  int64_t channels;
};

// `winners` gets the pixel that each maximum came from, or -1 for a window outside the image.
void MaxPool(const Pooling& pooling, const float* image, float* pooled, int32_t* winners);
void MaxPoolBackward(const Pooling& pooling, const float* pooled, const int32_t* winners,
                     float* image);
void AveragePool(const Pooling& pooling, const float* image, float* pooled);
void AveragePoolBackward(const Pooling& pooling, const float* pooled, float* image);

}  // namespace ibsync::compute
