#include "core/elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/memory.h"

namespace kiln {
namespace {

struct Float16 {
  uint16_t bits;

  static Float16 from(float value) {
    const auto sign = static_cast<uint16_t>(std::signbit(value) ? 0x8000 : 0);
    const float magnitude = std::fabs(value);
    if (std::isnan(value)) return {static_cast<uint16_t>(sign | 0x7e00)};
    if (magnitude >= 65520.0F) return {static_cast<uint16_t>(sign | 0x7c00)};
    if (magnitude < 0x1p-14F) return {static_cast<uint16_t>(sign | std::lrint(magnitude * 0x1p24F))};
    const uint32_t rebased = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
    return {static_cast<uint16_t>(sign | (rebased + 0xfff + (rebased >> 13 & 1)) >> 13)};
  }

  float value() const {
    const uint32_t rest = bits & 0x7fffU;
    float magnitude = static_cast<float>(rest) * 0x1p-24F;
    if (rest >= 0x400) magnitude = std::bit_cast<float>((rest << 13) + ((rest >= 0x7c00 ? 224U : 112U) << 23));
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }
};

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    if (std::isnan(value)) return {0x7fc0};
    const auto word = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }

  float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// A byte from outside may hold any value, which a C++ bool may not.
struct Bool {
  uint8_t byte;
  uint8_t value() const { return std::min<uint8_t>(byte, 1); }
};

template <class To, class From>
To convert(From from) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(from.value());
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {static_cast<uint8_t>(from != 0)};
  } else if constexpr (std::is_class_v<To>) {
    return To::from(static_cast<float>(from));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // Out of range is undefined in C++; this is what x86 gives PyTorch.
    const bool fits = std::fabs(from) < 0x1p63;
    return static_cast<To>(fits ? static_cast<int64_t>(from) : std::numeric_limits<int64_t>::min());
  } else {
    return static_cast<To>(from);
  }
}

template <class To, class From>
void convert_run(const From* __restrict from, int64_t from_step, int64_t count, To* __restrict to, int64_t to_step) {
  if (from_step == 1 && to_step == 1) {  // apart, so that it is vectorised
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = convert<To>(from[i * from_step]);
  }
}

template <class Visitor>
void with_storage_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Bool: return visit(Bool{});
    case DType::UInt8: return visit(uint8_t{});
    case DType::Int8: return visit(int8_t{});
    case DType::Int16: return visit(int16_t{});
    case DType::Int32: return visit(int32_t{});
    case DType::Int64: return visit(int64_t{});
    case DType::Float16: return visit(Float16{});
    case DType::BFloat16: return visit(BFloat16{});
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
  }
}

}  // namespace

template <class Number>
void read_elements(DType dtype, const std::byte* from, int64_t step, int64_t count, Number* to) {
  with_storage_type(
      dtype, [&]<class Stored>(Stored) { convert_run(reinterpret_cast<const Stored*>(from), step, count, to, 1); });
}

template <class Number>
void write_elements(const Number* from, int64_t count, DType dtype, std::byte* to, int64_t step) {
  with_storage_type(dtype,
                    [&]<class Stored>(Stored) { convert_run(from, 1, count, reinterpret_cast<Stored*>(to), step); });
}

template void read_elements(DType, const std::byte*, int64_t, int64_t, float*);
template void read_elements(DType, const std::byte*, int64_t, int64_t, double*);
template void read_elements(DType, const std::byte*, int64_t, int64_t, int64_t*);
template void write_elements(const float*, int64_t, DType, std::byte*, int64_t);
template void write_elements(const double*, int64_t, DType, std::byte*, int64_t);
template void write_elements(const int64_t*, int64_t, DType, std::byte*, int64_t);

bool all_finite(const Tensor& tensor) {
  if (!is_floating(tensor.dtype())) return true;
  if (tensor.dtype() != DType::Float32) {
    std::array<double, 256> some{};
    for (int64_t first = 0; first < tensor.size(); first += std::ssize(some)) {
      const int64_t count = std::min(std::ssize(some), tensor.size() - first);
      read_elements(tensor.dtype(), tensor.bytes() + first * size_of(tensor.dtype()), 1, count, some.data());
      if (!std::ranges::all_of(some, [](double value) { return std::isfinite(value); })) return false;
    }
    return true;
  }
  // With no early exit and no floating-point compare, this loop vectorises.
  constexpr uint32_t kExponent = 0x7f800000;
  const float* values = tensor.data<float>();
  uint32_t found = 0;
  for (int64_t i = 0, n = tensor.size(); i < n; ++i) {
    found |= static_cast<uint32_t>((std::bit_cast<uint32_t>(values[i]) & kExponent) == kExponent);
  }
  return found == 0;
}

bool is_uniform(const Tensor& tensor) {
  const int64_t width = size_of(tensor.dtype());
  return tensor.size() > 0 && std::memcmp(tensor.bytes(), tensor.bytes() + width, tensor.byte_size() - width) == 0;
}

Tensor filled(DType dtype, Sizes shape, const std::byte* element) {
  const int64_t width = size_of(dtype);
  if (std::count(element, element + width, std::byte{}) < width)
    return Tensor::gather(dtype, shape, Sizes(shape.size(), 0), element);
  std::shared_ptr<std::byte> zeros = allocate_zeros(element_count(shape) * width);
  return {dtype, std::move(shape), std::move(zeros)};
}

}  // namespace kiln
