#include "ir/op.h"

#include "ir/expansions.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

using enum OpKind;
constexpr int kAny = 1 << 20;

// A comment gives (operands; attributes) where the name does not say it all. Files store these names.
constexpr OpInfo kOps[] = {
    {Op::Input, "input", Source, 0, 0, rules::declared},        // (; index, dtype, shape)
    {Op::State, "state", Source, 0, 0, rules::declared},        // (; name, dtype, shape): its value as the call starts
    {Op::Constant, "constant", Source, 0, 0, rules::constant},  // (; value)
    {Op::Size, "size", Source, 0, 0, rules::size},              // (; value): a Dim as a scalar
    {Op::Iota, "iota", Source, 0, 0, rules::iota},              // (; size): 0, 1, 2, ...
    {Op::Random, "random", Other, 1, 1, rules::random},         // ([seed, call]; shape, stream): uniform in [0, 1)

    {Op::Neg, "neg", Pointwise, 1, 1, rules::arithmetic},
    {Op::Abs, "abs", Pointwise, 1, 1, rules::arithmetic},
    {Op::Floor, "floor", Pointwise, 1, 1, rules::floating},
    {Op::Round, "round", Pointwise, 1, 1, rules::floating},  // halves go to even
    {Op::Trunc, "trunc", Pointwise, 1, 1, rules::floating},
    {Op::Sqrt, "sqrt", Pointwise, 1, 1, rules::floating},
    {Op::Rsqrt, "rsqrt", Pointwise, 1, 1, rules::floating},
    {Op::Exp, "exp", Pointwise, 1, 1, rules::floating},
    {Op::Expm1, "expm1", Pointwise, 1, 1, rules::floating},
    {Op::Log, "log", Pointwise, 1, 1, rules::floating},
    {Op::Log1p, "log1p", Pointwise, 1, 1, rules::floating},
    {Op::Sin, "sin", Pointwise, 1, 1, rules::floating},
    {Op::Cos, "cos", Pointwise, 1, 1, rules::floating},
    {Op::Tan, "tan", Pointwise, 1, 1, rules::floating},
    {Op::Asin, "asin", Pointwise, 1, 1, rules::floating},
    {Op::Acos, "acos", Pointwise, 1, 1, rules::floating},
    {Op::Atan, "atan", Pointwise, 1, 1, rules::floating},
    {Op::Sinh, "sinh", Pointwise, 1, 1, rules::floating},
    {Op::Cosh, "cosh", Pointwise, 1, 1, rules::floating},
    {Op::Tanh, "tanh", Pointwise, 1, 1, rules::floating},
    {Op::Asinh, "asinh", Pointwise, 1, 1, rules::floating},
    {Op::Acosh, "acosh", Pointwise, 1, 1, rules::floating},
    {Op::Atanh, "atanh", Pointwise, 1, 1, rules::floating},
    {Op::Erf, "erf", Pointwise, 1, 1, rules::floating},
    {Op::Sigmoid, "sigmoid", Pointwise, 1, 1, rules::floating},
    {Op::Not, "not", Pointwise, 1, 1, rules::bitwise},
    {Op::Cast, "cast", Pointwise, 1, 1, rules::cast},            // (x; dtype)
    {Op::Detach, "detach", Pointwise, 1, 1, rules::arithmetic},  // x, with no gradient

    {Op::Add, "add", Pointwise, 2, 2, rules::arithmetic},
    {Op::Sub, "sub", Pointwise, 2, 2, rules::arithmetic},
    {Op::Mul, "mul", Pointwise, 2, 2, rules::arithmetic},
    {Op::Div, "div", Pointwise, 2, 2, rules::arithmetic},  // integers round towards zero
    {Op::Rem, "rem", Pointwise, 2, 2, rules::arithmetic},  // has the dividend's sign
    {Op::Pow, "pow", Pointwise, 2, 2, rules::arithmetic},
    {Op::Atan2, "atan2", Pointwise, 2, 2, rules::floating},
    {Op::Maximum, "maximum", Pointwise, 2, 2, rules::arithmetic},  // keeps NaN, as every maximum and minimum does
    {Op::Minimum, "minimum", Pointwise, 2, 2, rules::arithmetic},
    {Op::And, "and", Pointwise, 2, 2, rules::bitwise},
    {Op::Or, "or", Pointwise, 2, 2, rules::bitwise},
    {Op::Xor, "xor", Pointwise, 2, 2, rules::bitwise},
    {Op::Equal, "equal", Pointwise, 2, 2, rules::comparison},
    {Op::NotEqual, "not_equal", Pointwise, 2, 2, rules::comparison},
    {Op::Less, "less", Pointwise, 2, 2, rules::comparison},
    {Op::LessEqual, "less_equal", Pointwise, 2, 2, rules::comparison},
    {Op::Where, "where", Pointwise, 3, 3, rules::where},
    {Op::Overwrite, "overwrite", Pointwise, 2, 2,
     rules::same_types},  // (old, new): new, with the gradient going to old

    {Op::Sum, "sum", Other, 1, 1, rules::reduction},  // (x; axes): reduced axes stay, with size one
    {Op::Prod, "prod", Other, 1, 1, rules::reduction},
    {Op::Max, "max", Other, 1, 1, rules::selecting_reduction},
    {Op::Min, "min", Other, 1, 1, rules::selecting_reduction},
    {Op::ArgMax, "argmax", Other, 1, 1, rules::arg_reduction},  // (x; axis): the first of equals
    {Op::ArgMin, "argmin", Other, 1, 1, rules::arg_reduction},
    {Op::CumSum, "cumsum", Other, 1, 1, rules::scan},  // (x; axis)
    {Op::CumProd, "cumprod", Other, 1, 1, rules::scan},
    {Op::ArgSort, "argsort", Other, 1, 1, rules::arg_sort},  // (x; axis, descending): stable, NaN largest

    {Op::Reshape, "reshape", View, 1, 1, rules::reshape},                 // (x; shape)
    {Op::Permute, "permute", View, 1, 1, rules::permute},                 // (x; order)
    {Op::Broadcast, "broadcast", View, 1, 1, rules::broadcast},           // (x; shape)
    {Op::Slice, "slice", View, 1, 1, rules::slice},                       // (x; axis, start, size, step)
    {Op::UpdateSlice, "update_slice", Other, 2, 2, rules::update_slice},  // (x, values; axis, start, step)
    {Op::Concat, "concat", Other, 1, kAny, rules::concat},                // (parts...; axis)
    {Op::Flip, "flip", Other, 1, 1, rules::scan},                         // (x; axis)
    {Op::Pad, "pad", Other, 2, 2, rules::pad},                            // (x, scalar; before, after)

    // (indices; size, wraps, what, verbatim): refuses the call unless all are in range. `wraps` counts negatives from
    // the end. `what` names an index in the error or, with `verbatim`, is the error. With `kept` it runs though unread.
    {Op::CheckIndex, "check_index", Other, 1, 1, rules::check_index},
    {Op::Take, "take", Other, 2, 2, rules::take},           // (x, 1-D indices; axis): whole slices
    {Op::Put, "put", Other, 3, 3, rules::put},              // (x, 1-D indices, slices; axis, accumulate)
    {Op::Gather, "gather", Other, 2, 2, rules::gather},     // (x, indices; axis): one index for each element
    {Op::Scatter, "scatter", Other, 3, 3, rules::scatter},  // (x, indices, values; axis, accumulate)

    {Op::MatMul, "matmul", Other, 2, 2, rules::matmul},  // matrices in the last two axes; the others broadcast
    // The next three take a Window and `groups`. Data is [batch, channels, ...] and weights [out, in / groups, ...].
    {Op::Conv, "conv", Other, 2, 2, rules::conv},                                    // (x, weights)
    {Op::ConvTranspose, "conv_transpose", Other, 2, 2, rules::conv_transpose},       // (dy, weights; size): dx
    {Op::ConvWeightGrad, "conv_weight_grad", Other, 2, 2, rules::conv_weight_grad},  // (x, dy; kernel)
    // These take a Window with `kernel` and `ceil`, or else `adaptive` result sizes.
    {Op::MaxPool, "max_pool", Other, 1, 1, rules::max_pool},
    {Op::MaxPoolIndex, "max_pool_index", Other, 1, 1, rules::max_pool_index},  // flat positions within a channel
    {Op::MaxPoolGrad, "max_pool_grad", Other, 2, 2, rules::max_pool_grad},     // (x, dy)
    {Op::AvgPool, "avg_pool", Other, 1, 1, rules::avg_pool},                   // (x; count_padding, divisor)
    {Op::AvgPoolGrad, "avg_pool_grad", Other, 1, 1, rules::avg_pool_grad},     // (dy; size, as avg_pool)

    {Op::Clamp, "clamp", Pointwise, 1, 1, rules::clamp, expansions::clamp},  // (x; min, max): no gradient at a bound
    {Op::Silu, "silu", Pointwise, 1, 1, rules::floating, expansions::silu},
    {Op::Gelu, "gelu", Pointwise, 1, 1, rules::floating, expansions::gelu},
    {Op::GeluTanh, "gelu_tanh", Pointwise, 1, 1, rules::floating, expansions::gelu_tanh},
    {Op::HardSwish, "hardswish", Pointwise, 1, 1, rules::floating, expansions::hardswish},
    // (x; axis, safe): `safe` gives zeros where a whole row is -inf
    {Op::Softmax, "softmax", Other, 1, 1, rules::softmax, expansions::softmax},
    {Op::LogSoftmax, "log_softmax", Other, 1, 1, rules::softmax, expansions::log_softmax},
    // (x, weight, bias; epsilon): over the last axis
    {Op::LayerNorm, "layer_norm", Other, 3, 3, rules::layer_norm, expansions::layer_norm},
    // (x, mean, 1 / deviation, weight, bias): the statistics are x's own, and its gradient accounts for them
    {Op::Normalize, "normalize", Other, 5, 5, rules::normalize, expansions::normalize},
    // (query, key, value, optional additive mask; scale, causal, unsafe): `unsafe` is softmax's `safe`, negated
    {Op::Attention, "attention", Other, 3, 4, rules::attention, expansions::attention},
    // (x; mode, size, scales, align_corners): a scale of 0 stands for the ratio of the sizes
    {Op::Resize, "resize", Other, 1, 1, rules::resize, expansions::resize},

    // The derivatives of silu and gelu.
    {Op::SiluSlope, "silu_slope", Pointwise, 1, 1, rules::floating, expansions::silu_slope},
    {Op::GeluSlope, "gelu_slope", Pointwise, 1, 1, rules::floating, expansions::gelu_slope},
    // (x, weight, dy; epsilon): dx
    {Op::LayerNormGrad, "layer_norm_grad", Other, 3, 3, rules::layer_norm_grad, expansions::layer_norm_grad},
    // (attention's operands, dy; its attributes, of): the gradient of the query, key or value, for `of` 0, 1 or 2
    {Op::AttentionGrad, "attention_grad", Other, 4, 5, rules::attention_grad, expansions::attention_grad},

    // (x, indices, values; axis, reduction): as scatter, keeping the "max", "min" or "prod" of all that meet
    {Op::ScatterReduce, "scatter_reduce", Other, 3, 3, rules::scatter_reduce, expansions::scatter_reduce},
    // (boxes [n, 4], the best first; threshold): whether each overlaps no better one that stays
    {Op::Suppress, "suppress", Other, 1, 1, rules::suppress},

    // See control.h.
    {Op::Measure, "measure", Other, 1, 1, rules::measure},  // (int64 scalar; symbol): gives the symbol that value
    // (truth, operands...; then, else, of, dtype, shape, finds): `finds` lists the axes that give new symbols values
    {Op::Cond, "cond", Other, 1, kAny, rules::cond, expansions::cond},
    {Op::While, "while", Other, 1, kAny, rules::loop},  // (operands...; test, body, carried, of, dtype, shape)

    // (x, int8 or bfloat16 weights, optional scale for each output channel, optional factor for each input channel; as
    // matmul or conv, least): with factors, x times them is first rounded to the 256 whole numbers from `least` up
    {Op::QuantizedMatMul, "quantized_matmul", Other, 2, 4, rules::quantized_matmul, expansions::quantized_matmul},
    {Op::QuantizedConv, "quantized_conv", Other, 2, 4, rules::quantized_conv, expansions::quantized_conv},
};

constexpr bool follows_enum_order() {
  for (size_t i = 0; i < std::size(kOps); ++i) {
    if (static_cast<size_t>(kOps[i].op) != i) return false;
  }
  return true;
}
static_assert(follows_enum_order());

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

Op op_named(std::string_view name) {
  for (const OpInfo& entry : kOps) {
    if (entry.name == name) return entry.op;
  }
  fail<UnsupportedError>("This release of Kiln has no operator '{}'.", name);
}

Type infer_type(Op op, std::span<const Type* const> operands, const Attributes& attributes) {
  try {
    require<ShapeError>(std::ssize(operands) >= info(op).min_operands && std::ssize(operands) <= info(op).max_operands,
                        "wrong number of operands");
    Type type = info(op).infer({operands, attributes});
    require<ShapeError>(type.rank() <= kMaxRank, "the result passes the limit of {} dimensions", kMaxRank);
    Dim elements = 1;
    for (const Dim& size : type.shape) {
      require<ShapeError>(!size.is_real() && may_be_at_most(0, size), "the result has the size {}", size);
      if (size.is_constant() && size != 0) elements = elements * size;
    }
    require<ShapeError>(elements.constant() <= kMaxElements, "the result passes the limit of 2^40 elements");
    return type;
  } catch (const ShapeError& error) {
    std::vector<std::string> types;
    for (const Type* operand : operands) types.push_back(to_text(*operand));
    fail<ShapeError>("{}({}): {}", op, join(types, ", "), error.what());
  }
}

}  // namespace kiln
