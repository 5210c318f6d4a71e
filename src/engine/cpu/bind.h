#pragma once

#include <functional>

#include "engine/cpu/backend.h"
#include "kernels/gemm/layer.h"

// From a step and its sizes to a kernel that is ready to run.
namespace kiln::engine::cpu {

/// A view whose sizes are known.
struct Array {
  DType dtype;
  int64_t offset;
  Sizes shape;
  Sizes strides;
  /// Its buffer's number in the pool, if it is a constant.
  int constant = -1;
  /// Its place among the step's arrays.
  size_t place = 0;

  int64_t size() const { return element_count(shape); }
};

/// Where a step's arrays are on this call: those it reads, then those it writes.
struct KernelArguments {
  void* const* arrays;
  std::byte* scratch;
  /// The next layer's `first_reads`, or null.
  const kernels::Prefetch* upcoming = nullptr;

  template <class T = float>
  T* at(size_t index) const {
    return static_cast<T*>(arrays[index]);
  }
};

struct BoundKernel {
  std::string name;
  std::function<void(const KernelArguments&)> run;
  int64_t scratch_bytes = 0;
  double flops = 0;
  /// The weights that each thread starts on, which the layer before asks for. May be empty.
  std::vector<kernels::Prefetch> first_reads;
};

class PackedWeightCache;

/// What a step sees when it is bound.
struct BindContext {
  std::span<const Array> arrays;
  SymbolValues symbols;
  const Settings& settings;
  PackedWeightCache& weights;
  /// Whether the kernel reads each place only through a packing, so that it needs no plain constant.
  std::vector<bool>& is_packed;

  const Array& operator[](size_t index) const { return arrays[index]; }
  const kernels::CpuContext& cpu() const { return settings.cpu; }
  BindContext over(std::span<const Array> others) const { return {others, symbols, settings, weights, is_packed}; }

  /// The form that `packer` makes of a constant array whose numbers are of `format`.
  const std::byte* packed(size_t index, Format format, const std::shared_ptr<const kernels::Packer>& packer) const;
};

/// The step must outlive the result.
BoundKernel bind(const Step& step, const BindContext& context);

BoundKernel bind(const CopyStep& step, const BindContext& context);
BoundKernel bind(const LayerStep& step, const BindContext& context);
BoundKernel bind(const LoopStep& step, const BindContext& context);
BoundKernel bind(const OperatorStep& step, const BindContext& context);
BoundKernel bind(const IntegerStep& step, const BindContext& context);
BoundKernel bind(const ReferenceStep& step, const BindContext& context);
BoundKernel bind(const CachedAttentionStep& step, const BindContext& context);
BoundKernel bind(const ReductionStep& step, const BindContext& context);
BoundKernel bind(const UpdateStep& step, const BindContext& context);
BoundKernel bind(const BlockStep& step, const BindContext& context);
BoundKernel bind(const BandedStep& step, const BindContext& context);

// The kinds of OperatorStep.
using Binder = BoundKernel (*)(const OperatorStep& step, const BindContext& context);
/// Null if no kernel takes the operator in that dtype. It asks the families below.
Binder binder_for(Op op, DType dtype);
Binder data_binder(Op op, DType dtype);
Binder resampling_binder(Op op, DType dtype);
Binder linalg_binder(Op op, DType dtype);
Binder normalization_binder(Op op, DType dtype);
BoundKernel bind_search(const OperatorStep& step, const BindContext& context);
BoundKernel bind_pool(const OperatorStep& step, const BindContext& context);
BoundKernel bind_wide_product(const OperatorStep& step, const BindContext& context);
BoundKernel bind_recurrence(const OperatorStep& step, const BindContext& context);
BoundKernel bind_attention(const OperatorStep& step, const BindContext& context);
BoundKernel bind_attention_gradient(const OperatorStep& step, const BindContext& context);

// What the kernels take.

bool has_arithmetic(Op op, DType dtype);
bool has_integer_loop(Op op, DType dtype);
bool has_reduction(Op op);
bool has_update(const OperatorStep& step, DType dtype);

/// An imported graph has checked its indices already, but a file may hold any graph.
inline void require_in_range(bool holds) { require<InputError>(holds, "An index is out of range"); }

}  // namespace kiln::engine::cpu
