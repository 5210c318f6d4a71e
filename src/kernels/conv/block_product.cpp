#include "kernels/conv/block_product.h"

#include <cmath>

#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

bool is_one_run(const Walk& depth) { return depth.is_linear() && depth.step() == 1; }

// The weights are converted as they are packed, so their own format costs nothing.
LayerOptions with_free_weights(LayerOptions options) {
  options.least_parts = 0;
  options.prepacked = false;
  return options;
}

const MatrixKernel& kernel_for(const BlockLayer& layer, const Walk& depth, int64_t rows, const Microkernels& micro) {
  if (!is_one_run(depth)) return micro.float_kernel();
  if (!layer.options.input_zero_point)
    return choose_matrix_kernel(float_needs(rows, layer.outputs, depth.count(), with_free_weights(layer.options)),
                                micro);
  const MatrixKernel& integers =
      choose_matrix_kernel({rows, layer.outputs, depth.count(), layer.options.weights, Format::UInt8}, micro);
  return integers.weights == layer.options.weights.format ? integers : micro.float_kernel();
}

}  // namespace

BlockProduct::BlockProduct(const BlockLayer& layer, const Contraction& loops, int64_t rows, const CpuContext& cpu)
    : micro_(*cpu.micro),
      a_rows_(loops.rows, &Axis::a),
      depth_(loops.depth, &Axis::a),
      zero_point_(layer.options.input_zero_point),
      dynamic_(is_one_run(depth_) && !zero_point_
                   ? choose_dynamic_kernel(rows, layer.outputs, depth(), layer.options, micro_)
                   : nullptr),
      kernel_(dynamic_ != nullptr ? micro_.float_kernel() : kernel_for(layer, depth_, rows, micro_)),
      weights_(
          loops, layer.options.weights.format,
          layout_for(dynamic_ != nullptr || takes_bytes() ? layer.options.weights.format : Format::Float32, kernel_),
          cpu) {
  for (int64_t k = 0; k < (is_one_run(depth_) ? 1 : depth()); ++k) segments_.push_back(depth_.offset(k));
}

void BlockProduct::pack(const std::byte* plain, std::byte* packed) const {
  weights_.pack(plain, packed);
  if (takes_bytes()) weights_.sum_columns(packed, packed + sums_offset());
}

int64_t BlockProduct::row_words() const {
  if (dynamic_ != nullptr) return dynamic_->row_words(depth());
  return zero_point_ || kernel_.pack_input != nullptr ? divide_up(depth(), kernel_.depth_alignment) : 0;
}

int64_t BlockProduct::scratch_words(int64_t rows) const {
  const int64_t kernel_scratch = dynamic_ != nullptr ? dynamic_->scratch_words(depth()) * weights_.panels().width() : 0;
  return rows * row_words() + kernel_scratch;
}

bool BlockProduct::round_rows(const LayerCall& call, PanelProduct& product, float* to) const {
  const int offset = info(kernel_.input).min;
  const InputRows rows{{static_cast<const float*>(product.a.first), product.a.stride, product.a.offsets},
                       product.rows,
                       depth(),
                       {to, row_words()},
                       call.input_factors,
                       zero_point_.value_or(0),
                       offset};
  product.a = {to, row_words()};
  if (dynamic_ != nullptr) return dynamic_->quantize(rows), false;
  product.depth = row_words();
  product.zero_point = takes_bytes() ? rows.zero_point + offset : 0;
  return (kernel_.pack_input != nullptr ? kernel_.pack_input : micro_.round_rows)(rows);
}

void BlockProduct::multiply(const LayerCall& call, Range columns, PanelProduct product, float* scratch) const {
  const Panels& panels = weights_.panels();
  const PanelProduct whole = product;
  const std::byte* packed = call.weights.values;
  product.a_step = 1;
  product.segments = segments_.data();
  product.segment_count = std::ssize(segments_);
  product.depth = depth() / product.segment_count;
  const bool met_nan = row_words() > 0 && round_rows(call, product, scratch);
  for (int64_t column = columns.begin; column < columns.end; column += product.columns) {
    const int64_t panel = column / panels.width();
    product.columns = std::min(columns.end, panels.first(panel) + panels.width()) - column;
    product.b = after_words(packed + weights_.packed_offset(0, panel, 0), column - panels.first(panel));
    product.b_stride = panels.padded(panel);
    product.c.first = whole.c.first + column - columns.begin;
    product.epilogue = shifted(whole.epilogue, column - columns.begin, column - columns.begin);
    if (takes_bytes()) product.column_sums = reinterpret_cast<const int32_t*>(packed + sums_offset()) + column;
    const bool has_next = column + product.columns < columns.end;
    product.next_b = has_next ? source_of(packed, column + product.columns) : whole.next_b;
    if (dynamic_ != nullptr) {
      dynamic_->multiply({product, {}, reinterpret_cast<int32_t*>(scratch + product.rows * row_words())});
    } else {
      kernel_.multiply(product);
    }
    product.next_a = {};
  }
  for (int64_t row = 0; met_nan && row < whole.rows; ++row) {
    const float* x = static_cast<const float*>(whole.a.first) +
                     (whole.a.offsets != nullptr ? whole.a.offsets[row] : row * whole.a.stride);
    for (int64_t k = 0; k < depth(); ++k) {
      if (std::isnan(x[k] * call.input_factors[k]))
        std::fill_n(whole.c.first + row * whole.c.stride, columns.size(), NAN);
    }
  }
}

}  // namespace kiln::kernels
