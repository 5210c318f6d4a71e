#pragma once

#include <memory>
#include <string>

#include "kernels/machine.h"

namespace kiln::kernels {

struct LayerOptions {
  /// The weights never change, so the caller will `pack` them once and pass the packing to `run`.
  bool prepacked = false;
  /// No weight is NaN or infinite, so a zero input adds nothing.
  bool finite_weights = false;
  bool winograd = true;
};

struct LayerCall {
  const float* x;
  const float* weights;
  float* y;
  Epilogue epilogue;
  std::byte* scratch;
};

/// A convolution or matrix product, planned for one set of sizes.
class Layer {
 public:
  explicit Layer(const Machine& machine) : machine_(machine), micro_(*machine.micro) {}
  virtual ~Layer() = default;
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  /// Algorithm and tile, for the profile.
  virtual std::string name() const = 0;
  /// Layers over the same weights can share a packing when they give it the same name. A weight gradient has none.
  virtual std::string packing_name() const { return {}; }
  virtual int64_t packed_floats() const { return 0; }
  virtual void pack(const float* /*weights*/, float* /*packed*/) const {}
  virtual void run(const LayerCall& call) const = 0;

  int64_t scratch_bytes() const { return scratch_.bytes(); }

 protected:
  Machine machine_;
  const Microkernels& micro_;
  ScratchPlan scratch_;
};

/// The epilogue of the part of a result that starts at `column`, `offset` floats in.
inline Epilogue shifted(Epilogue epilogue, int64_t column, int64_t offset) {
  if (epilogue.bias != nullptr) epilogue.bias += column;
  if (epilogue.addend != nullptr) epilogue.addend += offset;
  return epilogue;
}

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
