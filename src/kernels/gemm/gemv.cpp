// One row times a matrix reads each weight once, so memory sets its speed and the only gain is in reading less.
#include <cmath>

#include "core/format.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

// A task's sums stay in L1.
constexpr int64_t kMostSums = 4096;

// Rows are skipped whole, which pays only if they are this long. Longer ones would have to be held twice while they are
// packed.
constexpr int64_t kLongRow = 1024;

// Over the matrix as it lies, or packed in long rows that a zero input skips. Only weights that never meet more than
// one row are packed so.
class RowGemv : public Layer {
 public:
  RowGemv(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu)
      : Layer(cpu),
        a_depth_(shape.depth, &Axis::a),
        columns_(shape.columns),
        format_(options.weights.format),
        skips_zeros_(options.finite_weights),
        by_dots_(!options.prepacked && columns_.b != 1),
        stride_(by_dots_ ? columns_.b : Walk(shape.depth, &Axis::b).step()),
        indices_(scratch_.add<int32_t>(depth())),
        factors_(scratch_.add(depth())),
        sums_(scratch_.add(round_up(columns_.size, kMaxLanes))) {
    if (options.prepacked) weights_.emplace(shape, format_, PanelLayout{format_, 1, kMaxLanes, kLongRow}, cpu);
  }

  std::string name() const override {
    if (format_ != Format::Float32) return message("gemv_{}_weights", format_);
    return by_dots_ ? "gemv_dots" : "gemv_rows";
  }
  const Packer* packer() const override { return weights_ ? &*weights_ : nullptr; }

  void run(const LayerCall& call) const override {
    int32_t* indices = indices_.in(call.scratch);
    float* factors = factors_.in(call.scratch);
    int64_t count = 0;
    for (int64_t first = 0; first < depth(); first += a_depth_.run()) {
      const float* x = call.x + a_depth_.offset(first);
      for (int64_t k = 0, run = a_depth_.run(), step = a_depth_.step(); k < run; ++k) {
        indices[count] = static_cast<int32_t>(first + k);
        factors[count] = x[k * step];
        count += by_dots_ || !skips_zeros_ || x[k * step] != 0 ? 1 : 0;
      }
    }
    // One task a thread, since longer runs stream better.
    const int64_t units = divide_up(columns_.size, kMaxLanes);
    const double cycles = static_cast<double>(count * columns_.size) / 4;
    int64_t tasks = std::min<int64_t>(cpu_.tasks_for(units, cycles), cpu_.threads());
    if (!by_dots_) tasks = std::min(units, round_up(divide_up(columns_.size, kMostSums), tasks));
    cpu_.pool.run(tasks, [&](int64_t task, int) {
      const Range range = share(units, tasks, task);
      const int64_t first = range.begin * kMaxLanes;
      const int64_t columns = std::min(range.end * kMaxLanes, columns_.size) - first;
      float* sums = sums_.in(call.scratch) + first;
      if (by_dots_) {
        micro_.dot_rows(format_, {after_numbers(format_, call.weights.values, first * stride_), stride_}, columns,
                        factors, count, sums);
      } else {
        combine(call.weights, {first, first + columns}, {{}, indices, factors, count, columns, sums, format_});
      }
      micro_.finish_row(sums, columns, shifted(call.epilogue, first, first));
      std::copy_n(sums, columns, call.y + first);
    });
  }

 private:
  int64_t depth() const { return a_depth_.count(); }

  void combine(const Weights& weights, Range columns, RowCombination sum) const {
    if (!weights_) {
      sum.matrix = {after_numbers(format_, weights.values, columns.begin), stride_};
      return micro_.combine_rows(sum);
    }
    const Panels& panels = weights_->panels();
    for (int64_t first = columns.begin; first < columns.end; first += sum.columns, sum.y += sum.columns) {
      const int64_t panel = first / panels.width();
      sum.columns = std::min(columns.end, panels.first(panel + 1)) - first;
      sum.matrix = {
          weights.values + weights_->packed_offset(0, panel, 0) + info(format_).bytes(first - panels.first(panel)),
          panels.padded(panel)};
      micro_.combine_rows(sum);
    }
  }

  Walk a_depth_;
  Axis columns_;
  Format format_;
  std::optional<PanelWeights> weights_;
  bool skips_zeros_;
  bool by_dots_;
  int64_t stride_;
  Area<int32_t> indices_;
  Area<> factors_;
  Area<> sums_;
};

// Over the panels that products with many rows read too.
class PanelsGemv : public Layer {
 public:
  PanelsGemv(const Contraction& shape, const WeightType& type, const CpuContext& cpu)
      : Layer(cpu),
        a_depth_(shape.depth, &Axis::a),
        type_(type),
        weights_(shape, type.format, layout_for(type.format, micro_.float_kernel()), cpu),
        panels_(weights_.panels()),
        // One task a thread, since longer runs stream better.
        tasks_(std::min<int64_t>(cpu.threads(),
                                 cpu.tasks_for(panels_.count(), static_cast<double>(depth() * panels_.total()) / 8))),
        x_(scratch_.add(padded_depth())),
        sums_(scratch_.add(panels_.padded_columns())) {}

  std::string name() const override {
    return type_.format == Format::Float32 ? "gemv_panels" : message("gemv_{}_weights", type_.format);
  }
  const Packer* packer() const override { return &weights_; }

  void run(const LayerCall& call) const override {
    float* x = x_.in(call.scratch);
    a_depth_.each_run({0, depth()}, [&](int64_t k, int64_t count) {
      micro_.copy_block({call.x + a_depth_.offset(k), 0, a_depth_.step(), 1, count, x + k, 0});
    });
    std::fill(x + depth(), x + padded_depth(), 0.0F);
    cpu_.pool.run(tasks_, [&](int64_t task, int) {
      const Range own = share(panels_.count(), tasks_, task);
      float* sums = sums_.in(call.scratch);
      for (int64_t panel = own.begin; panel < own.end; ++panel)
        micro_.multiply_row(
            {weights_.panel_of(call.weights, type_, 0, panel), x, depth(), sums + panels_.first(panel)});
      const int64_t first = panels_.first(own.begin);
      const int64_t columns = std::min(panels_.first(own.end), panels_.total()) - first;
      micro_.finish_row(sums + first, columns, shifted(call.epilogue, first, first));
      std::copy_n(sums + first, columns, call.y + first);
    });
  }

 private:
  int64_t depth() const { return a_depth_.count(); }
  int64_t padded_depth() const { return round_up(depth(), kMaxLanes); }

  Walk a_depth_;
  WeightType type_;
  PanelWeights weights_;
  Panels panels_;
  int64_t tasks_;
  Area<> x_, sums_;
};

// One column times one row, which is a linear layer's weight gradient at a batch of one. When it is added in place,
// rows whose factor is zero, as most are after ReLU and dropout, need not be touched.
class OuterProduct : public Layer {
 public:
  OuterProduct(const Contraction& shape, const CpuContext& cpu)
      : Layer(cpu), a_rows_(shape.rows, &Axis::a), c_rows_(shape.rows, &Axis::c), columns_(shape.columns.size) {}

  std::string name() const override { return "outer_product"; }

  void run(const LayerCall& call) const override {
    const Epilogue& epilogue = call.epilogue;
    const bool skips_zeros =
        epilogue.addend == call.y && epilogue.bias == nullptr && epilogue.activation == Activation::None &&
        std::isfinite(epilogue.scale) &&
        std::all_of(call.weights.floats(), call.weights.floats() + columns_, [](float x) { return std::isfinite(x); });
    cpu_.split(a_rows_.count(), static_cast<double>(a_rows_.count() * columns_) / 4, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const float factor = call.x[a_rows_.offset(row)];
        if (skips_zeros && factor == 0) continue;
        const int64_t offset = c_rows_.offset(row);
        micro_.finish_scaled_row(call.weights.floats(), factor, call.y + offset, columns_,
                                 shifted(epilogue, 0, offset));
      }
    });
  }

 private:
  Walk a_rows_;
  Walk c_rows_;
  int64_t columns_;
};

}  // namespace

std::unique_ptr<Layer> plan_gemv(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu) {
  const Walk depth(shape.depth, &Axis::b);
  constexpr int64_t kLeastOuterColumns = 256;
  if (depth.count() == 1 && Walk(shape.batch, &Axis::c).count() == 1 && !options.prepacked &&
      options.weights.format == Format::Float32 && shape.columns.b == 1 && shape.columns.size >= kLeastOuterColumns) {
    return std::make_unique<OuterProduct>(shape, cpu);
  }
  const bool one_row = Walk(shape.batch, &Axis::c).count() * Walk(shape.rows, &Axis::c).count() == 1;
  const bool streams = options.prepacked || (depth.is_linear() && (shape.columns.b == 1 || depth.step() == 1));
  if (!one_row || !streams || depth.count() > INT32_MAX) return nullptr;
  if (options.prepacked && !options.has_long_rows()) return std::make_unique<PanelsGemv>(shape, options.weights, cpu);
  return std::make_unique<RowGemv>(shape, options, cpu);
}

}  // namespace kiln::kernels
