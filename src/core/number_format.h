#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kiln/dtype.h"

// The formats in which weights are stored and products take their operands. Other code asks a format's row, and does
// not switch on its name.
namespace kiln {

enum class Format : uint8_t { Float32, BFloat16, Float16, Int16, Int8, UInt8, Int4 };

struct FormatInfo {
  Format format;
  /// Files store it.
  const char* name;
  int bits;
  /// Of a tensor that holds such numbers. Those under 8 bits share bytes along its last axis, the first lowest.
  DType dtype;
  /// An integer's range. Both are zero for a float.
  int32_t min = 0;
  int32_t max = 0;
  /// Whether layers read weights in this format as they are.
  bool holds_weights = false;
  /// How many weights along the depth share a scale when Kiln quantises. Zero stands for a whole output channel.
  int64_t group_size = 0;
  Format scale_format = Format::Float32;
  /// What a product with such weights may round its other operand to, with no calibration.
  Format activations = Format::Float32;
  /// Of a float. With eight, it is the leading bits of a float32.
  int exponent_bits = 8;

  [[gnu::always_inline]] constexpr bool is_integer() const { return max > 0; }
  /// Kernels move numbers in 32-bit words, each of which takes a float's place in a vector.
  [[gnu::always_inline]] constexpr int per_word() const { return 32 / bits; }
  constexpr int per_element() const { return bits < 8 ? 8 / bits : 1; }
  constexpr int64_t bytes(int64_t count) const { return (count * bits + 7) / 8; }
};

constexpr FormatInfo kFormats[] = {
    {Format::Float32, "float32", 32, DType::Float32, 0, 0, true},
    {Format::BFloat16, "bf16", 16, DType::BFloat16, 0, 0, true, 0, Format::Float32, Format::BFloat16},
    {Format::Float16, "fp16", 16, DType::Float16, 0, 0, true, 0, Format::Float32, Format::Float32, 5},
    {Format::Int16, "int16", 16, DType::Int16, -32768, 32767},
    {Format::Int8, "int8", 8, DType::Int8, -128, 127, true, 0, Format::Float32, Format::Int8},
    {Format::UInt8, "uint8", 8, DType::UInt8, 0, 255},
    {Format::Int4, "int4", 4, DType::UInt8, -8, 7, true, 32, Format::BFloat16, Format::Int8},
};
constexpr int kFormatCount = sizeof kFormats / sizeof kFormats[0];

[[gnu::always_inline]] constexpr FormatInfo info(Format format) { return kFormats[static_cast<int>(format)]; }

/// The narrowest float that is as accurate as a format. An integer's group shares one exponent, so bfloat16 is.
constexpr Format as_float(Format format) { return info(format).is_integer() ? Format::BFloat16 : format; }

constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

/// These throw UnsupportedError if there is none.
Format format_named(std::string_view name);
Format format_of(DType dtype);

/// Writes `count` numbers from position `first` on, which must start a byte. Integers must be whole and in range.
void encode(Format format, const float* values, int64_t count, std::byte* to, int64_t first);
float decode(Format format, const std::byte* from, int64_t position);

inline std::string_view to_text(Format format) { return info(format).name; }

}  // namespace kiln
