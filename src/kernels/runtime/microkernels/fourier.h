#pragma once

#include <cstdint>

// The vector code of Fourier transforms. An element is a vector of real parts and then one of imaginary parts, and
// each lane is transformed on its own. A scalar in a table is a real and an imaginary part.
namespace kiln::kernels {

/// A pass takes 2, 4, 8, or an odd radix up to this.
constexpr int kMaxRadix = 61;

/// One pass of Stockham's forward transform. For each `p` below `groups` and `q` below `stride`, it transforms the
/// elements `q + stride * (p + groups * j)`, and stores result `k` times a twiddle at `q + stride * (radix * p + k)`.
struct FourierPass {
  int radix;
  int64_t groups;
  int64_t stride;
  /// By `p`, and by `k` from one.
  const float* twiddles;
  /// The powers of the radix's root of unity.
  const float* roots;
  const float* from;
  float* to;
};

/// Multiplies elements, or their conjugates, by a table of scalars or of elements.
struct ComplexScaling {
  float* elements;
  int64_t count;
  const float* factors;
  bool by_lane;
  bool conjugates;
};

/// The step between a real transform and a complex one of `half` its length. With `a = from[k]` and
/// `b = conj(from[half - k])`, it sets `to[k] = (a + b) / 2 + twiddles[k] * (a - b)` for `k` below `count`. The signs
/// multiply the imaginary parts on the way in and out.
struct HalfSpectrum {
  const float* from;
  float* to;
  int64_t half;
  int64_t count;
  const float* twiddles;
  float sign_in;
  float sign_out;
};

struct FourierKernels {
  void (*pass)(const FourierPass&);
  void (*scale)(const ComplexScaling&);
  void (*mix_halves)(const HalfSpectrum&);
  /// Lane `j` of element `k` goes to place `j * count + k`, where places count lanes. `count` is whole vectors.
  void (*transpose)(const float* from, int64_t count, float* to);
};

}  // namespace kiln::kernels
