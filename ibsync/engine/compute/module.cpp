// The Python face of the kernels that a solver runs on the CPU. See _compute.pyi.
#include <malloc.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <climits>
#include <tuple>
#include <vector>

#include "pooling.h"
#include "update.h"

namespace ibsync::compute {
namespace {

namespace py = pybind11;
using namespace py::literals;
using Floats = py::array_t<float, py::array::c_style>;

void Require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Start, stop, lr_mult and decay_mult.
using Segment = std::tuple<size_t, size_t, float, float>;

bool UpdateSegments(const Update& update, const std::vector<Segment>& segments, Floats weights,
                    const Floats& gradients, Floats history) {
  const size_t size = weights.size();
  const size_t rows = update.rule == Rule::kAdaDelta || update.rule == Rule::kAdam ? 2 : 1;
  Require(size_t(gradients.size()) == size && size_t(history.size()) == rows * size,
          "the gradients and the history must match the weights");
  for (const auto& [start, stop, lr_mult, decay_mult] : segments) {
    Require(start <= stop && stop <= size, "a segment lies outside the weights");
  }
  float* values = weights.mutable_data();
  float* first = history.mutable_data();
  float* second = first + (rows - 1) * size;
  py::gil_scoped_release release;
  bool finite = true;
  for (const auto& [start, stop, lr_mult, decay_mult] : segments) {
    Update local = update;
    local.rate *= lr_mult;
    local.l1_decay *= decay_mult;
    local.l2_decay *= decay_mult;
    finite &= lr_mult == 0 ? AllFinite(values + start, stop - start)
                           : ApplyUpdate(local, values + start, gradients.data() + start,
                                         first + start, second + start, stop - start);
  }
  return finite;
}

using Indices = py::array_t<int32_t, py::array::c_style>;
// The kernel, stride and padding, each for rows and for columns.
using Window = std::array<std::array<int64_t, 2>, 3>;

// Calls `pool(pooling, offset in images, offset in pooled)` for each image.
template <typename Pool>
void ForEachImage(const Window& window, const Floats& images, const Floats& pooled, Pool pool) {
  Require(images.ndim() == 4 && pooled.ndim() == 4 && images.shape(0) == pooled.shape(0) &&
              images.shape(3) == pooled.shape(3) && images.shape(1) * images.shape(2) <= INT_MAX,
          "pooling needs two batches of channels-last images");
  const auto& [kernel, stride, pad] = window;
  const Pooling pooling{{images.shape(1), pooled.shape(1), kernel[0], stride[0], pad[0]},
                        {images.shape(2), pooled.shape(2), kernel[1], stride[1], pad[1]},
                        images.shape(3)};
  const int64_t count = images.shape(0), values = images.size(), results = pooled.size();
  py::gil_scoped_release release;
  for (int64_t i = 0; i < count; ++i) pool(pooling, values / count * i, results / count * i);
}

void BindPooling(py::module_& module) {
  const auto images = "images"_a.noconvert(), pooled = "pooled"_a.noconvert();
  module.def(
      "max_pool",
      [](const Window& window, const Floats& in, Floats out, Indices winners) {
        Require(winners.size() == out.size(), "there is one winner for each pooled value");
        ForEachImage(window, in, out, [&](const Pooling& p, int64_t i, int64_t o) {
          MaxPool(p, in.data() + i, out.mutable_data() + o, winners.mutable_data() + o);
        });
      },
      "window"_a, images, pooled, "winners"_a.noconvert());
  module.def(
      "max_pool_backward",
      [](const Window& window, Floats in, const Floats& out, const Indices& winners) {
        Require(winners.size() == out.size(), "there is one winner for each pooled value");
        ForEachImage(window, in, out, [&](const Pooling& p, int64_t i, int64_t o) {
          MaxPoolBackward(p, out.data() + o, winners.data() + o, in.mutable_data() + i);
        });
      },
      "window"_a, images, pooled, "winners"_a.noconvert());
  module.def(
      "average_pool",
      [](const Window& window, const Floats& in, Floats out) {
        ForEachImage(window, in, out, [&](const Pooling& p, int64_t i, int64_t o) {
          AveragePool(p, in.data() + i, out.mutable_data() + o);
        });
      },
      "window"_a, images, pooled);
  module.def(
      "average_pool_backward",
      [](const Window& window, Floats in, const Floats& out) {
        ForEachImage(window, in, out, [&](const Pooling& p, int64_t i, int64_t o) {
          AveragePoolBackward(p, out.data() + o, in.mutable_data() + i);
        });
      },
      "window"_a, images, pooled);
}

void KeepFreedMemory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

}  // namespace

PYBIND11_MODULE(_compute, module) {
  py::enum_<Rule>(module, "Rule")
      .value("SGD", Rule::kSgd)
      .value("Nesterov", Rule::kNesterov)
      .value("AdaGrad", Rule::kAdaGrad)
      .value("RMSProp", Rule::kRmsProp)
      .value("AdaDelta", Rule::kAdaDelta)
      .value("Adam", Rule::kAdam);
  py::class_<Update>(module, "Update")
      .def(py::init<Rule, float, float, float, float, float, float, float>(), "rule"_a, "rate"_a,
           "gradient_scale"_a, "l1_decay"_a, "l2_decay"_a, "momentum"_a, "square_decay"_a,
           "delta"_a);
  module.def("update", UpdateSegments, "update"_a, "segments"_a, "weights"_a.noconvert(),
             "gradients"_a.noconvert(), "history"_a.noconvert());
  BindPooling(module);
  module.def("keep_freed_memory", KeepFreedMemory);
}

}  // namespace ibsync::compute
