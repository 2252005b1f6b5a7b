#pragma once

#include <cstdint>

namespace rollcall {

// Unpredictable, and never zero.
uint64_t RandomId();

// SplitMix64. Unlike the standard distributions, it gives the same numbers on every platform.
class SeededRandom {
 public:
  // Different streams of one seed are independent.
  explicit SeededRandom(uint64_t seed, uint64_t stream = 0) : state_(Mix(Mix(seed) + stream)) {}

  uint64_t Next() { return Mix(state_ += 0x9E3779B97F4A7C15); }
  // In [0, bound).
  uint64_t Below(uint64_t bound) { return Next() % bound; }
  // In [0, 1).
  float Uniform() { return static_cast<float>(Next() >> 40) * 0x1p-24F; }

 private:
  static uint64_t Mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  uint64_t state_;
};

}  // namespace rollcall
