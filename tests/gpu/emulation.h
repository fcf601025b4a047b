// Enough of CUDA for g++ to compile the kernels. One thread runs at a time.
//
// A kernel may have one barrier, before which it writes only shared memory. Its threads run up to
// the barrier, and then each runs again from the start to the end.
#include <math.h>

#include <initializer_list>
#include <utility>

#define __global__
#define __shared__ static
#define __syncthreads() if (!barrier_is_open) return void(met_barrier = true)
bool barrier_is_open, met_barrier;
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
    met_barrier = false;
    for (bool is_open : {false, true}) {
      if ((barrier_is_open = is_open) && !met_barrier) break;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        call(kernel, pointers, std::index_sequence_for<Arguments...>());
      }
    }
  }
}
