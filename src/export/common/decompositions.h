#pragma once

#include "core/window.h"
#include "export/common/lowering.h"

// Operators in terms of simpler ones, for a target that lacks them or gets them wrong. All hold for dynamic sizes.
namespace kiln::exporting {

/// A composite's expansion, or one of the forms below. Throws UnsupportedError where there is none.
Value decompose(const Rewriting& at);
inline std::optional<Value> decompose_if(bool needed, const Rewriting& at) {
  return needed ? std::optional(decompose(at)) : std::nullopt;
}
/// Whether a runtime with few operators, such as IREE or LiteRT, needs this one decomposed.
bool is_seldom_built_in(Op op);

inline Value is_nan(Value x) { return not_equal(x, x); }
/// What the reduction `op` starts from.
Value neutral_element(Graph& graph, Op op, DType dtype);
/// A convolution's or pool's attributes, with this window in place of its own.
Attributes with_window(Attributes attributes, const Window& window);

// The functions that are built from exp, log, sin, cos and one of atan and atan2; and integer powers and remainders.
std::optional<Value> decompose_function(const Rewriting& at);
/// The exponent holds whole numbers, and the base may be of any dtype.
Value power_by_squaring(Value base, Value exponent);
/// The very numbers that the engine draws, from 64-bit multiplication, division, `and` and `xor`.
Value decompose_random(const Rewriting& at);

/// A running sum or product, in as many doubling steps as the axis can need.
Value decompose_scan(const Rewriting& at);
/// As a concatenation or, with a step, a put.
Value decompose_update_slice(const Rewriting& at);
/// On the flattened data: a gather as a take, a scatter as a put, and a scatter_reduce as itself.
Value flat_indexing(const Rewriting& at);
/// The operator on `axis`, which is moved to the place `wanted` in every operand of full rank, and back.
Value on_other_axis(const Rewriting& at, int wanted);

/// Each of the five pooling operators, an axis at a time, as takes and reductions.
Value decompose_pooling(const Rewriting& at);
/// The attributes of the same pool with a fixed kernel and no `ceil`, where there is such a pool.
std::optional<Attributes> regular_pool(const Rewriting& at);
/// Whether a resize samples where the ratio of its sizes says, which is all that most runtimes can do.
bool resizes_by_ratio(const Rewriting& at);

/// A convolution or its weights' gradient, as channels-last patches and a matrix product.
Value convolution_as_product(const Rewriting& at);
/// A convolution, either of its gradients or a regular pool over one axis, as one over an image of height one.
Value as_image_layer(const Rewriting& at);
/// A transposed convolution, as a convolution of data with zeros between its elements.
Value transposed_as_convolution(const Rewriting& at);
/// The weights' gradient, as a convolution that sums over the batch.
Value weight_gradient_as_convolution(const Rewriting& at);

/// For a target whose max, min, argmax, argmin, max_pool or scatter_reduce drops NaN, or cannot give an infinity.
Value keeping_nan(const Rewriting& at);
/// For a target whose sort is stable but has no place for NaN.
Value sort_in_two_passes(const Rewriting& at);
/// For a target whose softmax has no `safe` form.
Value unsafe_softmax(const Rewriting& at);

}  // namespace kiln::exporting
