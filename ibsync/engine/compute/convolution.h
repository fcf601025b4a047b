// Convolution for layers with few channels.
//
// oneDNN fills its vectors with channels, so a layer with 1, 3 or 20 of them leaves most lanes
// idle. Here each lane is one image of the batch, which wastes nothing whatever the layer's shape.
// A max pooling that follows can be done on the way, so that the full maps never leave the cache.
#pragma once

#include <cstdint>

#include "pooling.h"

namespace ibsync::compute {

// Images and tops are channels-last, and weights are outputs x rows x columns x channels.
struct Convolution {
  int64_t images, channels, outputs;
  Axis rows, columns;
  bool is_pooled;
  Axis pooled_rows, pooled_columns;
};

struct ConvolutionKernels {
  int lanes;
  // `winners` is for backward: one for each value of the top, with the images rounded up to lanes.
  void (*forward)(const Convolution&, const float* images, const float* weights, const float* bias,
                  float* top, int32_t* winners);
  // Adds to the gradients of the weights and the bias. `image_gradient` may be null.
  void (*backward)(const Convolution&, const float* images, const float* weights,
                   const float* top_gradient, const int32_t* winners, float* image_gradient,
                   float* weight_gradient, float* bias_gradient);
};

// Returns null if this processor, or this build, has no kernels for vectors of so many floats.
const ConvolutionKernels* FindConvolutionKernels(int lanes);

}  // namespace ibsync::compute
