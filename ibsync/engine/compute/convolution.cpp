// Builds the convolution kernels for each instruction set, and chooses among them.
#include "convolution.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <type_traits>

// The tiles depend on the number of registers, so IBSYNC_KERNEL's one source for all will not do.
#if defined(__x86_64__) && !defined(__clang__)

#pragma GCC push_options
#pragma GCC target("avx512f,fma")
#pragma GCC optimize("fp-contract=fast")
namespace ibsync::compute::avx512 {
constexpr int kLanes = 16, kTileRows = 4, kTileColumns = 5;
#include "convolution_lanes.h"
}  // namespace ibsync::compute::avx512
#pragma GCC pop_options

#pragma GCC push_options
#pragma GCC target("avx2,fma")
#pragma GCC optimize("fp-contract=fast")
namespace ibsync::compute::avx2 {
constexpr int kLanes = 8, kTileRows = 2, kTileColumns = 5;
#include "convolution_lanes.h"
}  // namespace ibsync::compute::avx2
#pragma GCC pop_options

const ibsync::compute::ConvolutionKernels* ibsync::compute::FindConvolutionKernels(int lanes) {
  if (!__builtin_cpu_supports("fma")) return nullptr;
  if (lanes == 16 && __builtin_cpu_supports("avx512f")) return &avx512::kKernels;
  if (lanes == 8 && __builtin_cpu_supports("avx2")) return &avx2::kKernels;
  return nullptr;
}

#else

const ibsync::compute::ConvolutionKernels* ibsync::compute::FindConvolutionKernels(int) {
  return nullptr;
}

#endif
