#include "worker/train/model.h"

#include "common/digest.h"
#include "common/random.h"
#include "common/status.h"

namespace rollcall::train {
namespace {

// Weights pass through host memory in pieces of this many.
constexpr size_t kPiece = 1 << 14;

}  // namespace

Model::Model(Device& device, ModelShape shape) : device_(&device) {
  const auto add = [&](int index, size_t inputs, size_t outputs) {
    layers_.push_back({index,
                       {static_cast<int64_t>(outputs), static_cast<int64_t>(inputs)},
                       inputs,
                       outputs,
                       count_,
                       count_ + inputs * outputs});
    count_ += (inputs + 1) * outputs;
  };
  add(0, kTaps, shape.filters);
  add(3, shape.filters * kMapSize, shape.hidden);
  add(5, shape.hidden, kClasses);
  layers_[0].shape = {static_cast<int64_t>(shape.filters), 1, kWindow, kWindow};
}

absl::StatusOr<Model> Model::Make(Device& device, ModelShape shape) {
  Model model(device, shape);
  for (Device::Array* array : {&model.weights_, &model.velocities_, &model.gradients_}) {
    ASSIGN_OR_RETURN(*array, device.Allocate(model.count_));
  }
  return model;
}

absl::Status Model::Initialize(uint64_t seed) {
  SeededRandom random(seed);
  std::vector<float> piece;
  const auto fill = [&](float* to, size_t count, float limit) {
    for (size_t done = 0; done < count; done += piece.size()) {
      piece.assign(std::min(kPiece, count - done), 0);
      if (limit > 0) {
        for (float& value : piece) value = limit * (2 * random.Uniform() - 1);
      }
      RETURN_IF_ERROR(device_->Upload(to + done, piece));
    }
    return absl::OkStatus();
  };
  for (const Layer& layer : layers_) {
    const size_t fans = layer.inputs + layer.outputs * (layer.index == 0 ? kTaps : 1);
    RETURN_IF_ERROR(fill(weights_.get() + layer.weights, layer.inputs * layer.outputs,
                         std::sqrt(6 / static_cast<float>(fans))));
    RETURN_IF_ERROR(fill(weights_.get() + layer.biases, layer.outputs, 0));
  }
  return fill(velocities_.get(), count_, 0);
}

absl::Status Model::Reserve(size_t samples) {
  if (samples <= capacity_) return absl::OkStatus();
  const size_t filters = layers_[0].outputs;
  const Layer& dense = layers_[1];
  for (const auto& [array, width] :
       std::initializer_list<std::pair<Device::Array*, size_t>>{{&images_, kPixels},
                                                                {&labels_, 1},
                                                                {&maps_, dense.inputs},
                                                                {&hidden_, dense.outputs},
                                                                {&logits_, kClasses},
                                                                {&scores_, 2},
                                                                {&map_gradients_, dense.inputs},
                                                                {&hidden_gradients_, dense.outputs},
                                                                {&weight_shares_, filters * kTaps},
                                                                {&bias_shares_, filters}}) {
    array->reset();
    ASSIGN_OR_RETURN(*array, device_->Allocate(samples * width));
  }
  capacity_ = samples;
  return absl::OkStatus();
}

absl::Status Model::Run(std::initializer_list<Operation> operations) {
  for (const Operation& operation : operations) RETURN_IF_ERROR(device_->Run(operation));
  return absl::OkStatus();
}

absl::Status Model::DenseForward(const Layer& layer, const float* inputs, float* outputs,
                                 bool relu) {
  return Run({Product{samples_, layer.outputs, layer.inputs, inputs, false,
                      weights_.get() + layer.weights, true, outputs},
              AddBias{samples_, layer.outputs, relu, weights_.get() + layer.biases, outputs}});
}

absl::Status Model::DenseBackward(const Layer& layer, const float* inputs,
                                  const float* output_gradients, float* input_gradients) {
  return Run({Product{layer.outputs, layer.inputs, samples_, output_gradients, true, inputs, false,
                      gradients_.get() + layer.weights},
              SumRows{samples_, layer.outputs, output_gradients, gradients_.get() + layer.biases},
              Product{samples_, layer.inputs, layer.outputs, output_gradients, false,
                      weights_.get() + layer.weights, false, input_gradients}});
}

absl::StatusOr<Score> Model::Forward(const Batch& batch, float scale) {
  samples_ = batch.labels.size();
  INVARIANT(samples_ > 0);
  RETURN_IF_ERROR(Reserve(samples_));
  RETURN_IF_ERROR(device_->Upload(images_.get(), batch.images));
  RETURN_IF_ERROR(device_->Upload(labels_.get(), batch.labels));
  const Layer& convolution = layers_[0];
  RETURN_IF_ERROR(Run(
      {Convolve{samples_, convolution.outputs, images_.get(), weights_.get() + convolution.weights,
                weights_.get() + convolution.biases, maps_.get()}}));
  RETURN_IF_ERROR(DenseForward(layers_[1], maps_.get(), hidden_.get(), true));
  RETURN_IF_ERROR(DenseForward(layers_[2], hidden_.get(), logits_.get(), false));
  RETURN_IF_ERROR(Run({SoftmaxLoss{samples_, scale, labels_.get(), logits_.get(), scores_.get()}}));

  std::vector<float> scores(2 * samples_);
  RETURN_IF_ERROR(device_->Download(scores, scores_.get()));
  Score score;
  for (size_t i = 0; i < samples_; ++i) {
    score.loss_sum += scores[2 * i];
    score.correct += static_cast<int64_t>(scores[2 * i + 1]);
  }
  return score;
}

absl::Status Model::Backward() {
  RETURN_IF_ERROR(DenseBackward(layers_[2], hidden_.get(), logits_.get(), hidden_gradients_.get()));
  RETURN_IF_ERROR(
      Run({ReluBackward{samples_ * layers_[1].outputs, hidden_.get(), hidden_gradients_.get()}}));
  RETURN_IF_ERROR(
      DenseBackward(layers_[1], maps_.get(), hidden_gradients_.get(), map_gradients_.get()));
  const Layer& convolution = layers_[0];
  const size_t filters = convolution.outputs;
  return Run(
      {ConvolveBackward{samples_, filters, images_.get(), maps_.get(), map_gradients_.get(),
                        weight_shares_.get(), bias_shares_.get()},
       SumRows{samples_, filters * kTaps, weight_shares_.get(),
               gradients_.get() + convolution.weights},
       SumRows{samples_, filters, bias_shares_.get(), gradients_.get() + convolution.biases}});
}

absl::Status Model::Step(float rate, float momentum) {
  return Run({Update{count_, rate, momentum, gradients_.get(), velocities_.get(), weights_.get()}});
}

std::vector<Tensor> Model::Tensors(Buffer whole) const {
  auto* base = static_cast<float*>(whole.data);
  std::vector<Tensor> tensors;
  for (const Layer& layer : layers_) {
    tensors.push_back({fmt::format("{}.weight", layer.index), layer.shape,
                       BufferOf(base + layer.weights, layer.inputs * layer.outputs, whole.memory)});
    tensors.push_back({fmt::format("{}.bias", layer.index),
                       {layer.shape[0]},
                       BufferOf(base + layer.biases, layer.outputs, whole.memory)});
  }
  return tensors;
}

absl::StatusOr<std::string> Model::WeightsSha256() const {
  Sha256 digest;
  std::vector<float> piece;
  for (size_t done = 0; done < count_; done += piece.size()) {
    piece.resize(std::min(kPiece, count_ - done));
    RETURN_IF_ERROR(device_->Download(piece, weights_.get() + done));
    digest.Add({reinterpret_cast<const char*>(piece.data()), piece.size() * sizeof(float)});
  }
  return digest.Hex();
}

}  // namespace rollcall::train
