#include "worker/train/kernels.h"

#define ROLLCALL_DEFINE_KERNEL(Name)                                    \
  extern "C" __global__ void Name(const rollcall::train::Name kernel) { \
    const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;     \
    if (i < kernel.size()) kernel(i);                                   \
  }

ROLLCALL_FOR_EACH_KERNEL(ROLLCALL_DEFINE_KERNEL)
