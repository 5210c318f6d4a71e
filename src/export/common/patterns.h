#pragma once

#include "ir/module.h"

// What several targets need to recognise in a graph.
namespace kiln::exporting {

/// Equal for constants that a file can share: small ones by content, large ones by address.
std::string constant_key(const Tensor& value);

/// A lone dynamic size becomes -1, for a runtime that can then work shapes out before the first call.
Shape with_inferred_size(Shape shape);

/// If `addend` is one number for each place on `axis` of `x`, those numbers as a row.
std::optional<Value> as_bias(Value addend, Value x, int axis);

/// Whether `x` is a transposition that a matrix product can do itself.
bool swaps_last_axes(Value x);

/// How many elements go into each one of a reduction's result.
Dim term_count(Value reduction);

/// Whether a layer over two spatial axes has padding.
bool is_padded(const Attributes& attributes);

/// Whether no element can be below zero, as far as can be told.
bool is_rectified(Value x);

/// Whether `x` is a variance with its epsilon added, as far as can be told.
bool is_guarded(Value x);

/// Whether the method has a backward pass.
bool trains(const Method& method, const State& state);

}  // namespace kiln::exporting
