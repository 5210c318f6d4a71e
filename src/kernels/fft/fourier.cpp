#include "kernels/fft/fourier.h"

namespace kiln::kernels {

ComplexTransform::Shape Fourier::complex_shape(const FourierShape& shape, Method method) {
  const int64_t half = shape.size / 2;
  if (method == Method::FromReal || method == Method::ToReal) return {half, half, half, false};
  return {shape.size, shape.length, shape.bins, method == Method::Along};
}

int64_t Fourier::group_count(const FourierShape& shape, Method method, int64_t lanes) {
  if (shape.inner > 1) return shape.outer * divide_up(shape.inner, lanes);
  return method == Method::Along ? shape.outer : divide_up(shape.outer, lanes);
}

Fourier::Method Fourier::method_for(const FourierShape& shape, const CpuContext& cpu) {
  const int64_t lanes = cpu.micro->lanes;
  const int64_t half = shape.size % 2 == 0 ? shape.size / 2 + 1 : -1;
  Method across = Method::Across;
  if (shape.has_real_output && shape.length <= half) across = Method::ToReal;
  if (shape.has_real_input && shape.bins <= half) across = Method::FromReal;
  const auto cycles = [&](Method method) {
    const int64_t moved = (shape.length + shape.bins) / (method == Method::Along ? lanes / 2 : 1);
    return (ComplexTransform::cycles(complex_shape(shape, method), lanes) + 3.0 * static_cast<double>(moved)) *
           static_cast<double>(divide_up(group_count(shape, method, lanes), cpu.threads()));
  };
  return shape.inner == 1 && cycles(Method::Along) < cycles(across) ? Method::Along : across;
}

Fourier::Fourier(const FourierShape& shape, const CpuContext& cpu)
    : shape_(shape),
      cpu_(cpu),
      lanes_(cpu.micro->lanes),
      method_(method_for(shape, cpu)),
      complex_(complex_shape(shape, method_), *cpu.micro),
      buffer_floats_((complex_.elements() + 1) * 2 * lanes_),
      buffers_(scratch_.add(2 * buffer_floats_, cpu.threads())) {
  if (method_ != Method::FromReal && method_ != Method::ToReal) return;
  const std::complex<double> factor(0, method_ == Method::FromReal ? -0.5 : 0.5);
  for (int64_t k = 0; k <= shape.size / 2; ++k) {
    const std::complex<float> twiddle(factor * root_of_unity(k, shape.size));
    half_twiddles_.insert(half_twiddles_.end(), {twiddle.real(), twiddle.imag()});
  }
}

Fourier::Lines Fourier::lines_of(int64_t group) const {
  if (shape_.inner == 1) {
    const int64_t each = method_ == Method::Along ? 1 : lanes_;
    return {group * each * shape_.length, group * each * shape_.bins, std::min(each, shape_.outer - group * each)};
  }
  const int64_t across = divide_up(shape_.inner, lanes_);
  const int64_t start = group / across * shape_.inner;
  const int64_t first = group % across * lanes_;
  return {start * shape_.length + first, start * shape_.bins + first, std::min(lanes_, shape_.inner - first)};
}

void Fourier::load(const float* part, const Lines& lines, float* to, int64_t step) const {
  const float* from = part + lines.from;
  const int64_t length = shape_.length;
  if (method_ != Method::Along)
    return cpu_.micro->copy_block(
        {from, shape_.inner, shape_.inner == 1 ? length : 1, length, lines.count, to, step, true});
  const int64_t whole = length / lanes_;
  cpu_.micro->copy_block({from, lanes_, 1, whole, lanes_, to, step});
  std::copy(from + whole * lanes_, from + length, to + whole * step);
}

void Fourier::store(const float* from, int64_t step, const Lines& lines, float* part) const {
  float* to = part + lines.to;
  const int64_t bins = shape_.bins;
  if (shape_.inner > 1) return cpu_.micro->copy_block({from, step, 1, bins, lines.count, to, shape_.inner});
  if (method_ != Method::Along) return cpu_.micro->copy_block({from, 1, step, lines.count, bins, to, bins});
  const int64_t whole = bins / lanes_;
  cpu_.micro->copy_block({from, step, 1, whole, lanes_, to, lanes_});
  std::copy_n(from + whole * step, bins % lanes_, to + whole * lanes_);
}

void Fourier::clear_imaginary(float* imaginary, int64_t bin) const {
  if (method_ == Method::Along) {
    imaginary[2 * bin - bin % lanes_] = 0;
  } else {
    std::fill_n(imaginary + 2 * lanes_ * bin, lanes_, 0.0F);
  }
}

void Fourier::transform(const float* real, const float* imaginary, float* result, const Lines& lines, float* data,
                        float* spare) const {
  const int64_t element = 2 * lanes_;
  const int64_t half = shape_.size / 2;
  const float sign = shape_.sign < 0 ? 1 : -1;
  // Exchanging the parts before and after a forward transform makes it an inverse one.
  const bool exchanges = shape_.sign > 0 && half_twiddles_.empty();
  const int64_t real_at = exchanges ? lanes_ : 0;
  const int64_t imaginary_at = lanes_ - real_at;
  const auto clear_from = [&](int64_t first) { std::fill(data + first, data + buffer_floats_, 0.0F); };
  const auto mix_halves = [&](int64_t count, float sign_in, float sign_out) {
    cpu_.micro->fourier->mix_halves({data, spare, half, count, half_twiddles_.data(), sign_in, sign_out});
    std::swap(data, spare);
  };

  if (method_ == Method::FromReal) {
    clear_from(shape_.length * lanes_);
    load(real, lines, data, lanes_);
  } else {
    clear_from(shape_.has_real_input ? 0 : shape_.length / (method_ == Method::Along ? lanes_ : 1) * element);
    load(real, lines, data + real_at, element);
    if (!shape_.has_real_input) load(imaginary, lines, data + imaginary_at, element);
  }
  if (method_ == Method::ToReal) {
    // The other bins count half, and their mirror images the rest.
    for (int64_t bin : {int64_t{0}, half}) {
      for (int64_t lane = 0; lane < lanes_; ++lane) data[bin * element + lane] *= 2;
      clear_imaginary(data + imaginary_at, bin);
    }
    mix_halves(half, sign, 1);
    clear_from(half * element);
  }
  complex_.run(data, spare);
  if (method_ == Method::ToReal) return store(data, lanes_, lines, result);
  if (method_ == Method::FromReal) {
    std::copy_n(data, element, data + half * element);
    mix_halves(shape_.bins, 1, sign);
  }
  store(data + real_at, element, lines, result);
  if (shape_.has_real_output) return;
  // These are zero, and an angle would show their rounding or their sign.
  if (shape_.has_real_input) clear_imaginary(data + imaginary_at, 0);
  if (shape_.has_real_input && shape_.size % 2 == 0 && half < shape_.bins) clear_imaginary(data + imaginary_at, half);
  store(data + imaginary_at, element, lines, result + shape_.outer * shape_.bins * shape_.inner);
}

void Fourier::run(const float* real, const float* imaginary, float* result, std::byte* scratch) const {
  const int64_t groups = group_count(shape_, method_, lanes_);
  cpu_.split(groups, 30.0 * static_cast<double>(groups * complex_.elements()), [&](Range range, int thread) {
    float* data = buffers_.in(scratch, thread);
    for (int64_t group = range.begin; group < range.end; ++group)
      transform(real, imaginary, result, lines_of(group), data, data + buffer_floats_);
  });
}

}  // namespace kiln::kernels
