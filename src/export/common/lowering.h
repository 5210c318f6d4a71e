#pragma once

#include "export/refusals.h"
#include "ir/builder.h"
#include "ir/control.h"

// Rewrites a graph until a target has every operator that is left.
namespace kiln::exporting {

/// Applies `rule` until it declines every node, in loops too. An UnsupportedError from it becomes a refusal.
/// Empty tensors, index checks and integer division are dealt with first, the same way for every target.
Graph lower(Graph graph, const RewriteRule& rule, Refusals& refusals);

/// Works out the tables and other constants that lowering left as arithmetic.
Graph with_constants_folded(const Graph& lowered);

/// A legal operator has the target's own meaning, faults and all: a rule that works around those must not see it again.
Value mark_legal(Op op, std::span<const Value> operands, const Attributes& attributes = {});
inline Value mark_legal(const Rewriting& at) { return mark_legal(at.node.op, at.operands, at.node.attributes); }
inline bool is_legal(const Node& node) { return node.attributes.flag("legal"); }

/// The dtype that a node works on, which for a comparison or a selection of indices is not its result's.
DType working_dtype(const Rewriting& at);
/// The working dtype for a target that computes in nothing narrower than float32 and int32, bar logic on bool.
DType widened_dtype(const Rewriting& at);
/// The same operator, with the operands of its working dtype cast to `dtype` and the result cast back.
Value computed_in(const Rewriting& at, DType dtype);
/// Whether the operator only moves elements about, with no arithmetic and no filling.
bool only_moves(Op op);
/// Whether the operator takes bool as it is.
inline bool is_logic(Op op) { return has_trait(op, Trait::Bitwise) || op == Op::Equal || op == Op::NotEqual; }

/// A matrix product that may have no terms, with one more that is zero. BLAS aborts on the first, and XNNPACK fails.
std::optional<Value> product_with_depth(const Rewriting& at);

/// The shape of a product's factor `x`, once it has the leading axes of the `result`.
Shape broadcast_factor_shape(Value x, const Shape& result);

std::vector<Value> operands_of(Value x);
/// With axes of size one in front.
Value with_rank(Value x, size_t rank);

/// The contents of a constant, or of a view of one that is no larger than the constant.
std::optional<Tensor> constant_contents(Value x);
bool is_constant_view(Value x);

}  // namespace kiln::exporting
