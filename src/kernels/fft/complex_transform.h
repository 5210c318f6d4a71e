#pragma once

#include <complex>
#include <functional>

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// exp(-2 pi i turns / period), exact on the axes.
std::complex<double> root_of_unity(int64_t turns, int64_t period);

/// The forward transform of complex numbers in the elements of microkernels/fourier.h, for any length: by mixed radix
/// where that is cheaper, and else by Bluestein's algorithm.
class ComplexTransform {
 public:
  struct Shape {
    int64_t size;
    /// How many of the first inputs may be other than zero, and how many of the first results are wanted.
    int64_t length;
    int64_t bins;
    /// Whether the lanes hold consecutive numbers of one transform, and not one transform each.
    bool is_along;
  };

  ComplexTransform(const Shape& shape, const Microkernels& micro);

  static double cycles(const Shape& shape, int64_t lanes);

  /// The elements of each buffer, all of which must be set beforehand.
  int64_t elements() const { return elements_of(period_); }
  /// Leaves the result in `data`, perhaps by exchanging the two pointers.
  void run(float*& data, float*& spare) const;

 private:
  struct Pass {
    int radix;
    int64_t groups;
    int64_t stride;
    std::vector<float> twiddles;
    std::vector<float> roots;
  };

  using Numbers = std::function<std::complex<double>(int64_t)>;

  int64_t elements_of(int64_t count) const { return shape_.is_along ? divide_up(count, micro_->lanes) : count; }
  /// Scalars, or along the lanes, elements.
  std::vector<float> table_of(int64_t count, const Numbers& number) const;
  void add_passes(int64_t size, int64_t stride);
  void prepare_chirp();
  void run_passes(float*& data, float*& spare) const;

  Shape shape_;
  const Microkernels* micro_;
  /// The length that the passes transform.
  int64_t period_;
  std::vector<Pass> passes_;
  /// Along the lanes, these passes work within each lane, and the rest across the lanes.
  size_t lane_passes_ = 0;
  std::vector<float> lane_twiddles_;
  std::vector<float> chirp_;
  std::vector<float> filter_;
};

}  // namespace kiln::kernels
