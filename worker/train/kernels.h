// The model's operations other than matrix products. Each is a struct of arguments with a body for
// one element, which a GPU runs in one thread each and a CPU in a loop.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ROLLCALL_ANYWHERE __host__ __device__
#else
#define ROLLCALL_ANYWHERE
#endif

namespace rollcall::train {

inline constexpr size_t kSide = 28;
inline constexpr size_t kPixels = kSide * kSide;
inline constexpr size_t kClasses = 10;
inline constexpr size_t kWindow = 3;
inline constexpr size_t kTaps = kWindow * kWindow;
inline constexpr size_t kMapSide = kSide - kWindow + 1;
inline constexpr size_t kMapSize = kMapSide * kMapSide;

// The pixel that a tap of the window covers at a position of the feature map.
ROLLCALL_ANYWHERE inline size_t PixelAt(size_t position, size_t tap) {
  return (position / kMapSide + tap / kWindow) * kSide + position % kMapSide + tap % kWindow;
}

// maps[sample][filter][position] = ReLU(convolution + bias).
struct Convolve {
  size_t samples;
  size_t filters;
  const float* images;
  const float* weights;
  const float* biases;
  float* maps;

  ROLLCALL_ANYWHERE size_t size() const { return samples * filters * kMapSize; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    const size_t filter = i / kMapSize % filters;
    const float* image = images + i / kMapSize / filters * kPixels;
    float sum = biases[filter];
    for (size_t tap = 0; tap < kTaps; ++tap)
      sum += weights[filter * kTaps + tap] * image[PixelAt(i % kMapSize, tap)];
    maps[i] = sum < 0 ? 0 : sum;
  }
};

// Each sample's share of the gradients of Convolve's weights and biases. SumRows adds them up, in
// a fixed order, so that a GPU gives the same bits every time.
struct ConvolveBackward {
  size_t samples;
  size_t filters;
  const float* images;
  const float* maps;
  const float* map_gradients;
  // [sample][filter][tap] and [sample][filter].
  float* weight_shares;
  float* bias_shares;

  ROLLCALL_ANYWHERE size_t size() const { return samples * filters * (kTaps + 1); }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    const size_t map = i / (kTaps + 1);
    const size_t tap = i % (kTaps + 1);
    const float* image = images + map / filters * kPixels;
    float sum = 0;
    for (size_t position = 0; position < kMapSize; ++position) {
      const size_t at = map * kMapSize + position;
      if (maps[at] > 0)
        sum += map_gradients[at] * (tap == kTaps ? 1 : image[PixelAt(position, tap)]);
    }
    (tap == kTaps ? bias_shares[map] : weight_shares[map * kTaps + tap]) = sum;
  }
};

struct AddBias {
  size_t rows;
  size_t columns;
  bool relu;
  const float* biases;
  float* values;

  ROLLCALL_ANYWHERE size_t size() const { return rows * columns; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    const float sum = values[i] + biases[i % columns];
    values[i] = relu && sum < 0 ? 0 : sum;
  }
};

struct ReluBackward {
  size_t count;
  const float* outputs;
  float* gradients;

  ROLLCALL_ANYWHERE size_t size() const { return count; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    gradients[i] = outputs[i] > 0 ? gradients[i] : 0;
  }
};

struct SumRows {
  size_t rows;
  size_t columns;
  const float* values;
  float* sums;

  ROLLCALL_ANYWHERE size_t size() const { return columns; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    float sum = 0;
    for (size_t row = 0; row < rows; ++row) sum += values[row * columns + i];
    sums[i] = sum;
  }
};

// Replaces each row of logits with the gradient of `scale` times its cross-entropy.
struct SoftmaxLoss {
  size_t samples;
  float scale;
  const float* labels;
  float* logits;
  // For each sample, its loss and then 1 if it was classed right.
  float* scores;

  ROLLCALL_ANYWHERE size_t size() const { return samples; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    float* row = logits + i * kClasses;
    const auto label = static_cast<size_t>(labels[i]);
    size_t best = 0;
    for (size_t c = 1; c < kClasses; ++c) best = row[c] > row[best] ? c : best;
    const float top = row[best];
    float total = 0;
    for (size_t c = 0; c < kClasses; ++c) total += expf(row[c] - top);
    scores[2 * i] = logf(total) + top - row[label];
    scores[2 * i + 1] = best == label ? 1 : 0;
    for (size_t c = 0; c < kClasses; ++c) {
      const float chance = expf(row[c] - top) / total;
      // Products with denormal numbers take a slow path on many processors.
      row[c] = scale * ((chance < 1e-20F ? 0 : chance) - (c == label ? 1.0F : 0.0F));
    }
  }
};

// SGD with momentum, as PyTorch defines it.
struct Update {
  size_t count;
  float rate;
  float momentum;
  const float* gradients;
  float* velocities;
  float* weights;

  ROLLCALL_ANYWHERE size_t size() const { return count; }
  ROLLCALL_ANYWHERE void operator()(size_t i) const {
    const float sum = momentum * velocities[i] + gradients[i];
    // The velocity of a dead unit would decay into denormal numbers.
    const float velocity = fabsf(sum) < 1e-30F ? 0 : sum;
    velocities[i] = velocity;
    weights[i] -= rate * velocity;
  }
};

#define ROLLCALL_FOR_EACH_KERNEL(X) \
  X(Convolve) X(ConvolveBackward) X(AddBias) X(ReluBackward) X(SumRows) X(SoftmaxLoss) X(Update)

}  // namespace rollcall::train
