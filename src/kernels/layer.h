#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/machine.h"

namespace kiln::kernels {

struct LayerOptions {
  /// The weights never change, so the caller will `pack` them once and pass the packing to `run`.
  bool prepacked = false;
  /// No weight is NaN or infinite, so a zero input adds nothing.
  bool finite_weights = false;
  bool winograd = true;
  /// A narrow type that holds every weight exactly, so that a packing may use it.
  Element weights = Element::Float32;
  /// Whether both operands may be rounded to bfloat16, where the CPU multiplies that faster.
  bool bf16_products = false;

  bool rounds_on(const Machine& machine) const {
    return bf16_products && machine.micro->multiply_bf16_panel != nullptr;
  }
};

struct LayerCall {
  const float* x;
  const float* weights;
  float* y;
  Epilogue epilogue;
  std::byte* scratch;
  /// What each thread will read first in the next layer, to ask for as it ends this one. May be null.
  const Prefetch* upcoming = nullptr;
  /// For an integer layer: each input channel's factor on the way to 8 bits, and what the sums start from.
  const float* input_factors = nullptr;
  const int32_t* starts = nullptr;

  Prefetch upcoming_for(int slot) const { return upcoming != nullptr ? upcoming[slot] : Prefetch(); }
};

/// Puts weights in the form that a kernel reads them in.
class Packer {
 public:
  Packer() = default;
  virtual ~Packer() = default;
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;

  /// Layers over the same weights can share a packing when they give it the same name. A weight gradient has none.
  virtual std::string packing_name() const { return {}; }
  virtual int64_t packed_floats() const { return 0; }
  virtual void pack(const float* /*weights*/, float* /*packed*/) const {}
};

/// A convolution or matrix product, planned for one set of sizes.
class Layer : public Packer {
 public:
  explicit Layer(const Machine& machine) : machine_(machine), micro_(*machine.micro) {}

  /// Algorithm and tile, for the profile.
  virtual std::string name() const = 0;
  virtual void run(const LayerCall& call) const = 0;
  /// The part of the packed weights that a thread starts on.
  virtual Prefetch first_weights(const float* /*packed*/, int /*slot*/) const { return {}; }

  int64_t scratch_bytes() const { return scratch_.bytes(); }

 protected:
  Machine machine_;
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

constexpr int64_t kMaxPanelWidth = 4 * int64_t{kMaxLanes};

/// How a matrix's columns divide into panels: equal ones where that avoids a thin, slow one at the end.
class Panels {
 public:
  Panels(int64_t columns, const Microkernels& micro)
      : columns_(columns),
        lanes_(micro.lanes),
        count_(divide_up(columns, lanes_ * micro.panel_vectors)),
        width_(round_up(divide_up(columns, std::max<int64_t>(count_, 1)), lanes_)) {}

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  int64_t total() const { return columns_; }
  int64_t padded_columns() const { return round_up(columns_, lanes_); }
  int64_t first(int64_t panel) const { return panel * width_; }
  int64_t columns(int64_t panel) const { return std::min(width_, columns_ - first(panel)); }
  int64_t padded(int64_t panel) const { return round_up(columns(panel), lanes_); }

 private:
  int64_t columns_;
  int64_t lanes_;
  int64_t count_;
  int64_t width_;
};

/// The segment list of a matrix row that is one run.
constexpr int64_t kOneSegment[] = {0};

}  // namespace kiln::kernels
