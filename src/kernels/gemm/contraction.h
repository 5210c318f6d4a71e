#pragma once

#include "core/strides.h"
#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// One loop, with its stride in each of the three arrays.
struct Axis {
  int64_t size;
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
};

/// C[batch, row, column] = sum over depth of A[batch, row, depth] B[batch, depth, column], where batch, row and depth
/// are each a nest of loops, outermost first. Matrix products and all the dense convolutions are cases of it.
/// A is a layer's input and B its weights. C's columns are contiguous.
struct Contraction {
  std::vector<Axis> batch;
  std::vector<Axis> rows;
  std::vector<Axis> depth;
  Axis columns;
  /// Whether each batch entry has its own stretch of the bias, as a convolution's groups do.
  bool bias_per_batch = false;
};

/// One array's walk over a nest of loops.
class Walk {
 public:
  Walk(const std::vector<Axis>& axes, int64_t Axis::* array);

  int64_t count() const { return count_; }
  int64_t offset(int64_t index) const { return offset_at(index, sizes_, strides_); }
  void list(Range range, int64_t* offsets) const { list_offsets(sizes_, strides_, range.begin, range.size(), offsets); }
  /// The length and stride of the innermost loop, once neighbours are joined.
  int64_t run() const { return sizes_.back(); }
  int64_t step() const { return strides_.back(); }
  std::string text() const;
  bool is_linear() const { return sizes_.size() == 1; }

  /// Calls `body(first, count)` for each stretch of the innermost loop within `range`.
  template <class Body>
  void each_run(Range range, const Body& body) const {
    for (int64_t first = range.begin; first < range.end;) {
      const int64_t count = std::min(range.end - first, run() - first % run());
      body(first, count);
      first += count;
    }
  }

  /// These positions as the rows of `matrix`. `table` must have room for their offsets.
  template <class T>
  Rows<T> rows(T* matrix, Range range, int64_t* table) const {
    if (is_linear()) return {matrix + range.begin * step(), step()};
    list(range, table);
    return {matrix, 0, table};
  }

 private:
  Sizes sizes_;
  Sizes strides_;
  int64_t count_;
};

std::unique_ptr<Layer> plan_contraction(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu);

std::unique_ptr<Layer> plan_gemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu);
/// `words` has the loops over A's words, which are in the kernel's format. `weights` has those over the numbers of B,
/// and its innermost depth is padded to whole words, which only prepacked narrow weights can be.
std::unique_ptr<Layer> plan_gemm_of_words(const Contraction& words, const Contraction& weights,
                                          const MatrixKernel& kernel, const LayerOptions& options,
                                          const CpuContext& cpu);

/// Null unless rounding the input to integers as it comes is allowed, and pays.
std::unique_ptr<Layer> plan_dynamic_gemm(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu);

/// The same over an input that the kernel has rounded already, a run of the innermost depth at a time. A's other
/// strides count words.
std::unique_ptr<Layer> plan_rounded_gemm(const Contraction& shape, const DynamicKernel& kernel, const WeightType& type,
                                         const CpuContext& cpu);

/// Each row by one of a stack of prepacked matrices, along which the only batch axis runs. Scales for each column are
/// stacked too.
std::unique_ptr<Layer> plan_experts(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu);

/// Null unless the contraction is one row times a matrix that can be streamed, or a column times a long row.
std::unique_ptr<Layer> plan_gemv(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu);

}  // namespace kiln::kernels
