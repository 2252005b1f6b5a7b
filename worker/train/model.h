// Conv2d(3x3), ReLU, Flatten, Linear, ReLU, Linear and softmax cross-entropy, with SGD's state.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <vector>

#include "worker/train/dataset.h"
#include "worker/train/device.h"

namespace rollcall::train {

struct ModelShape {
  size_t filters = 32;
  size_t hidden = 128;
};

struct Score {
  double loss_sum = 0;
  int64_t correct = 0;
};

class Model {
 public:
  // `device` must outlive the model.
  static absl::StatusOr<Model> Make(Device& device, ModelShape shape);

  // Glorot weights, zero biases and no velocity.
  absl::Status Initialize(uint64_t seed);

  // Scores the batch, and prepares Backward for `scale` times its summed loss.
  absl::StatusOr<Score> Forward(const Batch& batch, float scale);
  absl::Status Backward();
  absl::Status Step(float rate, float momentum);

  // Each holds all the parameters, end to end.
  Buffer weights() const { return Whole(weights_); }
  Buffer velocities() const { return Whole(velocities_); }
  Buffer gradients() const { return Whole(gradients_); }
  // One of those, named and shaped as in PyTorch's state_dict.
  std::vector<Tensor> Tensors(Buffer whole) const;

  absl::StatusOr<std::string> WeightsSha256() const;

 private:
  struct Layer {
    // In the Sequential.
    int index;
    std::vector<int64_t> shape;
    size_t inputs;
    size_t outputs;
    // Offsets among the parameters.
    size_t weights;
    size_t biases;
  };

  Model(Device& device, ModelShape shape);
  Buffer Whole(const Device::Array& array) const {
    return BufferOf(array.get(), count_, device_->memory());
  }
  absl::Status Reserve(size_t samples);
  absl::Status Run(std::initializer_list<Operation> operations);
  absl::Status DenseForward(const Layer& layer, const float* inputs, float* outputs, bool relu);
  absl::Status DenseBackward(const Layer& layer, const float* inputs, const float* output_gradients,
                             float* input_gradients);

  Device* device_;
  std::vector<Layer> layers_;
  size_t count_ = 0;
  Device::Array weights_, velocities_, gradients_;

  size_t samples_ = 0;
  size_t capacity_ = 0;
  Device::Array images_, labels_, maps_, hidden_, logits_, scores_;
  Device::Array map_gradients_, hidden_gradients_, weight_shares_, bias_shares_;
};

}  // namespace rollcall::train
