#pragma once

#include "engine/cpu/bind.h"
#include "kernels/conv/convolution.h"

// From bound arrays to the kernels' descriptions of them.
namespace kiln::engine::cpu {

/// An axis along which the right-hand side does not move joins the rows, so one packing of it serves them all.
kernels::Contraction matmul_shape(const Array& a, const Array& b, const Array& c);
/// For [rows, 1, depth] by a choice from [experts, depth, columns].
kernels::Contraction experts_shape(const Array& a, const Array& stack, const Array& c);

/// Dense rows times one matrix, as a 1x1 convolution over an image that is one pixel wide.
kernels::ConvShape rows_as_convolution(const Array& a, const Array& b);

/// `weights` are [out, in / groups, ...], from `x` to `y`.
kernels::ConvShape conv_shape(const Attributes& attributes, const Array& x, const Array& weights, const Array& y);

/// The same weights, from `dy` back to `dx`.
kernels::ConvShape transposed_conv_shape(const Attributes& attributes, const Array& dy, const Array& weights,
                                         const Array& dx);

}  // namespace kiln::engine::cpu
