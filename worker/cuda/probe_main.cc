// Prints the number of visible GPUs, for processes that must not load CUDA themselves.
#include <fmt/format.h>

#include "worker/cuda/probe.h"

int main() {
  fmt::print("{}\n", rollcall::ProbeDriver().gpus.size());
  return 0;
}
