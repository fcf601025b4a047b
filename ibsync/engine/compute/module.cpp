// Python bindings for the kernels that a solver runs on the CPU. See _compute.pyi.
#include <malloc.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <optional>
#include <tuple>
#include <vector>

#include "convolution.h"
#include "lrn.h"
#include "pooling.h"
#include "update.h"
#include "winograd.h"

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

// Checks the arrays of a convolution against each other, and returns its geometry.
Convolution Describe(int lanes, const Window& window, const std::optional<Window>& pooling,
                     const Floats& images, const Floats& weights, const Floats& bias,
                     const Floats& top, const Indices& winners) {
  Require(FindConvolutionKernels(lanes), "this processor has no such vectors");
  Require(images.ndim() == 4 && weights.ndim() == 4 && top.ndim() == 4, "arrays need four axes");
  Axis axes[2], pooled[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t size = images.shape(i + 1), kernel = window[0][i], stride = window[1][i];
    const int64_t pad = window[2][i], results = top.shape(i + 1);
    Require(kernel == weights.shape(i + 1) && stride > 0 && pad >= 0 && size + 2 * pad >= kernel,
            "the window does not fit");
    axes[i] = {size, (size + 2 * pad - kernel) / stride + 1, kernel, stride, pad};
    const Window second = pooling.value_or(window);
    pooled[i] = {axes[i].results, results, second[0][i], second[1][i], second[2][i]};
    Require(pooling || results == axes[i].results, "the top has the wrong size");
  }
  const int64_t count = images.shape(0), outputs = weights.shape(0);
  const int64_t rounded = (count + lanes - 1) / lanes * lanes;
  Require(images.shape(3) == weights.shape(3) && bias.size() == outputs && top.shape(0) == count &&
              top.shape(3) == outputs && weights.size() > 0 &&
              (!pooling || winners.size() >= rounded * top.shape(1) * top.shape(2) * outputs),
          "the arrays do not match");
  return {count, images.shape(3), outputs, axes[0], axes[1], bool(pooling), pooled[0], pooled[1]};
}

void BindConvolution(py::module_& module) {
  module.def(
      "can_convolve", [](int lanes) { return FindConvolutionKernels(lanes) != nullptr; },
      "lanes"_a);
  module.def(
      "convolve",
      [](int lanes, const Window& window, const std::optional<Window>& pooling,
         const Floats& images, const Floats& weights, const Floats& bias, Floats top,
         Indices winners) {
        const auto c = Describe(lanes, window, pooling, images, weights, bias, top, winners);
        py::gil_scoped_release release;
        FindConvolutionKernels(lanes)->forward(c, images.data(), weights.data(), bias.data(),
                                               top.mutable_data(), winners.mutable_data());
      },
      "lanes"_a, "window"_a, "pooling"_a, "images"_a.noconvert(), "weights"_a.noconvert(),
      "bias"_a.noconvert(), "top"_a.noconvert(), "winners"_a.noconvert());
  module.def(
      "convolve_backward",
      [](int lanes, const Window& window, const std::optional<Window>& pooling,
         const Floats& images, const Floats& weights, const Floats& top, const Indices& winners,
         std::optional<Floats> for_images, Floats for_weights, Floats for_bias) {
        const auto c = Describe(lanes, window, pooling, images, weights, for_bias, top, winners);
        Require(for_weights.size() == weights.size() &&
                    (!for_images || for_images->size() == images.size()),
                "a gradient has the wrong size");
        py::gil_scoped_release release;
        FindConvolutionKernels(lanes)->backward(
            c, images.data(), weights.data(), top.data(), winners.data(),
            for_images ? for_images->mutable_data() : nullptr, for_weights.mutable_data(),
            for_bias.mutable_data());
      },
      "lanes"_a, "window"_a, "pooling"_a, "images"_a.noconvert(), "weights"_a.noconvert(),
      "top_gradient"_a.noconvert(), "winners"_a.noconvert(), "image_gradient"_a.noconvert(),
      "weight_gradient"_a.noconvert(), "bias_gradient"_a.noconvert());
}

using Pad = std::array<int64_t, 2>;

// `weights` have five axes, of which the groups are the first and the kernel the third and fourth.
Winograd Describe(int lanes, const Pad& pad, const Floats& images, const Floats& weights,
                  const Floats& bias, const Floats& top) {
  Require(images.ndim() == 4 && weights.ndim() == 5 && top.ndim() == 4 && weights.size() > 0 &&
              top.size() > 0,
          "the arrays have the wrong axes, or are empty");
  const int64_t groups = weights.shape(0), kernel = weights.shape(2);
  Require(FindWinogradKernels(lanes, kernel), "there are no such kernels here");
  const Winograd c{images.shape(0),
                   groups,
                   images.shape(3) / groups,
                   top.shape(3) / groups,
                   {images.shape(1), top.shape(1), kernel, 1, pad[0]},
                   {images.shape(2), top.shape(2), kernel, 1, pad[1]}};
  for (const Axis& axis : {c.rows, c.columns}) {
    Require(axis.results == axis.size + 2 * axis.pad - kernel + 1, "the top has the wrong size");
  }
  Require(images.shape(3) % groups == 0 && top.shape(3) % groups == 0 && top.shape(0) == c.images &&
              weights.size() == groups * c.channels * kernel * kernel * c.outputs &&
              bias.size() == top.shape(3) && std::min(c.channels, c.outputs) >= lanes,
          "the arrays do not match");
  return c;
}

void BindWinograd(py::module_& module) {
  module.def(
      "winograd",
      [](int lanes, const Pad& pad, const Floats& images, const Floats& weights, const Floats& bias,
         Floats top) {
        const Winograd c = Describe(lanes, pad, images, weights, bias, top);
        py::gil_scoped_release release;
        FindWinogradKernels(lanes, c.rows.kernel)
            ->forward(c, images.data(), weights.data(), bias.data(), top.mutable_data());
      },
      "lanes"_a, "pad"_a, "images"_a.noconvert(), "weights"_a.noconvert(), "bias"_a.noconvert(),
      "top"_a.noconvert());
  module.def(
      "winograd_backward",
      [](int lanes, const Pad& pad, const Floats& images, const Floats& weights, const Floats& top,
         std::optional<Floats> for_images, Floats for_weights, Floats for_bias) {
        const Winograd c = Describe(lanes, pad, images, weights, for_bias, top);
        Require(for_weights.size() == weights.size() &&
                    (!for_images || for_images->size() == images.size()),
                "a gradient has the wrong size");
        py::gil_scoped_release release;
        FindWinogradKernels(lanes, c.rows.kernel)
            ->backward(c, images.data(), weights.data(), top.data(),
                       for_images ? for_images->mutable_data() : nullptr,
                       for_weights.mutable_data(), for_bias.mutable_data());
      },
      "lanes"_a, "pad"_a, "images"_a.noconvert(), "weights"_a.noconvert(),
      "top_gradient"_a.noconvert(), "image_gradient"_a.noconvert(), "weight_gradient"_a.noconvert(),
      "bias_gradient"_a.noconvert());
}

void BindLrn(py::module_& module) {
  static constexpr auto describe = [](int64_t size, float weight, float k, const Floats& x,
                                      const Floats& y) {
    Require(size > 0 && x.ndim() == 4 && x.size() == y.size(), "the arrays do not match");
    return Lrn{x.shape(0) * x.shape(1) * x.shape(2), x.shape(3), size, weight, k};
  };
  module.def(
      "rectified_lrn",
      [](int64_t size, float weight, float k, const Floats& x, Floats y) {
        const Lrn lrn = describe(size, weight, k, x, y);
        py::gil_scoped_release release;
        RectifiedLrn(lrn, x.data(), y.mutable_data());
      },
      "size"_a, "weight"_a, "k"_a, "x"_a.noconvert(), "y"_a.noconvert());
  module.def(
      "rectified_lrn_backward",
      [](int64_t size, float weight, float k, const Floats& x, const Floats& dy, Floats dx) {
        describe(size, weight, k, x, dy);
        const Lrn lrn = describe(size, weight, k, x, dx);
        py::gil_scoped_release release;
        RectifiedLrnBackward(lrn, x.data(), dy.data(), dx.mutable_data());
      },
      "size"_a, "weight"_a, "k"_a, "x"_a.noconvert(), "dy"_a.noconvert(), "dx"_a.noconvert());
}

void KeepFreedMemory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

void PreferHugePages(size_t size_bytes) {
  constexpr size_t kHugePageBytes = 2 << 20;
  // The advice stays with the addresses, which later allocations reuse. Nothing is touched yet.
  void* block = nullptr;
  if (posix_memalign(&block, kHugePageBytes, size_bytes) != 0) return;
  madvise(block, size_bytes, MADV_HUGEPAGE);
  std::free(block);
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
  BindConvolution(module);
  BindWinograd(module);
  BindLrn(module);
  module.def("keep_freed_memory", KeepFreedMemory);
  module.def("prefer_huge_pages", PreferHugePages, "size_bytes"_a);
}

}  // namespace ibsync::compute
