#pragma once

#include "kernels/fft/complex_transform.h"

namespace kiln::kernels {

/// Dense parts of [outer, length, inner] become parts of [outer, bins, inner]. Neither count is above `size`.
struct FourierShape {
  int64_t outer;
  int64_t inner;
  int64_t length;
  int64_t size;
  int64_t bins;
  /// Of the exponent.
  int64_t sign;
  bool has_real_input;
  bool has_real_output;
};

/// A Fourier transform along one axis. No line is ever mixed with another, so a NaN or a loud line stays in its own.
class Fourier {
 public:
  Fourier(const FourierShape& shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  /// The imaginary parts of the result follow the real ones.
  void run(const float* real, const float* imaginary, float* result, std::byte* scratch) const;

 private:
  /// The last two take a real transform through a complex one of half its length. All but the first have a line in
  /// each lane.
  enum class Method : uint8_t { Along, Across, FromReal, ToReal };

  /// Where some lines start in a part of the input and of the result.
  struct Lines {
    int64_t from;
    int64_t to;
    int64_t count;
  };

  static Method method_for(const FourierShape& shape, const CpuContext& cpu);
  static ComplexTransform::Shape complex_shape(const FourierShape& shape, Method method);
  static int64_t group_count(const FourierShape& shape, Method method, int64_t lanes);

  Lines lines_of(int64_t group) const;
  /// `step` floats lie between one vector and the next.
  void load(const float* part, const Lines& lines, float* to, int64_t step) const;
  void store(const float* from, int64_t step, const Lines& lines, float* part) const;
  void clear_imaginary(float* imaginary, int64_t bin) const;
  void transform(const float* real, const float* imaginary, float* result, const Lines& lines, float* data,
                 float* spare) const;

  FourierShape shape_;
  CpuContext cpu_;
  int64_t lanes_;
  Method method_;
  ComplexTransform complex_;
  std::vector<float> half_twiddles_;
  int64_t buffer_floats_;
  ScratchPlan scratch_;
  Area<> buffers_;
};

}  // namespace kiln::kernels
