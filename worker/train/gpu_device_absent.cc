#include "worker/cuda/gpu.h"
#include "worker/train/device.h"

namespace rollcall::train {

// In this build, opening a GPU always fails, and says why.
absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(int ordinal) {
  return Gpu::Open(ordinal).status();
}

}  // namespace rollcall::train
