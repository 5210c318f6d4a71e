#pragma once

#include "kernels/contraction.h"

namespace kiln::kernels {

/// A contraction's right-hand side, cut into panels of columns. A packed panel is its rows one after another, with
/// narrow elements interleaved along the depth.
class PanelWeights : public Packer {
 public:
  PanelWeights(const Contraction& shape, Element element, const Machine& machine);

  std::string packing_name() const override;
  int64_t packed_floats() const override { return batch_.count() * word_rows() * panels_.padded_columns(); }
  void pack(const float* weights, float* packed) const override;

  const Panels& panels() const { return panels_; }
  Element element() const { return element_; }
  /// The rows of words that hold these depths.
  Range words_of(Range depths) const {
    return {depths.begin / per_word(element_), divide_up(depths.end, per_word(element_))};
  }

  /// The distance between rows of whole vectors that need no packing, if the weights lie so.
  std::optional<int64_t> plain_stride() const;
  int64_t plain_offset(int64_t entry, int64_t panel, int64_t depth) const {
    return batch_.offset(entry) + depth_.offset(depth) + panels_.first(panel) * column_step_;
  }
  int64_t packed_offset(int64_t entry, int64_t panel, int64_t depth) const {
    return (entry * panels_.padded_columns() + panels_.first(panel)) * word_rows() +
           depth / per_word(element_) * panels_.padded(panel);
  }

  /// `depths` must start at a whole word.
  void pack_block(const float* weights, int64_t entry, int64_t panel, Range depths, float* to) const;

  /// The memory that a block comes from.
  Prefetch plain_source(const float* weights, int64_t entry, int64_t panel, Range depths) const;
  Prefetch packed_source(const float* packed, int64_t entry, int64_t panel, Range depths) const {
    return {packed + packed_offset(entry, panel, depths.begin),
            words_of(depths).size() * panels_.padded(panel) * kFloatBytes};
  }

 private:
  int64_t word_rows() const { return divide_up(depth_.count(), per_word(element_)); }
  void copy_rows(const float* weights, int64_t entry, int64_t panel, Range depths, float* to) const;

  Machine machine_;
  Walk batch_;
  Walk depth_;
  int64_t column_step_;
  bool is_whole_vectors_;
  Panels panels_;
  Element element_;
};

}  // namespace kiln::kernels
