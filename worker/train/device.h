// Where the model's arithmetic runs.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <span>
#include <variant>

#include "rollcall/buffer.h"
#include "worker/train/kernels.h"

namespace rollcall::train {

// c[m][n] = a[m][k] b[k][n], all row-major. A transposed operand is stored the other way round.
struct Product {
  size_t m;
  size_t n;
  size_t k;
  const float* a;
  bool a_transposed;
  const float* b;
  bool b_transposed;
  float* c;

  size_t a_stride() const { return a_transposed ? m : k; }
  size_t b_stride() const { return b_transposed ? k : n; }
};

using Operation = std::variant<Product, Convolve, ConvolveBackward, AddBias, ReluBackward, SumRows,
                               SoftmaxLoss, Update>;

class Device {
 public:
  // It must not outlive its device.
  using Array = std::unique_ptr<float, std::function<void(float*)>>;

  virtual ~Device() = default;
  virtual std::string name() const = 0;
  virtual Memory memory() const = 0;

  // Filled with zeros.
  virtual absl::StatusOr<Array> Allocate(size_t count) = 0;
  // These three take effect in the order in which they are called.
  virtual absl::Status Run(const Operation& operation) = 0;
  virtual absl::Status Upload(float* to, std::span<const float> from) = 0;
  virtual absl::Status Download(std::span<float> to, const float* from) = 0;
};

// Uses one thread, unless OMP_NUM_THREADS is set.
std::unique_ptr<Device> MakeCpuDevice();
// Has oneDNN generate its kernels now, which would otherwise delay the first step.
absl::Status WarmUpCpu();
absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(int ordinal);

}  // namespace rollcall::train
