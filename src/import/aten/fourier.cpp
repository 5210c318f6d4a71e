// Fourier transforms as matrix products, which every target runs well and which have gradients.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "import/aten/complex.h"
#include "ir/control.h"

namespace kiln::aten {
namespace {

// Up to here one product beats two smaller ones with the passes between them.
constexpr int64_t kLongestDirect = 512;

// exp(sign 2 pi i row column / period). The product is reduced exactly before it becomes an angle.
Complex roots_of_unity(Value like, const Dim& rows, const Dim& columns, const Dim& period, int sign) {
  const Value turns = binary(Op::Rem, unsqueeze(iota(like.graph(), rows), 1) * iota(like.graph(), columns), period);
  const Value angles = cast(turns, DType::Float64) * (2 * std::numbers::pi * sign) / period;
  const Value sines = where(equal(binary(Op::Rem, turns * 2, period), 0), 0, unary(Op::Sin, angles));
  return {cast(unary(Op::Cos, angles), like.dtype()), cast(sines, like.dtype())};
}

Value with_last_axes(Value x, int replaced, const Shape& sizes) {
  Shape shape = x.shape().without_last(replaced);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  return reshape(x, shape);
}

// The roots are not weights, and a spectrum's quiet bins would drown in their rounding.
Value exact_product(Value x, Value roots) {
  const Value y = x.graph().add(Op::MatMul, {x.rank() == 1 ? unsqueeze(x, 0) : x, roots}, {{"exact", flag(true)}});
  return x.rank() == 1 ? squeeze(y, {0}) : y;
}

// The first `bins` of the transform of the last axis. A long one is split as Cooley and Tukey do.
Complex transform(const Complex& z, const Dim& bins, int sign) {
  const Dim size = z.real.size(-1);
  int64_t rows = size.is_constant() && size.constant() > kLongestDirect ? std::llround(std::sqrt(size.constant())) : 1;
  while (rows > 1 && size.constant() % rows != 0) --rows;
  if (rows == 1) return multiply(z, roots_of_unity(z.real, size, bins, size, sign), exact_product);
  const int64_t columns = size.constant() / rows;
  const auto turned = [](Value x) { return transpose(x); };
  Complex grid = transform(z.map([&](Value x) { return turned(with_last_axes(x, 1, {rows, columns})); }), rows, sign);
  grid = transform(times(grid, roots_of_unity(z.real, columns, rows, size, sign)).map(turned), columns, sign);
  return grid.map([&](Value x) { return slice(with_last_axes(turned(x), 2, {size}), -1, 0, bins); });
}

Value resized(Value x, const Dim& size) {
  Shape after(x.rank(), 0);
  after.back() = max(size - x.size(-1), 0);
  return slice(pad(x, Shape(x.rank(), 0), after, 0), -1, 0, size);
}

Dim half_of(const Dim& size) { return floor_divide(size, 2) + 1; }

// The real signal of `size` samples whose spectrum starts with `half`.
Value transform_half(const Complex& half, const Dim& size, int sign) {
  const Value bins = iota(half.real.graph(), size);
  const Value mirrored = bins >= half_of(size);
  Complex whole =
      half.map([&](Value x) { return take(resized(x, half_of(size)), where(mirrored, size - bins, bins), -1); });
  if (whole.imaginary) whole.imaginary = where(mirrored, -*whole.imaginary, *whole.imaginary);
  return transform(whole, size, sign).real;
}

enum class Form : uint8_t { Whole, ToHalf, FromHalf };
// In the order of PyTorch's codes.
enum class Scaling : uint8_t { None, ByRoot, BySize };

Complex scaled(const Complex& z, const Dim& size, Scaling scaling) {
  const Value count = scalar(z.real.graph(), DType::Float64, size);
  const Value factor = cast(scaling == Scaling::ByRoot ? rsqrt(count) : 1 / count, z.real.dtype());
  return scaling == Scaling::None ? z : z.map([&](Value x) { return x * factor; });
}

// The recorded result gives each axis's length, but for the one that is halved.
Results transform_axes(const AtenCall& call, Sizes axes, Form form, int sign, Scaling scaling, const Dim& halved_size) {
  const Shape shape = call.result_type().shape;
  Complex z = complex_operand(call, "self", std::max(call.dtype(), DType::Float32));
  const int64_t halved = form == Form::Whole || axes.empty() ? -1 : z.real.axis(axes.back());
  if (form == Form::ToHalf) std::ranges::reverse(axes);
  Dim total = 1;
  for (int64_t given : axes) {
    const int axis = z.real.axis(given);
    const auto swapped = [&](Value x) { return transpose(x, axis, -1); };
    const Dim size = axis == halved && form == Form::ToHalf ? halved_size : shape[axis];
    z = z.map(swapped);
    z = axis == halved && form == Form::FromHalf
            ? Complex{transform_half(z, size, sign)}
            : transform(z.map([&](Value x) { return resized(x, size); }), shape[axis], sign);
    z = z.map(swapped);
    total = total * size;
  }
  z = scaled(z, total, scaling).map([&](Value x) { return cast(x, call.dtype()); });
  return form == Form::FromHalf ? Results(z.real) : z.results();
}

// `kAxes` is how many of the last axes it takes by default; 0 for all.
template <Form kForm, int kSign, int kAxes>
Results fft(const AtenCall& call) {
  const Value x = call.self();
  const Shape sizes = call.has("n") ? call.dims("n") : (call.has("s") ? call.dims("s") : Shape());
  const int64_t count = kAxes > 0 ? kAxes : (sizes.empty() ? x.rank() : std::ssize(sizes));
  const Sizes axes = call.has("dim") ? call.integers("dim") : axis_range(-count, 0);
  const std::string norm = call.text_or("norm", "backward");
  const Scaling plain = (norm == "forward") == (kSign < 0) ? Scaling::BySize : Scaling::None;
  const Dim last = sizes.empty() || sizes.back() == -1 ? (axes.empty() ? 1 : x.size(axes.back())) : sizes.back();
  return transform_axes(call, axes, kForm, kSign, norm == "ortho" ? Scaling::ByRoot : plain, last);
}

template <Form kForm>
Results core_fft(const AtenCall& call) {
  call.ignore({"onesided", "last_dim_size"});
  const Sizes axes = call.integers("dim");
  return transform_axes(call, axes, kForm, call.flag_or("forward", kForm != Form::FromHalf) ? -1 : 1,
                        static_cast<Scaling>(call.integer("normalization")),
                        axes.empty() ? 1 : call.self().size(axes.back()));
}

// How a short-time transform cuts its signal.
struct Frames {
  Dim size;
  Dim hop;
  Value window;
  bool normalized;

  explicit Frames(const AtenCall& call)
      : size(call.dim("n_fft")),
        hop(call.has("hop_length") ? call.dim("hop_length") : floor_divide(size, 4)),
        normalized(call.flag_or("normalized", false)) {
    require<UnsupportedError>(!call.is_complex("window"), "its window is complex");
    const Dim length = call.has("win_length") ? call.dim("win_length") : size;
    const Dim before = floor_divide(size - length, 2);
    window =
        pad(broadcast(call.operand_or("window", call.dtype(), 1), {length}), {before}, {size - length - before}, 0);
  }

  // Frames are whole blocks of the signal, which are far cheaper to look up than single samples.
  Value cut(Value x, const Dim& count) const {
    const int64_t block = size.is_constant() && hop.is_constant() ? std::gcd(size.constant(), hop.constant()) : 1;
    const Dim each = floor_divide(size, block);
    const Dim step = floor_divide(hop, block);
    const Dim blocks = (count - 1) * step + each;
    const Value rows = with_last_axes(slice(x, -1, 0, blocks * block), 1, {blocks, block});
    return with_last_axes(take(rows, unsqueeze(iota(x.graph(), count) * step, 1) + iota(x.graph(), each), -2), 2,
                          {size});
  }

  Value samples(const Dim& count) const {
    return unsqueeze(iota(window.graph(), count) * hop, 1) + iota(window.graph(), size);
  }
};

Results short_time_transform(const AtenCall& call) {
  require<UnsupportedError>(!call.flag_or("align_to_window", false), "align_to_window is not supported");
  call.ignore({"onesided"});
  const Frames frames(call);
  const Shape shape = call.result_type().shape;
  const int bins = call.self().rank() - 1;
  const Complex windowed = complex_operand(call, "self", call.dtype()).map([&](Value x) {
    return frames.cut(x, shape.at(bins + 1)) * frames.window;
  });
  const Complex z =
      scaled(transform(windowed, shape[bins], -1), frames.size, frames.normalized ? Scaling::ByRoot : Scaling::None)
          .map([](Value x) { return transpose(x); });
  call.ignore({"return_complex"});
  if (std::ssize(shape) == bins + 2) return z.results();
  return concat({unsqueeze(z.real, -1), unsqueeze(z.imaginary_or_zero(), -1)}, -1);
}

// Overlaps and adds the frames, and divides by what the windows add up to.
Results inverse_short_time_transform(const AtenCall& call) {
  call.ignore({"length"});
  const Frames frames(call);
  const Complex spectra = complex_operand(call, "self", call.dtype()).map([](Value x) { return transpose(x); });
  const bool gives_complex = call.flag_or("return_complex", false);
  const Dim count = spectra.real.size(-2);
  Complex pieces =
      gives_complex ? transform(spectra, frames.size, 1) : Complex{transform_half(spectra, frames.size, 1)};
  call.ignore({"onesided"});
  const Dim whole = frames.size + frames.hop * (count - 1);
  const Dim start = call.flag_or("center", true) ? floor_divide(frames.size, 2) : 0;
  const Dim length = call.result_type().shape.back();
  const auto overlapped = [&](Value x) {
    Shape shape = x.shape().without_last(1);
    shape.back() = whole;
    const Value sums = put(full(x.graph(), {x.dtype(), shape}, 0), frames.samples(count), x * frames.window, -1, true);
    return slice(sums, -1, start, min(length, whole - start));
  };
  const Value envelope = overlapped(broadcast(frames.window, {count, frames.size}));
  require_true(abs(envelope) >= 1e-11, "istft's windows leave a gap in the signal");
  pieces = scaled(pieces, frames.size, frames.normalized ? Scaling::ByRoot : Scaling::BySize).map([&](Value x) {
    return resized(overlapped(x) / envelope, length);
  });
  return gives_complex ? pieces.results() : Results(pieces.real);
}

// `shape` takes the position within the window, from 0 to 1.
template <class Shaper>
Results window(const AtenCall& call, Shaper shape) {
  const Dim size = call.dim("window_length");
  const Value steps = cast(iota(call.graph(), size), DType::Float64);
  const Value values = shape(steps / max(call.flag_or("periodic", true) ? size : size - 1, 1));
  return cast(where(scalar(call.graph(), DType::Int64, size) > 1, values, 1), call.dtype());
}

Results cosine_window(const AtenCall& call, double level, double first, double second) {
  return window(call, [&](Value t) {
    return level - first * unary(Op::Cos, t * (2 * std::numbers::pi)) +
           second * unary(Op::Cos, t * (4 * std::numbers::pi));
  });
}

using enum Form;

constexpr ImportRule kRules[] = {
    {"_fft_c2c", core_fft<Whole>},
    {"_fft_r2c", core_fft<ToHalf>},
    {"_fft_c2r", core_fft<FromHalf>},
    {"fft_fft", fft<Whole, -1, 1>},
    {"fft_fft2", fft<Whole, -1, 2>},
    {"fft_fftn", fft<Whole, -1, 0>},
    {"fft_ifft", fft<Whole, 1, 1>},
    {"fft_ifft2", fft<Whole, 1, 2>},
    {"fft_ifftn", fft<Whole, 1, 0>},
    {"fft_rfft", fft<ToHalf, -1, 1>},
    {"fft_rfft2", fft<ToHalf, -1, 2>},
    {"fft_rfftn", fft<ToHalf, -1, 0>},
    {"fft_irfft", fft<FromHalf, 1, 1>},
    {"fft_irfft2", fft<FromHalf, 1, 2>},
    {"fft_irfftn", fft<FromHalf, 1, 0>},
    {"stft", short_time_transform},
    {"istft", inverse_short_time_transform},
    {"hann_window hann_window.periodic", [](const AtenCall& call) { return cosine_window(call, 0.5, 0.5, 0); }},
    {"hamming_window hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta",
     [](const AtenCall& call) {
       return cosine_window(call, call.real_or("alpha", 0.54), call.real_or("beta", 0.46), 0);
     }},
    {"blackman_window blackman_window.periodic",
     [](const AtenCall& call) { return cosine_window(call, 0.42, 0.5, 0.08); }},
    {"bartlett_window bartlett_window.periodic",
     [](const AtenCall& call) { return window(call, [](Value t) { return 1 - abs(t * 2 - 1); }); }},
};

}  // namespace

Rules fourier_rules() { return kRules; }

}  // namespace kiln::aten
