// The butterflies of Fourier transforms, with one transform in each lane.
#include "kernels/simd/table.h"
#include "kernels/simd/transpose.h"

namespace kiln::kernels::KILN_ISA {
namespace {

constexpr int64_t kElement = 2 * int64_t{kLanes};

struct Complex {
  Vec real;
  Vec imaginary;
};

KILN_INLINE Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imaginary + b.imaginary}; }
KILN_INLINE Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imaginary - b.imaginary}; }
KILN_INLINE Complex operator*(Complex a, float b) { return {a.real * b, a.imaginary * b}; }
KILN_INLINE Complex operator*(Complex a, Complex b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}
KILN_INLINE Complex times_minus_i(Complex a) { return {a.imaginary, -a.real}; }

KILN_INLINE Complex element_at(const float* elements, int64_t index) {
  return {load(elements + index * kElement), load(elements + index * kElement + kLanes)};
}

KILN_INLINE Complex scalar_at(const float* scalars, int64_t index) {
  return {splat(scalars[2 * index]), splat(scalars[2 * index + 1])};
}

KILN_INLINE void store_element(float* elements, int64_t index, Complex value) {
  store(elements + index * kElement, value.real);
  store(elements + index * kElement + kLanes, value.imaginary);
}

// Gives its results as `out(first + k * step, value)`.
template <class Out>
KILN_INLINE void butterfly_of_four(Complex a, Complex b, Complex c, Complex d, int first, int step, Out out) {
  const Complex turned = times_minus_i(b - d);
  out(first, (a + c) + (b + d));
  out(first + 2 * step, (a + c) - (b + d));
  out(first + step, (a - c) + turned);
  out(first + 3 * step, (a - c) - turned);
}

template <class In, class Out>
KILN_INLINE void butterfly_of_eight(In in, Out out) {
  constexpr float kRootOfHalf = 0.707106781F;
  butterfly_of_four(in(0) + in(4), in(1) + in(5), in(2) + in(6), in(3) + in(7), 0, 2, out);
  const Complex b = in(1) - in(5);
  const Complex d = in(3) - in(7);
  butterfly_of_four(in(0) - in(4), (b + times_minus_i(b)) * kRootOfHalf, times_minus_i(in(2) - in(6)),
                    (times_minus_i(d) - d) * kRootOfHalf, 1, 2, out);
}

// Results `k` and `radix - k` share the products of the cosines with sums, and of the sines with differences.
template <int kMost, class In, class Out>
KILN_INLINE void odd_butterfly(int radix, const float* roots, In in, Out out) {
  Complex sums[kMost / 2];
  Complex differences[kMost / 2];
  Complex total = in(0);
  for (int j = 0; j < radix / 2; ++j) {
    sums[j] = in(j + 1) + in(radix - 1 - j);
    differences[j] = in(j + 1) - in(radix - 1 - j);
    total = total + sums[j];
  }
  out(0, total);
  for (int k = 1; k <= radix / 2; ++k) {
    Complex even = in(0) + sums[0] * roots[2 * k];
    Complex odd = differences[0] * roots[2 * k + 1];
    for (int j = 1, power = 2 * k; j < radix / 2; ++j, power += power + k < radix ? k : k - radix) {
      even = even + sums[j] * roots[2 * power];
      odd = odd + differences[j] * roots[2 * power + 1];
    }
    out(k, even - times_minus_i(odd));
    out(radix - k, even + times_minus_i(odd));
  }
}

template <int kRadix>
void pass_of(const FourierPass job) {
  const int radix = kRadix == kMaxRadix ? job.radix : kRadix;
  const int64_t apart = job.stride * job.groups;
  for (int64_t p = 0; p < job.groups; ++p) {
    const float* twiddles = job.twiddles + 2 * p * (radix - 1);
    for (int64_t q = 0; q < job.stride; ++q) {
      const float* from = opaque(job.from + (q + job.stride * p) * kElement);
      float* to = opaque(job.to + (q + job.stride * radix * p) * kElement);
      const auto in = [&](int j) __attribute__((always_inline)) { return element_at(from, j * apart); };
      const auto out = [&](int k, Complex value) __attribute__((always_inline)) {
        store_element(to, k * job.stride, k == 0 || p == 0 ? value : value * scalar_at(twiddles, k - 1));
      };
      if constexpr (kRadix == 2) {
        out(0, in(0) + in(1));
        out(1, in(0) - in(1));
      } else if constexpr (kRadix == 4) {
        butterfly_of_four(in(0), in(1), in(2), in(3), 0, 1, out);
      } else if constexpr (kRadix == 8) {
        butterfly_of_eight(in, out);
      } else {
        odd_butterfly<kRadix>(radix, job.roots, in, out);
      }
    }
  }
}

void pass(const FourierPass& job) {
  switch (job.radix) {
    case 2: return pass_of<2>(job);
    case 3: return pass_of<3>(job);
    case 4: return pass_of<4>(job);
    case 5: return pass_of<5>(job);
    case 8: return pass_of<8>(job);
    default: return pass_of<kMaxRadix>(job);
  }
}

void scale(const ComplexScaling& request) {
  const ComplexScaling job = request;
  for (int64_t i = 0; i < job.count; ++i) {
    Complex value = element_at(job.elements, i);
    if (job.conjugates) value.imaginary = -value.imaginary;
    store_element(job.elements, i, value * (job.by_lane ? element_at(job.factors, i) : scalar_at(job.factors, i)));
  }
}

void mix_halves(const HalfSpectrum& request) {
  const HalfSpectrum job = request;
  for (int64_t k = 0; k < job.count; ++k) {
    Complex a = element_at(job.from, k);
    Complex b = element_at(job.from, job.half - k);
    a.imaginary *= job.sign_in;
    b.imaginary *= -job.sign_in;
    Complex mixed = (a + b) * 0.5F + scalar_at(job.twiddles, k) * (a - b);
    mixed.imaginary *= job.sign_out;
    store_element(job.to, k, mixed);
  }
}

void transpose_lanes(const float* from, int64_t count, float* to) {
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int64_t part = 0; part < kElement; part += kLanes)
      transpose_whole_square(from + first * kElement + part, kElement, to + 2 * first + part, 2 * count);
  }
}

constexpr FourierKernels kKernels{pass, scale, mix_halves, transpose_lanes};

}  // namespace

void add_fourier_kernels(Microkernels& table) { table.fourier = &kKernels; }

}  // namespace kiln::kernels::KILN_ISA
