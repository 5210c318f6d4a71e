// A mixture of experts. The rows that chose one expert are gathered and go through an ordinary product, so each chosen
// expert's weights are read once and the others' never.
#include <numeric>
#include <span>
#include <utility>

#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

// Products are planned for these numbers of rows, and an expert takes the first that holds its own.
constexpr int64_t kRowCounts[] = {1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128};

class Experts : public Layer {
 public:
  Experts(const Contraction& shape, LayerOptions options, const CpuContext& cpu)
      : Layer(cpu),
        rows_(shape.rows[0]),
        depth_(shape.depth[0]),
        columns_(shape.columns.size),
        type_(options.weights),
        stack_(shape, type_.format, layout_for(type_.format, micro_.float_kernel()), cpu) {
    // Every product must read the same packing.
    options.only_one_row = false;
    if (type_.format == Format::Float32) options.products = Format::Float32;
    int64_t most_scratch = 0;
    for (const int64_t rows : kRowCounts) {
      products_.push_back(plan_contraction({.rows = {{.size = rows, .a = depth_.size, .c = columns_}},
                                            .depth = {{depth_.size, 1, depth_.b}},
                                            .columns = shape.columns},
                                           options, cpu));
      most_scratch = std::max(most_scratch, products_.back()->scratch_bytes());
      if (rows >= rows_.size) break;
    }
    order_ = scratch_.add<int64_t>(rows_.size);
    inputs_ = scratch_.add(most_rows() * depth_.size);
    results_ = scratch_.add(most_rows() * columns_);
    product_scratch_ = scratch_.add<std::byte>(most_scratch);
  }

  std::string name() const override { return "experts_" + products_.back()->name(); }
  const Packer* packer() const override { return &stack_; }

  void run(const LayerCall& call) const override {
    const std::span order(order_.in(call.scratch), rows_.size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t row) { return std::pair(call.experts[row], row); });
    for (int64_t first = 0, end = 0; first < rows_.size; first = end) {
      const int64_t expert = call.experts[order[first]];
      while (end < std::min(rows_.size, first + most_rows()) && call.experts[order[end]] == expert) ++end;
      run_expert(call, expert, order.subspan(first, end - first));
    }
  }

 private:
  int64_t most_rows() const { return kRowCounts[products_.size() - 1]; }

  void run_expert(const LayerCall& call, int64_t expert, std::span<const int64_t> rows) const {
    const int64_t* planned = std::ranges::lower_bound(kRowCounts, std::ssize(rows));
    float* inputs = inputs_.in(call.scratch);
    float* results = results_.in(call.scratch);
    for (int64_t i = 0; i < std::ssize(rows); ++i)
      micro_.copy_block({call.x + rows[i] * rows_.a, 0, depth_.a, 1, depth_.size, inputs + i * depth_.size, 0});
    std::fill(inputs + std::ssize(rows) * depth_.size, inputs + *planned * depth_.size, 0.0F);

    const PackedPanel first = stack_.panel_of(call.weights, type_, expert, 0);
    const auto bytes = [](const void* address) { return static_cast<const std::byte*>(address); };
    Epilogue epilogue = call.epilogue;
    const float* scales = std::exchange(epilogue.scales, nullptr);
    products_[planned - kRowCounts]->run({inputs,
                                          {bytes(first.words), nullptr, bytes(first.scales), bytes(first.zero_points)},
                                          results,
                                          {.scales = scales != nullptr ? scales + expert * columns_ : nullptr},
                                          product_scratch_.in(call.scratch)});
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const int64_t offset = rows[i] * rows_.c;
      micro_.finish_scaled_row(results + i * columns_, 1, call.y + offset, columns_, shifted(epilogue, 0, offset));
    }
  }

  Axis rows_;
  Axis depth_;
  int64_t columns_;
  WeightType type_;
  PanelWeights stack_;
  std::vector<std::unique_ptr<Layer>> products_;
  Area<int64_t> order_;
  Area<> inputs_, results_;
  Area<std::byte> product_scratch_;
};

}  // namespace

std::unique_ptr<Layer> plan_experts(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu) {
  return std::make_unique<Experts>(shape, options, cpu);
}

}  // namespace kiln::kernels
