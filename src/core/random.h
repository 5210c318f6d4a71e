#pragma once

#include <cstdint>

namespace kiln {

/// A counter-based generator: element `index` of a draw depends only on the seed, the call and the draw's stream,
/// so any thread can make any element and a backward pass can make the same ones again.
class RandomStream {
 public:
  RandomStream(int64_t seed, int64_t call, int64_t stream)
      : key_(scramble(scramble(scramble(static_cast<uint64_t>(seed)) + call) + stream)) {}

  /// Uniform over the multiples of 2^-24 in [0, 1).
  float uniform(int64_t index) const { return static_cast<float>(scramble(key_ + kGolden * index) >> 40) * 0x1p-24F; }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  // SplitMix64's mixing function (Steele, Lea and Flood, 2014).
  static constexpr uint64_t scramble(uint64_t word) {
    word += kGolden;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  }

  uint64_t key_;
};

}  // namespace kiln
