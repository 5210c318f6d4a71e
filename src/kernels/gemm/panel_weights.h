#pragma once

#include "kernels/gemm/contraction.h"

namespace kiln::kernels {

/// A packed panel is its rows one after another. `interleave` consecutive depths of one column lie side by side.
struct PanelLayout {
  Format format;
  int interleave;
  int64_t column_alignment;
  int64_t widest;
  /// Whether the innermost loop of the depth is padded with zeros to a multiple of `interleave`.
  bool pads_runs = false;
  /// Rounds float32 weights to the format, if that is narrower.
  decltype(MatrixKernel::pack_weights) round = nullptr;
};

/// The layout that serves this kernel and a product with one row. It keeps the stored format unless the kernel's is
/// narrower.
PanelLayout layout_for(Format stored, const MatrixKernel& kernel, bool pads_runs = false);

/// A contraction's right-hand side, cut into panels of columns.
class PanelWeights : public Packer {
 public:
  PanelWeights(const Contraction& shape, Format stored, const PanelLayout& layout, const CpuContext& cpu);

  std::string packing_name() const override;
  int64_t packed_bytes() const override { return packed_offset(batch_.count(), 0, 0); }
  void pack(const std::byte* plain, std::byte* packed) const override;
  void pack_in_order(const std::byte* plain, std::byte* packed,
                     const std::function<void(int64_t)>& done) const override;
  int64_t exact_count() const override;
  void unpack(const std::byte* packed, std::byte* plain) const override;
  /// One column's numbers in a row. They must fill whole words, as the layout's do.
  void read_column(const std::byte* packed, int64_t column, std::byte* to) const;

  const Panels& panels() const { return panels_; }
  Format format() const { return layout_.format; }
  /// With its padding.
  int64_t depth() const { return depth_.count() / run_ * padded_run_; }
  /// The packed rows that hold these depths.
  Range rows_of(Range depths) const {
    return {depths.begin / layout_.interleave, divide_up(depths.end, layout_.interleave)};
  }

  /// The distance between rows of whole vectors that need no packing, if the weights lie so.
  std::optional<int64_t> plain_stride() const;
  /// In numbers.
  int64_t plain_offset(int64_t entry, int64_t panel, int64_t depth) const {
    return batch_.offset(entry) + depth_.offset(depth) + panels_.first(panel) * column_step_;
  }
  /// In bytes, of the packed row that holds this depth.
  int64_t packed_offset(int64_t entry, int64_t panel, int64_t depth) const {
    return ((entry * panels_.padded_columns() + panels_.first(panel)) * rows_ +
            depth / layout_.interleave * panels_.padded(panel)) *
           cell_bytes_;
  }
  /// With its groups' scales, if the type has them.
  PackedPanel panel_of(const Weights& packed, const WeightType& type, int64_t entry, int64_t panel) const;

  /// The sum of each column's integers, with room for a vector after the last.
  int64_t column_sums_bytes() const {
    return (batch_.count() * panels_.total() + kMaxLanes) * int64_t{sizeof(int32_t)};
  }
  void sum_columns(const std::byte* packed, std::byte* sums) const;

  /// To a layout of floats, which has no padded runs. `depths` must start at a packed row.
  void pack_block(const std::byte* plain, int64_t entry, int64_t panel, Range depths, void* to) const;

  /// The memory that a block comes from.
  Prefetch plain_source(const std::byte* plain, int64_t entry, int64_t panel, Range depths) const;
  Prefetch packed_source(const std::byte* packed, int64_t entry, int64_t panel, Range depths) const {
    return {packed + packed_offset(entry, panel, depths.begin),
            rows_of(depths).size() * panels_.padded(panel) * cell_bytes_};
  }

 private:
  /// Whether each column's packed words lie in the plain weights as they are, in a row.
  bool has_plain_words() const;
  void copy_rows(const std::byte* plain, int64_t entry, int64_t panel, Range depths, float* to) const;
  /// Of panels, counted across the batch.
  void pack_panels(const std::byte* plain, Range panels, std::byte* packed) const;
  void pack_panel(const std::byte* plain, int64_t entry, int64_t panel, std::byte* to) const;
  /// Calls `move(plain position, position in the panel)` for each weight.
  template <class Move>
  void each_weight(int64_t entry, int64_t panel, const Move& move) const;

  CpuContext cpu_;
  Walk batch_;
  Walk depth_;
  int64_t column_step_;
  Format stored_;
  PanelLayout layout_;
  Panels panels_;
  int64_t run_;
  int64_t padded_run_;
  int64_t rows_;
  /// Of one column in one packed row.
  int64_t cell_bytes_;
};

/// For the scales or zero points of a product's weights, as [groups, columns] with these strides, perhaps after
/// an axis of experts.
std::shared_ptr<const Packer> group_packer(const Sizes& shape, const Sizes& strides, Format format,
                                           const CpuContext& cpu);

}  // namespace kiln::kernels
