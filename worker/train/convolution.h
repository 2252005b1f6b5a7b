// The convolution kernels on a CPU, a whole feature map at a time.
#pragma once

#include "worker/train/kernels.h"

// One binary serves every x86 processor, and picks its vector code when it starts.
// That choice is made before ThreadSanitizer is ready for it.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define ROLLCALL_VECTOR_CLONES __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define ROLLCALL_VECTOR_CLONES
#endif

namespace rollcall::train {

void RunOnCpu(const Convolve& kernel);
void RunOnCpu(const ConvolveBackward& kernel);

}  // namespace rollcall::train
