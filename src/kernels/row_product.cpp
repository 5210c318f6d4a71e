// One row times a matrix reads each weight once, so memory sets its speed and the only gain is in reading less.
#include <cmath>

#include "core/format.h"
#include "kernels/contraction.h"

namespace kiln::kernels {
namespace {

// A task's sums stay in L1.
constexpr int64_t kMostSums = 4096;

class RowProduct : public Layer {
 public:
  RowProduct(const Contraction& shape, const LayerOptions& options, const Machine& machine)
      : Layer(machine),
        a_depth_(shape.depth, &Axis::a),
        b_depth_(shape.depth, &Axis::b),
        columns_(shape.columns),
        element_(options.prepacked ? options.weights : Element::Float32),
        skips_zeros_(options.finite_weights),
        by_dots_(!options.prepacked && columns_.b != 1),
        stride_(options.prepacked ? row_words() : (by_dots_ ? columns_.b : b_depth_.step())),
        indices_(scratch_.add<int32_t>(depth())),
        factors_(scratch_.add(depth())),
        sums_(scratch_.add(padded_columns())) {}

  std::string name() const override {
    if (element_ != Element::Float32) return element_ == Element::Int8 ? "gemv_int8_weights" : "gemv_bf16_weights";
    return by_dots_ ? "gemv_dots" : "gemv_rows";
  }
  std::string packing_name() const override {
    return message("rows of {} stepping by {}", row_words(), b_depth_.step());
  }
  int64_t packed_floats() const override { return depth() * row_words(); }

  void pack(const float* weights, float* packed) const override {
    constexpr int64_t kRows = 16;
    const bool narrows = element_ != Element::Float32;
    std::vector<float> wide(narrows ? machine_.threads() * kRows * padded_columns() : 0);
    machine_.split(divide_up(depth(), kRows), static_cast<double>(packed_floats()), [&](Range range, int slot) {
      const int64_t step = narrows ? kRows : range.size() * kRows;
      for (int64_t first = range.begin * kRows; first < range.end * kRows; first += step) {
        const Range rows{first, std::min(first + step, depth())};
        float* to = narrows ? wide.data() + slot * kRows * padded_columns() : packed + first * row_words();
        b_depth_.each_run(rows, [&](int64_t k, int64_t count) {
          micro_.copy_block({weights + b_depth_.offset(k), b_depth_.step(), columns_.b, count, columns_.size,
                             to + (k - first) * padded_columns(), padded_columns(), true});
        });
        if (!narrows) continue;
        micro_.interleave_rows(to, rows.size() * padded_columns() / micro_.lanes, micro_.lanes, element_,
                               packed + first * row_words());
      }
    });
  }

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
    const int64_t units = padded_columns() / unit();
    const double cycles = static_cast<double>(count * columns_.size) / 4;
    int64_t tasks = std::min<int64_t>(machine_.tasks_for(units, cycles), machine_.threads());
    if (!by_dots_) tasks = std::min(units, round_up(divide_up(columns_.size, kMostSums), tasks));
    machine_.pool.run(tasks, [&](int64_t task, int) {
      const Range range = share(units, tasks, task);
      const int64_t first = range.begin * unit();
      const int64_t columns = std::min(range.end * unit(), columns_.size) - first;
      float* sums = sums_.in(call.scratch) + first;
      if (by_dots_) {
        micro_.dot_rows({call.weights + first * stride_, stride_}, columns, factors, count, sums);
      } else {
        micro_.combine_rows(
            {{call.weights + first / per_word(element_), stride_}, indices, factors, count, columns, sums, element_});
      }
      micro_.finish_row(sums, columns, shifted(call.epilogue, first, first));
      std::copy_n(sums, columns, call.y + first);
    });
  }

 private:
  int64_t depth() const { return a_depth_.count(); }
  int64_t unit() const { return int64_t{kMaxLanes} * per_word(element_); }
  int64_t padded_columns() const { return round_up(columns_.size, unit()); }
  int64_t row_words() const { return padded_columns() / per_word(element_); }

  Walk a_depth_;
  Walk b_depth_;
  Axis columns_;
  Element element_;
  bool skips_zeros_;
  bool by_dots_;
  int64_t stride_;
  Area<int32_t> indices_;
  Area<> factors_;
  Area<> sums_;
};

// One column times one row, which is a linear layer's weight gradient at a batch of one. When it is added in place,
// rows whose factor is zero, as most are after ReLU and dropout, need not be touched.
class OuterProduct : public Layer {
 public:
  OuterProduct(const Contraction& shape, const Machine& machine)
      : Layer(machine), a_rows_(shape.rows, &Axis::a), c_rows_(shape.rows, &Axis::c), columns_(shape.columns.size) {}

  std::string name() const override { return "outer_product"; }

  void run(const LayerCall& call) const override {
    const Epilogue& epilogue = call.epilogue;
    const bool skips_zeros =
        epilogue.addend == call.y && epilogue.bias == nullptr && epilogue.activation == Activation::None &&
        std::isfinite(epilogue.scale) &&
        std::all_of(call.weights, call.weights + columns_, [](float x) { return std::isfinite(x); });
    machine_.split(a_rows_.count(), static_cast<double>(a_rows_.count() * columns_) / 4, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const float factor = call.x[a_rows_.offset(row)];
        if (skips_zeros && factor == 0) continue;
        const int64_t offset = c_rows_.offset(row);
        micro_.finish_scaled_row(call.weights, factor, call.y + offset, columns_, shifted(epilogue, 0, offset));
      }
    });
  }

 private:
  Walk a_rows_;
  Walk c_rows_;
  int64_t columns_;
};

}  // namespace

std::unique_ptr<Layer> plan_row_product(const Contraction& shape, const LayerOptions& options, const Machine& machine) {
  const Walk depth(shape.depth, &Axis::b);
  constexpr int64_t kLongRow = 256;
  if (depth.count() == 1 && Walk(shape.batch, &Axis::c).count() == 1 && !options.prepacked && shape.columns.b == 1 &&
      shape.columns.size >= kLongRow) {
    return std::make_unique<OuterProduct>(shape, machine);
  }
  const bool one_row = Walk(shape.batch, &Axis::c).count() * Walk(shape.rows, &Axis::c).count() == 1;
  const bool streams = options.prepacked || (depth.is_linear() && (shape.columns.b == 1 || depth.step() == 1));
  if (!one_row || !streams || depth.count() > INT32_MAX) return nullptr;
  return std::make_unique<RowProduct>(shape, options, machine);
}

}  // namespace kiln::kernels
