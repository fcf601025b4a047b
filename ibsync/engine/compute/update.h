// Caffe's update rules, each as one pass over the weights, gradients and history.
#pragma once

#include <cstddef>

namespace ibsync::compute {

enum class Rule { kSgd, kNesterov, kAdaGrad, kRmsProp, kAdaDelta, kAdam };

struct Update {
  Rule rule;
  float rate;  // For Adam, with its bias correction.
  float gradient_scale;
  float l1_decay;
  float l2_decay;
  float momentum;
  float square_decay;  // rms_decay or momentum2.
  float delta;
};

// Returns whether all the new weights are finite. `second` is used by AdaDelta and Adam only.
bool ApplyUpdate(const Update& update, float* weights, const float* gradients, float* first,
                 float* second, size_t count);

bool AllFinite(const float* values, size_t count);

}  // namespace ibsync::compute
