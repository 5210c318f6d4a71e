#include "kernels/panel_weights.h"

#include "core/format.h"

namespace kiln::kernels {

PanelWeights::PanelWeights(const Contraction& shape, Element element, const Machine& machine)
    : machine_(machine),
      batch_(shape.batch, &Axis::b),
      depth_(shape.depth, &Axis::b),
      column_step_(shape.columns.b),
      is_whole_vectors_(shape.columns.size % machine.micro->lanes == 0),
      panels_(shape.columns.size, *machine.micro),
      element_(element) {}

std::string PanelWeights::packing_name() const {
  return message("panels of {} by {}, {} to a word, stepping by {}", panels_.width(), batch_.count(),
                 per_word(element_), depth_.step());
}

void PanelWeights::pack(const float* weights, float* packed) const {
  machine_.split(batch_.count() * panels_.count(), static_cast<double>(packed_floats()), [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t entry = i / panels_.count();
      const int64_t panel = i % panels_.count();
      pack_block(weights, entry, panel, {0, depth_.count()}, packed + packed_offset(entry, panel, 0));
    }
  });
}

std::optional<int64_t> PanelWeights::plain_stride() const {
  const bool fits = element_ == Element::Float32 && column_step_ == 1 && is_whole_vectors_ && depth_.is_linear();
  return fits ? std::optional(depth_.step()) : std::nullopt;
}

void PanelWeights::copy_rows(const float* weights, int64_t entry, int64_t panel, Range depths, float* to) const {
  const int64_t width = panels_.padded(panel);
  depth_.each_run(depths, [&](int64_t k, int64_t count) {
    machine_.micro->copy_block({weights + plain_offset(entry, panel, k), depth_.step(), column_step_, count,
                                panels_.columns(panel), to + (k - depths.begin) * width, width, true});
  });
}

void PanelWeights::pack_block(const float* weights, int64_t entry, int64_t panel, Range depths, float* to) const {
  if (element_ == Element::Float32) return copy_rows(weights, entry, panel, depths, to);
  constexpr int64_t kRows = 64;
  alignas(kCacheLine) float rows[kRows * kMaxPanelWidth];
  const int64_t width = panels_.padded(panel);
  for (int64_t k = depths.begin; k < depths.end; k += kRows, to += kRows / per_word(element_) * width) {
    const Range some{k, std::min(k + kRows, depths.end)};
    copy_rows(weights, entry, panel, some, rows);
    machine_.micro->interleave_rows(rows, some.size(), width, element_, to);
  }
}

Prefetch PanelWeights::plain_source(const float* weights, int64_t entry, int64_t panel, Range depths) const {
  if (!depth_.is_linear()) return {};
  const float* first = weights + plain_offset(entry, panel, depths.begin);
  const int64_t columns = panels_.columns(panel);
  if (column_step_ == 1) return {first, columns * kFloatBytes, depths.size(), depth_.step() * kFloatBytes};
  if (depth_.step() != 1 || column_step_ != depth_.count()) return {};
  // The panel's rows are one stretch of memory, of which this block asks for its share.
  return {first + depths.begin * (columns - 1), depths.size() * columns * kFloatBytes};
}

}  // namespace kiln::kernels
