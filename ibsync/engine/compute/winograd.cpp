// Builds the Winograd kernels for each instruction set, and chooses among them.
#include "winograd.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "convolution.h"

#if defined(__x86_64__) && !defined(__clang__)

namespace ibsync::compute {
namespace {

constexpr int kTile = 4;

// One row for each point: 0, then pairs of p and -p, and last infinity.
template <int kPoints, int kColumns>
struct Matrix {
  static constexpr int rows = kPoints, columns = kColumns;
  float at[kPoints][kColumns];
};

constexpr double kAt[] = {0, 1, -1, 2, -2, 0.5, -0.5};

// Evaluates a polynomial. `scaled` also divides by the denominator of Lagrange's formula.
template <int kPoints, int kColumns>
constexpr Matrix<kPoints, kColumns> Powers(bool scaled) {
  Matrix<kPoints, kColumns> matrix{};
  for (int i = 0; i < kPoints - 1; ++i) {
    double value = 1;
    for (int j = 0; scaled && j < kPoints - 1; ++j) value /= j == i ? 1 : kAt[i] - kAt[j];
    for (int j = 0; j < kColumns; ++j, value *= kAt[i]) matrix.at[i][j] = value;
  }
  matrix.at[kPoints - 1][kColumns - 1] = 1;
  return matrix;
}

// Each row holds the polynomial that is zero at all other finite points.
template <int kPoints>
constexpr Matrix<kPoints, kPoints> Numerators() {
  Matrix<kPoints, kPoints> matrix{};
  for (int i = 0; i < kPoints; ++i) {
    float* row = matrix.at[i];
    row[0] = 1;
    for (int root = 0; root < kPoints - 1; ++root) {
      for (int j = kPoints - 1; root != i && j >= 0; --j) {
        row[j] = (j ? row[j - 1] : 0) - kAt[root] * row[j];
      }
    }
  }
  return matrix;
}

#pragma GCC push_options
#pragma GCC target("avx512f,fma")
#pragma GCC optimize("fp-contract=fast")
namespace wide {
constexpr int kLanes = 16;
#include "winograd_lanes.h"
}  // namespace wide
#pragma GCC pop_options

#pragma GCC push_options
#pragma GCC target("avx2,fma")
#pragma GCC optimize("fp-contract=fast")
namespace narrow {
constexpr int kLanes = 8;
#include "winograd_lanes.h"
}  // namespace narrow
#pragma GCC pop_options

}  // namespace

const WinogradKernels* FindWinogradKernels(int lanes, int64_t kernel) {
  if (!FindConvolutionKernels(lanes) || (kernel != 3 && kernel != 5)) return nullptr;
  return &(lanes == 16 ? wide::kKernels : narrow::kKernels)[kernel == 5];
}

}  // namespace ibsync::compute

#else

const ibsync::compute::WinogradKernels* ibsync::compute::FindWinogradKernels(int, int64_t) {
  return nullptr;
}

#endif
