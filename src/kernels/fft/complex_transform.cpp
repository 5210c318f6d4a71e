#include "kernels/fft/complex_transform.h"

#include <bit>
#include <numbers>

namespace kiln::kernels {
namespace {

// Nothing if a factor is too large.
std::optional<std::vector<int>> radices_of(int64_t size) {
  std::vector<int> radices;
  for (; size % 8 == 0 && size % 32 != 16; size /= 8) radices.push_back(8);
  for (; size % 4 == 0; size /= 4) radices.push_back(4);
  for (int radix = 2; radix <= kMaxRadix; ++radix) {
    for (; size % radix == 0; size /= radix) radices.push_back(radix);
  }
  return size == 1 ? std::optional(radices) : std::nullopt;
}

double cycles_of_passes(int64_t size, bool is_along, int64_t lanes) {
  const std::optional<std::vector<int>> radices = radices_of(size);
  if (!radices || (is_along && size % (lanes * lanes) != 0)) return HUGE_VAL;
  double each = is_along ? 10 : 0;
  for (int radix : *radices) each += radix <= 5 || radix == 8 ? 3 + 0.5 * radix : 4 + 1.5 * radix;
  const int64_t elements = is_along ? size / lanes : size;
  return each * static_cast<double>(elements) * (4 * lanes * elements > l2_floats() ? 1.5 : 1);
}

// The shortest quick length for the convolution with the chirp.
int64_t chirp_period(const ComplexTransform::Shape& shape, int64_t lanes) {
  const int64_t least = std::max({shape.length + shape.bins - 1, shape.length, shape.bins});
  int64_t best = INT64_MAX;
  for (int64_t odd : {1, 3, 5, 9, 15}) {
    int64_t period = odd * (shape.is_along ? lanes * lanes : 1);
    while (period < least) period *= 2;
    best = std::min(best, period);
  }
  return best;
}

double cycles_with_chirp(const ComplexTransform::Shape& shape, int64_t lanes) {
  const int64_t period = chirp_period(shape, lanes);
  return 2 * cycles_of_passes(period, shape.is_along, lanes) +
         8.0 * static_cast<double>(shape.is_along ? period / lanes : period) + 50;
}

void append(std::vector<float>& scalars, std::complex<double> number) {
  scalars.push_back(static_cast<float>(number.real()));
  scalars.push_back(static_cast<float>(number.imag()));
}

}  // namespace

std::complex<double> root_of_unity(int64_t turns, int64_t period) {
  constexpr std::complex<double> kQuarters[] = {{1, 0}, {0, -1}, {-1, 0}, {0, 1}};
  turns %= period;
  if (4 * turns % period == 0) return kQuarters[4 * turns / period];
  return std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(turns) / static_cast<double>(period));
}

double ComplexTransform::cycles(const Shape& shape, int64_t lanes) {
  return std::min(cycles_of_passes(shape.size, shape.is_along, lanes), cycles_with_chirp(shape, lanes));
}

ComplexTransform::ComplexTransform(const Shape& shape, const Microkernels& micro) : shape_(shape), micro_(&micro) {
  const int64_t lanes = micro.lanes;
  const bool has_chirp = cycles_with_chirp(shape, lanes) < cycles_of_passes(shape.size, shape.is_along, lanes);
  period_ = has_chirp ? chirp_period(shape, lanes) : shape.size;
  add_passes(elements(), 1);
  lane_passes_ = passes_.size();
  if (shape.is_along) {  // Cooley and Tukey's split, with the lanes as one factor
    lane_twiddles_ = table_of(period_, [&](int64_t at) { return root_of_unity(at / lanes * (at % lanes), period_); });
    add_passes(lanes, elements() / lanes);
  }
  if (has_chirp) prepare_chirp();
}

std::vector<float> ComplexTransform::table_of(int64_t count, const Numbers& number) const {
  const int64_t lanes = shape_.is_along ? micro_->lanes : 1;
  std::vector<float> table(2 * round_up(count, lanes));
  for (int64_t at = 0; at < count; ++at) {
    const std::complex<double> value = number(at);
    table[2 * at - at % lanes] = static_cast<float>(value.real());
    table[2 * at - at % lanes + lanes] = static_cast<float>(value.imag());
  }
  return table;
}

void ComplexTransform::add_passes(int64_t size, int64_t stride) {
  const std::vector<int> radices = radices_of(size).value();
  for (int radix : radices) {
    Pass& pass = passes_.emplace_back(Pass{radix, size / radix, stride});
    for (int64_t p = 0; p < pass.groups; ++p) {
      for (int k = 1; k < radix; ++k) append(pass.twiddles, root_of_unity(p * k, size));
    }
    for (int k = 0; k < radix; ++k) append(pass.roots, root_of_unity(k, radix));
    size /= radix;
    stride *= radix;
  }
}

// The filter is the conjugate of the spectrum of the chirp's conjugate, so that both transforms can run forwards.
void ComplexTransform::prepare_chirp() {
  const auto chirp = [&](int64_t at) {
    return root_of_unity(static_cast<int64_t>(static_cast<__int128_t>(at) * at % (2 * shape_.size)), 2 * shape_.size);
  };
  chirp_ = table_of(std::max(shape_.length, shape_.bins), chirp);
  filter_ = table_of(period_, [&](int64_t at) {
    const bool is_read = at < shape_.bins || period_ - at < shape_.length;
    return is_read ? std::conj(chirp(at < shape_.bins ? at : period_ - at)) / static_cast<double>(period_) : 0;
  });
  const int64_t spacing = shape_.is_along ? 1 : micro_->lanes;
  const int64_t parts = shape_.is_along ? micro_->lanes : 1;
  std::vector<float> buffers(2 * filter_.size() * spacing);
  float* data = buffers.data();
  float* spare = data + buffers.size() / 2;
  for (int64_t i = 0; i < std::ssize(filter_); ++i) data[i * spacing] = filter_[i];
  run_passes(data, spare);
  for (int64_t i = 0; i < std::ssize(filter_); ++i)
    filter_[i] = i / parts % 2 == 0 ? data[i * spacing] : -data[i * spacing];
}

void ComplexTransform::run_passes(float*& data, float*& spare) const {
  const FourierKernels& kernels = *micro_->fourier;
  for (size_t i = 0; i < passes_.size(); ++i) {
    if (i == lane_passes_) {
      kernels.scale({data, elements(), lane_twiddles_.data(), true, false});
      kernels.transpose(data, elements(), spare);
      std::swap(data, spare);
    }
    const Pass& pass = passes_[i];
    kernels.pass({pass.radix, pass.groups, pass.stride, pass.twiddles.data(), pass.roots.data(), data, spare});
    std::swap(data, spare);
  }
}

void ComplexTransform::run(float*& data, float*& spare) const {
  if (chirp_.empty()) return run_passes(data, spare);
  const auto scale = [&](int64_t count, const std::vector<float>& table, bool conjugates) {
    micro_->fourier->scale({data, elements_of(count), table.data(), shape_.is_along, conjugates});
  };
  scale(shape_.length, chirp_, false);
  run_passes(data, spare);
  scale(period_, filter_, true);
  run_passes(data, spare);
  scale(shape_.bins, chirp_, true);
}

}  // namespace kiln::kernels
