// Enough of CUDA for g++ to compile the kernels. One thread runs at a time, to its end.
#include <math.h>

#include <utility>

#define __global__
struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

template <class... Arguments, size_t... kIndex>
void call(void (*kernel)(Arguments...), void** pointers, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Arguments*>(pointers[kIndex])...);
}

// The arguments are as cuLaunchKernel takes them: a pointer to each.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void** pointers) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      call(kernel, pointers, std::index_sequence_for<Arguments...>());
    }
  }
}
