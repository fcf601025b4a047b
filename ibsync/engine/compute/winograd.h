// Convolution with a kernel of 3 x 3 or 5 x 5 and stride 1, by Winograd's minimal filtering.
//
// A tile of 4 x 4 results takes 36 or 64 products for each pair of channels, in place of 144 or
// 400. Patches and filters are evaluated as polynomials at 6 x 6 or 8 x 8 points, multiplied there
// as matrices over the channels, and interpolated. Backward runs the same steps transposed.
#pragma once

#include <cstdint>

#include "pooling.h"

namespace ibsync::compute {

// Images and tops are channels-last. A group has at least a vector of channels and of outputs.
struct Winograd {
  int64_t images, groups;
  int64_t channels, outputs;  // Of one group.
  Axis rows, columns;
};

struct WinogradKernels {
  // `weights` are groups x channels x rows x columns x outputs.
  void (*forward)(const Winograd&, const float* images, const float* weights, const float* bias,
                  float* top);
  // `weights` are groups x outputs x rows x columns x channels. Fills the gradients, of which that
  // of the images may be null.
  void (*backward)(const Winograd&, const float* images, const float* weights,
                   const float* top_gradient, float* image_gradient, float* weight_gradient,
                   float* bias_gradient);
};

// Returns null if there are no kernels of this size here, for vectors of so many floats.
const WinogradKernels* FindWinogradKernels(int lanes, int64_t kernel);

}  // namespace ibsync::compute
