// The solvers' CPU kernels on random shapes. Each array is a heap block of its exact size, so the
// address sanitizer sees any access beyond it. tests/caffe compares the values with torch's.
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "compute/convolution.h"
#include "compute/lrn.h"
#include "compute/pooling.h"
#include "compute/update.h"
#include "compute/winograd.h"
#include "require.h"

using namespace ibsync;
using namespace ibsync::compute;

namespace {

using Floats = std::vector<float>;
std::mt19937 generator;

int64_t between(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

Floats noise(int64_t count) {
  Floats values(count);
  for (float& each : values) each = between(-1000, 1000) / 1000.f;
  return values;
}

// A kernel that leaves a result unwritten fails the check that follows.
Floats unwritten(int64_t count) { return Floats(count, NAN); }

double dot(const Floats& first, const Floats& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

// For y = f(x) with f homogeneous of degree 1, y . dy equals x . dx.
void require_adjoint(const Floats& x, const Floats& dx, const Floats& y, const Floats& dy,
                     const char* text) {
  const double scale = std::sqrt(dot(y, y) * dot(dy, dy));
  require(std::abs(dot(x, dx) - dot(y, dy)) <= 1e-4 * (1 + scale), text);
}

Axis convolution_axis(int64_t kernel, int64_t stride) {
  const int64_t pad = between(0, kernel - 1);
  const int64_t size = between(std::max<int64_t>(1, kernel - 2 * pad), 13);
  return {size, (size + 2 * pad - kernel) / stride + 1, kernel, stride, pad};
}

// As in Caffe, the last window may reach beyond the image.
Axis pooling_axis(int64_t size) {
  const int64_t kernel = between(1, std::min<int64_t>(size, 4)), stride = between(1, 3);
  const int64_t pad = between(0, kernel - 1);
  int64_t results = (size + 2 * pad - kernel + stride - 1) / stride + 1;
  if (pad && (results - 1) * stride >= size + pad) --results;
  return {size, results, kernel, stride, pad};
}

void check_pooling() {
  const Pooling p{pooling_axis(between(1, 12)), pooling_axis(between(1, 12)), between(1, 37)};
  const Floats x = noise(p.rows.size * p.columns.size * p.channels);
  Floats dy = noise(p.rows.results * p.columns.results * p.channels);
  Floats y = unwritten(dy.size()), dx = unwritten(x.size());
  std::vector<int32_t> winners(y.size());
  MaxPool(p, x.data(), y.data(), winners.data());
  MaxPoolBackward(p, dy.data(), winners.data(), dx.data());
  for (size_t i = 0; i < y.size(); ++i) y[i] = winners[i] < 0 ? 0 : y[i];
  require_adjoint(x, dx, y, dy, "max pooling is wrong");

  y = noise(y.size()), dx = unwritten(x.size());
  AveragePool(p, x.data(), y.data());
  AveragePoolBackward(p, dy.data(), dx.data());
  for (float& each : y) each = std::isnan(each) ? 0 : each;  // Of a window outside the image.
  require_adjoint(x, dx, y, dy, "average pooling is wrong");
}

void check_convolution(const ConvolutionKernels& kernels) {
  Convolution c{between(1, 2 * kernels.lanes + 1),
                between(1, 5),
                between(1, 11),
                convolution_axis(between(1, 5), between(1, 3)),
                convolution_axis(between(1, 5), between(1, 3)),
                bool(between(0, 1))};
  c.pooled_rows = pooling_axis(c.rows.results), c.pooled_columns = pooling_axis(c.columns.results);
  const int64_t pixels = c.is_pooled ? c.pooled_rows.results * c.pooled_columns.results
                                     : c.rows.results * c.columns.results;
  const int64_t rounded = (c.images + kernels.lanes - 1) / kernels.lanes * kernels.lanes;
  const Floats x = noise(c.images * c.rows.size * c.columns.size * c.channels), bias(c.outputs);
  const Floats w = noise(c.outputs * c.rows.kernel * c.columns.kernel * c.channels);
  const Floats dy = noise(c.images * pixels * c.outputs);
  Floats y = unwritten(dy.size()), dx = unwritten(x.size()), dw(w.size()), db(bias.size());
  std::vector<int32_t> winners(c.is_pooled * rounded * pixels * c.outputs);
  kernels.forward(c, x.data(), w.data(), bias.data(), y.data(), winners.data());
  const bool for_images = between(0, 3);
  kernels.backward(c, x.data(), w.data(), dy.data(), winners.data(),
                   for_images ? dx.data() : nullptr, dw.data(), db.data());
  for (float& each : y) each = each < -1e38f ? 0 : each;  // Of a window outside the image.
  require_adjoint(w, dw, y, dy, "a convolution's weight gradient is wrong");
  if (for_images) require_adjoint(x, dx, y, dy, "a convolution's image gradient is wrong");
}

void check_winograd(const WinogradKernels& kernels, int lanes, int64_t kernel) {
  const Winograd c{between(1, 3),
                   between(1, 2),
                   between(lanes, 2 * lanes + 3),
                   between(lanes, 2 * lanes + 3),
                   convolution_axis(kernel, 1),
                   convolution_axis(kernel, 1)};
  const int64_t taps = kernel * kernel;
  const Floats x = noise(c.images * c.rows.size * c.columns.size * c.groups * c.channels);
  const Floats dy = noise(c.images * c.rows.results * c.columns.results * c.groups * c.outputs);
  const Floats w = noise(c.groups * c.outputs * taps * c.channels), bias(c.groups * c.outputs);
  Floats transposed(w.size());
  for (size_t i = 0; i < w.size(); ++i) {
    const int64_t channel = i % c.channels, tap = i / c.channels % taps;
    const int64_t output = i / c.channels / taps % c.outputs;
    const int64_t group = i / c.channels / taps / c.outputs;
    transposed[((group * c.channels + channel) * taps + tap) * c.outputs + output] = w[i];
  }
  Floats y = unwritten(dy.size()), dx = unwritten(x.size());
  Floats dw = unwritten(w.size()), db = unwritten(bias.size());
  kernels.forward(c, x.data(), transposed.data(), bias.data(), y.data());
  kernels.backward(c, x.data(), w.data(), dy.data(), dx.data(), dw.data(), db.data());
  require_adjoint(x, dx, y, dy, "Winograd's image gradient is wrong");
  require(AllFinite(dw.data(), dw.size()) && AllFinite(db.data(), db.size()),
          "Winograd leaves a gradient unwritten");
}

void check_lrn() {
  const Lrn lrn{between(1, 40), between(1, 70), 2 * between(0, 4) + 1, 0.1f, 1};
  const Floats x = noise(lrn.pixels * lrn.channels), dy = noise(x.size());
  Floats y = unwritten(x.size()), dx = unwritten(x.size());
  RectifiedLrn(lrn, x.data(), y.data());
  RectifiedLrnBackward(lrn, x.data(), dy.data(), dx.data());
  for (size_t i = 0; i < x.size(); ++i) {
    require(x[i] > 0 ? y[i] > 0 && std::isfinite(dx[i]) : !y[i] && !dx[i], "LRN is wrong");
  }
}

void check_update(Rule rule) {
  const Floats gradients = noise(between(1, 300));
  Floats weights(gradients.size()), first(weights), second(weights);
  const Update update{rule, 0.1f, 1, 0, 0.01f, 0.9f, 0.99f, 1e-6f};
  require(ApplyUpdate(update, weights.data(), gradients.data(), first.data(), second.data(),
                      weights.size()),
          "an update is not finite");
  for (size_t i = 0; i < weights.size(); ++i) {
    require(!gradients[i] || weights[i] * gradients[i] < 0, "an update does not descend");
  }
}

}  // namespace

int main() {
  for (int round = 0; round < 150; ++round) {
    check_pooling();
    check_lrn();
    check_update(Rule(round % 6));
    for (const int lanes : {8, 16}) {
      if (const auto* kernels = FindConvolutionKernels(lanes)) check_convolution(*kernels);
      const int64_t kernel = round % 2 ? 3 : 5;
      if (const auto* kernels = FindWinogradKernels(lanes, kernel)) {
        check_winograd(*kernels, lanes, kernel);
      }
    }
  }
  std::puts("sound");
}
