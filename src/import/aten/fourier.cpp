// Fourier transforms, whole and short-time, and their windows.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "import/aten/complex.h"
#include "ir/control.h"
#include "ir/sampling.h"

namespace kiln::aten {
namespace {

Value resized(Value x, const Dim& size) {
  Shape after(x.rank(), 0);
  after.back() = max(size - x.size(-1), 0);
  return slice(pad(x, Shape(x.rank(), 0), after, 0), -1, 0, size);
}

Dim half_of(const Dim& size) { return floor_divide(size, 2) + 1; }

// As much of an axis as a transform of `size` reads.
Complex cropped(const Complex& z, int64_t axis, const Dim& size) {
  return z.map([&](Value x) { return slice(x, axis, 0, min(x.size(axis), size)); });
}

// The real signal of `size` samples whose spectrum starts with `half`, times `factor`. A bin also stands for its
// mirror image, unless it is its own.
Value transform_half(Complex half, int64_t axis, const Dim& size, int sign, Value factor) {
  half = cropped(half, axis, half_of(size));
  const Value bins = spread(iota(factor.graph(), half.real.size(axis)), half.real.axis(axis), half.real.rank());
  const Value is_paired = (bins > 0) & (bins * 2 < size);
  half.real = half.real * where(is_paired, factor * 2, factor);
  if (half.imaginary) half.imaginary = where(is_paired, *half.imaginary * (factor * 2), 0);
  return fourier(half, axis, size, size, sign, true).real;
}

enum class Form : uint8_t { Whole, ToHalf, FromHalf };
// In the order of PyTorch's codes.
enum class Scaling : uint8_t { None, ByRoot, BySize };

Value factor_of(Value like, const Dim& size, Scaling scaling) {
  if (scaling == Scaling::None) return scalar(like.graph(), like.dtype(), 1.0);
  const Value count = scalar(like.graph(), DType::Float64, size);
  return cast(scaling == Scaling::ByRoot ? rsqrt(count) : 1 / count, like.dtype());
}

Complex scaled(const Complex& z, const Dim& size, Scaling scaling) {
  return z.map([&](Value x) { return x * factor_of(x, size, scaling); });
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
    const Dim size = axis == halved && form == Form::ToHalf ? halved_size : shape[axis];
    total = total * size;
    if (axis == halved && form == Form::FromHalf)
      return cast(transform_half(z, axis, size, sign, factor_of(z.real, total, scaling)), call.dtype());
    z = fourier(cropped(z, axis, size), axis, size, shape[axis], sign);
  }
  return results_of(scaled(z, total, scaling).map([&](Value x) { return cast(x, call.dtype()); }));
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

  Attributes windows(const Dim& count) const { return window_attributes({size}, {count}, {hop}, {1}); }
};

Results short_time_transform(const AtenCall& call) {
  require<UnsupportedError>(!call.flag_or("align_to_window", false), "align_to_window is not supported");
  call.ignore({"onesided"});
  const Frames frames(call);
  const Shape shape = call.result_type().shape;
  const int bins = call.self().rank() - 1;
  const Complex windowed = complex_operand(call, "self", call.dtype()).map([&](Value x) {
    return transpose(x.graph().add(Op::Unfold, {x}, frames.windows(shape.at(bins + 1)))) * frames.window;
  });
  const Complex z = scaled(fourier(windowed, -1, frames.size, shape[bins], -1), frames.size,
                           frames.normalized ? Scaling::ByRoot : Scaling::None)
                        .map([](Value x) { return transpose(x); });
  call.ignore({"return_complex"});
  if (std::ssize(shape) == bins + 2) return results_of(z);
  return as_pairs(z);
}

// Overlaps and adds the frames, and divides by what the windows add up to.
Results inverse_short_time_transform(const AtenCall& call) {
  call.ignore({"length"});
  const Frames frames(call);
  const Complex spectra = complex_operand(call, "self", call.dtype()).map([](Value x) { return transpose(x); });
  const bool gives_complex = call.flag_or("return_complex", false);
  const Dim count = spectra.real.size(-2);
  const Scaling scaling = frames.normalized ? Scaling::ByRoot : Scaling::BySize;
  Complex pieces =
      gives_complex
          ? scaled(fourier(spectra, -1, frames.size, frames.size, 1), frames.size, scaling)
          : Complex{transform_half(spectra, -1, frames.size, 1, factor_of(spectra.real, frames.size, scaling))};
  call.ignore({"onesided"});
  const Dim whole = frames.size + frames.hop * (count - 1);
  const Dim start = call.flag_or("center", true) ? floor_divide(frames.size, 2) : 0;
  const Dim length = call.result_type().shape.back();
  const auto overlapped = [&](Value x) {
    const Value sums =
        x.graph().add(Op::Fold, {transpose(x * frames.window)}, frames.windows(count).with("size", Shape{whole}));
    return slice(sums, -1, start, min(length, whole - start));
  };
  const Value envelope = overlapped(broadcast(frames.window, {count, frames.size}));
  require_true(abs(envelope) >= 1e-11, "istft's windows leave a gap in the signal");
  pieces = pieces.map([&](Value x) { return resized(overlapped(x) / envelope, length); });
  return gives_complex ? results_of(pieces) : Results(pieces.real);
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

constexpr ImportRule kFourierRules[] = {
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

Rules fourier_rules() { return kFourierRules; }

}  // namespace kiln::aten
