#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// How a layer's weights are stored. Strides over them count numbers of their format.
struct WeightType {
  Format format = Format::Float32;
  /// How many weights along the depth share a scale and a zero point. With zero, scales are the epilogue's.
  int64_t group_size = 0;
  Format scale_format = Format::Float32;
  bool has_zero_points = false;
  /// For 8 bits, the largest magnitudes of the sum of two weights in half a word, and of the sum of an output's weights
  /// of one sign.
  int64_t pair_sum = INT32_MAX;
  int64_t channel_sum = INT32_MAX;
};

struct LayerOptions {
  WeightType weights;
  /// The narrowest format that both operands may be rounded to, where that is faster. An integer's scales are found as
  /// the layer runs.
  Format products = Format::Float32;
  /// The fewest bfloat16 parts that a float32 may be split into. Zero keeps it whole.
  int least_parts = 0;
  /// Set if the input must be rounded to bytes with this zero point, by the call's factors.
  std::optional<int> input_zero_point;
  /// The weights never change, so the caller will pack them once. Otherwise they are floats, and a convolution's are
  /// float32.
  bool prepacked = false;
  /// No product with these weights has more than one row.
  bool only_one_row = false;
  /// No weight is NaN or infinite, so a zero input adds nothing.
  bool finite_weights = false;
  bool winograd = true;
  /// Whether a second form of the weights may be kept for speed's sake.
  bool may_derive = true;

  /// Whether the packing is in rows that a zero input can skip, and not in panels.
  bool has_long_rows() const { return only_one_row && weights.group_size == 0 && info(weights.format).bits >= 8; }
};

/// Plain, or as the layer's packer left them. Groups' scales and zero points come from `group_packer`.
struct Weights {
  const std::byte* values = nullptr;
  const std::byte* derived = nullptr;
  const std::byte* scales = nullptr;
  const std::byte* zero_points = nullptr;

  static Weights of(const float* floats) { return {reinterpret_cast<const std::byte*>(floats)}; }
  const float* floats() const { return reinterpret_cast<const float*>(values); }
};

struct LayerCall {
  const float* x;
  Weights weights;
  float* y;
  Epilogue epilogue;
  std::byte* scratch;
  /// What each thread will read first in the next layer, to ask for as it ends this one. May be null.
  const Prefetch* upcoming = nullptr;
  /// For an integer layer, each input channel's factor on the way to 8 bits.
  const float* input_factors = nullptr;
  /// For an input that is integers already, the one that stands for zero.
  int32_t zero_point = 0;
  /// For a mixture of experts, each row's own.
  const int64_t* experts = nullptr;

  Prefetch upcoming_for(int thread) const { return upcoming != nullptr ? upcoming[thread] : Prefetch(); }
};

/// Puts weights in the layout that a kernel reads them in.
class Packer {
 public:
  Packer() = default;
  virtual ~Packer() = default;
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;

  /// Packers with one name make the same packing of the same weights.
  virtual std::string packing_name() const = 0;
  virtual int64_t packed_bytes() const = 0;
  virtual void pack(const std::byte* plain, std::byte* packed) const = 0;
  /// The same for dense weights, now and then saying how many of their first bytes it has done with.
  virtual void pack_in_order(const std::byte* plain, std::byte* packed,
                             const std::function<void(int64_t)>& /*done*/) const {
    pack(plain, packed);
  }

  /// How many weights the packing holds exactly, which `unpack` then puts back.
  virtual int64_t exact_count() const { return 0; }
  virtual void unpack(const std::byte* /*packed*/, std::byte* /*plain*/) const {}
};

/// A convolution or matrix product, planned for one set of sizes.
class Layer {
 public:
  explicit Layer(const CpuContext& cpu) : cpu_(cpu), micro_(*cpu.micro) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  /// Algorithm and tile, for the profile.
  virtual std::string name() const = 0;
  virtual void run(const LayerCall& call) const = 0;
  int64_t scratch_bytes() const { return scratch_.bytes(); }

  /// Null only for a layer whose weights cannot be prepacked.
  virtual const Packer* packer() const { return nullptr; }
  /// The part of the prepacked weights that a thread starts on.
  virtual Prefetch first_weights(const Weights& /*packed*/, int /*thread*/) const { return {}; }

  /// What it works out once from prepacked weights, if anything. Layers that give it one name can share it.
  virtual int64_t derived_bytes() const { return 0; }
  virtual std::string derived_name() const { return {}; }
  virtual void derive(const std::byte* /*packed*/, std::byte* /*derived*/) const {}

 protected:
  CpuContext cpu_;
  const Microkernels& micro_;
  ScratchPlan scratch_;
};

/// The epilogue of the part of a result that starts at `column`, `offset` floats in.
inline Epilogue shifted(Epilogue epilogue, int64_t column, int64_t offset) {
  if (epilogue.bias != nullptr) epilogue.bias += column;
  if (epilogue.scales != nullptr) epilogue.scales += column;
  if (epilogue.addend != nullptr) epilogue.addend += offset;
  return epilogue;
}

/// A distance between rows that holds `floats` in an odd count of cache lines, and so spreads them over the cache's
/// sets.
inline int64_t odd_stride(int64_t floats) { return round_up(floats, kMaxLanes) | kMaxLanes; }

/// Some of its pieces.
inline Prefetch pieces_of(const Prefetch& whole, Range pieces) {
  return {static_cast<const char*>(whole.first) + pieces.begin * whole.stride, whole.bytes, pieces.size(),
          whole.stride};
}

constexpr int64_t kMaxPanelWidth = 4 * int64_t{kMaxLanes};

/// How a matrix's columns divide into panels: equal ones where that avoids a thin, slow one at the end.
class Panels {
 public:
  Panels(int64_t columns, int64_t alignment, int64_t widest)
      : columns_(columns),
        alignment_(alignment),
        count_(divide_up(columns, widest)),
        width_(round_up(divide_up(columns, std::max<int64_t>(count_, 1)), alignment)) {}
  Panels(int64_t columns, const MatrixKernel& kernel) : Panels(columns, kernel.column_alignment, kernel.tile_columns) {}

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  int64_t total() const { return columns_; }
  int64_t padded_columns() const { return round_up(columns_, alignment_); }
  int64_t first(int64_t panel) const { return panel * width_; }
  int64_t columns(int64_t panel) const { return std::min(width_, columns_ - first(panel)); }
  int64_t padded(int64_t panel) const { return round_up(columns(panel), alignment_); }

 private:
  int64_t columns_;
  int64_t alignment_;
  int64_t count_;
  int64_t width_;
};

/// `count` words further on.
inline const void* after_words(const void* first, int64_t count) {
  return static_cast<const std::byte*>(first) + count * kFloatBytes;
}

/// `count` numbers of whole bytes further on.
inline const std::byte* after_numbers(Format format, const void* first, int64_t count) {
  return static_cast<const std::byte*>(first) + count * (info(format).bits / 8);
}

/// A block copy whose source holds numbers of a format of whole bytes.
void copy_as_floats(const Microkernels& micro, Format format, const void* from, BlockCopy copy);

/// The segment list of a matrix row that is one run.
constexpr int64_t kOneSegment[] = {0};

}  // namespace kiln::kernels
