#include "worker/train/convolution.h"

#include <algorithm>
#include <array>

namespace rollcall::train {
namespace {

// For each tap, the pixels that it covers, laid out like a feature map. It fits the L1 cache.
struct Patches {
  alignas(64) std::array<std::array<float, (kMapSize + 15) / 16 * 16>, kTaps> taps;

  void Fill(const float* image) {
    for (size_t tap = 0; tap < kTaps; ++tap) {
      for (size_t row = 0; row < kMapSize; row += kMapSide) {
        std::copy_n(image + PixelAt(row, tap), kMapSide, &taps[tap][row]);
      }
    }
  }
};

ROLLCALL_VECTOR_CLONES void Filter(const Patches& patches, const float* __restrict weights,
                                   float bias, float* __restrict map) {
  for (size_t i = 0; i < kMapSize; ++i) {
    float sum = bias;
    for (size_t tap = 0; tap < kTaps; ++tap) sum += weights[tap] * patches.taps[tap][i];
    map[i] = sum < 0 ? 0 : sum;
  }
}

// The sums are named one by one because the compiler keeps only scalars in vector registers.
ROLLCALL_VECTOR_CLONES void Correlate(const Patches& patches, const float* map,
                                      const float* gradients, float* weight_shares,
                                      float& bias_share) {
  float s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0, s8 = 0, total = 0;
#pragma omp simd reduction(+ : s0, s1, s2, s3, s4, s5, s6, s7, s8, total)
  for (size_t i = 0; i < kMapSize; ++i) {
    const float given = gradients[i];
    const float gradient = map[i] > 0 ? given : 0;
    total += gradient;
    s0 += gradient * patches.taps[0][i];
    s1 += gradient * patches.taps[1][i];
    s2 += gradient * patches.taps[2][i];
    s3 += gradient * patches.taps[3][i];
    s4 += gradient * patches.taps[4][i];
    s5 += gradient * patches.taps[5][i];
    s6 += gradient * patches.taps[6][i];
    s7 += gradient * patches.taps[7][i];
    s8 += gradient * patches.taps[8][i];
  }
  const std::array<float, kTaps> sums = {s0, s1, s2, s3, s4, s5, s6, s7, s8};
  std::copy(sums.begin(), sums.end(), weight_shares);
  bias_share = total;
}

}  // namespace

void RunOnCpu(const Convolve& kernel) {
  Patches patches{};
  for (size_t map = 0; map < kernel.samples * kernel.filters; ++map) {
    const size_t filter = map % kernel.filters;
    if (filter == 0) patches.Fill(kernel.images + map / kernel.filters * kPixels);
    Filter(patches, kernel.weights + filter * kTaps, kernel.biases[filter],
           kernel.maps + map * kMapSize);
  }
}

void RunOnCpu(const ConvolveBackward& kernel) {
  Patches patches{};
  for (size_t map = 0; map < kernel.samples * kernel.filters; ++map) {
    if (map % kernel.filters == 0) patches.Fill(kernel.images + map / kernel.filters * kPixels);
    Correlate(patches, kernel.maps + map * kMapSize, kernel.map_gradients + map * kMapSize,
              kernel.weight_shares + map * kTaps, kernel.bias_shares[map]);
  }
}

}  // namespace rollcall::train
